"""R's formulas: their syntax, their terms, and the matrix they make of a frame. None runs code."""

from jaxlogreg._data.formulas.algebra import needed_by, outcome_columns

__all__ = ["needed_by", "outcome_columns"]
