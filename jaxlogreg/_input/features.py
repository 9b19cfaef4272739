"""From a frame to X and the offset, with a formula or without."""

from typing import Any

import numpy as np

from jaxlogreg._input import inputs
from jaxlogreg._input.formulas import learning
from jaxlogreg._input.formulas.algebra import Draft
from jaxlogreg._input.formulas.expressions import Scope
from jaxlogreg._input.formulas.formula import Formula, width_of
from jaxlogreg._input.frames import Frame
from jaxlogreg._input.penalties import Penalties
from jaxlogreg._input.terms import Term


class Features:
    """The variables of a frame, and the formula that combines them, if there is one.

    Args:
        kept: The rows that must have every value. The others repeat the first of them.
        counted: Those of them whose levels must be known, and from which a formula learns.
    """

    def __init__(
        self,
        frame: Frame,
        terms: tuple[Term, ...],
        formula: Formula | None,
        kept: np.ndarray,
        counted: np.ndarray,
    ) -> None:
        self.terms, self.formula = terms, formula
        self._frame, self._kept, self._counted = frame, kept, counted
        self._values: dict[str, np.ndarray] = {}

    def learn(
        self, draft: Draft, fit_intercept: bool, has_offset: bool, penalties: Penalties
    ) -> None:
        """Take a formula for the first time."""
        self.terms = learning.with_references(draft, self.terms)
        rows = self._counted if self._counted.any() else self._kept
        scope = self._scope()._replace(learn_from=rows)
        formula = learning.learn(draft, scope, self._frame, fit_intercept, penalties.shrinks)
        self.formula = formula._replace(adds_offset=has_offset)
        shrunk = {f.variable for product in formula.products for f in product if f.is_shrunk}
        self.terms = tuple(term._replace(is_shrunk=term.name in shrunk) for term in self.terms)

    def matrix(self, may_be_sparse: bool) -> Any:
        if self.formula is not None:
            return self.formula.matrix(self._scope(), may_be_sparse)
        X = self._frame.matrix(self.terms, self._kept, self._counted, may_be_sparse)
        return X if self._kept.all() else X[stand_ins(self._kept)]

    def offset(self, given: Any) -> Any:
        """Return the offset, or None. A given one replaces the formula's, unless a fit had both."""
        if self.formula is None or not self.formula.offsets:
            return given
        if self.formula.adds_offset and given is not None:
            given = inputs.numbers_per_row("offset", given, len(self._frame), 0.0)
            return (given.T + self.formula.offset(self._scope())).T
        if not self.formula.adds_offset and given is None:
            return self.formula.offset(self._scope())
        return given

    def narrow(self) -> np.ndarray:
        """Return whether each coded column comes from one that was float32 or narrower."""
        if self.formula is None:
            return self._frame.narrow(self.terms)
        names = {term.name for term in self.terms if self._frame.narrow([term]).any()}
        products = self.formula.products
        is_narrow = [any(names.intersection(f.variables) for f in product) for product in products]
        return np.repeat(np.array(is_narrow, bool), list(map(width_of, products)))

    def _scope(self) -> Scope:
        if not self._values:
            rows = slice(None) if self._kept.all() else stand_ins(self._kept)
            values = self._frame.values(self.terms, self._kept, self._counted)
            self._values = {name: column[rows] for name, column in values.items()}
        learned = dict(self.formula.learned) if self.formula else {}
        return Scope({term.name: term for term in self.terms}, self._values, self._kept, learned)


def stand_ins(kept: np.ndarray) -> np.ndarray:
    """Return each row's own number if it is kept, and otherwise that of the first that is."""
    return np.where(kept, np.arange(len(kept)), np.argmax(kept))
