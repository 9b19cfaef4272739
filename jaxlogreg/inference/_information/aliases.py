"""What follows from aliased columns: some hypotheses are empty, and some rows unpredictable.

Columns are counted with the intercept first.
"""

import functools

import numpy as np

from jaxlogreg.inference._information.least_squares import NEGLIGIBLE, project
from jaxlogreg.inference._information.whitened import Whitened

NOT_ESTIMABLE = (
    "Blank (NaN): the data cannot tell, since it depends on an aliased column, such as that of "
    "a combination of levels which no row has."
)


class Aliases:
    """How a fit's aliased columns repeat its estimated ones. That takes a pass, when first used."""

    def __init__(self, fit: Whitened) -> None:
        self._fit, tally = fit, fit.data.tally
        self._aliased = np.r_[False, ~fit.free[1:]]
        self._magnitude = np.r_[1, np.maximum(abs(tally.low), abs(tally.high))]
        spread = np.r_[0, tally.high - tally.low]
        self._spread = np.where(spread > 0, spread, np.where(self._magnitude, self._magnitude, 1))

    def constraints(self, dropped: np.ndarray) -> np.ndarray:
        """Return C such that C @ estimates = 0 in the model without the columns of a mask.

        An aliased column that stays can take over from those that go, so C may have fewer rows.
        """
        free = self._fit.free
        going, staying = dropped[free], ~dropped[self._aliased]
        chosen = np.eye(len(going))[going]
        if not staying.any() or not going.any():
            return chosen
        spread = self._spread[free][going]
        relative = spread[:, None] * self._combinations[going] / self._spread[self._aliased]
        directions, sizes, _ = np.linalg.svd(relative[:, staying])
        return (directions[:, np.sum(sizes > NEGLIGIBLE) :].T * spread) @ chosen

    def are_estimable(self, rows: np.ndarray) -> np.ndarray:
        """Return which rows' columns repeat one another just as those of the fit's rows do."""
        if not self._aliased.any():
            return np.ones(len(rows), bool)
        given, implied = rows[:, self._aliased], rows[:, self._fit.free] @ self._combinations
        allowed = NEGLIGIBLE * (abs(given) + self._magnitude[self._aliased])
        return (abs(given - implied) <= allowed).all(axis=1)

    @functools.cached_property
    def _combinations(self) -> np.ndarray:
        """Each aliased column's coefficients on the estimated ones."""
        fit = self._fit
        features = (block.rows.X for block in fit.blocks())
        blocks = (np.c_[fit.design(X), X[:, self._aliased[1:]]] for X in features)
        return fit.design_to_raw @ project(blocks, int(fit.free.sum())).coef
