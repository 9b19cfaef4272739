"""Rules for `vmap`: what a batch can share, and the work that its own batching would not suit."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from jaxlogreg._common.arrays import Array, PyTree, Tree, has_tracer

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def one_by_one(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Return the function of pytrees, whose `vmap` is a loop on the CPU. It has no derivative."""
    traced = custom_vmap(function)
    plain: Callable[..., PyTree] = function
    traced.def_vmap(
        lambda _, batched, *arguments: over_members(traced, function, batched, arguments)
    )

    @functools.wraps(function)
    def either(*arguments: PyTree) -> PyTree:
        return traced(*arguments) if has_tracer(*arguments) else plain(*arguments)

    return either  # type: ignore[return-value]


def over_members(
    on_cpu: Callable[..., PyTree],
    elsewhere: Callable[..., PyTree],
    batched: PyTree,
    arguments: PyTree,
) -> tuple[PyTree, PyTree]:
    """Return a rule's result for `custom_vmap`: a loop of one function, or `vmap` of the other."""
    leaves, tree = jax.tree.flatten(arguments)
    moving = [k for k, is_batched in enumerate(jax.tree.leaves(batched)) if is_batched]

    def of_member(function: Callable[..., PyTree], values: list[Array]) -> PyTree:
        own = dict(zip(moving, values, strict=True))
        return function(
            *jax.tree.unflatten(tree, [own.get(k, leaf) for k, leaf in enumerate(leaves)])
        )

    loop = functools.partial(lax.map, functools.partial(of_member, on_cpu))
    values = [leaves[k] for k in moving]
    if jax.default_backend() == "cpu":  # There is then no other way to trace.
        result = loop(values)
    else:
        batch = jax.vmap(functools.partial(of_member, elsewhere))
        result = lax.platform_dependent(values, cpu=loop, default=batch)
    return result, jax.tree.map(lambda _: True, result)


def vmapped(
    function: Callable[..., PyTree], batched: PyTree, arguments: PyTree
) -> tuple[PyTree, PyTree]:
    """Return a rule's result for `custom_vmap`: plain `vmap` of the function."""
    axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
    result = jax.vmap(function, axes)(*arguments)
    return result, jax.tree.map(lambda _: True, result)


def pooled(X: Array, values: Tree) -> Tree:
    """Return each value's mean over the members that share X, counting as 0 any that is not finite.

    Whatever is then made of X and these values, such as coordinates, a sample or a
    preconditioner, is made once for all those members.
    """
    return _mean(X, values) if has_tracer(X, values) else values


def least(X: Array, values: Tree) -> Tree:
    """As `pooled`, with the least of the values that are not negative."""
    return _least(X, values) if has_tracer(X, values) else values


def _over_batch(reduce: Callable[[Array], Array]) -> Callable[[Array, PyTree], PyTree]:
    @custom_vmap
    def share(X: Array, values: PyTree) -> PyTree:
        return values

    @share.def_vmap
    def _(size: int, batched: list[PyTree], X: Array, values: PyTree) -> tuple[PyTree, PyTree]:
        if batched[0]:
            return values, batched[1]
        reduced = jax.tree.map(lambda v, mapped: reduce(v) if mapped else v, values, batched[1])
        return share(X, reduced), jax.tree.map(lambda _: False, reduced)

    return share


_mean = _over_batch(lambda value: jnp.where(jnp.isfinite(value), value, 0).mean(axis=0))
_least = _over_batch(lambda value: jnp.where(value >= 0, value, jnp.inf).min(axis=0))
