"""The minimum of a quadratic model plus an L1 term.

Within one orthant the L1 term is linear, and the orthant is a box. So hold the coordinates that
press on its walls, solve for the others, which make up the face, and cut the step back into the
box (Moré and Toraldo, 1991). A coordinate that reaches a wall equals it exactly.
"""

from typing import NamedTuple, Protocol

import numpy as np

from jaxlogreg._arrays import Array, namespace, select, while_loop
from jaxlogreg._engine.curvature.blocks import Blocks

CUT = 0.3  # Each try shortens a step that leaves the box to this share of its length,
MOST_CUTS = 4  # and after so many it stops at the first wall.
ENOUGH_GAIN = 0.1  # Of what the step would gain if there were no walls.


class Quadratic(Protocol):
    """The Hessian of the smooth terms."""

    @property
    def blocks(self) -> Blocks: ...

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
        resting: Those that a cut step has brought to a wall, where they stay until a step is whole.
    """

    x: Array
    gradient: Array
    slope: Array
    barred: Array
    resting: Array
    count: Array
    products: Array
    done: Array


class _Try(NamedTuple):
    x: Array
    product: Array
    length: Array
    count: Array
    is_good: Array
    is_cut: Array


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
        face = free & (box.lower < box.upper) & ~(last.barred | last.resting)
        change, product, products = hessian.solve(face, -last.slope, last.products)
        new, is_blocked = _within(box, last.x, last.slope, change, product, hessian)
        # Where nothing descends, the next guess leaves out what cannot move at all.
        moves = hessian.blocks.spread(new.is_good, point)
        x, gradient = (
            xp.where(moves, new.x, last.x),
            last.gradient + xp.where(moves, new.product, 0),
        )
        slope, products = slope_at(x, gradient), products + new.count
        # A barred coordinate that is still pulled after a null move is rounding error.
        is_pulled = ~face & (slope != 0) & (~last.barred | (abs(new.product) > rounding))
        is_exact = (new.count == 0) & ~is_pulled.any()
        done = is_exact | (new.is_good.any() & hessian.suffices(slope, products))
        is_cut = hessian.blocks.spread(new.is_cut, point)
        resting = is_cut & moves & (last.resting | (face & (x == 0) & (l1_weights > 0)))
        resting |= last.resting & ~moves
        barred = (last.barred | is_blocked) & ~moves
        return _Guess(x, gradient, slope, barred, resting, last.count + 1, products, done)

    zero, none = np.int32(0), xp.zeros(len(point), bool)
    first = _Guess(point, gradient, slope_at(point, gradient), none, none, zero, zero, np.False_)
    end = while_loop(lambda last: ~last.done & (last.count < most), guess, first)
    return end.x - point, end.slope, end.done, end.products


def _within(
    box: Box, x: Array, slope: Array, change: Array, product: Array, hessian: Quadratic
) -> tuple[_Try, Array]:
    """Return as much of a step as descends inside the box, and the coordinates that cannot move."""
    xp, blocks, target = namespace(x, change), hessian.blocks, x + change
    wall = xp.minimum(xp.maximum(target, box.lower), box.upper)
    is_outside = wall != target
    is_inside = blocks.least(~is_outside)
    whole = _Try(
        target, product, xp.ones_like(is_inside, x.dtype), np.int32(0), is_inside, ~is_inside
    )
    if xp is np and is_inside.all():
        return whole, is_outside
    reach = xp.where(is_outside, (wall - x) / change, np.inf)
    first, gain = xp.minimum(blocks.least(reach), 1), -blocks.dot(slope, change) / 2

    def shorter(last: _Try) -> _Try:
        # Up to the first wall the step is sure to descend.
        length = select(last.count < MOST_CUTS, xp.maximum(last.length, first), first)
        length = xp.where(last.is_good, last.length, length)
        each = blocks.spread(length, x)
        new = xp.where(reach <= each, wall, x + each * change)
        product = hessian.times(new - x)
        gained = -blocks.dot(slope + product / 2, new - x)
        needed = gain * xp.maximum(ENOUGH_GAIN * length, first * (2 - first))
        is_good = last.is_good | ((length > 0) & ((gained >= needed) | (length == first)))
        length = xp.where(is_good, length, CUT * length)
        return _Try(new, product, length, last.count + 1, is_good, last.is_cut)

    def goes_on(last: _Try) -> Array:
        return (~last.is_good & (last.count < MOST_CUTS + (first > 0))).any()

    return while_loop(goes_on, shorter, whole), reach == 0
