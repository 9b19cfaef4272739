"""Derivatives of the optimum, by the implicit function theorem.

At an optimum the gradient g(point, data) is 0 whatever the data, so H d(point) = -dg, where dg is
the change in g at a fixed point. The solver plays no part, and neither does its iteration count.
Under an L1 penalty the same holds for the non-zero coefficients, while the others stay 0.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlogreg._arrays import Array
from jaxlogreg._data.table import Table
from jaxlogreg._objective.objective import Objective
from jaxlogreg._solvers.curvature import Curvature, factorize


@jax.custom_jvp
def optimum(point: Array, converged: Array, objective: Objective, table: Table) -> Array:
    """Return `point` as a differentiable function of the data. Unless converged, slopes are NaN."""
    return point


class Local(NamedTuple):
    """The Hessian at an optimum, on the coordinates that are free to move there.

    Attributes:
        objective: As given, but with a gauge on any row of coefficients that L1 leaves level.
    """

    objective: Objective
    active: Array
    curvature: Curvature

    @classmethod
    def at(
        cls, point: Array, objective: Objective, table: Table, known: Curvature | None = None
    ) -> "Local":
        point, objective, table = lax.stop_gradient((point, objective, table))
        active = objective.free
        if objective.l1 is not None:
            active &= (point != 0) | (objective.kinks == 0)
            if objective.gauge is not None:
                level = objective.shaped(active).all(axis=1) & (objective.l2 == 0)
                objective = objective._replace(
                    gauge=jnp.where(level, objective.gauge[0], objective.gauge)
                )
        if known is not None:
            return cls(objective, active, known)
        value, _, hessian, reach = objective.complete(point, table.total(objective, point, 2))
        hessian = jnp.where(
            active & active[:, None], hessian, jnp.diag(1 + jnp.abs(value) + 0 * point)
        )
        return cls(objective, active, factorize(hessian, reach, jnp.abs(value)))

    def solve(self, vector: Array) -> Array:
        return self.curvature.solve(jnp.where(self.active, vector, 0))


@optimum.defjvp
def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    _, converged, objective, table = primals
    point = optimum(*primals)  # Through the rule again, which gives the higher orders.
    local = Local.at(point, objective, table)

    def gradient(point: Array, objective: Objective, table: Table) -> Array:
        objective = objective._replace(gauge=local.objective.gauge)
        slope = table.estimate(objective, jnp.where(local.active, point, 0), None).gradient
        kink = 0 if objective.l1 is None else objective.kinks * jnp.sign(point)
        return jnp.where(local.active, slope + kink, 0)

    def hessian_times(vector: Array) -> Array:
        return jax.jvp(lambda point: gradient(point, objective, table), [point], [vector])[1]

    _, change = jax.jvp(lambda *data: gradient(point, *data), primals[2:], tangents[2:])
    step = lax.custom_linear_solve(
        hessian_times, change, lambda _, v: local.solve(v), symmetric=True
    )
    return point, step * jnp.where(converged, -1, jnp.nan)
