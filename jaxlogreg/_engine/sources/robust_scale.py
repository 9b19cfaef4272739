"""Each column's centre and spread, which neither outliers nor weightless junk can move."""

from typing import NamedTuple

import numpy as np

from jaxlogreg._common.arrays import Array, DType, Flag, absolute, namespace
from jaxlogreg._engine.objective.basis import Basis
from jaxlogreg._engine.objective.rows import Rows
from jaxlogreg._engine.objective.statistics import OUTLIER
from jaxlogreg._engine.sources.sample import scattered

MEDIAN_ROWS = 31  # Their median is within a quarter of a standard deviation of the table's.
RARE = 3  # A column that departs from its centre in no more rows of a pilot than this is rare.


class RobustScale(NamedTuple):
    """The medians of a few rows.

    Attributes:
        centre: A value of the column itself, so that a constant becomes exactly 0.
        spread: The median of the deviations from it that are not 0; 0 if none was seen.
    """

    centre: Array
    spread: Array

    @classmethod
    def of(cls, rows: Rows, dtype: DType, all_counted: bool = False) -> "RobustScale":
        xp = namespace(rows)
        counted = np.ones(len(rows.X), bool) if all_counted else rows.weight > 0
        some = rows.X[scattered(counted, MEDIAN_ROWS)].T.astype(dtype).copy()  # A column a row.
        centre = xp.sort(some, axis=1)[:, MEDIAN_ROWS // 2].copy()
        deviations = xp.sort(xp.abs(some - centre[:, None]), axis=1)
        middle = xp.minimum((MEDIAN_ROWS + (deviations == 0).sum(axis=1)) // 2, MEDIAN_ROWS - 1)
        return cls(centre, deviations[np.arange(len(centre)), middle])

    @property
    def may_lack_spread(self) -> bool:
        return not isinstance(self.spread, np.ndarray) or not self.spread.all()

    def completed(self, furthest: Array) -> "RobustScale":
        """Return it with each column's largest deviation as the spread where none was seen."""
        xp = namespace(self, furthest)
        return self._replace(spread=xp.where(self.spread > 0, self.spread, furthest))

    def completed_by(self, rows: Rows) -> "RobustScale":
        """As `completed`, with the largest deviations in some rows."""
        xp = namespace(self, rows)
        if xp is not np:
            return self.completed(largest_deviations(rows.X, rows.weight, self.centre))
        spread = self.spread.copy()
        if len(rare := np.flatnonzero(spread == 0)):
            spread[rare] = largest_deviations(rows.X.take(rare, 1), rows.weight, self.centre[rare])
        return self._replace(spread=spread)

    def basis(self, fit_intercept: Flag, rounding: Array | float) -> Basis:
        """Return coordinates of about unit spread."""
        xp, (centre, spread) = namespace(self, fit_intercept), self
        spread = xp.where(fit_intercept, spread, xp.hypot(spread, centre))
        spread = xp.maximum(xp.where(spread > 0, spread, 1), 1e3 * rounding * xp.abs(centre))
        scale = xp.concatenate([xp.ones(1, spread.dtype), 1 / spread])
        free = xp.concatenate([xp.atleast_1d(fit_intercept), xp.ones(len(centre), bool)])
        return Basis(centre * fit_intercept, scale, free)

    def metric(self, pilot: Array) -> Basis:
        """Return the coordinates in which a row's length says how unusual it is."""
        xp, dtype = namespace(self, pilot), self.centre.dtype
        spread = xp.where(self.spread > 0, self.spread, 1)
        squares = xp.minimum(((pilot - self.centre) / spread) ** 2, OUTLIER**2)
        # Any departure from a rare column makes a row very unusual, whether or not the pilot
        # happened to meet it.
        variance = squares.sum(axis=0) / max(len(pilot), 1)
        variance *= xp.count_nonzero(squares, axis=0) > RARE
        scale = 1 / (spread * xp.sqrt(variance) + float(np.finfo(dtype).max) ** -0.2)
        return Basis(self.centre, xp.append(dtype.type(1), scale), xp.ones(len(scale) + 1, bool))


def largest_deviations(X: Array, weight: Array, centre: Array) -> Array:
    """Return each column's, among the rows that count."""
    xp = namespace(X, weight, centre)
    return xp.where(weight[:, None] > 0, absolute(X - centre), 0).max(axis=0, initial=0)
