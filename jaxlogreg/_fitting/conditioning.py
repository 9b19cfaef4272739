"""Choose the solver's coordinates, and find the aliased columns.

These functions run on NumPy arrays in an ordinary call, and on tracers under a transform.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlogreg._arrays import Array, matmul, namespace
from jaxlogreg._objective.basis import Basis
from jaxlogreg._objective.objective import Rows

OUTLIER = 100  # Rows further out than this many spreads are pulled in when choosing coordinates.
ALIASED = 1e-11  # R's glm drops a column when less than this share of it is new.


def rounding(dtype: Any) -> float:
    """Return the relative error to expect in data of this type. Text files keep 15 digits."""
    return 3e-7 if np.dtype(dtype) == np.float32 else 1e-14


def scattered(active: Array, count: int) -> Array:
    """Return the indices of `count` active rows, spread evenly but with no period."""
    xp = namespace(active)
    fractions = np.sort(np.arange(count) * (5**0.5 - 1) / 2 % 1)
    if xp is np and active.all():
        return (fractions * len(active)).astype(int)
    rank = xp.cumsum(active)
    return xp.searchsorted(rank, (fractions * rank[-1]).astype(rank.dtype), side="right")


class Frame(NamedTuple):
    """Rough coordinates from medians, which neither outliers nor weightless junk can move.

    Attributes:
        total: The sum of the weights.
        rounding: The relative error to expect in X.
    """

    basis: Basis
    total: Array
    rounding: float

    @classmethod
    def of(cls, rows: Rows, fit_intercept: bool, rounding: float) -> "Frame":
        xp, active = namespace(rows), rows.weight > 0
        pilot = rows.X[scattered(active, 127)]
        # A value of the column itself, so that a constant becomes exactly 0.
        centre = xp.sort(pilot, axis=0)[63] * fit_intercept
        deviations = xp.sort(xp.abs(pilot - centre), axis=0)
        middle = xp.minimum((127 + (deviations == 0).sum(axis=0)) // 2, 126)
        spread = xp.take_along_axis(deviations, middle[None], axis=0)[0]
        if xp is jnp or not spread.all():
            farthest = xp.where(active[:, None], xp.abs(rows.X - centre), 0).max(axis=0)
            spread = xp.where(spread > 0, spread, xp.where(farthest > 0, farthest, 1))
        spread = xp.maximum(spread, 1e3 * rounding * xp.abs(centre))
        scale = xp.concatenate([xp.ones(1, spread.dtype), 1 / spread])
        free = np.r_[fit_intercept, np.ones(len(centre), bool)]
        return cls(Basis(centre, scale, None, free), rows.weight.sum(), rounding)

    def weighted(self, rows: Rows) -> Array:
        """Return A such that A'A is the rows' weighted mean of z z', with outliers pulled in."""
        xp, Z = namespace(rows), self.basis.design(rows.X)
        share = xp.sqrt(rows.weight / self.total)
        if xp is jnp or np.abs(Z).max() > OUTLIER:
            share = share / xp.maximum(1, xp.abs(Z).max(axis=1) / OUTLIER)
        return Z * share[:, None] * self.basis.free

    def condition(self, A: Array, l2: Array) -> Basis:
        """Return coordinates in which A'A, with the penalty, is well conditioned.

        Columns are always scaled. They are also mixed, which makes a pass as dear as a Hessian,
        only if their Gram matrix would lose half its digits.
        """
        xp = namespace(A, l2)
        centre, scale, _, free = self.basis
        gram, ridge = matmul(A.T, A), xp.sqrt(l2 / self.total) * scale
        length = xp.hypot(xp.sqrt(xp.diag(gram)), ridge)
        length = xp.where(length > 0, length, 1)
        scale, ridge = scale / length, ridge / length
        gram = gram / length / length[:, None]
        # How far rounding of the caller's uncentred values may have moved each column.
        shift = xp.concatenate([xp.zeros(1, centre.dtype), xp.abs(centre)]) * scale
        noise = self.rounding * (xp.sqrt(xp.diag(gram)) + shift) * (l2 == 0)
        gram = gram + xp.diag(ridge**2)

        def is_plain(free: Array) -> Array:
            kept = xp.where(free & free[:, None], gram, xp.eye(len(free), dtype=gram.dtype))
            least = xp.sqrt(xp.finfo(gram.dtype).eps) + xp.sum(xp.where(free, noise, 0) ** 2)
            return xp.linalg.eigvalsh(kept)[0] > least

        if xp is np and is_plain(free):
            return Basis(centre, scale, None, free)
        R = xp.linalg.qr(xp.concatenate([A / length, xp.diag(ridge)]), mode="r")
        mix, free = _orthogonalize(R, noise, l2 > 0)
        if xp is jnp:
            mix = jnp.where(is_plain(free), jnp.eye(len(free), dtype=mix.dtype), mix)
            return Basis(centre, scale, mix, free)
        mix, free = jax.device_get((mix, free))
        return Basis(centre, scale, None if is_plain(free) else mix, free)


def triangle(blocks: Iterable[np.ndarray], n_columns: int) -> np.ndarray:
    """Return a square R with R'R equal to the sum of the blocks' A'A, without squaring them."""
    R: Array = np.zeros((n_columns, n_columns))
    for block in blocks:
        R = np.linalg.qr(np.concatenate([R, block]), mode="r")
    return R


@jax.jit
def _orthogonalize(R: Array, noise: Array, penalised: Array) -> tuple[Array, Array]:
    """Return `mix` such that R @ mix has orthonormal columns, and which columns were kept.

    Gram-Schmidt from left to right, so that of several aliased columns the later ones go.
    """
    identity = jnp.eye(len(R), dtype=R.dtype)

    def add(j: Array, found: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        Q, T, kept = found  # One row per column kept so far, and zeros for the others.
        new, recipe = R[:, j], identity[j]
        for _ in range(2):  # Twice is enough to be orthogonal to working precision.
            overlap = matmul(Q, new)
            new, recipe = new - matmul(overlap, Q), recipe - matmul(overlap, T)
        length = jnp.linalg.norm(new)
        keep = penalised[j] | (length > ALIASED + jnp.sum(jnp.abs(recipe) * noise))
        inverse = jnp.where(keep, 1 / length, 0)
        return Q.at[j].set(new * inverse), T.at[j].set(recipe * inverse), kept.at[j].set(keep)

    _, T, kept = lax.fori_loop(0, len(R), add, (0 * identity, 0 * identity, penalised))
    return jnp.where(kept, T.T, identity), kept
