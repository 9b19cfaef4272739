"""Where a fit starts."""

import jax
import jax.numpy as jnp

from jaxlogreg._common.arrays import Array, absolute, namespace, select
from jaxlogreg._common.linalg import cholesky, cholesky_solve
from jaxlogreg._engine.curvature.rungs import gauged
from jaxlogreg._engine.likelihoods.multinomial import mean_over
from jaxlogreg._engine.objective.objective import Objective
from jaxlogreg._engine.policy import SAMPLE_TOL
from jaxlogreg._engine.problem import Problem, Task
from jaxlogreg._engine.sources.source import Source

WILD = 3  # A start whose objective is this many times that of no start at all is dropped.
MOST_UNDAMPED = 12
_Carry = tuple[Array, Array, Array | int]


def start(problem: Problem, task: Task) -> Array:
    """Return the caller's start unless it is wild, or else the best fit with no coefficients.

    A caller who sets `max_iter` wants steps from that very point, and gets them.
    """
    objective = task.objective
    if problem.init is None:
        return null_point(task, objective)
    given = objective.levelled(objective.from_raw(*problem.init))
    if problem.max_iter is not None:
        return given
    null = null_point(task, objective)
    theirs, ours = (objective.with_gradient(task.coarse_rows, p).value for p in (given, null))
    return select(theirs <= ours + (WILD - 1) * absolute(ours), given, null)


def null_point(task: Task, objective: Objective) -> Array:
    """Return the intercept that fits the rows on average, in the coordinates of `objective`."""
    xp, (weight, by_class, offset, _) = namespace(task.totals, objective), task.totals
    # A sample may have missed a class, and proportions may all be 0.
    by_class = xp.where(by_class > 0, by_class, xp.where(by_class > 0, by_class, weight).min())
    intercept = objective.likelihood.null_intercept(by_class) - offset / weight
    if objective.likelihood.ignores_shift:
        intercept = intercept - mean_over(intercept, objective.is_present)
    return objective.basis.from_intercept(intercept).ravel() * objective.free


def settled(objective: Objective, source: Source, point: Array) -> Array:
    """Return where undamped Newton steps settle in a compiled program, or else the start.

    With no line search and no proof, they compile in a third of the time that the loop takes.
    """

    def step(carry: _Carry) -> _Carry:
        point, _, count = carry
        value, gradient, hessian, _ = objective.with_hessian(source, point)
        change = cholesky_solve(cholesky(gauged(objective, hessian, objective.is_level)), gradient)
        return point - change, jnp.vdot(gradient, change) / (2 * absolute(value)), count + 1

    def goes_on(carry: _Carry) -> Array:
        return (carry[1] > SAMPLE_TOL) & (carry[2] < MOST_UNDAMPED)

    first: _Carry = point, jnp.asarray(jnp.inf, point.dtype), 0
    end, gain, _ = jax.lax.while_loop(goes_on, step, first)
    return jnp.where(gain <= SAMPLE_TOL, end, point)
