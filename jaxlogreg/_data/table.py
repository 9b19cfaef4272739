"""Rows held as JAX arrays, already in the solver's coordinates, and evaluated all at once."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlogreg._arrays import Array
from jaxlogreg._objective.evaluation import Evaluation, Order, Rows
from jaxlogreg._objective.objective import Objective


class Table(NamedTuple):
    """A source that can be traced, differentiated and indexed at random. It is a copy of X."""

    rows: Rows

    @functools.partial(jax.jit, static_argnames="order")
    def total(self, objective: Objective, point: Array, order: Order) -> Evaluation:
        return objective.over(self.rows, point, order)

    def estimate(self, objective: Objective, point: Array, index: Array | None) -> Evaluation:
        """Return the whole objective as estimated from some rows, or from all if index is None."""
        point = jnp.where(objective.free, point, 0)
        part = self if index is None else Table(self.rows.take(index))
        boost = len(self.rows.y) / len(part.rows.y)
        total = jax.tree.map(lambda sum_: boost * sum_, part.total(objective, point, 1))
        return objective.complete(point, total)
