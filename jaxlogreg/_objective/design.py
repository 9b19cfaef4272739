"""The few products that the objective needs of a matrix, whose first column is a constant."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg._arrays import Array, has_tracer, matmul, namespace
from jaxlogreg._objective.gram import gram


def largest_power(dtype: Any) -> float:
    """Return where powers of entries are capped. A sum this large bounds nothing."""
    return float(jnp.finfo(dtype).max) ** 0.8


class Design(Protocol):
    """Z, of shape (n, p). A vector argument may have a second axis, for the classes."""

    def times(self, point: Array) -> Array:
        """Return Z point."""

    def transposed(self, values: Array, power: int = 1) -> Array:
        """Return (Z ** power)' values."""

    def grams(self, weights: Array) -> Array:
        """Return Z' diag(c) Z for each row c of `weights`."""


class Dense(NamedTuple):
    """The constant stays apart from the columns: joining them can triple the time of a pass."""

    constant: Array
    columns: Array

    def times(self, point: Array) -> Array:
        return self.constant * point[0] + matmul(self.columns, point[1:])

    def transposed(self, values: Array, power: int = 1) -> Array:
        xp, Z = namespace(self, values), self.columns
        if power > 1:
            Z = xp.minimum(Z * Z if power == 2 else xp.square(Z * Z), largest_power(Z.dtype))
        first = self.constant**power * values.sum(axis=0, keepdims=True)
        return xp.concatenate([first, matmul(values.T, Z).T])

    def grams(self, weights: Array) -> Array:
        xp = namespace(self, weights)
        Z = xp.concatenate([xp.full((len(self.columns), 1), self.constant), self.columns], axis=1)
        if has_tracer(Z, weights):
            return (
                gram(Z, weights[0])[None]
                if len(weights) == 1
                else jax.vmap(gram, (None, 0))(Z, weights)
            )
        return np.array([_gram_in_numpy(Z, c) for c in weights])


def _gram_in_numpy(Z: np.ndarray, c: np.ndarray) -> np.ndarray:
    # NumPy halves the work of a product of a matrix with its own transpose.
    rooted = Z * np.sqrt(np.abs(c))[:, None]
    negative = rooted[c < 0]
    return rooted.T @ rooted - 2 * (negative.T @ negative)
