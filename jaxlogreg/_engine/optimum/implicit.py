"""Derivatives of the optimum, by the implicit function theorem.

At an optimum the gradient g(point, data) is 0 whatever the data, so H d(point) = -dg, where dg is
the change in g at a fixed point. The solver plays no part, and neither does its iteration count.
Under an L1 penalty the same holds for the non-zero coefficients, while the others stay 0. A
coefficient at a bound moves with it, and is then one of the data.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxlogreg._common.arrays import Array, PyTree
from jaxlogreg._common.control import varying
from jaxlogreg._common.precision import usual_promotion
from jaxlogreg._engine.objective.derivatives import Derivatives, Gradient
from jaxlogreg._engine.objective.objective import Objective
from jaxlogreg._engine.optimum.sensitivity import Sensitivity
from jaxlogreg._engine.policy import Plan
from jaxlogreg._engine.problem import Outcome
from jaxlogreg._engine.sources.device import Device
from jaxlogreg.errors import Status


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def optimum(
    plan: Plan, outcome: Outcome, nll: Array, objective: Objective, source: Device
) -> tuple[Array, Array]:
    """Return the outcome's point and `nll` as differentiable functions of the last two arguments.

    Unless it converged, their slopes are NaN.
    """
    return outcome.progress.point, nll


@usual_promotion()
def _rule(
    plan: Plan, primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]
) -> tuple[PyTree, PyTree]:
    point, nll = optimum(plan, *primals)  # Through the rule again, which gives the higher orders.
    outcome, data = varying((lax.stop_gradient(primals[0]), primals[2:]))
    sensitivity = Sensitivity(plan, outcome)
    moves_X = _moves(tangents[3].rows.X)
    by_column = moves_X or (_moves(tangents[2].l2) and not plan.request.one_l2)

    def evaluate(point: Array, objective: Objective, source: Device) -> Derivatives:
        """Return the rows' loss, and the whole gradient where the point can move."""
        basis, point = objective.basis, objective.allowed(point)
        if moves_X:  # Redundant columns no longer cancel once X moves.
            basis = basis._replace(row_whitening=basis.whitening)
        elif basis.whitening is not None:
            cancels = ((basis.row_whitening != basis.whitening) & basis.free).any()
            source = source.replace(X=_fixed_if(source.rows.X, cancels))
        total = source.sum_at_once(Gradient(basis, objective.likelihood, point))
        slope = objective.complete(point, total).gradient
        if (nonsmooth := objective.point_nonsmooth) is not None:
            slope += nonsmooth.slopes(point)[0]
        return Derivatives(total.value, slope)

    def hessian_times(vector: Array) -> Array:
        return jax.jvp(lambda point: evaluate(point, *data).gradient, [point], [vector])[1]

    @usual_promotion()
    def forward(vector: Array) -> Array:
        return sensitivity.forward(vector)

    @usual_promotion()
    def reverse(vector: Array) -> Array:
        return sensitivity.reverse(vector, _moves(tangents[3].rows), by_column)

    change = _change(lambda *data: evaluate(point, *data), data, tangents[2:])
    # Under `shard_map`, a linear solve mistakes the type of any constant that is not inside a jit.
    times, solve, transposed = map(jax.jit, (hessian_times, forward, reverse))
    solvers = (lambda _, right: solve(right)), (lambda _, right: transposed(right))
    step = lax.custom_linear_solve(times, change.gradient, *solvers, symmetric=True)
    step *= jnp.where(outcome.progress.status == Status.CONVERGED, -1, jnp.nan)
    # The loss's gradient balances the penalty's, so it need not be summed again.
    penalty = jax.jvp(data[0].penalty, [point], [step])[1]
    return (point, nll), (step, change.value - penalty)


def _moves(tangents: PyTree) -> bool:
    return not all(isinstance(tangent, SymbolicZero) for tangent in jax.tree.leaves(tangents))


@jax.custom_jvp
def _fixed_if(X: Array, condition: Array) -> Array:
    """Return X. Under the condition, an outer derivative in it is NaN."""
    return X


_fixed_if.defjvps(lambda change, _, X, condition: change * jnp.where(condition, jnp.nan, 1), None)


def _change(function: Callable[..., Derivatives], data: PyTree, tangents: PyTree) -> Derivatives:
    """Return the function's derivative along `tangents`, with no work for those known to be 0."""
    leaves, tree = jax.tree.flatten(data)
    tangents = jax.tree.leaves(tangents)
    moved = [k for k, tangent in enumerate(tangents) if _moves(tangent)]

    def of_moved(*values: Array) -> Derivatives:
        given = dict(zip(moved, values, strict=True))
        return function(*jax.tree.unflatten(tree, [given.get(k, v) for k, v in enumerate(leaves)]))

    return jax.jvp(of_moved, [leaves[k] for k in moved], [tangents[k] for k in moved])[1]


optimum.defjvp(_rule, symbolic_zeros=True)
