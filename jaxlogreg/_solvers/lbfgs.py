"""Limited-memory BFGS, started from an approximate Hessian."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxlogreg._objective.objective import Evaluation
from jaxlogreg._precision import Array, namespace
from jaxlogreg._solvers import line_search
from jaxlogreg._solvers.curvature import Curvature
from jaxlogreg._solvers.newton import allowed_movement
from jaxlogreg._solvers.state import RUNNING, State, select
from jaxlogreg._status import Status

PAIRS = 12


class Pairs(NamedTuple):
    """The last steps s and changes of gradient g, oldest first, with 1 / (s . g); 0 if unused."""

    s: Array
    g: Array
    rho: Array


class LBFGS(NamedTuple):
    """The two-loop recursion (Nocedal and Wright, Numerical Optimization, algorithm 7.4).

    It stops when its estimate of the relative objective gap is below `tol`, and Newton's test
    passes with the preconditioner as the Hessian. The caller must check that it still is one.
    """

    tol: Array
    preconditioner: Curvature

    @property
    def order(self) -> int:
        return 1

    def init(self, point: Array) -> State:
        zeros = namespace(point).zeros((PAIRS, len(point)), point.dtype)
        return State.at(point, Pairs(zeros, zeros, zeros[:, 0]))

    def update(self, state: State, evaluation: Evaluation) -> State:
        s, g = state.trial - state.point, evaluation.gradient - state.gradient
        newest = Pairs(s, g, 1 / jnp.sum(s * g))
        shifted = Pairs(
            *(
                jnp.concatenate([old[1:], new[None]])
                for old, new in zip(state.memory, newest, strict=True)
            )
        )
        pairs = select((newest.rho > 0) & jnp.isfinite(newest.rho), shifted, state.memory)
        step = -self._solve(pairs, evaluation.gradient)
        gap = -jnp.sum(evaluation.gradient * step) / 2
        movement = self.preconditioner.movement(self.preconditioner.solve(evaluation.gradient))
        close = (gap <= self.tol * jnp.abs(evaluation.value)) & (
            movement <= allowed_movement(self.tol)
        )
        status = jnp.where(close, Status.CONVERGED, RUNNING)
        accepted = state.accept(evaluation, line_search.capped(state.trial, step), status, pairs)
        return line_search.settle(state, evaluation, accepted)

    def _solve(self, pairs: Pairs, gradient: Array) -> Array:
        def remove(vector: Array, pair: Pairs) -> tuple[Array, Array]:
            alpha = pair.rho * jnp.sum(pair.s * vector)
            return vector - alpha * pair.g, alpha

        def restore(vector: Array, item: tuple[Pairs, Array]) -> tuple[Array, None]:
            pair, alpha = item
            return vector + (alpha - pair.rho * jnp.sum(pair.g * vector)) * pair.s, None

        vector, alphas = lax.scan(remove, gradient, pairs, reverse=True)
        ratio = pairs.rho[-1] * jnp.sum(pairs.g[-1] * self.preconditioner.solve(pairs.g[-1]))
        vector = self.preconditioner.solve(vector) / jnp.where(ratio > 0, ratio, 1)
        return lax.scan(restore, vector, (pairs, alphas))[0]
