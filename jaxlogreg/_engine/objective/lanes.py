"""What the lanes of a `vmap` can share. Outside `vmap`, this changes nothing."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jaxlogreg._arrays import Array, Tree, has_tracer


def pooled(X: Array, values: Tree) -> Tree:
    """Return each value's mean over the lanes that share X, counting as 0 any that is not finite.

    Whatever is then made of X and these values, such as coordinates, a sample or a
    preconditioner, is made once for all those lanes.
    """
    return _mean(X, values) if has_tracer(X, values) else values


def least(X: Array, values: Tree) -> Tree:
    """As `pooled`, with the least of the values that are not negative."""
    return _least(X, values) if has_tracer(X, values) else values


def _over_lanes(reduce: Callable[[Array], Array]) -> Callable[[Array, Any], Any]:
    @custom_vmap
    def share(X: Array, values: Any) -> Any:
        return values

    @share.def_vmap
    def _(lanes: int, batched: list[Any], X: Array, values: Any) -> tuple[Any, Any]:
        if batched[0]:
            return values, batched[1]
        reduced = jax.tree.map(lambda v, mapped: reduce(v) if mapped else v, values, batched[1])
        return share(X, reduced), jax.tree.map(lambda _: False, reduced)

    return share


_mean = _over_lanes(lambda value: jnp.where(jnp.isfinite(value), value, 0).mean(axis=0))
_least = _over_lanes(lambda value: jnp.where(value >= 0, value, jnp.inf).min(axis=0))
