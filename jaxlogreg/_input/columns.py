"""The columns of X: where they came from, and what they are called."""

import functools
from typing import Any, NamedTuple

from jaxlogreg._input.formulas import algebra
from jaxlogreg._input.formulas.formula import Formula, name_of, names_of
from jaxlogreg._input.terms import Term


class Columns(NamedTuple):
    """What all parts of the data must agree on.

    Attributes:
        terms: The columns of a frame that were read, with their levels; None if X was not a frame.
        formula: What made X of them, unless they were taken as they are.
        outcome: The column that held y, or the left side of the formula. Likewise `weight` and
            `offset`. Each is None unless it was given by name.
    """

    width: int
    terms: tuple[Term, ...] | None
    has_offset: bool
    formula: Formula | None = None
    outcome: str | None = None
    weight: str | None = None
    offset: str | None = None

    @property
    def variables(self) -> tuple[Term, ...]:
        return tuple(map(Term, self.names)) if self.terms is None else self.terms

    @property
    def coding(self) -> Formula:
        return self.formula or Formula.plain(self.variables)

    @property
    def has_shrunk_levels(self) -> bool:
        """Whether a penalty made some term keep every level, so that its columns are redundant."""
        if self.formula is None:
            return any(term.is_shrunk for term in self.terms or ())
        return any(factor.is_shrunk for product in self.formula.products for factor in product)

    @property
    def layout(self) -> tuple[Any, ...]:
        """All but the names of the columns that were not features."""
        return self.width, self.terms, self.has_offset, self.formula

    @property
    def outcome_columns(self) -> list[str]:
        if self.formula is not None:
            return algebra.outcome_columns(self.formula.text)
        return [] if self.outcome is None else [self.outcome]

    @property
    def by_term(self) -> dict[str, list[str]]:
        """The names of each term's coded columns."""
        if self.formula is None:
            return {term.name: term.names for term in self.terms or ()}
        return {name_of(product): names_of(product) for product in self.formula.products}

    @property
    def blocks(self) -> list[Term]:
        """The coded columns in order, with the indicators of a main effect kept together."""
        if self.formula is None:
            return list(self.variables)
        blocks = []
        for product in self.formula.products:
            is_main = len(product) == 1 and product[0].levels
            blocks += [product[0].term] if is_main else list(map(Term, names_of(product)))
        return blocks

    @property
    def names(self) -> tuple[str, ...]:
        if self.formula is not None:
            return self.formula.names
        if self.terms is None:
            return _unnamed(self.width)
        return tuple(name for term in self.terms for name in term.names)


@functools.lru_cache(maxsize=4)
def _unnamed(width: int) -> tuple[str, ...]:
    return tuple(f"x{j}" for j in range(width))
