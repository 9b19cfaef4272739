"""Steps on the top rung: the whole Hessian, formed afresh at every point. It is Newton's method."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg._common.arrays import (
    Array,
    Flag,
    Scalar,
    absolute,
    matmul,
    namespace,
    plus_diagonal,
    select,
    when,
)
from jaxlogreg._common.linalg import cholesky, cholesky_solve
from jaxlogreg._engine.curvature.blocks import Blocks
from jaxlogreg._engine.curvature.cholesky import Cholesky, factorize
from jaxlogreg._engine.objective.derivatives import SecondOrder
from jaxlogreg._engine.objective.design import largest_power
from jaxlogreg._engine.penalties.penalty import Penalty
from jaxlogreg._engine.solver import faces, proof
from jaxlogreg._engine.solver.loop import State
from jaxlogreg._engine.solver.newton import Step

EARLY_STEPS = 15  # Most fits have ended by then.
FAR = 1e-4  # A relative gap above which a step along a face is damped.
# What multiplies that damping after a step that had to be shortened, and after one that did not
# (Marquardt, 1963). A shortened step leaves no coefficient at its kink.
WARIER, BOLDER = 4, 0.3


class ExactMemory(NamedTuple):
    """What carries over from step to step.

    Attributes:
        movement: A bound on how far the last step moved any logit.
        decrease: Its relative decrease of the objective.
        caution: The share of the steepest slope that damps the next step along a face.
        factor: Its Hessian, unless the penalty has kinks. A compiled run hands that on.
    """

    movement: Array | float
    decrease: Array
    number: Array
    caution: Array
    factor: Cholesky | None = None


class Exact(NamedTuple):
    """Steps from a Hessian that comes with each evaluation.

    Attributes:
        tol: The relative objective gap to stop at.
        floor: Added to the objective wherever it serves as a scale. Under complete separation
            the objective tends to 0, and this is what makes the solver give up.
        kinks: A penalty on the point. Without one, `unpenalised` is not needed either.
        unpenalised: The coordinates that have no penalty of either kind.
        levelled: Takes out of a step what changes no probability, if steps may have that.
        by_own_curvature: Judge each coordinate's curvature by itself, however small beside the
            objective. That is sound only once separation has been ruled out.
    """

    tol: Scalar
    floor: Scalar
    kinks: Penalty | None = None
    unpenalised: Array | None = None
    levelled: Callable[[Array], Array] | None = None
    by_own_curvature: bool = False

    def start(self, point: Array) -> ExactMemory:
        xp, memory = namespace(point), ExactMemory(*np.array([np.inf, np.inf, 0, 1], point.dtype))
        if xp is np or self.kinks is not None:
            return memory
        nothing = xp.zeros((len(point), len(point)), point.dtype)
        return memory._replace(factor=Cholesky(nothing, point, memory.number))

    def step(self, state: State, evaluation: SecondOrder) -> Step:
        point, (value, gradient, hessian, fourth_moments) = state.trial, evaluation
        xp, size = namespace(gradient), absolute(value) + self.floor
        caution = state.memory.caution
        if self.kinks is None:
            factor = factorize(hessian, size * (not self.by_own_curvature))
            change = -factor.solve(gradient)
            is_solved: Flag = np.True_
        else:
            caution = select(state.rejected > 0, WARIER * caution, BOLDER * caution)
            change, is_solved, factor = self._along_faces(state, evaluation, size, caution)
        slope = xp.vdot(gradient, change) + faces.rise(self.kinks, point, point + change)
        decrease, number = -slope / size, state.memory.number + 1
        is_nothing: Flag = np.False_
        if self.kinks is not None:  # In a wide box, separated rows take the loss out of range.
            is_nothing = (size < proof.least_loss(size.dtype)) & (number > EARLY_STEPS)
        if xp is np and decrease > proof.SAFE_MOVEMENT:  # Such a step proves no optimum.
            memory = ExactMemory(np.inf, decrease, number, caution)
            return Step(change, proof.status(is_nothing, False), memory)
        movement = _movement(fourth_moments, change)
        if self.levelled is not None:
            # A shift of a row is safe however long. It ends the fit once it gains nothing.
            real = _movement(fourth_moments, self.levelled(change))
            movement = xp.minimum(movement, xp.maximum(real, proof.SAFE_MOVEMENT / 2))
        may_end = (movement < proof.SAFE_MOVEMENT) | proof.is_exhausted(decrease)
        unexamined: Flag = np.True_
        is_regular = when(may_end, factor.is_regular, unexamined)
        is_close = proof.is_close(self.tol, decrease, movement, state.memory.movement)
        # A flat direction with a slope is only a poor start; one without is the end.
        is_flat = ~is_regular & proof.is_exhausted(decrease)
        status = proof.status(is_nothing | (is_solved & is_regular & is_close), is_solved & is_flat)
        kept = None if state.memory.factor is None else factor
        return Step(change, status, ExactMemory(movement, decrease, number, caution, kept))

    def _along_faces(
        self, state: State, evaluation: SecondOrder, size: Array, caution: Array
    ) -> tuple[Array, Flag, Cholesky]:
        """Return the step, whether it is the model's minimum, and the unpenalised block's factor.

        The Hessian may be singular. Only that block has to be regular for an optimum to exist.
        """
        assert self.kinks is not None
        assert self.unpenalised is not None
        point, kinks, (_, gradient, hessian, _) = state.trial, self.kinks, evaluation
        xp, eps = namespace(gradient), float(np.finfo(point.dtype).eps)
        whole, is_penalised = factorize(hessian, size), ~self.unpenalised
        square, slope = whole.unit**2, kinks.steepest_slope(point, gradient)
        # Far off, a long run in a flat direction would cost many factorisations.
        is_far = xp.vdot(slope, slope / square) > FAR * size
        far_damping = is_far * absolute(slope).max() * caution
        # Later, damping only keeps rounding error from wandering. But while late steps still gain,
        # a direction that looks flat is merely dwarfed by an outlier.
        may_wander = (state.memory.number < EARLY_STEPS) | proof.is_exhausted(state.memory.decrease)
        # Unpenalised coordinates get none of it, since it would hide their run to infinity.
        damping = 2 * whole.damping * square + is_penalised * (
            eps**0.7 * may_wander * square + far_damping
        )
        model = _Matrix(plus_diagonal(hessian, damping.astype(point.dtype)), square)
        free, most = xp.ones(len(point), bool), 100 + 2 * len(point)
        change, _, is_solved, _ = faces.minimum(model, point, gradient, kinks, free, most)
        may_run = self.unpenalised & ~kinks.is_kink(kinks.allowed(point + change, point))
        block = factorize(model.block(may_run, hessian), size)
        return change, is_solved & ~is_far, block


class _Matrix(NamedTuple):
    """A Hessian that is solved exactly on any face. `filler` is a diagonal of the right size."""

    matrix: Array
    filler: Array
    blocks: Blocks = Blocks()

    def times(self, vector: Array) -> Array:
        return matmul(self.matrix, vector)

    def block(self, face: Array, matrix: Array) -> Array:
        """Return a matrix's block on a face. Under a trace it is filled out to its whole size."""
        xp = namespace(matrix, face)
        if xp is np and face.any():
            return matrix[face].compress(face, axis=1)
        return xp.where(face & face[:, None], matrix, xp.diag(self.filler))

    def solve(self, face: Array, right: Array, products: Scalar) -> tuple[Array, Array, Scalar]:
        lower = cholesky(self.block(face, self.matrix))
        if len(lower) == len(face):
            x = cholesky_solve(lower, right * face)
        else:
            x = np.zeros_like(right)
            x[face] = cholesky_solve(lower, right[face])
        return x, self.times(x), products

    def suffices(self, slope: Array, products: Scalar) -> Flag:
        return ~namespace(slope).isfinite(slope[0])


def _movement(fourth_moments: Array, step: Array) -> Array:
    """Return a bound on how far a step moves the logit of any row that has curvature."""
    xp = namespace(fourth_moments, step)
    is_known = (fourth_moments < largest_power(fourth_moments.dtype)) | (step == 0)
    return select(
        is_known.all(), xp.vdot(fourth_moments**0.25, absolute(step)), step.dtype.type(np.inf)
    )
