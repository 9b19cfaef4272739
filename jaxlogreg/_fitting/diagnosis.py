"""What an ordinary call would raise, found under a transform and returned as a status."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg._arrays import Array, when
from jaxlogreg._engine.likelihoods.custom import Custom
from jaxlogreg._engine.objective.design import Design
from jaxlogreg._engine.objective.query import AtPoint
from jaxlogreg._engine.objective.rows import Rows
from jaxlogreg._engine.objective.statistics import larger
from jaxlogreg._engine.policy import Plan
from jaxlogreg._engine.problem import Outcome, Problem
from jaxlogreg._engine.separation import can_separate
from jaxlogreg._engine.solver.proof import SAFE_MOVEMENT
from jaxlogreg._engine.solver.state import RUNNING
from jaxlogreg._engine.sources.device import Device
from jaxlogreg._fitting.rounding import rounding_matters
from jaxlogreg._status import Status

FAULTS = (  # In order of precedence.
    Status.NOT_FINITE,
    Status.BAD_WEIGHT,
    Status.BAD_PENALTY,
    Status.BAD_LABEL,
    Status.ABSENT_CLASS,
    Status.BAD_LOSS,
    RUNNING,
)


def of_inputs(plan: Plan, problem: Problem, source: Device) -> Array:
    """Return the status that bad input earns, or `RUNNING`. Drawing a sample checks X."""
    likelihood, (_, y, weight, offset) = problem.likelihood, source.rows
    penalties = jnp.stack(jax.tree.leaves((problem.l2, problem.l1)))
    vectors = [values.reshape(len(weight), -1) for values in (y, weight, offset)]
    is_bad_label = jnp.broadcast_to(likelihood.is_bad_label(y), y.shape).reshape(len(y), -1)
    by_class = likelihood.class_weights(y, weight)
    is_unbounded = problem.fit_intercept | ~problem.penalised[1:].all()
    others = jnp.concatenate([part.ravel() for part in jax.tree.leaves((penalties, problem.init))])
    is_penalty = np.arange(len(others)) < penalties.size
    # Each reduction costs a compiled program several kernels, so the rows' faults share one.
    of_rows = _rank(
        NOT_FINITE=sum((~jnp.isfinite(values)).any(axis=1) for values in vectors) > 0,
        BAD_WEIGHT=weight < 0,
        BAD_LABEL=is_bad_label.any(axis=1),
    )
    of_others = _rank(NOT_FINITE=~jnp.isfinite(others), BAD_PENALTY=is_penalty & (others < 0))
    of_totals = _rank(
        NOT_FINITE=plan.samples is None and ~source.is_finite(),
        BAD_WEIGHT=weight.sum() == 0,
        ABSENT_CLASS=likelihood.can_separate and ((by_class > 0).sum() < 2) & is_unbounded,
        BAD_LOSS=isinstance(likelihood, Custom) and likelihood.is_misjudged(),
    )
    first = jnp.minimum(jnp.minimum(of_rows.min(), of_others.min()), of_totals)
    return jnp.array(FAULTS, np.int32)[first]


def _rank(**faults: Array) -> Array:
    """Return the position in `FAULTS` of the first that applies, given in that order."""
    rank = jnp.int32(len(FAULTS) - 1)
    for name, applies in reversed(faults.items()):
        rank = jnp.where(applies, np.int32(FAULTS.index(Status[name])), rank)
    return rank


def verdict(plan: Plan, problem: Problem, outcome: Outcome) -> Outcome:
    status, solved = outcome.progress.status, outcome.inner or outcome
    is_flat = (status == Status.SINGULAR) | (status == RUNNING)
    may_separate = can_separate(solved.task.objective)
    if outcome.progress.point.dtype == np.float32:
        rounded = (status == Status.CONVERGED) & rounding_matters(plan, outcome)
        # With every column penalised there is an optimum, and only precision can hide it.
        hidden = is_flat & problem.penalised[1:].all() & problem.likelihood.can_separate
        doubtful = rounded | hidden | (status == Status.STALLED)
        status = jnp.where(doubtful, np.int32(Status.NEEDS_X64), status)
    if problem.likelihood.can_separate and (
        problem.unpenalised is None or len(problem.unpenalised)
    ):
        objective, (point, _, step, *_) = solved.task.objective, solved.progress
        harms, helps = when(
            is_flat & may_separate,
            lambda: objective.ask(solved.task.source, _Margins, point, step),
            jnp.zeros(2, point.dtype),
        )
        is_separated = is_flat & may_separate & (harms == 0) & (helps > 0)
        status = jnp.where(is_separated, np.int32(Status.SEPARATED), status)
    status = jnp.where(problem.fault == RUNNING, status, problem.fault)
    if (sample := outcome.task.fine) is not None:  # Its weights are NaN unless X is finite.
        status = jnp.where(jnp.isnan(sample.rows.weight[0]), np.int32(Status.NOT_FINITE), status)
    return outcome.with_status(status)


class _Margins(AtPoint):
    """Whether a step lowers any margin that still matters, and whether it raises any.

    On separated data Newton's steps settle on a separating direction, each adding about 1 to some
    margins and taking from none.
    """

    step: Array
    copies_rows: ClassVar[bool] = True
    merge = staticmethod(larger)

    def __call__(self, Z: Design, rows: Rows) -> Array:
        likelihood: Any = self.likelihood
        eps, counted = float(np.finfo(self.step.dtype).eps), (rows.weight > 0)[:, None]
        if (is_present := getattr(likelihood, "is_present", None)) is not None:
            counted &= is_present
        may_grow = likelihood.may_grow(rows.y)
        gain = likelihood.margins(Z.times(self.shaped(self.step)), rows.y)
        gain = jnp.where(may_grow, gain, -jnp.abs(gain))
        noise = eps**0.6 * jnp.linalg.norm(Z.whole(), axis=1) * jnp.linalg.norm(self.step)
        settled = may_grow & (likelihood.margins(self.logits(Z, rows), rows.y) > -np.log(eps) / 2)
        harmed = counted & ~settled & ~(gain >= -noise[:, None])
        helped = counted & (gain > SAFE_MOVEMENT)
        return jnp.stack([harmed.any(), helped.any()]).astype(self.step.dtype)
