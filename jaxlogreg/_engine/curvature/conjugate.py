"""Preconditioned conjugate gradients, which need only the Hessian's products with vectors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg._arrays import Array, namespace, while_loop
from jaxlogreg._engine.curvature.blocks import Blocks
from jaxlogreg._engine.curvature.curvature import Curvature

MOST_PRODUCTS = 5000  # Enough for 10 digits at a condition number of 200,000.


MOST_ROUNDS = 8  # Of refinement.
MOST_ERROR = 1e-3  # Of a refined solution's size, as its last correction shows it.


class Solved(NamedTuple):
    """An approximate solution of H x = right.

    Attributes:
        residual: right - H x, on the coordinates that are held too.
        energy: residual' M^-1 residual, for the preconditioner M, in each block.
        done: Whether it is as close as was asked, or has met a direction of negative curvature.
    """

    x: Array
    residual: Array
    energy: Array
    direction: Array
    products: Array
    done: Array


class _Refined(NamedTuple):
    """A solution, its true residual, and the last correction's share of its energy."""

    x: Array
    residual: Array
    change: Array
    goes_on: Array
    count: Array


class ConjugateGradients(NamedTuple):
    """The Hessian on the `active` coordinates, known by its products. The others stay 0.

    Attributes:
        active: None if all are.
    """

    times: Callable[[Array], Array]
    preconditioner: Curvature
    active: Array
    blocks: Blocks = Blocks()

    def precondition(self, residual: Array) -> Array:
        if self.active is None:
            return self.preconditioner.solve(residual)
        return self.active * self.preconditioner.solve(self.active * residual)

    def approach(self, right: Array, goal: Array, most: Array, direction: Array = None) -> Solved:
        """Return the first x whose residual has at most the energy `goal`, or that after `most`.

        `direction` is `right` preconditioned, if that is at hand.
        """
        xp, blocks = namespace(right), self.blocks

        def step(last: Solved) -> Solved:
            product = self.times(last.direction)
            curvature = blocks.dot(last.direction, product)
            # Without curvature the model has no minimum; the first direction at least descends.
            is_first = (last.products == 0).astype(right.dtype)
            length = blocks.spread(
                xp.where(curvature > 0, last.energy / curvature, is_first), right
            )
            product *= -length
            product += last.residual
            preconditioned = self.precondition(product)
            energy = blocks.dot(product, preconditioned)
            ratio = xp.where(last.energy > 0, energy / last.energy, 0)
            preconditioned += blocks.spread(ratio, right) * last.direction
            done = ~(curvature.sum() > 0) | ~(energy.sum() > goal)
            x = last.x + length * last.direction
            return Solved(x, product, energy, preconditioned, last.products + 1, done)

        direction = self.precondition(right) if direction is None else direction
        energy = blocks.dot(right, direction)
        is_solved = ~(energy.sum() > 0)
        first = Solved(xp.zeros_like(right), right, energy, direction, np.int32(0), is_solved)
        return while_loop(lambda last: ~last.done & (last.products < most), step, first)

    def solve(self, vector: Array) -> Array:
        """Return H^-1 vector, or NaN if that cannot be had to `MOST_ERROR`.

        Rounding parts the residual that the steps keep from the true one. So the true one is solved
        for again, until the corrections no longer shrink (Wilkinson, 1963).
        """
        xp, limits = namespace(vector), np.finfo(vector.dtype)
        size = abs(vector).max() + limits.tiny  # Keeps the squares within range.
        right, enough = vector / size, float(limits.eps) ** 1.25

        def refine(last: _Refined) -> _Refined:
            direction = self.precondition(last.residual)
            goal = xp.where(last.count == 0, enough, 1e-3) * xp.vdot(last.residual, direction)
            solved = self.approach(last.residual, goal, MOST_PRODUCTS, direction)
            x = last.x + solved.x
            change = abs(xp.vdot(solved.x, last.residual)) / (abs(xp.vdot(x, right)) + limits.tiny)
            change = xp.where(solved.products < MOST_PRODUCTS, change, np.nan)
            goes_on = (enough < change) & (change < last.change / 2) & (last.count < MOST_ROUNDS)
            # With another factor each time the product is rounded anew, and so shows its noise.
            factor = 1 + (last.count + 1).astype(x.dtype) / 11
            residual = right - self.times(factor * x) / factor
            return _Refined(x, residual, change, goes_on, last.count + 1)

        first = _Refined(0 * right, right, right.dtype.type(np.inf), np.True_, np.int32(0))
        end = while_loop(lambda last: last.goes_on, refine, first)
        return end.x * xp.where(end.change <= MOST_ERROR**2, size, np.nan)
