"""Operations that run on NumPy arrays in an ordinary call, and on tracers under a transform.

Passes over the rows are always compiled. Between two long passes, a solver's step runs in NumPy:
compiling it would take a second, and running it takes 0.3 ms.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax.core import Tracer
from scipy.linalg import lapack

Array: TypeAlias = Any
"""A NumPy array, a JAX array or a tracer."""

Tree = TypeVar("Tree")

# JAX 0.10's older code generator compiles our many small kernels in two thirds of the time.
QUICK_COMPILE = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None


def has_tracer(*trees: Any) -> bool:
    """Return whether any leaf is a value that a JAX transform is tracing."""
    return any(
        issubclass(kind, Tracer) for kind in set(map(type, jax.tree_util.tree_leaves(trees)))
    )


def namespace(*trees: Any) -> ModuleType:
    """Return `jax.numpy` if any leaf is traced, and otherwise NumPy."""
    return jnp if has_tracer(*trees) else np


def matmul(a: Array, b: Array) -> Array:
    """Return `a @ b` at full precision; NVIDIA cards otherwise round float32 to TF32."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a @ b
    # float64 is never rounded, and on the CPU the request can select a slower kernel.
    return jnp.matmul(a, b, precision=None if a.dtype == np.float64 else "highest")


def select(condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    if not isinstance(condition, Tracer):
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def cond(condition: Array, if_true: Callable[[], Tree], if_false: Callable[[], Tree]) -> Tree:
    if isinstance(condition, Tracer):
        return jax.lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def while_loop(goes_on: Callable[[Tree], Array], step: Callable[[Tree], Tree], value: Tree) -> Tree:
    if has_tracer(value):
        return jax.lax.while_loop(goes_on, step, value)
    while goes_on(value):
        value = step(value)
    return value


def cholesky(matrix: Array) -> Array:
    """Return the lower Cholesky factor, or NaNs if the matrix is not positive definite."""
    if has_tracer(matrix):
        return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    lower, failure = lapack.dpotrf(matrix, lower=True)
    return lower * np.nan if failure else lower


def cholesky_solve(lower: Array, right: Array) -> Array:
    if has_tracer(lower, right):
        return jax.scipy.linalg.cho_solve((lower, True), right)
    return lapack.dpotrs(lower, right, lower=True)[0]


def triangular_solve(upper: Array, right: Array, transpose: bool = False) -> Array:
    if has_tracer(upper, right):
        return jax.scipy.linalg.solve_triangular(upper, right, trans=int(transpose))
    return lapack.dtrtrs(upper, right, trans=int(transpose))[0]
