"""The caller's own loss, as a likelihood whose derivatives come from autodiff."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jaxlogreg._arrays import Array, has_tracer
from jaxlogreg._objective.likelihood import Terms


@dataclass(frozen=True)
class _Program:
    """A traced loss, compared by what it computes.

    Compared by identity, a function that reads a variable would keep its first value for good,
    and every new lambda would compile anew.
    """

    text: str
    jaxpr: Any = field(compare=False)
    y_dtype: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Custom:
    """A likelihood whose leaves are the values that the loss closes over, traced or not."""

    constants: list[Array]
    program: _Program = field(metadata={"static": True})

    @classmethod
    def of(cls, loss: Callable[[Array, Array], Array], y_dtype: Any) -> "Custom":
        traced, logit, y = _trace(loss, y_dtype)
        constants = list(traced.consts)
        shapes = [jax.ShapeDtypeStruct(jnp.shape(c), jnp.result_type(c)) for c in constants]
        unnamed = _Program("", traced.jaxpr, y.dtype)
        lowered = jax.jit(lambda *args: _terms(unnamed, *args)).lower(shapes, logit, y)
        return cls(constants, _Program(lowered.as_text(), traced.jaxpr, y.dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    def terms(self, logits: Array, y: Array) -> Terms:
        return jax.vmap(lambda *row: _terms(self.program, self.constants, *row))(logits, y)

    def weighted(self, logits: Array, y: Array, weight: Array) -> Terms:
        # A row of weight 0 may hold junk at which the loss is not finite.
        plain = jax.lax.stop_gradient(self.terms(logits, y))
        junk = (weight == 0) & ~jnp.isfinite(sum(plain[:3]))
        terms = self.terms(jnp.where(junk, 0, logits), jnp.where(junk, y[jnp.argmax(weight)], y))
        return Terms(*(weight * term for term in terms[:3]))

    def null_intercept(self, y: Array, share: Array) -> Array:
        return 0 * share[0]

    def size(self, y: Array, weight: Array) -> Array:
        _, residual, curvature, _ = self.weighted(jnp.zeros_like(weight), y, weight)
        return jnp.nan_to_num(jnp.sum(jnp.abs(residual) + jnp.abs(curvature)), posinf=0)


def closes_over_tracer(loss: Callable[[Array, Array], Array]) -> bool:
    """Return whether the loss reads a value that `grad` or `vmap` is tracing."""
    for y_dtype in (int, float, bool):  # The type of y is not known yet.
        with contextlib.suppress(Exception):
            return has_tracer(_trace(loss, y_dtype)[0].consts)
    return False


def _trace(loss: Callable[[Array, Array], Array], y_dtype: Any) -> tuple[Any, Any, Any]:
    """Return the loss as a closed jaxpr, and the types of its two arguments."""
    logit = jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(float))
    y = jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(y_dtype))
    y = logit if jnp.issubdtype(y.dtype, jnp.floating) else y
    try:
        traced, result = jax.make_jaxpr(lambda *row: loss(*row), return_shape=True)(logit, y)
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            "JAX cannot trace the loss. Write it with jax.numpy, using jnp.where for `if`."
        ) from error
    if getattr(result, "shape", None) != ():
        raise ValueError(f"The loss returned {result}. It must return one number for one row.")
    return traced, logit, y


def _terms(program: _Program, constants: list[Array], logit: Array, y: Array) -> Terms:
    def loss(z: Array) -> Array:
        (value,) = jax.core.eval_jaxpr(program.jaxpr, constants, z, y.astype(program.y_dtype))
        return value.astype(z.dtype)

    (value, residual), (_, curvature) = jax.jvp(
        jax.value_and_grad(loss), [logit], [jnp.ones_like(logit)]
    )
    return Terms(value, residual, curvature)
