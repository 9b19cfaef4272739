"""An ordinary call of `fit`: float64, and an exception for whatever has no answer."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxlogreg._fitting import ties
from jaxlogreg._fitting.culprits import separation_error
from jaxlogreg._fitting.intake import Data
from jaxlogreg._fitting.optimizers import View, estimator
from jaxlogreg._fitting.plan import Plan
from jaxlogreg._fitting.problem import Outcome, Problem, Solution
from jaxlogreg._fitting.run import run
from jaxlogreg._fitting.separation import can_separate, infinite_columns
from jaxlogreg._fitting.solve import solve
from jaxlogreg._objective.derivatives import Gradient
from jaxlogreg._solvers.display import progress_line
from jaxlogreg._solvers.state import RUNNING
from jaxlogreg._sources.threads import quiet_blas
from jaxlogreg._status import ConvergenceError, SeparationError, Status

LARGE_FACTOR = 2000  # Factoring a Hessian of more parameters than this needs BLAS's own threads.
CUSTOM_HINT = (
    " Your loss may have no finite minimum on these data, as when the classes are separated, or "
    "may not be finite and twice differentiable at the logits reached."
)


@contextlib.contextmanager
def solving(threads_in_blas: bool = False) -> Iterator[None]:
    # Overflow is expected in junk rows and wild trials, and dealt with where it matters.
    blas: Any = contextlib.nullcontext() if threads_in_blas else quiet_blas
    with blas, progress_line(), np.errstate(all="ignore"):
        yield


def outcome(
    plan: Plan, problem: Problem, data: Data, last: Outcome | None = None
) -> tuple[Outcome, str]:
    """Return the outcome, and what to warn of if the caller's own limits stopped it short."""
    size = len(problem.l2) * int(np.prod(problem.likelihood.shape))
    with solving(plan.forms_hessian and size > LARGE_FACTOR):
        end = solve(plan, problem, data.source, verdict, last)
        status = Status(int(end.progress.status))
        separation = _separation(problem, data, end) if status == Status.SEPARATED else None
        if status == Status.CONVERGED:
            return ties.shortest(end) if data.columns.has_shrunk_levels else end, ""
    if problem.optimizer is not None:
        remedy = "Or try another learning rate, or solver='auto'."
        return end, str(separation or f"{status.message} {remedy}")
    if separation is not None:
        raise separation
    if status == RUNNING and problem.max_iter is not None:
        return end, status.message
    cause = Status.SINGULAR if status == Status.SINGULAR else Status.STALLED
    is_custom = not (problem.likelihood.can_separate or problem.likelihood.has_firth_penalty)
    raise ConvergenceError(
        f"The fit stopped after {end.progress.n_iter} steps. {cause.message}"
        + CUSTOM_HINT * is_custom
    )


def verdict(plan: Plan, problem: Problem, end: Outcome) -> Outcome:
    """Rule out separation, then try the plan's fallbacks in turn."""
    source, attempt = end.task.source, plan
    while RUNNING <= end.progress.status <= Status.STALLED:
        solved = end.inner or end
        is_new = attempt is plan or attempt.coordinates not in ("kept", "reconditioned")
        if is_new and can_separate(solved.task.objective):
            infinite = infinite_columns(solved)
            if infinite.any():
                # Outside the rows' span lie directions that change nothing, so all can take part.
                infinite = infinite if end.span is None else end.task.objective.unpenalised
                return end.with_status(Status.SEPARATED)._replace(infinite=infinite)
        if attempt.fallback is None:
            return end.with_status(Status.STALLED) if end.progress.status == RUNNING else end
        attempt = attempt.fallback
        end = run(attempt, problem, source, end)._replace(fallback=attempt.reason)
    return end


def solution(problem: Problem, end: Outcome) -> Solution:
    objective, (point, value, _, n_iter, status, history) = end.task.objective, end.progress
    with np.errstate(all="ignore"):
        point = np.where(objective.free, point, 0)
        nll = value - objective.penalty(point)
        # Far from the optimum, the objective less the penalty may have no digits left.
        if problem.optimizer is not None:
            nll = View(objective, end.task.source).over(end.task.source, point).value
        if problem.likelihood.has_firth_penalty:
            nll = objective.ask(end.task.source, Gradient, point).value
        intercept, coef = estimator(problem)(objective, point)
    free = objective.basis.free
    ending = Status(int(status)), np.float64(nll), int(n_iter), history, end.monitored
    return Solution(intercept, coef, free, *ending)


def _separation(problem: Problem, data: Data, end: Outcome) -> SeparationError:
    n, d = data.source.shape
    is_plain = problem.optimizer is None and not problem.penalised.any() and len(data.classes) == 2
    # Firth's summary rests on a likelihood, which weights that are not counts do not give.
    firth_works = is_plain and n > d and end.task.totals.weight % 1 == 0
    classes = data.classes if problem.is_present is None else data.classes[problem.is_present]
    aliased = ~(end.inner or end).task.objective.basis.free[1:] if end.span is None else False
    return separation_error(
        data.source,
        end.infinite,
        aliased,
        data.columns,
        classes,
        problem.fit_intercept,
        firth_works,
    )
