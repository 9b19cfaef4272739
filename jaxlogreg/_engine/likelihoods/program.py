"""A caller's function, traced, and compared by what it computes.

Compared by identity, a function that reads a variable would keep its first value for good, and
every new lambda would compile anew.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jaxlogreg._arrays import Array


@dataclass(frozen=True)
class Program:
    text: str
    jaxpr: Any = field(compare=False)
    result: Any

    @classmethod
    def of(
        cls, function: Callable[..., Any], arguments: tuple[Any, ...], use: Callable[..., Any]
    ) -> tuple["Program", list[Array]]:
        """Return the program, and the values that the function closes over, traced or not.

        `use(program, constants, *arguments)` is all that will be asked of it, derivatives included.
        """
        traced, result = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*arguments)
        unnamed, constants = cls("", traced.jaxpr, jax.tree.structure(result)), list(traced.consts)
        shapes = [jax.ShapeDtypeStruct(jnp.shape(c), jnp.result_type(c)) for c in constants]
        lowered = jax.jit(lambda *a: use(unnamed, *a), keep_unused=True).lower(shapes, *arguments)
        return cls(lowered.as_text(), traced.jaxpr, unnamed.result), constants

    def __call__(self, constants: list[Array], *arguments: Array) -> Any:
        pairs = zip(arguments, self.jaxpr.invars, strict=True)
        cast = (argument.astype(wanted.aval.dtype) for argument, wanted in pairs)
        return jax.tree.unflatten(self.result, jax.core.eval_jaxpr(self.jaxpr, constants, *cast))
