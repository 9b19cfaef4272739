"""Where a fit starts."""

from jaxlogreg._common.arrays import Array, absolute, namespace
from jaxlogreg._engine.likelihoods.multinomial import mean_over
from jaxlogreg._engine.objective.objective import Objective
from jaxlogreg._engine.problem import Problem
from jaxlogreg._engine.solver.task import Task

WILD = 3  # A start whose objective is this many times that of no start at all is dropped.


def start(problem: Problem, task: Task) -> Array:
    """Return the caller's start unless it is wild, or else the best fit with no coefficients.

    A caller who sets `max_iter` wants steps from that very point, and gets them.
    """
    objective = task.objective
    if problem.init is None:
        return null_point(task, objective)
    given = objective.projected(objective.from_raw(*problem.init))
    if problem.max_iter is not None:
        return given
    null = null_point(task, objective)
    theirs, ours = (objective.with_gradient(task.sample_rows, p).value for p in (given, null))
    is_tame = theirs <= ours + (WILD - 1) * absolute(ours)
    return namespace(is_tame).where(is_tame, given, null)


def null_point(task: Task, objective: Objective) -> Array:
    """Return the intercept that fits the rows on average, in the coordinates of `objective`."""
    xp, (weight, by_class, offset, _) = namespace(task.totals, objective.free), task.totals
    # A sample may have missed a class, and proportions may all be 0.
    by_class = xp.where(by_class > 0, by_class, xp.where(by_class > 0, by_class, weight).min())
    intercept = objective.likelihood.null_intercept(by_class) - offset / weight
    if objective.likelihood.ignores_shift:
        intercept = intercept - mean_over(intercept, objective.is_present)
    return objective.basis.from_intercept(intercept).ravel() * objective.free
