"""The one loop: evaluate, step to the minimum of a quadratic model, and stop on a proof.

How the model is minimised depends on the curvature that has been bought. On the top rung the
Hessian is formed at every step, and below it conjugate gradients multiply by it. Backtracking is
written as a change of state, so that it needs no loop of its own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxlogreg._common.arrays import Array, PyTree, Scalar, absolute, namespace, select, when
from jaxlogreg._engine.penalties.penalty import Penalty
from jaxlogreg._engine.solver import faces
from jaxlogreg._engine.solver.loop import FirstOrder, State
from jaxlogreg.errors import Status

MOST_REJECTIONS = 60  # Each at least halves the step, which is by then below rounding.
ROOM = 8  # A step may be this long, plus twice the point's length.


class Step(NamedTuple):
    """A change of the point, which is the last if the status is CONVERGED.

    Attributes:
        products: Those of the Hessian with a vector that it took, each a pass over the rows.
    """

    change: Array
    status: Scalar
    memory: PyTree
    products: Scalar | int = 0


class Steps(Protocol):
    """A way to minimise the quadratic model."""

    @property
    def kinks(self) -> Penalty | None:
        """A penalty on the point, which the gradients leave out."""

    def start(self, point: Array) -> PyTree:
        """Return the first memory."""

    def step(self, state: State, evaluation: Any) -> Step:
        """Return the step from `state.trial`, where the evaluation was made."""


class Newton(NamedTuple):
    """Damped Newton steps."""

    steps: Steps

    def init(self, point: Array) -> State:
        return State.at(point, self.steps.start(point))

    def update(self, state: State, evaluation: FirstOrder) -> State:
        rise = faces.rise(self.steps.kinks, state.point, state.trial)
        return _settled(state, evaluation, lambda: self._onward(state, evaluation), rise)

    def _onward(self, state: State, evaluation: FirstOrder) -> State:
        point, step = state.trial, self.steps.step(state, evaluation)
        change = _capped(point, step.change)
        kinks = self.steps.kinks
        trial = point + change if kinks is None else kinks.allowed(point + change, point)
        moved = state.accept(evaluation, trial, step.status, step.memory)
        moved = moved._replace(passes=moved.passes + step.products)
        # The last step is taken on trust, which saves an evaluation.
        slope = namespace(point).vdot(evaluation.gradient, change)
        gain = (slope + faces.rise(kinks, point, trial)) / 2
        is_last = step.status == Status.CONVERGED.value
        point, value = select(is_last, (moved.trial, moved.value + gain), (point, moved.value))
        return moved._replace(point=point, value=value)


def _settled(
    state: State, evaluation: FirstOrder, onward: Callable[[], State], penalty_rise: Array | int
) -> State:
    """Return the state `onward()` if the trial lowered the objective, or else a shorter trial.

    `penalty_rise` is the change in any penalty with kinks, which the gradients leave out.
    """
    xp, step = namespace(evaluation.value), state.trial - state.point
    slope = xp.vdot(state.gradient, step) + penalty_rise
    slope_after = xp.vdot(evaluation.gradient, step) + penalty_rise
    rise, starting = evaluation.value - state.value, state.value == np.inf
    # Near the optimum the rise is rounding noise, so the slopes judge (Hager and Zhang, 2005).
    noisy = absolute(rise) <= float(np.finfo(step.dtype).eps) ** 0.6 * absolute(state.value)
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


def _capped(point: Array, step: Array) -> Array:
    """Return a step of bounded length. Where the loss is nearly linear, it is astronomical."""
    length = absolute(step).max()
    if isinstance(step, np.ndarray) and length <= ROOM:
        return step
    room = ROOM + 2 * absolute(point).max()
    return step * select(length > room, room / length, 1.0)
