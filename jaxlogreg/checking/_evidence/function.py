"""The caller's code, seen as a function of one flat float64 vector."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg._common.arrays import Array
from jaxlogreg._common.programs import QUICK_COMPILE
from jaxlogreg.checking._evidence.layout import ParameterLayout
from jaxlogreg.checking._evidence.probes import Probe

BATCH = 64  # Points go to compiled code this many at a time, so that it has one shape.


class Function:
    """A loss (order 0), a gradient (order 1) or a Hessian (order 2).

    Args:
        fixed: The other arguments, if they never change. They may then be of any type.
    """

    def __init__(
        self,
        code: Callable[..., Any],
        order: int,
        layout: ParameterLayout,
        fixed: tuple[Any, ...] | None,
    ) -> None:
        self.code, self.order, self.layout, self.fixed = code, order, layout, fixed
        self.n_outputs = layout.size if order else 1
        self._values, self._slopes = _Compiled(self._traced), _Compiled(jax.jacrev(self._traced))

    def __call__(self, theta: np.ndarray, rest: tuple[Any, ...]) -> np.ndarray:
        """Call the code as it stands, on copies that it is free to overwrite."""
        value = call_on_copies(self.code, self.layout.unflatten(theta), *rest)
        if self.order == 0 and isinstance(value, float):  # A short cut, taken 50,000 times.
            return np.array([value])
        return np.atleast_1d(self.layout.flatten(value, self.order))

    def values(self, points: np.ndarray, probe: Probe) -> np.ndarray:
        """Return the values at many points, shape (points, outputs); NaN where the code raises."""
        values = self._values(points, self._varying(probe))
        return (
            np.array([self._or_nan(point, probe) for point in points]) if values is None else values
        )

    def autodiff(self, points: np.ndarray, probe: Probe) -> np.ndarray | None:
        """Return JAX's derivative, shape (points, outputs, parameters), if it can be had."""
        return self._slopes(points, self._varying(probe))

    def closes_over_float32(self, probe: Probe) -> bool:
        try:
            constants = jax.make_jaxpr(self._traced)(probe.theta, self._varying(probe)).consts
        except Exception:
            return False
        return any(value.dtype == np.float32 and value.ndim for value in constants)

    def _varying(self, probe: Probe) -> tuple[Any, ...]:
        return probe.rest if self.fixed is None else ()

    def _traced(self, theta: Array, rest: tuple[Any, ...]) -> Array:
        value = self.code(self.layout.unflatten(theta), *_with_arrays(self.fixed or rest, np.array))
        return jnp.atleast_1d(self.layout.flatten(value, self.order))

    def _or_nan(self, theta: np.ndarray, probe: Probe) -> np.ndarray:
        try:
            return self(theta, probe.rest)
        except Exception:
            return np.full(self.n_outputs, np.nan)


class _Compiled:
    """Maps a function over points under jit, or returns None if it cannot be traced."""

    def __init__(self, function: Callable[[Array, Any], Array]) -> None:
        def mapped(points: Array, rest: Any) -> Array:
            return jax.lax.map(lambda point: function(point, rest), points)

        self._mapped: Any = jax.jit(mapped, compiler_options=QUICK_COMPILE)

    def __call__(self, points: np.ndarray, rest: Any) -> np.ndarray | None:
        if self._mapped is None:
            return None
        batches = np.resize(points, (-(-len(points) // BATCH), BATCH, points.shape[1]))
        try:
            return np.concatenate([self._mapped(batch, rest) for batch in batches])[: len(points)]
        except Exception:
            self._mapped = None
            return None


def call_on_copies(code: Callable[..., Any], *arguments: Any) -> Any:
    """Call the code on NumPy's arrays or, failing that, JAX's. Raise the first exception."""
    try:
        return code(*_with_arrays(arguments, np.array))
    except (AttributeError, TypeError) as first:  # It may need JAX arrays, for `.at` say.
        try:
            return code(*_with_arrays(arguments, jnp.array))
        except Exception:
            raise first from None


def _with_arrays(arguments: tuple[Any, ...], convert: Callable[[Any], Any]) -> tuple[Any, ...]:
    def converted(argument: Any) -> Any:
        if type(argument) is np.ndarray:
            return convert(argument)
        return jax.tree.map(lambda a: convert(a) if type(a) is np.ndarray else a, argument)

    return tuple(map(converted, arguments))
