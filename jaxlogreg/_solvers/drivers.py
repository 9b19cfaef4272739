"""The two loops that run every solver: a compiled one, and one in Python."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlogreg._arrays import QUICK_COMPILE, Array
from jaxlogreg._objective.evaluation import Evaluation
from jaxlogreg._objective.objective import Objective
from jaxlogreg._solvers.state import RUNNING, Solver, State

# A compiled loop ignores Ctrl-C, so it comes back after this many steps, sooner if they are long.
SLICE = 128
_REPORTED = "point", "value", "n_iter", "status"

Report = Callable[[State], None]


class Run(NamedTuple):
    """A solver's state, and the objective at its start and after each step."""

    state: State
    history: Array


def advance(solver: Solver, objective: Objective, state: State, total: Evaluation) -> State:
    """Return the next state, given the sum over rows at `state.trial`."""
    return solver.update(state, objective.complete(state.trial, total))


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


_slice = jax.jit(compiled_loop, compiler_options=QUICK_COMPILE)


def python_loop(
    solver: Solver,
    objective: Objective,
    source: Any,
    start: Array,
    limit: int,
    report: Report,
    known: Evaluation | None = None,
) -> Run:
    """Run until step `limit`, compiling only the passes. The total at `start` may be `known`."""
    state = solver.init(start)
    history: list[float] = []
    while _goes_on(state, limit):
        total, known = known or source.total(objective, state.trial, solver.order), None
        state = advance(solver, objective, state, total)
        if state.n_iter == len(history):
            history.append(state.value)
        report(state)
    return Run(state, np.array(history))


def sliced_loop(
    solver: Solver, objective: Objective, source: Any, start: Array, limit: int, report: Report
) -> Run:
    """Run `compiled_loop` until step `limit`, a slice at a time. It suits many short steps."""
    state = solver.init(start)
    history: list[float] = []
    work = jax.tree.leaves(source)[0].size * len(start) ** (solver.order - 1)
    steps = min(10**8 // (work + 1) + 1, SLICE - 1)
    while _goes_on(state, limit):
        before = int(state.n_iter)
        state, values = _slice(solver, objective, source, state, min(limit, before + 1 + steps))
        state = state._replace(**{name: np.asarray(getattr(state, name)) for name in _REPORTED})
        history.extend(np.asarray(values)[: state.n_iter - before])
        report(state)
    return Run(state, np.array(history))


def _goes_on(state: State, limit: Array) -> Array:
    return (state.status == RUNNING.value) & (state.n_iter < limit)
