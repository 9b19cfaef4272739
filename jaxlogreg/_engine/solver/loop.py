"""The loop that runs every solver: in Python on the host, and compiled wherever it is traced."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxlogreg._arrays import Array, has_tracer, namespace, select
from jaxlogreg._engine.solver import display
from jaxlogreg._engine.solver.state import RUNNING, Solver, State

HISTORY = 128  # Values that a compiled loop has room for.

Evaluate = Callable[[Array], Any]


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
    n_iter: Array
    status: Array
    history: Array
    passes: Array
    offer: Any = None
    memory: Any = None
    curvature: Any = None

    @classmethod
    def at(cls, point: Array, status: Array = RUNNING) -> "Progress":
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
    solver: Solver, evaluate: Evaluate, state: State, history: Array, limit: Array, first: Array = 0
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


def goes_on(state: State, limit: Array) -> Array:
    return (state.status == RUNNING.value) & (state.n_iter < limit)
