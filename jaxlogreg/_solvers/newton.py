"""Newton's method, with the stopping test that proves a finite optimum."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlogreg._objective.objective import Evaluation
from jaxlogreg._precision import Array, namespace
from jaxlogreg._solvers import line_search
from jaxlogreg._solvers.curvature import Curvature, factorize
from jaxlogreg._solvers.state import RUNNING, State
from jaxlogreg._status import Status


def allowed_movement(tol: Array) -> Array:
    """Return how far the last step may move a logit. It is always well short of 1."""
    return jnp.minimum(jnp.sqrt(jnp.sqrt(tol)), 0.05)


class Memory(NamedTuple):
    """The last Hessian, and a bound on how far its step moves any logit."""

    curvature: Curvature
    movement: Array


class Newton(NamedTuple):
    """Damped Newton steps.

    A small gradient proves nothing, since separated data have one too. A Newton step that moves
    no logit by as much as 1 proves that a finite optimum exists, and a step that moves none by
    more than m leaves a relative objective gap of about m^4.

    Attributes:
        tol: The relative objective gap to stop at.
        floor: Added to the objective wherever it serves as a scale. Under complete separation
            the objective tends to 0, and this is what makes the solver give up.
    """

    tol: Array
    floor: Array

    @property
    def order(self) -> int:
        return 2

    def init(self, point: Array) -> State:
        xp = namespace(point)
        ones = xp.ones_like(point)
        unknown = Curvature(xp.diag(ones), ones, np.False_, ones)
        return State.at(point, Memory(unknown, xp.asarray(np.inf, point.dtype)))

    def update(self, state: State, evaluation: Evaluation) -> State:
        value, gradient, hessian, reach = evaluation
        size, eps = jnp.abs(value) + self.floor, jnp.finfo(value.dtype).eps
        curvature = factorize(hessian, reach, size)
        step = -curvature.solve(gradient)
        movement = curvature.movement(step)

        exhausted = -jnp.sum(gradient * step) <= 100 * eps * size
        # Steps shrink quadratically until they are nothing but rounding error.
        at_rounding = exhausted & (movement > state.memory.movement / 2) & (movement < 0.05)
        close = (movement <= allowed_movement(self.tol)) | at_rounding
        status = jnp.where(
            curvature.regular,
            jnp.where(close, Status.CONVERGED, RUNNING),
            # A flat direction with a slope is only a poor start; one without is the end.
            jnp.where(exhausted, Status.SINGULAR, RUNNING),
        )
        trial = line_search.capped(state.trial, step)
        accepted = state.accept(evaluation, trial, status, Memory(curvature, movement))
        return line_search.settle(state, evaluation, accepted)
