"""Set up the caller's own optimizer: its coordinates, its start, and when it may stop."""

from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxlogreg._arrays import Array, has_tracer, matmul, namespace
from jaxlogreg._data.table import Table
from jaxlogreg._fitting.problem import Problem
from jaxlogreg._objective.basis import Basis
from jaxlogreg._objective.evaluation import Rows
from jaxlogreg._objective.objective import Objective
from jaxlogreg._solvers.curvature import Curvature
from jaxlogreg._solvers.first_order import Ascent, Goal, GradientAscent, OptaxSolver
from jaxlogreg._solvers.state import Solver, State
from jaxlogreg._status import Status

DEFAULT_STEPS = 10_000
DEFAULT_PASSES = 100  # For minibatches, where an iteration is a pass over the rows.


class Plan(NamedTuple):
    """The arguments of a driver."""

    solver: Solver
    objective: Objective
    source: Any
    start: Array
    limit: int


def plan(
    problem: Problem,
    rows: Rows,
    objective: Objective,
    source: Any,
    optimum: State,
    curvature: Curvature,
) -> Plan:
    """Return how to run `problem.solver`.

    Args:
        problem: The call of `fit`.
        rows: All the rows or, if `source` is given, a sample of them.
        objective: The objective in the coordinates of `optimum` and `curvature`.
        source: Serves the rows in any coordinates. If None, they are copied into a `Table`.
        optimum: Where Newton's method ended. It decides when the optimizer has converged, so
            that the word means the same for every solver, and has no effect on the steps.
        curvature: The Hessian there.
    """
    choice, basis, reference = problem.solver, objective.basis, objective
    assert not isinstance(choice, str)
    raw = isinstance(choice, GradientAscent) or choice.raw
    objective = objective._replace(basis=basis.raw() if raw else _whitened(objective, rows))
    goal = _goal(reference, objective, optimum, curvature, problem.tol)
    if not has_tracer(objective, goal):
        objective, goal = jax.device_get((objective, goal))
    start = problem.start(objective, rows)
    objective = objective._replace(gauge=None)  # The optimizer sees the plain objective.
    start = 0 * start if raw and problem.init is None else start
    estimate = jax.tree_util.Partial(_unavailable)
    if source is None:
        source = Table(_designed(objective.basis, rows))
        estimate = jax.tree_util.Partial(Table.estimate, source, objective)

    solver: Solver
    if isinstance(choice, GradientAscent):
        rate = namespace(choice.learning_rate).asarray(choice.learning_rate, start.dtype)
        solver, limit = Ascent(rate, goal), DEFAULT_STEPS
    else:
        n = len(rows.y)
        solver = OptaxSolver(
            estimate=estimate,
            factor=jnp.asarray(1 if raw else 1 / rows.weight.sum(), start.dtype),
            key=jax.random.key(choice.seed),
            goal=goal,
            optimizer=choice.optimizer,
            batch_size=choice.batch_size and min(choice.batch_size, n),
            n_rows=n,
        )
        limit = DEFAULT_PASSES if choice.batch_size else DEFAULT_STEPS
    return Plan(
        solver, objective, source, start, limit if problem.max_iter is None else problem.max_iter
    )


def _unavailable(point: Array, index: Array | None) -> NoReturn:
    raise ValueError(
        "Minibatches and optax's line searches need X as one array in host memory. For these data, "
        "use solver='auto', 'lbfgs', or an optimizer without them."
    )


@jax.jit
def _designed(basis: Basis, rows: Rows) -> Rows:
    return rows._replace(X=basis.columns(rows.X.astype(basis.scale.dtype)))


@jax.jit
def _whitened(objective: Objective, rows: Rows) -> Basis:
    """Return coordinates in which the mean objective has curvature at most 1 in any direction."""
    basis, p = objective.basis, len(objective.l2)
    identity = jnp.eye(p, dtype=basis.scale.dtype)
    mix = identity if basis.mix is None else basis.mix
    Z, ridge = (
        basis.with_constant(_designed(basis, rows).X),
        objective.l2 * basis.scale * basis.scale,
    )
    gram = matmul(Z.T * rows.weight, Z) + matmul(mix.T * ridge, mix)
    gram = jnp.where(basis.free & basis.free[:, None], gram / rows.weight.sum(), identity)
    lower = jnp.linalg.cholesky(gram * (1 + 100 * np.finfo(gram.dtype).eps * identity))
    mixes = mix, identity if basis.row_mix is None else basis.row_mix
    mix, row_mix = (solve_triangular(lower, each.T, lower=True).T for each in mixes)
    return basis._replace(mix=mix, row_mix=row_mix)


@jax.jit
def _goal(
    theirs: Objective, ours: Objective, optimum: State, curvature: Curvature, tol: Array
) -> Goal:
    identity = jnp.eye(len(optimum.point), dtype=optimum.point.dtype)
    chain_rule = jax.vmap(lambda point: ours.from_raw(*theirs.to_raw(point)))(identity)
    chain_rule = jnp.where(theirs.free[:, None], chain_rule / curvature.unit[:, None], 0)
    metric, size = solve_triangular(curvature.lower, chain_rule, lower=True), jnp.abs(optimum.value)
    gap = jnp.where(optimum.status == Status.CONVERGED, tol * size, -1)
    return Goal(metric, gap, optimum.value + (2 * tol + 1e-4) * size)
