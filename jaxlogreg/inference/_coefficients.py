"""The rows of a summary's printed table: its estimates, and the reference levels among them."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.model._model import Model


class TableRow(NamedTuple):
    """A line of the table. What does not apply is NaN.

    Attributes:
        lower: The lower limit of the odds ratio, as `upper` is the upper.
        is_basis: Whether it is a column of a spline or a polynomial, which means nothing alone.
    """

    label: str
    estimate: float = np.nan
    se: float = np.nan
    z: float = np.nan
    p_value: float = np.nan
    odds_ratio: float = np.nan
    lower: float = np.nan
    upper: float = np.nan
    is_reference: bool = False
    is_intercept: bool = False
    is_aliased: bool = False
    is_basis: bool = False


def prefixes(model: Model) -> list[str]:
    """Return what goes before the names of each class's estimates."""
    classes = model.schema.classes
    return [""] if len(classes) == 2 else [f"{k}: " for k in classes[1:]]


def table_rows(model: Model, numbers: np.ndarray) -> tuple[TableRow, ...]:
    """Return the rows, given a row of the numbers in `TableRow` for each estimate."""
    rows, remaining = [], iter(numbers.tolist())
    names, is_aliased = model.feature_names, np.asarray(model.is_aliased)
    for prefix in prefixes(model):
        if model.schema.fit_intercept:
            rows.append(
                TableRow(f"{prefix}intercept", *next(remaining))._replace(is_intercept=True)
            )
        for term in model.schema.columns.model_terms:
            is_basis = any(factor.startswith(("ns(", "poly(")) for factor in term.factors)
            if term.reference is not None:
                rows.append(TableRow(prefix + term.reference, odds_ratio=1.0, is_reference=True))
            for name, aliased in zip(names[term.columns], is_aliased[term.columns], strict=True):
                row = TableRow(prefix + name, *next(remaining))
                row = TableRow(row.label, is_aliased=True) if aliased else row
                rows.append(row._replace(is_basis=is_basis))
    return tuple(rows)
