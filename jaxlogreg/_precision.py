"""Precision: float64 for ordinary calls, the caller's own under a JAX transform."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = Any
"""A NumPy array, a JAX array or a tracer. Much of the package runs on all three."""


def has_tracer(*trees: Any) -> bool:
    """Return whether any leaf is a value that a JAX transform is tracing."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_traced(*trees: Any) -> bool:
    """Return whether the call runs under a transform, even one that closes over its data."""
    return has_tracer(*trees) or has_tracer(jax.device_put(np.False_))


def namespace(*trees: Any) -> ModuleType:
    """Return `jax.numpy` if any leaf is traced, and otherwise NumPy, which compiles nothing."""
    return jnp if has_tracer(*trees) else np


@contextmanager
def float64() -> Iterator[None]:
    """Turn 64-bit mode on for this thread alone. Unsafe under a caller's transform."""
    with jax.enable_x64(True):
        yield


def to_jax(value: Any, dtype: Any = None) -> jax.Array:
    """Return `value` as a JAX array in the precision now in force."""
    if not isinstance(value, jax.Array):
        # JAX remembers arrays by identity, with the precision they were first converted to.
        value = np.asarray(value).view()
    return jnp.asarray(value, jax.dtypes.canonicalize_dtype(dtype or value.dtype))


def matmul(a: Array, b: Array) -> Array:
    """Return `a @ b` at full precision; NVIDIA cards otherwise round float32 to TF32."""
    if isinstance(a, jax.Array) or isinstance(b, jax.Array):
        return jnp.matmul(a, b, precision="highest")
    return a @ b


def keeps_float64(function: Callable[..., Array]) -> Callable[..., Array]:
    """Make a function of arrays honour float64 arguments while 64-bit mode is off.

    It then returns a NumPy array, since a float64 `jax.Array` would drop to float32 at the
    caller's next operation.
    """

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Array:
        leaves = jax.tree.leaves((args, kwargs))
        wide = any(getattr(leaf, "dtype", type(leaf)) in (np.float64, float) for leaf in leaves)
        if not wide or jax.config.read("jax_enable_x64") or is_traced(leaves):
            return function(*args, **kwargs)
        with float64():
            return np.asarray(function(*args, **kwargs))[()]

    return wrapped
