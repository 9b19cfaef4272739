"""Join the loop to some rows: one run of it in each of a plan's precisions."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.custom_batching import custom_vmap

from jaxlogreg._common.arrays import (
    Array,
    PyTree,
    Scalar,
    cast,
    compiled,
    has_tracer,
    namespace,
    select,
)
from jaxlogreg._common.lanes import over_lanes, vmapped
from jaxlogreg._engine import policy
from jaxlogreg._engine.curvature import ladder, rungs
from jaxlogreg._engine.curvature.ladder import InexactMemory, Rung
from jaxlogreg._engine.objective.derivatives import (
    EachHessian,
    Gradient,
    HessianDiagonal,
    Movement,
    Product,
    SecondOrder,
)
from jaxlogreg._engine.objective.objective import Objective, Summable
from jaxlogreg._engine.policy import Offer, Plan, Precision
from jaxlogreg._engine.problem import Task
from jaxlogreg._engine.solver import display
from jaxlogreg._engine.solver.exact import Exact
from jaxlogreg._engine.solver.inexact import Expansion, Hessians, Inexact
from jaxlogreg._engine.solver.loop import (
    HISTORY,
    RUNNING,
    Evaluate,
    Progress,
    is_retryable,
    iterate,
)
from jaxlogreg._engine.solver.newton import Newton, Steps
from jaxlogreg._engine.sources.source import Drawable, Source
from jaxlogreg.errors import Status

SLICE = 25  # A compiled loop ignores Ctrl-C, so on a device it comes back after this many steps.


def descend(plan: Plan, task: Task, progress: Progress, limit: Scalar | int) -> Progress:
    """Return the progress once some run has ended the fit, or step `limit` is reached."""
    if has_tracer(progress.point, progress.status, limit):
        (precision,) = plan.precisions
        last = namespace(progress.n_iter, limit).minimum(limit, progress.n_iter + plan.steps)
        return _run_lanes(plan, precision, task, progress, last)
    precisions = policy.precisions(plan, is_mixed=task.objective.basis.mix is not None)
    for precision in precisions:
        has_room = progress.n_iter < limit or progress.value == np.inf
        if not (is_retryable(progress.status) or (progress.status == RUNNING and has_room)):
            break
        if (
            precision != "exact"
            and progress.memory
            and policy.gives_up(plan, progress.memory.ledger)
        ):
            progress = progress._replace(status=np.int32(Status.STALLED))
            continue
        begun = progress._replace(status=np.int32(RUNNING))
        run = _in_slices if task.source.traits.traceable else _run
        progress = run(plan, precision, task, begun, min(limit, progress.n_iter + plan.steps))
        if precision == "search" and len(precisions) > 1:  # Only float64 may say how a fit ended.
            progress = progress._replace(status=np.int32(RUNNING))
    return progress


def _run_lanes(
    plan: Plan, precision: Precision, task: Task, progress: Progress, limit: Scalar | int
) -> Progress:
    """As `_run`. Lanes with an X each share nothing, so on the CPU none waits for the slowest."""

    @jax.jit  # So that it is traced only once.
    def together(task: Task, progress: Progress, limit: Scalar | int) -> Progress:
        return _run(plan, precision, task, progress, limit)

    run = custom_vmap(together)

    @run.def_vmap
    def _(lanes: int, batched: PyTree, *arguments: PyTree) -> tuple[PyTree, PyTree]:
        if batched[0].source.rows.X:
            return over_lanes(run, together, batched, arguments)
        return vmapped(together, batched, arguments)

    return run(task, progress, limit)


def _in_slices(
    plan: Plan, precision: Precision, task: Task, progress: Progress, limit: Scalar | int
) -> Progress:
    while True:
        steps = min(int(limit - progress.n_iter), SLICE)
        first = Progress.at(progress.point)._replace(history=np.full(HISTORY, np.nan))
        part = _compiled_run(plan._replace(coordinates="kept"), precision, task, first, steps)
        progress = progress.followed_by(part)._replace(
            offer=None if precision == "exact" else plan.offer
        )
        display.show(progress.n_iter, progress.value)
        if part.status != RUNNING or part.n_iter < SLICE or progress.n_iter >= limit:
            return progress


def _run(
    plan: Plan, precision: Precision, task: Task, progress: Progress, limit: Scalar | int
) -> Progress:
    progress = progress._replace(point=task.objective.allowed(progress.point))
    given, last, progress = progress, progress.memory, progress._replace(memory=None, offer=None)
    if precision == "exact":
        steps, evaluate = _exact(plan, task)
    else:
        if precision == "search":
            point, value, step = cast((progress.point, progress.value, progress.step), np.float32)
            progress = progress._replace(point=point, value=value, step=step)
        steps, evaluate = _inexact(plan, precision, task, progress.point, last)
    solver = Newton(steps)
    state, history = iterate(solver, evaluate, progress.begin(solver.init), progress.history, limit)
    end = progress.after(state, history)
    if precision == "search":
        point = task.objective.allowed(end.point)  # Bounds were rounded too.
        point, value, step = cast((point, end.value, end.step), np.float64)
        # Where float32 could not even begin, the point keeps all its digits.
        end = end._replace(
            point=select(state.value < np.inf, point, given.point), value=value, step=step
        )
    if plan.by_own_curvature and end.status != Status.CONVERGED:
        # It may have run far, and the next attempt does better from where this began.
        return given._replace(status=np.int32(Status.SINGULAR))
    end = end._replace(point=task.objective.levelled(end.point))
    if plan.hands_on_curvature:
        memory = state.memory
        return end._replace(curvature=memory.factor if precision == "exact" else memory.rung)
    if precision == "exact" or has_tracer(end.point) or state.memory.rung is None:
        return end
    return end._replace(memory=state.memory, offer=state.memory.ledger.offer)


_compiled_run = compiled("plan", "precision")(_run)


def _exact(plan: Plan, task: Task) -> tuple[Steps, Evaluate]:
    objective, penalty_hessian = task.objective, task.objective.penalty_hessian()
    steps = Exact(task.tol, task.floor, by_own_curvature=plan.by_own_curvature)
    if objective.kinks is not None:
        steps = steps._replace(
            kinks=objective.point_kinks, unpenalised=objective.spread(objective.unpenalised)
        )
        if objective.likelihood.ignores_shift:
            every = np.ones(len(objective.l2), bool)
            steps = steps._replace(levelled=functools.partial(objective.levelled, is_level=every))

    def evaluate(point: Array) -> SecondOrder:
        at = objective.with_hessian(task.source, point, penalty_hessian)
        weights = at.hessian.diagonal() if plan.by_own_curvature else 1  # So none drowns another.
        return at._replace(hessian=rungs.gauged(objective, at.hessian, objective.is_level, weights))

    return steps, evaluate


def _inexact(
    plan: Plan, precision: Precision, task: Task, point: Array, last: InexactMemory | None
) -> tuple[Steps, Evaluate]:
    objective, source, floor, tol = task.objective, task.source, task.floor, task.tol
    rounded = task
    if precision != "full":
        basis = objective.basis
        source32, fine = task.source.in_float32(basis), task.fine and task.fine.in_float32(basis)
        rounded = task._replace(objective=_in_float32(objective), source=source32, fine=fine)
    if precision == "search":
        objective, source = rounded.objective, rounded.source
        floor, tol = (namespace(v).float32(v) for v in (floor, tol))
    may_expand = plan.keeps_hessians and precision != "mixed"

    def evaluate(point: Array) -> Expansion:
        query = Gradient(objective.basis, objective.likelihood, point)
        total, curved = source.expand(query) if may_expand else (source.sum(query), None)
        value, gradient = objective.complete(point, total)
        return Expansion(value.astype(point.dtype), gradient, curved)

    hessians = hessians_of(
        plan, rounded, np.dtype(point.dtype if precision == "full" else np.float32)
    )
    steps = Inexact(
        plan=plan,
        objective=objective,
        hessians=hessians,
        tol=tol,
        floor=floor,
        kinks=objective.point_kinks,
        free=objective.free,
        may_be_flat=objective.unpenalised[..., 1:].any(),
        is_search=precision == "search",
        last=last if last is not None and last.rung.point.dtype == hessians.dtype else None,
        flattest=1.0 if last is None else float(last.rung.flattest),
    )
    return steps, evaluate


def _in_float32(objective: Objective) -> Objective:
    """The likelihood is left as it is: the caller's own may close over float64 numbers."""
    basis, l2, kinks = cast((objective.basis, objective.l2, objective.kinks), np.float32)
    return objective._replace(basis=basis, l2=l2, kinks=kinks)


def hessians_of(plan: Plan, task: Task, dtype: np.dtype) -> Hessians:
    """Return the ways to ask a task's rows about its Hessian."""
    objective, sample = task.objective, task.fine_rows
    is_traceable = task.source.traits.traceable

    def curved(
        point: Array, rows: Source = task.source, keeps: bool = plan.keeps_hessians
    ) -> Drawable:
        query = EachHessian(objective.basis, objective.likelihood, point)
        return rows.curved(query) if keeps else rows

    def times(rows: Summable, point: Array, vector: Array) -> Array:
        product = objective.ask(rows, Product, point, vector).astype(dtype, copy=False)
        product += objective.penalty_gradient(vector)
        return product

    def movement(rows: Summable, point: Array, step: Array) -> Array:
        return objective.ask(rows, Movement, point, step)

    def is_flat(rows: Summable, point: Array, face: Array) -> Array:
        diagonal = objective.ask(rows, HessianDiagonal, point)[1].reshape(
            len(objective.basis.scale), -1
        )
        is_faint = diagonal <= 100 * np.finfo(point.dtype).eps * diagonal[0]
        return (is_faint & face.reshape(diagonal.shape) & objective.unpenalised[:, None])[1:].any()

    def buy(
        offer: Offer, all_rows: Callable[[], Drawable], point: Array, face: Array, size: Array
    ) -> Rung:
        if task.fine is None:
            rows = all_rows()
        else:
            # A compiled pass forms a whole Hessian as quickly without the rows' own.
            keeps = plan.request.can_keep and not (is_traceable and offer.rung == "whole")
            rows = curved(point, sample, keeps)
        # The rounding that `size` stands for is the gradient's, which on the host ends in float64.
        if not is_traceable:
            size = size * float(np.finfo(np.float64).eps / np.finfo(dtype).eps)
        return ladder.buy(offer, objective, rows, point, face, size)

    return Hessians(
        dtype, curved, times, movement, is_flat, buy, functools.partial(movement, sample)
    )
