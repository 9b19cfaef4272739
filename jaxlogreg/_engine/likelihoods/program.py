"""A caller's function, traced, and compared by what it computes.

Compared by identity, a function that reads a variable would keep its first value for good, and
every new lambda would compile anew.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr

from jaxlogreg._common.arrays import Array, PyTree
from jaxlogreg._common.precision import automatic_axes


@dataclass(frozen=True)
class Program:
    text: str
    jaxpr: Jaxpr = field(compare=False)
    result: jax.tree_util.PyTreeDef

    @classmethod
    @automatic_axes()
    def of(
        cls,
        function: Callable[..., PyTree],
        arguments: tuple[jax.ShapeDtypeStruct, ...],
        use: Callable[..., PyTree],
    ) -> tuple["Program", list[Array]]:
        """Return the program, and the values that the function closes over, traced or not.

        `use(program, constants, *arguments)` is all that will be asked of it, derivatives included.
        """
        traced, result = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*arguments)
        unnamed, constants = cls("", traced.jaxpr, jax.tree.structure(result)), list(traced.consts)
        shapes = [jax.ShapeDtypeStruct(jnp.shape(c), jnp.result_type(c)) for c in constants]
        lowered = jax.jit(lambda *a: use(unnamed, *a), keep_unused=True).lower(shapes, *arguments)
        return cls(lowered.as_text(), traced.jaxpr, unnamed.result), constants

    @property
    def inputs(self) -> list[ShapedArray]:
        return [var.aval for var in self.jaxpr.invars if isinstance(var.aval, ShapedArray)]

    @property
    def outputs(self) -> list[ShapedArray]:
        return [var.aval for var in self.jaxpr.outvars if isinstance(var.aval, ShapedArray)]

    def __call__(self, constants: list[Array], *arguments: Array) -> PyTree:
        pairs = zip(arguments, self.inputs, strict=True)
        cast = (argument.astype(wanted.dtype) for argument, wanted in pairs)
        return jax.tree.unflatten(self.result, jax.core.eval_jaxpr(self.jaxpr, constants, *cast))
