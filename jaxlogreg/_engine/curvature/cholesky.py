"""A Hessian made ready to step with: its Cholesky factor, damped as little as will do."""

import functools
from typing import NamedTuple

import numpy as np

from jaxlogreg._arrays import Array, cholesky, cholesky_solve, namespace, plus_diagonal, while_loop


class Cholesky(NamedTuple):
    """A factored Hessian: H / (unit unit') + damping I = lower lower'."""

    lower: Array
    unit: Array
    damping: Array

    def solve(self, vector: Array) -> Array:
        """Return H^-1 vector."""
        return cholesky_solve(self.lower, vector / self.unit) / self.unit

    def least_eigenvalue(self) -> Array:
        """Return an estimate of it by inverse iteration. One step can be a hundredfold off."""
        vector = cholesky_solve(self.lower, _probe(len(self.unit), self.unit.dtype))
        return 1 / abs(cholesky_solve(self.lower, vector / abs(vector).max())).max()

    def is_regular(self) -> Array:
        """Return whether the curvature in every direction stands clear of rounding and damping."""
        return self.least_eigenvalue() > 50 * self.damping


def factorize(hessian: Array, size: Array, roundings: float = 2) -> Cholesky:
    """Return `hessian` factored.

    Args:
        hessian: A symmetric matrix, which may be singular or indefinite.
        size: The size of the terms in the gradient. A curvature below their rounding error
            says nothing, however it compares with the rest of the diagonal.
        roundings: The least damping, in units of the type's rounding error.
    """
    xp = namespace(hessian)
    unit = xp.sqrt(abs(hessian.diagonal()) + size)
    scaled = hessian / unit
    scaled /= unit[:, None]

    def failed(attempt: tuple[Array, Array]) -> Array:
        lower, damping = attempt
        # No damping cures a NaN.
        return ~xp.isfinite(lower[-1, -1]) & (damping < 1e6) & xp.isfinite(unit[0] + unit[-1])

    def retry(attempt: tuple[Array, Array]) -> tuple[Array, Array]:
        damping = 10 * attempt[1]
        return cholesky(plus_diagonal(scaled, damping)), damping

    least = unit.dtype.type(np.finfo(unit.dtype).eps * roundings / 10)
    first = retry((None, least)) if xp is np else (scaled * np.nan, least)
    lower, damping = while_loop(failed, retry, first)
    return Cholesky(lower, unit, damping)


@functools.lru_cache(maxsize=4)
def _probe(size: int, dtype: np.dtype) -> np.ndarray:
    """No pattern in data is orthogonal to this vector."""
    return np.cos(np.arange(1, size + 1) ** 2).astype(dtype)
