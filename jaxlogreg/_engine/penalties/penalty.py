"""What every nonsmooth penalty gives: its value, its slopes and its linear pieces.

It is a sum over the coefficients of convex functions that are linear between their kinks. So the
objective is smooth within a box, and the coefficients that are not at a kink are the free set.
"""

from abc import abstractmethod
from typing import NamedTuple, Self

import numpy as np

from jaxlogreg._common.arrays import Array, Scalar, namespace
from jaxlogreg._common.pytrees import Frozen


class Box(NamedTuple):
    """Where each coordinate may go in one step. One that is held has equal limits."""

    lower: Array
    upper: Array


class Penalty(Frozen):
    """Each field has an entry for each column, or each entry of a point. Methods go entry by entry.

    They must take NumPy's arrays and tracers. A fit's derivatives take the kinks' places as fixed.

    Attributes:
        strength: Multiplies the penalty. Above 0, it must keep a coefficient finite.
    """

    strength: Array

    @abstractmethod
    def value(self, point: Array) -> Array:
        """Return the penalty, which is not below 0."""

    @abstractmethod
    def slopes(self, point: Array) -> tuple[Array, Array]:
        """Return its derivatives from the left and from the right. They differ only at a kink."""

    @abstractmethod
    def piece(self, point: Array, heading: Array) -> Box:
        """Return the kinks around a point. From a kink, the piece is on the side of `heading`."""

    @abstractmethod
    def rescaled(self, unit: Array) -> Self:
        """Return the penalty of x, if this is that of unit * x."""

    @property
    def is_nonsmooth(self) -> Array:
        return self.strength > 0

    @property
    def keeps_finite(self) -> Array:
        return self.strength > 0

    @property
    def bounds(self) -> Box:
        """Where the penalty is finite."""
        far = np.full(self.strength.shape, np.inf)
        return Box(-far, far)

    @property
    def has_bounds(self) -> bool:
        """False if it is known, even under a transform, that every bound is infinite."""
        return False

    @property
    def is_bounded(self) -> Array:
        lower, upper = self.bounds
        return (lower > -np.inf) | (upper < np.inf)

    def within(self, bounds: Box) -> "Penalty":
        """Return it with other bounds, if it has any."""
        return self

    def allowed(self, point: Array, before: Array | None = None) -> Array:
        """Return the nearest point within any bounds, given where the step to it began."""
        return point

    def in_units(self, unit: Array) -> Self:
        """As `rescaled`, but any bounds stay where they are."""
        return self.rescaled(unit)

    def flat_shift(self, coef: Array, wanted: Array, is_present: Array) -> Array:
        """Return the shift of each row of an optimum, nearest `wanted`, that costs nothing."""
        return 0 * wanted

    def shift_within_bounds(self, rows: Array, wanted: Array, counted: Array) -> Array:
        """Return the shift nearest `wanted` that keeps a row in bounds, if it has only those."""
        return 0 * wanted

    def times(self, factor: Scalar | float) -> Self:
        return self.replace(strength=self.strength * factor)

    def is_kink(self, point: Array) -> Array:
        left, right = self.slopes(point)
        return left != right

    def rise(self, before: Array, after: Array) -> Array:
        """Return the change in the penalty, with all its digits however short the step."""
        xp, step = namespace(self, before, after), after - before
        leaving, arriving = (
            xp.where(step < 0, *self.slopes(before)),
            xp.where(step > 0, *self.slopes(after)),
        )
        across = self.value(after) - self.value(before)
        return xp.where(leaving == arriving, leaving * step, across)

    def steepest_slope(self, point: Array, gradient: Array) -> Array:
        """Return the objective's shortest subgradient, which is 0 exactly at an optimum."""
        xp, (left, right) = namespace(point, gradient), self.slopes(point)
        return xp.maximum(gradient + left, 0) + xp.minimum(gradient + right, 0)

    def box(self, point: Array, slope: Array) -> Box:
        """Return the box that the steepest descent from a point keeps to."""
        xp, (lower, upper) = namespace(point, slope), self.piece(point, -slope)
        is_smooth, far = self.strength == 0, point.dtype.type(np.inf)
        return Box(xp.where(is_smooth, -far, lower), xp.where(is_smooth, far, upper))
