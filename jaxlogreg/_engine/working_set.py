"""Fits of many columns: solve on those that can be non-zero, and hold the others at 0."""

import numpy as np

from jaxlogreg._common.arrays import Array, Scalar
from jaxlogreg._engine import policy
from jaxlogreg._engine.costs import Shape
from jaxlogreg._engine.descent import descend
from jaxlogreg._engine.policy import RUNNER_UP, SAMPLE_TOL, Plan
from jaxlogreg._engine.problem import Task
from jaxlogreg._engine.solver.loop import RUNNING, Progress, is_retryable
from jaxlogreg._engine.sources.source import Resident
from jaxlogreg._engine.sources.sparse import Sparse
from jaxlogreg.errors import Status


def minimise(plan: Plan, task: Task, progress: Progress, limit: Scalar | int) -> Progress:
    """Return the progress once no column outside the working set breaks the optimality conditions.

    No column leaves the set, which makes sure of an end.
    """
    if progress.status != RUNNING and not is_retryable(progress.status):
        return progress
    assert isinstance(task.source, Resident)
    objective, source, (n, d) = task.objective, task.source, task.source.shape
    chosen, part = np.zeros(d + 1, bool), None
    tol: Scalar = np.float64(np.inf)

    progress = progress._replace(point=objective.allowed(progress.point))
    is_start = plan.precisions == ("search",)

    def solved(part: Task, begun: Progress) -> Progress:
        shape = Shape(n, part.source.shape[1], plan.shape.n_logits, part.source.n_stored)
        own = policy.within(plan, shape, is_rough=is_start or bool(part.tol > task.tol))
        return descend(own, part, begun._replace(status=np.int32(RUNNING)), limit)

    while True:
        pull = _pull(task, progress.point)
        progress = progress._replace(passes=progress.passes + 1)
        breaking = np.count_nonzero(pull[~chosen] > 1 + 1e-12)
        if not breaking and tol == task.tol:
            return progress._replace(memory=None)
        if breaking:
            chosen = policy.working_set(plan, np.where(chosen, np.inf, pull))
            progress = progress._replace(memory=None)
            part = columns = None  # So that the last copy is gone before the next is made.
            if chosen.all():
                return solved(task, progress)._replace(memory=None)
            index = np.flatnonzero(chosen[1:])
            columns = source.columns(index)
            part = task._replace(objective=objective.take(index), source=columns, fine=None)
        assert part is not None
        all_taken = not (pull[~chosen] > RUNNER_UP).any()
        tol = task.tol if all_taken or not breaking else np.maximum(task.tol, SAMPLE_TOL)
        entries = objective.spread(chosen)
        end = solved(part._replace(tol=tol), progress._replace(point=progress.point[entries]))
        point = np.zeros(len(entries))
        point[entries] = end.point
        progress = end._replace(point=point, step=0 * point)
        is_going = tol > task.tol and progress.n_iter < limit  # A rough round need not end well.
        if progress.status != Status.CONVERGED and not is_going:
            return progress._replace(memory=None)


def on_stored_columns(plan: Plan, task: Task, progress: Progress, limit: Scalar | int) -> Progress:
    """Return the progress without the empty columns of a sparse X, whose coefficients are 0."""
    if not isinstance(task.source, Sparse) or task.source.stored_columns is None:
        return descend(plan, task, progress, limit)
    # Another penalty's least value need not be at 0.
    kinks, zero = task.objective.kinks, 0 * task.objective.l2
    if kinks is not None and (kinks.value(zero).any() or kinks.allowed(zero).any()):
        return descend(plan, task, progress, limit)
    index, source = task.source.stored_columns
    objective, K = task.objective, plan.shape.n_logits
    part = task._replace(objective=objective.take(index), source=source)
    rows, point = np.append(0, 1 + index), np.zeros((len(objective.basis.scale), K))
    begun = progress._replace(point=progress.point.reshape(-1, K)[rows].ravel())
    own = plan._replace(shape=plan.shape._replace(n_columns=len(index)))
    end = descend(own, part, begun, limit)
    point[rows] = end.point.reshape(-1, K)
    return end._replace(point=point.ravel(), step=np.zeros(point.size))


def _pull(task: Task, point: Array) -> np.ndarray:
    """Return each column's slope over the most that its kink at 0 holds, or else infinity."""
    objective, kinks = task.objective, task.objective.point_kinks
    assert kinks is not None
    gradient, (left, right) = (
        objective.with_gradient(task.source, point).gradient,
        kinks.slopes(point),
    )
    pull = np.abs(2 * gradient + (left + right)) / (right - left)
    if (is_at_bound := np.isinf(right - left)).any():
        excess = np.abs(kinks.steepest_slope(point, gradient))
        pull[is_at_bound] = np.where(excess > 0, 1 + excess / kinks.strength, 0)[is_at_bound]
    pull[(point != 0) | (left == right)] = np.inf
    return pull.reshape(len(objective.basis.scale), -1).max(axis=1)
