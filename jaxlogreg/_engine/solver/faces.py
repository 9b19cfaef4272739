"""The minimum of a quadratic model plus an L1 term.

Within one orthant the L1 term is linear, and the orthant is a box. So hold the coordinates that
press on its walls, solve for the others, which make up the face, and cut the step back into the
box (Moré and Toraldo, 1991). A coordinate that reaches a wall equals it exactly.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from jaxlogreg._arrays import Array, namespace, select, while_loop

CUT = 0.3  # Each try shortens a step that leaves the box to this share of its length,
MOST_CUTS = 4  # and after so many it stops at the first wall.
ENOUGH_GAIN = 0.1  # Of what the step would gain if there were no walls.


class Quadratic(Protocol):
    """The Hessian of the smooth terms."""

    def times(self, vector: Array) -> Array: ...

    def solve(self, face: Array, right: Array, products: Array) -> tuple[Array, Array, Array]:
        """Return x, which is 0 off the face; H x; and the products made, with those before."""

    def suffices(self, slope: Array, products: Array) -> Array:
        """Return whether to stop at a point where the model has this steepest slope."""


class Box(NamedTuple):
    """Where each coordinate may go in one step. One that is held has equal limits."""

    lower: Array
    upper: Array

    @classmethod
    def around(cls, point: Array, slope: Array, l1_weights: Array) -> "Box":
        """Return the orthant that the steepest descent from a point keeps to."""
        xp, is_smooth = namespace(point, slope), l1_weights == 0
        heading, far = xp.where(point == 0, -slope, point), point.dtype.type(np.inf)
        lower = xp.where(is_smooth | (heading < 0), -far, 0)
        return cls(lower, xp.where(is_smooth | (heading > 0), far, 0))


def steepest_slope(point: Array, gradient: Array, l1_weights: Array | None) -> Array:
    """Return the shortest subgradient, which is 0 exactly at an optimum."""
    if l1_weights is None:
        return gradient
    xp = namespace(point, gradient)
    at_zero = gradient - xp.minimum(xp.maximum(gradient, -l1_weights), l1_weights)
    return xp.where(point == 0, at_zero, gradient + xp.copysign(l1_weights, point))


def face_at(point: Array, slope: Array, l1_weights: Array | None, free: Array) -> Array:
    """Return the coordinates that are not held, given the `steepest_slope`."""
    return free if l1_weights is None else free & ((point != 0) | (slope != 0) | (l1_weights == 0))


def l1_rise(l1_weights: Array | None, before: Array, after: Array) -> Array:
    if l1_weights is None:
        return 0
    return namespace(before, after).vdot(l1_weights, abs(after) - abs(before))


class _Guess(NamedTuple):
    """A point, with the gradient and the steepest slope of the model there.

    Attributes:
        barred: Coordinates at a wall that the last solution would have taken through it.
    """

    x: Array
    gradient: Array
    slope: Array
    barred: Array
    count: Array
    products: Array
    done: Array


class _Try(NamedTuple):
    x: Array
    product: Array
    length: Array
    count: Array
    is_good: Array


def minimum(
    hessian: Quadratic, point: Array, gradient: Array, l1_weights: Array, free: Array, most: int
) -> tuple[Array, Array, Array, Array]:
    """Return the step, the slope left, whether that is final, and the products made.

    If the solutions are exact it ends on the optimality conditions, however badly conditioned the
    columns are, unless it has used up its `most` guesses at the face.
    """
    xp = namespace(point, gradient)
    rounding = 1000 * float(np.finfo(point.dtype).eps) * l1_weights

    def slope_at(x: Array, gradient: Array) -> Array:
        slope = steepest_slope(x, gradient, l1_weights)
        return slope * (free & ((x != 0) | (abs(slope) > rounding)))

    def guess(last: _Guess) -> _Guess:
        box = Box.around(last.x, last.slope, l1_weights)
        face = free & (box.lower < box.upper) & ~last.barred
        change, product, products = hessian.solve(face, -last.slope, last.products)
        new, is_blocked = _within(box, last.x, last.slope, change, product, hessian.times)
        # Where nothing descends, the next guess leaves out what cannot move at all.
        x, gradient = select(new.is_good, (new.x, last.gradient + new.product), last[:2])
        slope, products = slope_at(x, gradient), products + new.count
        # A barred coordinate that is still pulled after a null move is rounding error.
        is_pulled = ~face & (slope != 0) & (~last.barred | (abs(new.product) > rounding))
        is_exact = (new.count == 0) & ~is_pulled.any()
        done = is_exact | (new.is_good & hessian.suffices(slope, products))
        barred = (last.barred | is_blocked) & ~new.is_good
        return _Guess(x, gradient, slope, barred, last.count + 1, products, done)

    none, slope = np.int32(0), slope_at(point, gradient)
    first = _Guess(point, gradient, slope, xp.zeros(len(point), bool), none, none, np.False_)
    end = while_loop(lambda last: ~last.done & (last.count < most), guess, first)
    return end.x - point, end.slope, end.done, end.products


def _within(
    box: Box, x: Array, slope: Array, change: Array, product: Array, times: Callable[[Array], Array]
) -> tuple[_Try, Array]:
    """Return as much of a step as descends inside the box, and the coordinates that cannot move."""
    xp, target = namespace(x, change), x + change
    wall = xp.minimum(xp.maximum(target, box.lower), box.upper)
    is_outside = wall != target
    whole = _Try(target, product, x.dtype.type(1), np.int32(0), ~is_outside.any())
    if xp is np and whole.is_good:
        return whole, is_outside
    reach = xp.where(is_outside, (wall - x) / change, np.inf)
    first, gain = reach.min(), -xp.vdot(slope, change) / 2

    def shorter(last: _Try) -> _Try:
        # Up to the first wall the step is sure to descend.
        length = select(last.count < MOST_CUTS, xp.maximum(last.length, first), first)
        new = xp.where(reach <= length, wall, x + length * change)
        product = times(new - x)
        gained = -xp.vdot(slope + product / 2, new - x)
        needed = gain * xp.maximum(ENOUGH_GAIN * length, first * (2 - first))
        is_good = (gained >= needed) | ((length == first) & (first > 0))
        return _Try(new, product, CUT * length, last.count + 1, is_good)

    def goes_on(last: _Try) -> Array:
        return ~last.is_good & (last.count < MOST_CUTS + (first > 0))

    return while_loop(goes_on, shorter, whole), reach == 0
