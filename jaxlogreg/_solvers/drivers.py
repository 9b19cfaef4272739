"""The two loops that run every solver: a compiled one, and one in Python."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlogreg._objective.objective import Evaluation, Objective
from jaxlogreg._precision import Array
from jaxlogreg._solvers.state import RUNNING, Solver, State

# A compiled loop ignores Ctrl-C, so it comes back after this many steps, or sooner if they are long.
SLICE = 128


class Run(NamedTuple):
    """A solver's state, and the objective at its start and after each step."""

    state: State
    history: Array


@jax.jit
def advance(solver: Solver, objective: Objective, state: State, total: Evaluation) -> State:
    """Return the next state, given the sum over rows at `state.trial`."""
    return solver.update(state, objective.complete(state.trial, total))


@jax.jit
def compiled_loop(
    solver: Solver, objective: Objective, source: Any, state: State, limit: Array
) -> Run:
    """Run until step `limit`. The history holds the first `SLICE` new values, then NaN."""

    def step(run: Run) -> Run:
        total = source.total(objective, run.state.trial, solver.order)
        new = advance(solver, objective, run.state, total)
        latest = jnp.arange(SLICE) == new.n_iter - state.n_iter - 1
        return Run(new, jnp.where(latest, new.value, run.history))

    empty = jnp.full(SLICE, jnp.nan, state.value.dtype)
    return lax.while_loop(lambda run: _goes_on(run.state, limit), step, Run(state, empty))


def python_loop(
    solver: Solver,
    objective: Objective,
    source: Any,
    start: Array,
    limit: int,
    report: Callable[[State], None],
) -> Run:
    """Run until step `limit`, through `compiled_loop` if the source can be traced."""
    state, history = solver.init(start), []
    traceable = source.traceable()
    while _goes_on(state, limit):
        before = int(state.n_iter)
        if traceable is None:
            total = source.total(objective, state.trial, solver.order)
            state = jax.device_get(advance(solver, objective, state, total))
            values = [state.value]
        else:
            steps = np.clip(2e8 // (source.size * len(start) ** (solver.order - 1) + 1), 1, SLICE)
            stop = np.int32(min(limit, before + steps))
            state, values = jax.device_get(compiled_loop(solver, objective, traceable, state, stop))
        history.extend(values[: state.n_iter - before])
        report(state)
    return Run(state, np.array(history))


def _goes_on(state: State, limit: Array) -> Array:
    return (state.status == RUNNING) & (state.n_iter < limit)
