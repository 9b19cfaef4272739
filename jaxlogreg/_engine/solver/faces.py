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
ENOUGH_GAIN = 0.01  # Of what the step would gain if there were no walls.
# In one guess, so many more coordinates leave their walls than are inside. Were all of many alike
# columns to leave at once, they would have to return one at a time.
NEWCOMERS = 16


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
        held: Coordinates at a wall, where they stay until a step is whole. So the face shrinks
            until its minimum is reached (Lawson and Hanson, 1974).
        is_blocked: Whether the last step could not move at all.
    """

    x: Array
    gradient: Array
    slope: Array
    held: Array
    is_blocked: Array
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
    xp, blocks, has_l1 = namespace(point, gradient), hessian.blocks, l1_weights > 0
    rounding = 1000 * float(np.finfo(point.dtype).eps) * l1_weights
    per_weight = xp.where(has_l1, 1 / l1_weights, 0)

    def slope_at(x: Array, gradient: Array) -> Array:
        slope = steepest_slope(x, gradient, l1_weights)
        return slope * (free & ((x != 0) | (abs(slope) > rounding)))

    def guess(last: _Guess) -> _Guess:
        is_inside = free & ((last.x != 0) | ~has_l1)
        pull = abs(last.slope) * per_weight * ~(is_inside | last.held)
        face = is_inside | blocks.largest(pull, NEWCOMERS + blocks.count(is_inside))
        change, product, products = hessian.solve(face, -last.slope, last.products)
        box = Box.around(last.x, last.slope, l1_weights)
        new, cannot_move = _within(box, last.x, last.slope, change, product, hessian)

        moves = blocks.spread(new.is_good, point)
        x = xp.where(moves, new.x, last.x)
        gradient = last.gradient + xp.where(moves, new.product, 0)
        slope, products = slope_at(x, gradient), products + new.count
        held = blocks.spread(new.is_cut, point) & (~face | xp.where(moves, x == 0, cannot_move))
        # At a face's minimum some pulled coordinate can move, unless the pull is rounding error.
        is_rounding = last.is_blocked & ~(has_l1 & (abs(new.product) > rounding)).any()
        is_exact = (new.count == 0) & (is_rounding | ~(~face & (slope != 0)).any())
        has_moved = new.is_good.any()
        done = is_exact | (has_moved & hessian.suffices(slope, products))
        return _Guess(x, gradient, slope, held, ~has_moved, last.count + 1, products, done)

    first = _Guess(
        x=point,
        gradient=gradient,
        slope=slope_at(point, gradient),
        held=xp.zeros(len(point), bool),
        is_blocked=np.False_,
        count=np.int32(0),
        products=np.int32(0),
        done=np.False_,
    )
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
