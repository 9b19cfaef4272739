"""The loop that runs every solver: in Python on the host, and compiled wherever it is traced."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import lax

from jaxlogreg._common.arrays import Array, Flag, PyTree, Scalar, has_tracer, namespace, select
from jaxlogreg._engine.curvature.curvature import Curvature
from jaxlogreg._engine.curvature.ladder import InexactMemory
from jaxlogreg._engine.policy import Offer
from jaxlogreg._engine.solver import display
from jaxlogreg.errors import Status

HISTORY = 128  # Values that a compiled loop has room for.


class FirstOrder(Protocol):
    """The objective at a point. A solver may need more, such as a Hessian."""

    @property
    def value(self) -> Array: ...

    @property
    def gradient(self) -> Array: ...


Evaluate = Callable[[Array], FirstOrder]


RUNNING = Status.MAX_ITER  # What the status would be if the driver stopped now.


def is_retryable(status: Scalar) -> Flag:
    """Return whether a run failed in a way that a more careful one may mend."""
    return (status > RUNNING.value) & (status <= Status.STALLED.value)


class State(NamedTuple):
    """A solver between two evaluations.

    Attributes:
        point: The best point so far, with the objective's `value` and `gradient` there.
        trial: The point to evaluate next.
        n_iter: Steps accepted; one fewer until the start has been evaluated.
        rejected: Trials refused since the last accepted one.
        passes: Evaluations and products made so far.
        memory: Whatever else the solver keeps.
    """

    point: Array
    value: Array
    gradient: Array
    trial: Array
    n_iter: Scalar
    rejected: Scalar
    status: Scalar
    passes: Scalar
    memory: PyTree

    @classmethod
    def at(cls, point: Array, memory: PyTree) -> "State":
        xp = namespace(point)
        value, zero = xp.asarray(np.inf, point.dtype), xp.zeros_like(point)
        none = np.int32(0)
        return cls(point, value, zero, point, np.int32(-1), none, np.int32(RUNNING), none, memory)

    def accept(
        self, evaluation: FirstOrder, trial: Array, status: Scalar, memory: PyTree
    ) -> "State":
        """Return the state moved to the point just evaluated."""
        return State(
            point=self.trial,
            value=evaluation.value,
            gradient=evaluation.gradient,
            trial=trial,
            n_iter=self.n_iter + 1,
            rejected=np.int32(0),
            status=namespace(status).int32(status),
            passes=self.passes + 1,
            memory=memory,
        )


class Solver(Protocol):
    """A pytree whose numbers are leaves, so that changing one compiles nothing."""

    def init(self, point: Array) -> State: ...

    def update(self, state: State, evaluation: Any) -> State:
        """Return the next state, given the evaluation at `state.trial`."""


class Progress(NamedTuple):
    """What one solver hands to the next.

    Attributes:
        step: The last one proposed from `point`.
        passes: Over all the rows.
        offer: The last rung bought on the host, or None after Newton's method.
        memory: That rung, and what else a later run of inexact steps can go on from.
        curvature: What a transformed run ended with: a likeness of the Hessian near `point`.
        history: The objective at the start and after each step. If traced, it is padded with NaN.
    """

    point: Array
    value: Array
    step: Array
    n_iter: Scalar
    status: Scalar
    history: Array
    passes: Scalar
    offer: Offer | None = None
    memory: InexactMemory | None = None
    curvature: Curvature | None = None

    @classmethod
    def at(cls, point: Array, status: Scalar | int = RUNNING) -> "Progress":
        xp = namespace(point, status)
        history = xp.full(HISTORY if has_tracer(point, status) else 0, np.nan, point.dtype)
        value = xp.asarray(np.inf, point.dtype)
        none = xp.int32(0)
        return cls(point, value, xp.zeros_like(point), none, xp.int32(status), history, none)

    def begin(self, init: Callable[[Array], State]) -> State:
        """Return the solver's first state. It evaluates `point` again, which is not a step."""
        return init(self.point)._replace(
            n_iter=self.n_iter - 1, status=self.status, passes=self.passes
        )

    def after(self, state: State, history: Array) -> "Progress":
        """Return the progress once a solver that began here has reached `state`."""
        step = state.trial - state.point
        moved = Progress(
            state.point, state.value, step, state.n_iter, state.status, history, state.passes
        )
        return select(state.n_iter >= self.n_iter, moved, self._replace(status=state.status))

    def followed_by(self, part: "Progress") -> "Progress":
        """Return the progress on the host after a compiled part, which counted from 0."""
        history = np.append(self.history[: self.n_iter], part.history[: part.n_iter + 1])
        if np.isnan(part.history[0]):  # It made no evaluation that counts.
            return self._replace(point=part.point, status=part.status)
        return part._replace(
            n_iter=self.n_iter + part.n_iter, history=history, passes=self.passes + part.passes
        )


def iterate(
    solver: Solver,
    evaluate: Evaluate,
    state: State,
    history: Array,
    limit: Scalar | int,
    first: Scalar | int = 0,
) -> tuple[State, Array]:
    """Return the state and the history once the solver stops, or reaches step `limit`.

    A traced history begins at step `first`.
    """

    def step(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, history = carry
        state = solver.update(state, evaluate(state.trial))
        if has_tracer(history):
            return state, namespace(history).where(
                np.arange(HISTORY) == state.n_iter - first, state.value, history
            )
        display.show(state.n_iter, state.value)
        if not np.isfinite(state.value):
            return state, history
        return state, np.concatenate([history[: state.n_iter], [state.value]], dtype=float)

    carry = state, history
    if has_tracer(state.point, state.status, history):
        return lax.while_loop(lambda carry: goes_on(carry[0], limit), step, carry)
    while goes_on(carry[0], limit):
        carry = step(carry)
    return carry


def goes_on(state: State, limit: Scalar | int) -> Flag:
    return (state.status == RUNNING.value) & (state.n_iter < limit)
