"""The L1 term, whose one kink holds a coefficient at exactly 0."""

import numpy as np

from jaxlogreg._common.arrays import Array, absolute, namespace
from jaxlogreg._engine.penalties.penalty import Box, Penalty


class Lasso(Penalty):
    """strength * |coef|. Its pieces make up the orthants."""

    def value(self, point: Array) -> Array:
        return self.strength * absolute(point)

    def slopes(self, point: Array) -> tuple[Array, Array]:
        xp = namespace(self.strength, point)
        slope, at_zero = self.strength * xp.sign(point), self.strength * (point == 0)
        return slope - at_zero, slope + at_zero

    def piece(self, point: Array, heading: Array) -> Box:
        xp, far = namespace(point, heading), point.dtype.type(np.inf)
        side = xp.where(point == 0, heading, point)
        return Box(xp.where(side < 0, -far, 0), xp.where(side > 0, far, 0))

    def rescaled(self, unit: Array) -> "Lasso":
        return Lasso(self.strength * unit)

    def flat_shift(self, coef: Array, wanted: Array, is_present: Array) -> Array:
        """Any shift between a row's two middle values is as good."""
        xp, K = namespace(coef, is_present), is_present.sum()
        ordered = xp.sort(xp.where(is_present, coef, np.inf), axis=1)
        return xp.clip(wanted, ordered[:, (K - 1) // 2], ordered[:, K // 2])

    # The next two give what those of any penalty would, in fewer operations.

    def is_kink(self, point: Array) -> Array:
        return (point == 0) & (self.strength > 0)

    def rise(self, before: Array, after: Array) -> Array:
        return self.strength * (absolute(after) - absolute(before))
