"""The one runner of plans, for ordinary and transformed calls. It gives a status."""

import numpy as np

from jaxlogreg._common.arrays import Array, Scalar, compiled
from jaxlogreg._engine import policy, working_set
from jaxlogreg._engine.coordinates import spanning, survey
from jaxlogreg._engine.descent import descend
from jaxlogreg._engine.policy import SAMPLE_TOL, Plan
from jaxlogreg._engine.problem import Outcome, Problem, Task
from jaxlogreg._engine.solver.loop import Progress
from jaxlogreg._engine.sources.source import Resident, Source
from jaxlogreg._engine.start import settled, start
from jaxlogreg.errors import Status

NO_LIMIT = 2**30


def run(plan: Plan, problem: Problem, source: Source, last: Outcome | None = None) -> Outcome:
    """Return where the plan ends. It goes on from `last`, an outcome on the same rows."""
    kept_span = plan.coordinates == "kept" and last is not None and last.span is not None
    if plan.coordinates in ("span", "rank") or kept_span:
        return _run_in_span(plan, problem, source, last if kept_span else None)
    task, progress = _prepared(plan, problem, source, last)
    if last is None and problem.init is None and plan.samples is not None:
        progress = progress._replace(point=_from_samples(plan, task, progress))
    return Outcome(task, minimise(plan, task, progress, _limit(problem)))


def minimise(plan: Plan, task: Task, progress: Progress, limit: Scalar | int) -> Progress:
    if plan.working_sets:
        return working_set.minimise(plan, task, progress, limit)
    if plan.traits.sparse and not (plan.forms_hessian or plan.request.has_limit):
        return working_set.on_stored_columns(plan, task, progress, limit)
    return descend(plan, task, progress, limit)


def _from_samples(plan: Plan, task: Task, progress: Progress) -> Array:
    """Return the optimum of the samples, if they have one and are much smaller than the table."""
    assert task.coarse is not None
    assert task.fine is not None
    point = progress.point
    if plan.request.solver == "newton" or plan.shape.n_rows < 4 * task.fine.shape[0]:
        return point
    if plan.traits.traceable:
        if not plan.forms_hessian or task.objective.kinks is not None:
            return point
        return _compiled_start(task.objective, task.fine, point)
    is_finer = task.fine.shape[0] >= 2 * task.coarse.shape[0]
    for sample in (task.coarse, task.fine) if is_finer else (task.fine,):
        own = task._replace(source=sample, coarse=None, fine=None, tol=np.float64(SAMPLE_TOL))
        end = descend(policy.on_sample(plan, sample.shape[0]), own, Progress.at(point), NO_LIMIT)
        point = end.point if end.status == Status.CONVERGED else point
    return point


_compiled_start = compiled()(settled)


def _prepared(
    plan: Plan, problem: Problem, source: Source, last: Outcome | None
) -> tuple[Task, Progress]:
    if last is None:
        task = survey.survey(plan, problem, source)
        return task, Progress.at(start(problem, task), problem.fault)
    if plan.coordinates == "kept":
        old = last.task
        rows = old.source, old.coarse, old.fine
        return survey.task(problem, old.objective.basis, old.totals, *rows), last.progress
    if plan.coordinates == "reconditioned":
        task, point = survey.reconditioned(problem, last)
    else:
        task = survey.survey(plan, problem, source)
        init = last.task.objective.to_raw(last.progress.point)
        point = start(problem._replace(init=init, max_iter=None), task)
    return task, last.progress._replace(point=point, step=0 * point, memory=None)


def _run_in_span(plan: Plan, problem: Problem, source: Source, last: Outcome | None) -> Outcome:
    assert isinstance(source, Resident)
    if last is None or last.span is None or last.inner is None:
        span, rows = spanning.found(problem, source, finds_rank=plan.coordinates == "rank")
        inner = spanning.inner_problem(span, problem)
        task = spanning.inner_task(inner, rows)
        progress = Progress.at(start(inner, task), problem.fault)
    else:
        span, within = last.span, last.inner.progress
        progress = last.progress._replace(point=within.point, step=within.step)
        inner = spanning.inner_problem(span, problem)
        task, progress = _prepared(plan, inner, source, last.inner._replace(progress=progress))
    progress = descend(plan, task, progress, _limit(problem))
    return spanning.lifted(span, Outcome(task, progress), problem, source)


def _limit(problem: Problem) -> Array | int:
    return NO_LIMIT if problem.max_iter is None else problem.max_iter
