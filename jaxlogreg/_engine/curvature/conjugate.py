"""Preconditioned conjugate gradients, which need only the Hessian's products with vectors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg._common.arrays import Array, Flag, Scalar, namespace, while_loop
from jaxlogreg._engine.curvature.blocks import Blocks
from jaxlogreg._engine.curvature.curvature import Curvature

MOST_PRODUCTS = 5000  # Enough for 10 digits at a condition number of 200,000.


def precondition(curvature: Curvature, active: Array | None, residual: Array) -> Array:
    if active is None:
        return curvature.solve(residual)
    return active * curvature.solve(active * residual)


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
    products: Scalar
    done: Flag


class ConjugateGradients(NamedTuple):
    """The Hessian on the `active` coordinates, known by its products. The others stay 0.

    Attributes:
        active: None if all are.
    """

    times: Callable[[Array], Array]
    preconditioner: Curvature
    active: Array | None
    blocks: Blocks = Blocks()

    def precondition(self, residual: Array) -> Array:
        return precondition(self.preconditioner, self.active, residual)

    def approach(
        self, right: Array, goal: Array, most: Scalar | int, direction: Array | None = None
    ) -> Solved:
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
