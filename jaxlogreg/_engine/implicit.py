"""Derivatives of the optimum, by the implicit function theorem.

At an optimum the gradient g(point, data) is 0 whatever the data, so H d(point) = -dg, where dg is
the change in g at a fixed point. The solver plays no part, and neither does its iteration count.
Under an L1 penalty the same holds for the non-zero coefficients, while the others stay 0.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxlogreg._arrays import Array
from jaxlogreg._engine.curvature.cholesky import factorize
from jaxlogreg._engine.curvature.conjugate import ConjugateGradients
from jaxlogreg._engine.curvature.curvature import Curvature
from jaxlogreg._engine.curvature.ladder import Rung
from jaxlogreg._engine.descent import hessians_of
from jaxlogreg._engine.objective.derivatives import Evaluation, Gradient
from jaxlogreg._engine.objective.objective import Objective
from jaxlogreg._engine.policy import Plan
from jaxlogreg._engine.problem import Outcome
from jaxlogreg._engine.sources.device import Device
from jaxlogreg._engine.span import SpanCurvature
from jaxlogreg._precision import usual_promotion
from jaxlogreg._status import Status


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def optimum(
    plan: Plan, outcome: Outcome, nll: Array, objective: Objective, source: Device
) -> tuple[Array, Array]:
    """Return the outcome's point and `nll` as differentiable functions of the last two arguments.

    Unless it converged, their slopes are NaN.
    """
    return outcome.progress.point, nll


def moving(objective: Objective, point: Array) -> tuple[Objective, Array]:
    """Return the objective near an optimum, and the coordinates that are free to move there."""
    if objective.l1 is None:
        return objective, objective.free
    active = objective.free & ((point != 0) | (objective.l1_weights == 0))
    if objective.gauge is not None:  # L1 leaves a row of coefficients level if none of them is 0.
        level = objective.shaped(active).all(axis=1) & (objective.l2 == 0)
        objective = objective._replace(gauge=jnp.where(level, objective.gauge[0], objective.gauge))
    return objective, active


def curvature(plan: Plan, outcome: Outcome) -> Curvature:
    """Return the Hessian at the outcome's point, in the form that suits its plan."""
    if outcome.span is not None:
        inner = outcome.inner.task.objective
        shape, scale, l2 = inner.likelihood.shape, inner.basis.scale, inner.l2[1]
        return SpanCurvature(outcome.span, curvature(plan, outcome.inner), scale, l2, shape)
    task, point = outcome.task, outcome.progress.point
    objective, active = moving(task.objective, point)
    if plan.forms_hessian:
        value, _, hessian, _ = objective.with_hessian(task.source, point)
        held = jnp.diag(jnp.full_like(point, 1 + abs(value)))
        return factorize(jnp.where(active & active[:, None], hessian, held), abs(value))
    assert plan.offer is not None
    hessians = hessians_of(
        plan, task._replace(objective=objective._replace(gauge=None)), point.dtype
    )
    rows = hessians.curved(point)
    rung = hessians.buy(plan.offer, lambda: rows, point, active, abs(outcome.progress.value))

    def times(vector: Array) -> Array:
        product = hessians.times(rows, point, vector)
        if objective.l1 is None or objective.gauge is None:
            return product
        return product + objective._replace(l2=0 * objective.l2).penalty_gradient(vector)

    return _Level(ConjugateGradients(times, rung.curvature, active), rung)


class _Level(NamedTuple):
    inner: Curvature
    rung: Rung

    def solve(self, vector: Array) -> Array:
        return self.inner.solve(self.rung.level(vector))


@usual_promotion()
def _rule(plan: Plan, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    point, nll = optimum(plan, *primals)  # Through the rule again, which gives the higher orders.
    outcome, data = lax.stop_gradient(primals[0]), primals[2:]
    fixed, active = moving(outcome.task.objective, outcome.progress.point)

    def evaluate(point: Array, objective: Objective, source: Device) -> Evaluation:
        """Return the rows' loss, and the whole gradient in the active coordinates."""
        objective, point = objective._replace(gauge=fixed.gauge), jnp.where(active, point, 0)
        total = source.sum_at_once(Gradient(objective.basis, objective.likelihood, point))
        slope = objective.complete(point, total).gradient
        slope += 0 if objective.l1 is None else objective.l1_weights * jnp.sign(point)
        return Evaluation(total.value, jnp.where(active, slope, 0))

    def hessian_times(vector: Array) -> Array:
        return jax.jvp(lambda point: evaluate(point, *data).gradient, [point], [vector])[1]

    change = _change(lambda *data: evaluate(point, *data), data, tangents[2:])
    hessian = curvature(plan, outcome)
    solve = usual_promotion()(lambda _, vector: hessian.solve(jnp.where(active, vector, 0)))
    step = lax.custom_linear_solve(hessian_times, change.gradient, solve, symmetric=True)
    step *= jnp.where(outcome.progress.status == Status.CONVERGED, -1, jnp.nan)
    # The loss's gradient balances the penalty's, so it need not be summed again.
    penalty = jax.jvp(data[0]._replace(gauge=None).penalty, [point], [step])[1]
    return (point, nll), (step, change.value - penalty)


def _change(function: Callable[..., Evaluation], data: Any, tangents: Any) -> Evaluation:
    """Return the function's derivative along `tangents`, with no work for those known to be 0."""
    leaves, tree = jax.tree.flatten(data)
    tangents = jax.tree.leaves(tangents)
    moved = [k for k, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

    def of_moved(*values: Array) -> Evaluation:
        given = dict(zip(moved, values, strict=True))
        return function(*jax.tree.unflatten(tree, [given.get(k, v) for k, v in enumerate(leaves)]))

    return jax.jvp(of_moved, [leaves[k] for k in moved], [tangents[k] for k in moved])[1]


optimum.defjvp(_rule, symbolic_zeros=True)
