"""A first look at the rows: check X, draw samples, and choose coordinates."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxlogreg._common.arrays import Array, absolute, has_tracer, matmul, namespace, to_host
from jaxlogreg._common.lanes import least, pooled
from jaxlogreg._engine.coordinates.conditioning import Medians, conditioned, whitened
from jaxlogreg._engine.likelihoods.firth import TOLERANCE_POWER
from jaxlogreg._engine.objective.basis import Basis
from jaxlogreg._engine.objective.objective import Objective
from jaxlogreg._engine.objective.rows import Rows
from jaxlogreg._engine.objective.statistics import Gram, GramRoot, HessianRoot, Totals
from jaxlogreg._engine.policy import ALWAYS_WHITENED, MOST_UNPENALISED, Plan
from jaxlogreg._engine.problem import Outcome, Problem, Task
from jaxlogreg._engine.sources.device import Device
from jaxlogreg._engine.sources.host import Host
from jaxlogreg._engine.sources.source import Resident, Source

FLOOR = 1e-3  # Of the objective's first size. Below this, an unpenalised fit is running away.


class Findings(NamedTuple):
    basis: Basis
    totals: Totals
    coarse: Rows | None
    fine: Rows | None
    is_finite: Array | None = None


def survey(plan: Plan, problem: Problem, source: Source) -> Task:
    if source.traits.traceable and not has_tracer(problem, source):
        found = _compiled_look(plan, problem._replace(optimizer=None), source)
        basis, totals, is_finite = to_host((found.basis, found.totals, found.is_finite))
        if not is_finite:
            source.require_finite()
        found = found._replace(basis=basis if basis.is_mixed else basis.unmixed(), totals=totals)
    else:
        found = _look(plan, problem, source)
    coarse, fine = (rows and _holding(source, rows) for rows in (found.coarse, found.fine))
    return task(problem, found.basis, found.totals, source, coarse, fine)


def task(
    problem: Problem,
    basis: Basis,
    totals: Totals,
    source: Source,
    coarse: Resident | None,
    fine: Resident | None,
) -> Task:
    # With every column penalised an optimum exists, however small the objective gets.
    floor = FLOOR * totals.size * ~problem.stays_finite[1:].all()
    tol = problem.tol**TOLERANCE_POWER if problem.likelihood.has_firth_penalty else problem.tol
    objective = Objective(problem.likelihood, basis, problem.l2, problem.kinks)
    return Task(objective, source, coarse, fine, totals, tol, floor)


def reconditioned(problem: Problem, last: Outcome) -> tuple[Task, Array]:
    """Return the task in coordinates that whiten the last Hessian, and the last point in them."""
    task, point, old = last.task, last.progress.point, last.task.objective.basis
    # Separation has been ruled out, so a tiny objective is no longer a reason to give up.
    task = task._replace(floor=task.floor * (not problem.likelihood.can_separate))
    fixed = task.source.stored_basis is not None or problem.kinks is not None
    if fixed or problem.likelihood.has_firth_penalty or not np.isfinite(last.progress.value):
        return task, point
    size = absolute(last.progress.value) + task.floor
    R = task.objective.ask(task.source, HessianRoot, point) / np.sqrt(size)
    new = conditioned(
        old, matmul(R.T, R), lambda: R * old.free, problem.l2 / size, problem.rounding
    )
    if not np.array_equal(new.free, old.free) or new.cancels():
        return task, point
    point = new.from_centred(old.centred(task.objective.shaped(point))).ravel()
    return task._replace(objective=task.objective._replace(basis=new)), point


def _look(plan: Plan, problem: Problem, source: Source) -> Findings:
    coarse = fine = None
    seen = source if isinstance(source, Resident) else None  # Rows that are at hand.
    if (basis := source.stored_basis) is None:
        if plan.samples is None:
            source.require_finite()
        is_small = plan.coordinates == "conditioned" and plan.samples is None
        pilot = _pooled(seen.rows) if seen and is_small else source.pilot()
        medians = Medians.of(pilot, problem.l2.dtype, all_counted=not is_small)
        if plan.samples is not None:
            sample = source.sample(plan.samples[1], medians.yardstick(pilot.X))
            coarse, fine = sample.rows, sample.rows
            if plan.samples[0] < plan.samples[1]:
                coarse = sample.draw(plan.samples[0]).rows
            seen = _holding(source, coarse)
        rows = _pooled(seen.rows if seen and plan.coordinates == "conditioned" else pilot)
        basis = medians.basis(rows, problem.fit_intercept, problem.rounding)
    assert seen is not None  # Any other source is sampled.
    totals = Totals.of(problem.likelihood, (source if isinstance(source, Resident) else seen).rows)
    find = _conditioned if plan.coordinates == "conditioned" else _without_aliases
    return Findings(find(problem, basis, seen, source), totals, coarse, fine)


@functools.partial(jax.jit, static_argnums=0)
def _compiled_look(plan: Plan, problem: Problem, source: Device) -> Findings:
    found = _look(plan, problem, source)
    is_finite = source.is_finite() if found.fine is None else found.fine.weight[0] >= 0
    return found._replace(is_finite=is_finite)


def _conditioned(problem: Problem, basis: Basis, seen: Resident, source: Source) -> Basis:
    xp = namespace(problem.l2, seen.rows)
    own = None if problem.kinks is None else problem.kinks.has_kinks.astype(problem.l2.dtype)
    l2, l1 = least(seen.rows.X, (problem.l2, own))
    if l1 is None:
        new = _condition(basis, None, l2, problem.rounding, seen, source)
    elif problem.unpenalised is not None:
        return _without_aliases(problem, basis, seen, source)
    else:  # Kinks forbid mixing. Only the columns with no penalty can be aliased.
        has_none = (l1 == 0) & (l2 == 0)
        only = basis._replace(free=basis.free & has_none)
        kept = _condition(only, None, 0 * l2, problem.rounding, seen, source).free
        new = basis._replace(free=xp.where(has_none, kept, basis.free))
    # A lane that penalises other columns than the pool may not share its aliases.
    is_restrained = (problem.l2 > 0) | (own is not None and own > 0)
    alike = (is_restrained == ((l2 > 0) | (l1 is not None and l1 > 0))).all()
    return new._replace(free=xp.where(alike, new.free, basis.free))


def _without_aliases(problem: Problem, basis: Basis, seen: Resident, source: Source) -> Basis:
    """Return the basis with the later of any redundant unpenalised columns held at 0."""
    index = problem.unpenalised
    if index is None or not len(index):
        return basis
    if problem.optimizer is not None and len(index) > MOST_UNPENALISED:
        return basis
    xp, rounding = namespace(basis, index), problem.rounding[index]
    kept = _condition(basis, index, xp.zeros(1 + len(index)), rounding, seen, source).free
    aliased = xp.isin(xp.arange(len(basis.free)), xp.where(kept[1:], -1, 1 + index))
    return basis._replace(free=basis.free & ~aliased)


def _condition(
    basis: Basis, index: Array | None, l2: Array, rounding: Array, seen: Resident, source: Source
) -> Basis:
    """Return well-conditioned coordinates for the intercept and some columns, or all."""
    is_whole = seen is source
    if isinstance(source, Device):
        seen = seen.replace(**_pooled(seen.rows)._asdict())
        source = source.replace(**_pooled(source.rows)._asdict())
    total, own = seen.rows.weight.sum(), basis if index is None else basis.take(index)

    def root() -> Array:
        return source.sum(GramRoot(basis, index)) / total**0.5

    if is_whole and has_tracer(total, basis) and len(own.scale) <= ALWAYS_WHITENED:
        return whitened(own, root(), l2 / total, rounding)
    return conditioned(own, seen.sum(Gram(basis, index)) / total, root, l2 / total, rounding)


def _pooled(rows: Rows) -> Rows:
    """Return what the lanes of a `vmap` have in common, if they share X: no y, and no offset."""
    weight = pooled(rows.X, rows.weight)
    nothing = namespace(weight).zeros_like(weight)
    return Rows(rows.X, y=nothing, weight=weight, offset=nothing)


def _holding(source: Source, rows: Rows) -> Resident:
    return source.holding(rows) if isinstance(source, Device) else Host(rows)
