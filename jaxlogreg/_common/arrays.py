"""Operations that run on NumPy arrays in an eager call, and on tracers under a transform.

The engine is written once, with these. On the host a solver's step runs in NumPy, since compiling
it would take a second and running it takes 0.3 ms.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

Array: TypeAlias = np.ndarray | jax.Array
"""A tracer counts as a `jax.Array`."""

Scalar: TypeAlias = Array | np.number
"""One number, which may be traced."""

Flag: TypeAlias = Array | np.bool_
"""One truth value, which may be traced. Python's own would not do, since ~True is -2."""

DType: TypeAlias = np.dtype | type

PyTree: TypeAlias = Any
"""Arrays in containers of any kind, nested in any way."""

Tree = TypeVar("Tree")

SMALL_CONSTANT = 300  # Rows of an identity matrix that a program may hold: under a megabyte.
_PLAIN = frozenset(
    [np.ndarray, np.float64, np.float32, np.int32, np.bool_, float, int, bool, type(None)]
)


absolute: Callable[[Array], Array] = abs  # type: ignore[assignment]
"""`abs`, whose result for an `Array` the type checker would take to be any object."""


def has_tracer(*trees: object) -> bool:
    """Return whether any leaf is a value that a JAX transform is tracing."""
    if _PLAIN.issuperset(map(type, trees)):  # A small fit asks hundreds of times.
        return False
    return any(
        issubclass(kind, Tracer) for kind in set(map(type, jax.tree_util.tree_leaves(trees)))
    )


def namespace(*trees: object) -> ModuleType:
    """Return `jax.numpy` if any leaf is traced, and otherwise NumPy."""
    return np if _PLAIN.issuperset(map(type, trees)) or not has_tracer(*trees) else jnp


def clip(values: Array, least: Scalar | float, most: Scalar | float) -> Array:
    """As NumPy's own, which is slow over one number."""
    xp = namespace(values, least, most)
    return xp.minimum(xp.maximum(values, least), most)


def matmul(a: Array, b: Array) -> Array:
    """Return `a @ b` at full precision; NVIDIA cards otherwise round float32 to TF32."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a @ b
    # float64 is never rounded, and on the CPU the request can select a slower kernel.
    return jnp.matmul(a, b, precision=None if a.dtype == np.float64 else "highest")


def to_host(tree: Tree) -> Tree:
    """Return results as NumPy arrays, unless they are traced. Every wait for a device is here."""
    return tree if has_tracer(tree) else jax.device_get(tree)


def row_sums(matrix: Array) -> Array:
    """Return the sum of each row, shape (n, 1).

    NumPy's own sum is slow along a short axis. Under `vmap`, jaxlib 0.10.2 gets a sum wrong on the
    CPU if it can fuse it with two uses of an array that the batch shares.
    """
    return matmul(matrix, np.ones((matrix.shape[1], 1), matrix.dtype))


def per_row(values: Array, like: Array) -> Array:
    """Return each row's value, to broadcast against a matrix. Its transpose is `row_sums`."""
    if isinstance(values, np.ndarray):
        return values[:, None]
    return matmul(values[:, None], np.ones((1, like.shape[1]), values.dtype))


def column_sums(values: Array) -> Array:
    """Return the sum over the rows, as one row."""
    if values.ndim == 2 and isinstance(values, np.ndarray):
        return np.ones((1, len(values)), values.dtype) @ values
    return values.sum(axis=0, keepdims=True)


def is_broadcast(values: Array) -> bool:
    """Return whether one number stands for every row, as for absent weights and offsets."""
    return type(values) is np.ndarray and values.strides == (0,) and len(values) > 0


def is_constant(values: Array, number: float) -> bool:
    """Return whether this is the number, broadcast."""
    return is_broadcast(values) and bool(values[0] == number)


def weighted(weight: Array, values: Array) -> Array:
    """Return each row's values times its weight, or the very same array if there are no weights."""
    if is_constant(weight, 1):
        return values
    return values * (weight if weight.ndim == values.ndim else per_row(weight, values))


def cast(tree: Tree, dtype: DType) -> Tree:
    """Return a tree with its floating-point leaves in another type."""

    def of_leaf(leaf: Array) -> Array:
        if getattr(leaf, "dtype", None) not in (np.float32, np.float64):
            return leaf
        if isinstance(leaf, np.ndarray) and leaf.strides == (0,) and leaf.size:
            return np.ndarray(leaf.shape, dtype, leaf[:1].astype(dtype), strides=(0,))
        return leaf.astype(dtype)

    return jax.tree.map(of_leaf, tree)


def identity(like: Array) -> Array:
    """Return an identity matrix as wide as `like`. A small one is a constant, and so no kernel."""
    size = like.shape[-1]
    return (namespace(like) if size > SMALL_CONSTANT else np).eye(size, dtype=like.dtype)


def plus_diagonal(matrix: Array, diagonal: Scalar) -> Array:
    """Return the matrix with a vector or a number added to its diagonal."""
    if has_tracer(matrix, diagonal):
        return matrix + identity(matrix) * diagonal
    result = matrix.copy()
    result.reshape(-1)[:: len(matrix) + 1] += diagonal
    return result


def assigned(array: Array, index: Array | int | tuple[Array, ...], values: Array | float) -> Array:
    """Return `array` with `values` at `index`. A NumPy array is changed in place."""
    if has_tracer(array, index, values):
        return jnp.asarray(array).at[index].set(values)
    array[index] = values
    return array


def padded(rows: Array, last: Scalar | int) -> Array:
    """Return a traced record whose row `last` is repeated in all that follow."""
    return jnp.asarray(rows)[jnp.minimum(np.arange(len(rows)), last)]
