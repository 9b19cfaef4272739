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
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxlogreg._arrays import Array, matmul
from jaxlogreg._engine.curvature.cholesky import factorize
from jaxlogreg._engine.curvature.conjugate import MOST_ERROR, ConjugateGradients
from jaxlogreg._engine.curvature.curvature import Curvature
from jaxlogreg._engine.curvature.rungs import gauged
from jaxlogreg._engine.descent import hessians_of
from jaxlogreg._engine.objective.derivatives import EachHessian, Evaluation, Gradient, Product
from jaxlogreg._engine.objective.objective import Objective
from jaxlogreg._engine.policy import Plan
from jaxlogreg._engine.problem import Outcome
from jaxlogreg._engine.sources.device import Device
from jaxlogreg._engine.span import SpanCurvature
from jaxlogreg._linalg import triangular_solve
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


def moving(objective: Objective, point: Array) -> tuple[Array, Array]:
    """Return the coordinates that are free to move near an optimum, and the level columns there."""
    if objective.l1 is None:
        return objective.free, objective.is_level
    active = objective.free & ((point != 0) | (objective.l1_weights == 0))
    if objective.is_level is None:
        return active, None
    # L1 is flat along a shift of a row of coefficients if none of them is 0.
    is_flat = objective.shaped(active == objective.free).all(axis=1) & (objective.l2 == 0)
    return active, objective.is_level | is_flat


def curvature(plan: Plan, outcome: Outcome) -> Curvature:
    """Return a likeness of the Hessian at the outcome's point: its own run's, if it has that."""
    if outcome.span is not None:
        inner = outcome.inner.task.objective
        shape, scale, l2 = inner.likelihood.shape, inner.basis.scale, inner.l2[1]
        return SpanCurvature(outcome.span, curvature(plan, outcome.inner), scale, l2, shape)
    if outcome.progress.curvature is not None:
        return outcome.progress.curvature
    task, objective, point = outcome.task, outcome.task.objective, outcome.progress.point
    active, is_level = moving(objective, point)
    if plan.offer is None:
        value, _, hessian, _ = objective.with_hessian(task.source, point)
        hessian = gauged(objective, hessian, is_level)
        held = jnp.diag(jnp.full_like(point, 1 + abs(value)))
        return factorize(jnp.where(active & active[:, None], hessian, held), abs(value))
    hessians = hessians_of(plan, task, point.dtype)
    rows = functools.partial(hessians.curved, point)
    return hessians.buy(plan.offer, rows, point, active, abs(outcome.progress.value))


class _Moved(NamedTuple):
    """What a derivative is taken in. `columns` is anything that is one column's own."""

    X: bool
    penalty: bool
    columns: bool

    @classmethod
    def of(cls, plan: Plan, objective: Objective, source: Device) -> "_Moved":
        penalty, X = (not isinstance(t, SymbolicZero) for t in (objective.l2, source.rows.X))
        return cls(X, penalty, X or (penalty and not plan.request.one_l2))


class _Level(NamedTuple):
    """A curvature for the steps that add nothing in common to a column's K coefficients."""

    inner: Curvature
    levelled: Callable[[Array], Array]

    def solve(self, vector: Array) -> Array:
        return self.levelled(self.inner.solve(self.levelled(vector)))


def _hessian(plan: Plan, outcome: Outcome) -> Curvature:
    """Return the Hessian at the outcome's point."""
    task, objective, point = outcome.task, outcome.task.objective, outcome.progress.point
    active, is_level = moving(objective, point)
    rows, levelled = task.source, functools.partial(objective.levelled, is_level=is_level)
    if plan.keeps_hessians:
        rows = rows.curved(EachHessian(objective.basis, objective.likelihood, point))

    def times(vector: Array) -> Array:
        product = objective.ask(rows, Product, point, vector) + objective.penalty_gradient(vector)
        return levelled(product)

    return ConjugateGradients(times, _Level(curvature(plan, outcome), levelled), active)


def _is_blurred(objective: Objective, point: Array, right: Array, moved: _Moved) -> Array:
    """Return whether rounding in the caller's columns may be too large a part of `right`.

    Centring and mixing cancel digits. What is lost along a nearly redundant combination of columns
    moves no logit, and shows only in derivatives in X and in the penalty.
    """
    basis, right = objective.basis, objective.shaped(right).reshape(len(objective.l2), -1)
    right /= abs(right).max() + np.finfo(right.dtype).tiny
    shift = jnp.append(0, abs(basis.centre)) * basis.scale
    if basis.mix is None:
        lost, lenses = abs(right) + shift[:, None] * abs(right[0]) / basis.scale[0], []
    else:
        columns = abs(triangular_solve(basis.mix[::-1, ::-1].T, right[::-1])[::-1])
        lost = matmul(abs(basis.mix.T), columns + shift[:, None] * columns[0] / basis.scale[0])
        lenses = [abs(basis.mix).max(axis=0)[:, None]] * moved.columns
        lenses += [objective.penalty_gradient(point).reshape(right.shape)] * moved.penalty
    is_blurred = np.False_
    for lens in (1, *lenses):
        error = np.finfo(right.dtype).eps * abs(lost * lens).max()
        is_blurred |= error > MOST_ERROR * abs(right * lens).max()
    return is_blurred


@usual_promotion()
def _rule(plan: Plan, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    point, nll = optimum(plan, *primals)  # Through the rule again, which gives the higher orders.
    outcome, data = lax.stop_gradient(primals[0]), primals[2:]
    fixed = outcome.task.objective
    active, is_level = moving(fixed, outcome.progress.point)

    def evaluate(point: Array, objective: Objective, source: Device) -> Evaluation:
        """Return the rows' loss, and the whole gradient in the active coordinates."""
        point = jnp.where(active, point, 0)
        basis = objective.basis
        if moved.X:  # Redundant columns no longer cancel once X moves.
            basis = basis._replace(row_mix=basis.mix)
        elif basis.mix is not None:
            source = source.replace(X=_fixed_if(source.rows.X, (basis.row_mix != basis.mix).any()))
        total = source.sum_at_once(Gradient(basis, objective.likelihood, point))
        slope = objective.complete(point, total).gradient
        slope += 0 if objective.l1 is None else objective.l1_weights * jnp.sign(point)
        return Evaluation(total.value, jnp.where(active, slope, 0))

    def hessian_times(vector: Array) -> Array:
        return jax.jvp(lambda point: evaluate(point, *data).gradient, [point], [vector])[1]

    hessian, moved = _hessian(plan, outcome), _Moved.of(plan, *tangents[2:])

    @usual_promotion()
    def solve(_: Any, vector: Array) -> Array:
        vector = fixed.levelled(jnp.where(active, vector, 0), is_level)
        is_blurred = _is_blurred(fixed, outcome.progress.point, vector, moved)
        return jnp.where(is_blurred, jnp.nan, hessian.solve(vector))

    change = _change(lambda *data: evaluate(point, *data), data, tangents[2:])
    step = lax.custom_linear_solve(hessian_times, change.gradient, solve, symmetric=True)
    step *= jnp.where(outcome.progress.status == Status.CONVERGED, -1, jnp.nan)
    # The loss's gradient balances the penalty's, so it need not be summed again.
    penalty = jax.jvp(data[0].penalty, [point], [step])[1]
    return (point, nll), (step, change.value - penalty)


@jax.custom_jvp
def _fixed_if(X: Array, condition: Array) -> Array:
    """Return X. Under the condition, an outer derivative in it is NaN."""
    return X


_fixed_if.defjvps(lambda change, X, condition: change * jnp.where(condition, jnp.nan, 1), None)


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
