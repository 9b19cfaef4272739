"""Backtracking, written as a change of state so that it needs no loop of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxlogreg._arrays import Array, namespace, select, when
from jaxlogreg._engine.solver.state import State
from jaxlogreg._status import Status

MOST_REJECTIONS = 60  # Each at least halves the step, which is by then below rounding.
ROOM = 8  # A step may be this long, plus twice the point's length.


def settle(state: State, evaluation: Any, onward: Callable[[], State], l1_rise: Array) -> State:
    """Return the state `onward()` if the trial lowered the objective, or else a shorter trial.

    `l1_rise` is the change in any L1 term, which the gradients leave out.
    """
    xp, step = namespace(evaluation.value), state.trial - state.point
    slope = xp.vdot(state.gradient, step) + l1_rise
    slope_after = xp.vdot(evaluation.gradient, step) + l1_rise
    rise, starting = evaluation.value - state.value, state.value == np.inf
    # Near the optimum the rise is rounding noise, so the slopes judge (Hager and Zhang, 2005).
    noisy = abs(rise) <= float(np.finfo(step.dtype).eps) ** 0.6 * abs(state.value)
    good = starting | select(noisy, slope_after <= -0.8 * slope, rise <= 1e-4 * slope)
    finite = xp.isfinite(evaluation.value + slope_after)
    accepted = finite & good
    if xp is np and accepted:
        return onward()
    parabola_minimum = xp.where(finite & (rise > slope), slope / (2 * (slope - rise)), 0)
    stalled = starting | (state.rejected >= MOST_REJECTIONS)
    shorter = state._replace(
        trial=state.point + parabola_minimum.clip(0.1, 0.5) * step,
        rejected=state.rejected + 1,
        status=select(stalled, np.int32(Status.STALLED), state.status),
        passes=state.passes + 1,
    )
    return when(accepted, onward, shorter)


def capped(point: Array, step: Array) -> Array:
    """Return a step of bounded length. Where the loss is nearly linear, it is astronomical."""
    length = abs(step).max()
    if isinstance(step, np.ndarray) and length <= ROOM:
        return step
    room = ROOM + 2 * abs(point).max()
    return step * select(length > room, room / length, 1.0)
