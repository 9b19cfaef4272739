"""A Hessian made ready to step with: its Cholesky factor, damped as little as will do."""

import functools
from typing import NamedTuple

import numpy as np

from jaxlogreg._common.arrays import Array, Flag, absolute, namespace, plus_diagonal
from jaxlogreg._common.batching import one_by_one
from jaxlogreg._common.control import while_loop
from jaxlogreg._common.linalg import cholesky, cholesky_solve


class Cholesky(NamedTuple):
    """A factored Hessian: H / (unit unit') + damping I = lower lower'."""

    lower: Array
    unit: Array
    damping: Array

    def solve(self, vector: Array) -> Array:
        """Return H^-1 vector."""
        return cholesky_solve(self.lower, vector / self.unit) / self.unit

    @one_by_one
    def least_eigenvalue(self) -> Array:
        """Return an estimate of it by inverse iteration. One step can be a hundredfold off."""
        vector = cholesky_solve(self.lower, probe(len(self.unit), self.unit.dtype))
        return 1 / absolute(cholesky_solve(self.lower, vector / absolute(vector).max())).max()

    def stands_clear(self, eigenvalue: Array) -> Flag:
        """Return whether so much curvature is more than rounding and damping could give."""
        return eigenvalue > 50 * self.damping

    def is_regular(self) -> Flag:
        return self.stands_clear(self.least_eigenvalue())


def factorize(hessian: Array, size: Array, roundings: float = 2) -> Cholesky:
    """Return `hessian` factored.

    Args:
        hessian: A symmetric matrix, which may be singular or indefinite.
        size: The size of the terms in the gradient. A curvature below their rounding error
            says nothing, however it compares with the rest of the diagonal.
        roundings: The least damping, in units of the type's rounding error.
    """
    xp = namespace(hessian)
    unit = xp.sqrt(absolute(hessian.diagonal()) + size)
    scaled = hessian * xp.outer(1 / unit, 1 / unit)
    lower, damping = _damped(scaled, unit.dtype.type(np.finfo(unit.dtype).eps * roundings))
    return Cholesky(lower, unit, damping)


@one_by_one
def _damped(matrix: Array, least: Array) -> tuple[Array, Array]:
    xp = namespace(matrix)

    def failed(attempt: tuple[Array, Array]) -> Array:
        lower, damping = attempt
        is_curable = (damping < 1e6) & xp.isfinite(matrix[0, 0] + matrix[-1, -1])
        return (damping < least / 2) | (is_curable & ~xp.isfinite(lower[-1, -1]))

    def retry(attempt: tuple[Array, Array]) -> tuple[Array, Array]:
        damping = 10 * attempt[1]
        return cholesky(plus_diagonal(matrix, damping)), damping

    # A compiled loop makes the first attempt too, so that the program holds only one.
    untried = matrix.T, least / 10
    return while_loop(failed, retry, retry(untried) if xp is np else untried)


@functools.lru_cache(maxsize=4)
def probe(size: int, dtype: np.dtype) -> np.ndarray:
    """No pattern in data is orthogonal to this vector."""
    return np.cos(np.arange(1, size + 1) ** 2).astype(dtype)
