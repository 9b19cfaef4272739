"""Work that the lanes of a `vmap` can share. Outside `vmap`, each function returns its input."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jaxlogreg._arrays import Array
from jaxlogreg._data.table import Table
from jaxlogreg._objective.objective import Objective
from jaxlogreg._solvers.drivers import compiled_loop
from jaxlogreg._solvers.newton import Newton
from jaxlogreg._status import Status


@custom_vmap
def pooled(X: Array, weight: Array, penalties: Array) -> tuple[Array, Array]:
    """Return the weights and penalties to choose coordinates by.

    Lanes that share X share these too, and so one conditioned copy of X serves them all.
    """
    return weight, penalties


@pooled.def_vmap
def _(
    lanes: int, batched: list[bool], X: Array, weight: Array, penalties: Array
) -> tuple[Any, Any]:
    if batched[0]:
        return (weight, penalties), tuple(batched[1:])
    weight, penalties = (
        weight.mean(axis=0) if batched[1] else weight,
        penalties.min(axis=0) if batched[2] else penalties,
    )
    return pooled(X, weight, penalties), (False, False)


@custom_vmap
def shared_start(start: Array, weight: Array, objective: Objective, table: Table) -> Array:
    """Return where to start. Lanes that differ only in `weight` start at their pooled optimum.

    That saves a bootstrap a step or two.
    """
    return start


@shared_start.def_vmap
def _(
    lanes: int, batched: list[Any], start: Array, weight: Array, objective: Objective, table: Table
) -> tuple[Array, bool]:
    if (
        objective.l1 is not None
        or not batched[1]
        or any(jax.tree.leaves((batched[2]._replace(gauge=None), batched[3])))
    ):
        return start, batched[0]
    table = Table(table.rows._replace(weight=weight.mean(axis=0)))
    if batched[2].gauge:
        objective = objective._replace(gauge=jnp.nanmean(objective.gauge, axis=0))
    newton = Newton(*jnp.array([1e-5, 0], weight.dtype))
    first = newton.init(jnp.nanmean(start, axis=0) if batched[0] else start)
    end = compiled_loop(newton, objective, table, first, 10).state
    return jnp.where(end.status == Status.CONVERGED, end.point, start), batched[0]
