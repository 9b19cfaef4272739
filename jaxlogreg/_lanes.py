"""Rules for `vmap`, for the work that its own way of batching would not suit."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax import lax
from jax.custom_batching import custom_vmap

from jaxlogreg._arrays import Array, has_tracer

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def lane_by_lane(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Return the function of pytrees, whose `vmap` is a loop on the CPU. It has no derivative."""
    traced = custom_vmap(function)
    plain: Callable[..., Any] = function
    traced.def_vmap(lambda _, batched, *arguments: over_lanes(traced, function, batched, arguments))

    @functools.wraps(function)
    def either(*arguments: Any) -> Any:
        return traced(*arguments) if has_tracer(*arguments) else plain(*arguments)

    return either  # type: ignore[return-value]


def over_lanes(
    on_cpu: Callable[..., Any], elsewhere: Callable[..., Any], batched: Any, arguments: Any
) -> tuple[Any, Any]:
    """Return a rule's result for `custom_vmap`: a loop of one function, or `vmap` of the other."""
    leaves, tree = jax.tree.flatten(arguments)
    moving = [k for k, has_lanes in enumerate(jax.tree.leaves(batched)) if has_lanes]

    def of_lane(function: Callable[..., Any], values: list[Array]) -> Any:
        own = dict(zip(moving, values, strict=True))
        return function(
            *jax.tree.unflatten(tree, [own.get(k, leaf) for k, leaf in enumerate(leaves)])
        )

    loop = functools.partial(lax.map, functools.partial(of_lane, on_cpu))
    values = [leaves[k] for k in moving]
    if jax.default_backend() == "cpu":  # There is then no other way to trace.
        result = loop(values)
    else:
        batch = jax.vmap(functools.partial(of_lane, elsewhere))
        result = lax.platform_dependent(values, cpu=loop, default=batch)
    return result, jax.tree.map(lambda _: True, result)


def vmapped(function: Callable[..., Any], batched: Any, arguments: Any) -> tuple[Any, Any]:
    """Return a rule's result for `custom_vmap`: plain `vmap` of the function."""
    axes = jax.tree.map(lambda has_lanes: 0 if has_lanes else None, tuple(batched))
    result = jax.vmap(function, axes)(*arguments)
    return result, jax.tree.map(lambda _: True, result)
