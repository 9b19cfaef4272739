"""Backtracking, written as a change of state so that it needs no loop of its own."""

import jax.numpy as jnp

from jaxlogreg._objective.objective import Evaluation
from jaxlogreg._precision import Array
from jaxlogreg._solvers.state import State, select
from jaxlogreg._status import Status

MOST_REJECTIONS = 60  # Each at least halves the step, which is by then below rounding.


def capped(point: Array, step: Array) -> Array:
    """Return the trial point. Where the loss is nearly linear, an uncapped step is astronomical."""
    room = 8 + 2 * jnp.abs(point).max()
    return point + step * jnp.minimum(1, room / jnp.abs(step).max())


def settle(state: State, evaluation: Evaluation, accepted: State) -> State:
    """Return `accepted` if the trial lowered the objective, and otherwise a shorter trial."""
    step = state.trial - state.point
    slope, slope_after = jnp.sum(state.gradient * step), jnp.sum(evaluation.gradient * step)
    rise = evaluation.value - state.value
    # Near the optimum the rise is rounding noise, so the slopes judge (Hager and Zhang, 2005).
    noise = jnp.finfo(step.dtype).eps ** 0.6 * jnp.abs(state.value)
    good = jnp.where(jnp.abs(rise) > noise, rise <= 1e-4 * slope, slope_after <= -0.8 * slope)
    finite = jnp.isfinite(evaluation.value + slope_after)

    # A converged solver trusts its quadratic model for one last step, which costs no evaluation.
    last = accepted._replace(
        point=accepted.trial,
        value=accepted.value + jnp.sum(accepted.gradient * (accepted.trial - accepted.point)) / 2,
    )
    accepted = select(accepted.status == Status.CONVERGED, last, accepted)

    parabola_minimum = jnp.where(finite & (rise > slope), slope / (2 * (slope - rise)), 0)
    stalled = (state.rejected >= MOST_REJECTIONS) | (state.n_iter < 0)
    shorter = state._replace(
        trial=state.point + jnp.clip(parabola_minimum, 0.1, 0.5) * step,
        rejected=state.rejected + 1,
        status=jnp.where(stalled, jnp.int32(Status.STALLED), state.status),
    )
    return select(finite & (good | (state.n_iter < 0)), accepted, shorter)
