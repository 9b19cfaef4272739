"""Derivatives of the optimum, by the implicit function theorem.

At an optimum the gradient g(point, data) is 0 whatever the data, so H d(point) = -dg, where dg is
the change in g at a fixed point. The solver plays no part, and neither does its iteration count.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlogreg._arrays import Array
from jaxlogreg._data.table import Table
from jaxlogreg._objective.objective import Objective
from jaxlogreg._solvers.curvature import factorize


@jax.custom_jvp
def optimum(point: Array, converged: Array, objective: Objective, table: Table) -> Array:
    """Return `point` as a differentiable function of the data. Unless converged, slopes are NaN."""
    return point


@optimum.defjvp
def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    _, converged, objective, table = primals
    point = optimum(*primals)  # Through the rule again, which gives the higher orders.

    def gradient(point: Array, objective: Objective, table: Table) -> Array:
        return table.estimate(objective, point, None).gradient

    def hessian_times(vector: Array) -> Array:
        return jax.jvp(lambda point: gradient(point, objective, table), [point], [vector])[1]

    _, change = jax.jvp(lambda *data: gradient(point, *data), primals[2:], tangents[2:])
    at, fixed, rows = lax.stop_gradient((point, objective, table))
    value, _, hessian, reach = fixed.complete(at, rows.total(fixed, at, 2))
    curvature = factorize(hessian, reach, jnp.abs(value))
    step = lax.custom_linear_solve(
        hessian_times, change, lambda _, v: curvature.solve(v), symmetric=True
    )
    return point, step * jnp.where(converged, -1, jnp.nan)
