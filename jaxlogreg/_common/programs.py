"""Compile a function as a small program of its own, or as a part of the caller's."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxlogreg._common.precision import is_traced

Result = TypeVar("Result")

# JAX 0.10's older code generator compiles our many small kernels in two thirds of the time.
QUICK_COMPILE = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None


def compiled(
    function: Callable[..., Result], static: tuple[int, ...] = ()
) -> Callable[..., Result]:
    """As `jax.jit`, with the compiler options that only an outermost program may have."""
    inner = jax.jit(function, static_argnums=static)
    outer = jax.jit(function, static_argnums=static, compiler_options=QUICK_COMPILE)

    @functools.wraps(function)
    def call(*arguments: Any) -> Result:
        return (inner if is_traced(arguments) else outer)(*arguments)

    return call
