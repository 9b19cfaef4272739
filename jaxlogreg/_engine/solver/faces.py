"""The minimum of a quadratic model plus a penalty with kinks, such as an L1 term.

Between its kinks the penalty is linear, and they make a box. So hold the coordinates that press on
its walls, solve for the others, which make up the face, and cut the step back into the box (Moré
and Toraldo, 1991). A coordinate that reaches a wall equals it exactly.
"""

from typing import NamedTuple, Protocol

import numpy as np

from jaxlogreg._common.arrays import Array, Flag, Scalar, absolute, namespace, select, while_loop
from jaxlogreg._engine.curvature.blocks import Blocks
from jaxlogreg._engine.penalties.penalty import Box, Penalty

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

    def solve(self, face: Array, right: Array, products: Scalar) -> tuple[Array, Array, Scalar]:
        """Return x, which is 0 off the face; H x; and the products made, with those before."""

    def suffices(self, slope: Array, products: Scalar) -> Flag:
        """Return whether to stop at a point where the model has this steepest slope."""


def steepest_slope(point: Array, gradient: Array, kinks: Penalty | None) -> Array:
    return gradient if kinks is None else kinks.steepest_slope(point, gradient)


def face_at(point: Array, slope: Array, kinks: Penalty | None, free: Array) -> Array:
    """Return the coordinates that are not held, given the `steepest_slope`."""
    return free if kinks is None else free & ((slope != 0) | ~kinks.is_kink(point))


def rise(kinks: Penalty | None, before: Array, after: Array) -> Array | int:
    return 0 if kinks is None else kinks.rise(before, after)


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
    is_blocked: Flag
    number: Scalar
    products: Scalar
    done: Flag


class _Try(NamedTuple):
    x: Array
    product: Array
    length: Array
    number: Scalar
    is_good: Array
    is_cut: Array


def minimum(
    hessian: Quadratic, point: Array, gradient: Array, kinks: Penalty, free: Array, most: int
) -> tuple[Array, Array, Flag, Scalar]:
    """Return the step, the slope left, whether that is final, and the products made.

    If the solutions are exact it ends on the optimality conditions, however badly conditioned the
    columns are, unless it has used up its `most` guesses at the face.
    """
    xp, blocks, has_strength = namespace(point, gradient), hessian.blocks, kinks.strength > 0
    rounding = 1000 * float(np.finfo(point.dtype).eps) * kinks.strength
    per_weight = 1 / xp.where(has_strength, kinks.strength, 1)

    def slope_at(x: Array, gradient: Array) -> Array:
        slope = kinks.steepest_slope(x, gradient)
        return slope * (free & ((absolute(slope) > rounding) | ~kinks.is_kink(x)))

    def guess(last: _Guess) -> _Guess:
        is_inside = free & ~kinks.is_kink(last.x)
        pull = absolute(last.slope) * per_weight * ~(is_inside | last.held)
        face = is_inside | blocks.largest(pull, NEWCOMERS + blocks.size(is_inside))
        change, product, products = hessian.solve(face, -last.slope, last.products)
        box = kinks.box(last.x, last.slope)
        new, cannot_move = _within(box, last.x, last.slope, change, product, hessian)

        moves = blocks.spread(new.is_good, point)
        x = xp.where(moves, new.x, last.x)
        gradient = last.gradient + xp.where(moves, new.product, 0)
        slope, products = slope_at(x, gradient), products + new.number
        is_at_wall = xp.where(moves, kinks.is_kink(x), cannot_move)
        held = blocks.spread(new.is_cut, point) & (~face | is_at_wall)
        # At a face's minimum some pulled coordinate can move, unless the pull is rounding error.
        is_rounding = last.is_blocked & ~(has_strength & (absolute(new.product) > rounding)).any()
        is_exact = (new.number == 0) & (is_rounding | ~(~face & (slope != 0)).any())
        has_moved = new.is_good.any()
        done = is_exact | (has_moved & hessian.suffices(slope, products))
        return _Guess(x, gradient, slope, held, ~has_moved, last.number + 1, products, done)

    first = _Guess(
        x=point,
        gradient=gradient,
        slope=slope_at(point, gradient),
        held=xp.zeros(len(point), bool),
        is_blocked=np.False_,
        number=np.int32(0),
        products=np.int32(0),
        done=np.False_,
    )
    end = while_loop(lambda last: ~last.done & (last.number < most), guess, first)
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
        length = select(last.number < MOST_CUTS, xp.maximum(last.length, first), first)
        length = xp.where(last.is_good, last.length, length)
        each = blocks.spread(length, x)
        new = xp.where(reach <= each, wall, x + each * change)
        product = hessian.times(new - x)
        gained = -blocks.dot(slope + product / 2, new - x)
        needed = gain * xp.maximum(ENOUGH_GAIN * length, first * (2 - first))
        is_good = last.is_good | ((length > 0) & ((gained >= needed) | (length == first)))
        length = xp.where(is_good, length, CUT * length)
        return _Try(new, product, length, last.number + 1, is_good, last.is_cut)

    def goes_on(last: _Try) -> Flag:
        return (~last.is_good & (last.number < MOST_CUTS + (first > 0))).any()

    return while_loop(goes_on, shorter, whole), reach == 0
