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
from jax.custom_batching import custom_vmap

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
    """As NumPy's own, which takes four times as long over one number."""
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
    """Return the sum of each row, shape (n, 1). NumPy's own sum is slow along a short axis."""
    if isinstance(matrix, np.ndarray):
        return matrix @ np.ones((matrix.shape[1], 1), matrix.dtype)
    return matrix.sum(axis=1, keepdims=True)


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
    return values * (weight if weight.ndim == values.ndim else weight[:, None])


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


def select(condition: Flag | bool, if_true: Tree, if_false: Tree) -> Tree:
    if not isinstance(condition, Tracer):
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def when(condition: Flag | bool, work: Callable[[], Tree], otherwise: Tree) -> Tree:
    """As `lax.cond`, which under `vmap` would copy X for every member if the work reads it."""
    if not isinstance(condition, Tracer):
        return work() if condition else otherwise
    done = jax.lax.cond(_in_any_member(condition), work, lambda: otherwise)
    return _in_own_member(condition, done, otherwise)


@custom_vmap
def _in_any_member(condition: Array) -> Array:
    return condition


@_in_any_member.def_vmap
def _(size: int, batched: list[bool], condition: Array) -> tuple[Array, bool]:
    return _in_any_member(condition.any(axis=0)), False


@custom_vmap
def _in_own_member(condition: Array, done: Tree, otherwise: Tree) -> Tree:
    return done


@_in_own_member.def_vmap
def _(size: int, batched: PyTree, *arguments: PyTree) -> tuple[PyTree, PyTree]:
    if not batched[0]:
        return _in_own_member(*arguments), batched[1]
    axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
    result = jax.vmap(select, axes)(*arguments)
    return result, jax.tree.map(lambda _: True, result)


def while_loop(goes_on: Callable[[Tree], Flag], step: Callable[[Tree], Tree], value: Tree) -> Tree:
    if has_tracer(*value) if isinstance(value, tuple) else has_tracer(value):
        return jax.lax.while_loop(goes_on, step, value)
    while goes_on(value):
        value = step(value)
    return value


def fori_loop(count: int, step: Callable[[Array | int, Tree], Tree], value: Tree) -> Tree:
    if has_tracer(value):
        return jax.lax.fori_loop(0, count, step, value)
    for index in range(count):
        value = step(index, value)
    return value
