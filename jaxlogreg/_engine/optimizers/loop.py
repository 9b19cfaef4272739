"""The loop that runs the caller's own optimizer: in Python, or compiled wherever it is traced."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from jaxlogreg._common.arrays import Array, Flag, PyTree, Scalar, has_tracer, namespace
from jaxlogreg._common.control import while_loop
from jaxlogreg._engine.objective.derivatives import Derivatives
from jaxlogreg._engine.solver import display
from jaxlogreg._engine.solver.task import HISTORY, RUNNING

Evaluate = Callable[[Array], Derivatives]


class State(NamedTuple):
    """A solver between two evaluations.

    Attributes:
        point: The best point so far, with the objective's `value` and `gradient` there.
        trial: The point to evaluate next.
        n_iter: Steps accepted; one fewer until the start has been evaluated.
        passes: Evaluations made so far.
        memory: Whatever else the solver keeps.
    """

    point: Array
    value: Array
    gradient: Array
    trial: Array
    n_iter: Scalar
    status: Scalar
    passes: Scalar
    memory: PyTree

    @classmethod
    def at(cls, point: Array, memory: PyTree) -> "State":
        xp = namespace(point)
        value, zero = xp.asarray(np.inf, point.dtype), xp.zeros_like(point)
        return cls(point, value, zero, point, np.int32(-1), np.int32(RUNNING), np.int32(0), memory)

    def accept(
        self, evaluation: Derivatives, trial: Array, status: Scalar, memory: PyTree
    ) -> "State":
        """Return the state moved to the point just evaluated."""
        return State(
            point=self.trial,
            value=evaluation.value,
            gradient=evaluation.gradient,
            trial=trial,
            n_iter=self.n_iter + 1,
            status=namespace(status).int32(status),
            passes=self.passes + 1,
            memory=memory,
        )


class Solver(Protocol):
    """A pytree whose numbers are leaves, so that changing one compiles nothing."""

    def init(self, point: Array) -> State: ...

    def update(self, state: State, evaluation: Derivatives) -> State:
        """Return the next state, given the evaluation at `state.trial`."""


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

    return while_loop(lambda carry: goes_on(carry[0], limit), step, (state, history))


def goes_on(state: State, limit: Scalar | int) -> Flag:
    return (state.status == RUNNING.value) & (state.n_iter < limit)
