"""Choose the solver's coordinates, and find the aliased columns.

These functions run on NumPy arrays in an ordinary call, and on tracers under a transform.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg._arrays import Array, assigned, cholesky, fori_loop, matmul, namespace, select, when
from jaxlogreg._engine.objective.basis import Basis
from jaxlogreg._engine.objective.rows import Rows
from jaxlogreg._engine.objective.statistics import OUTLIER
from jaxlogreg._engine.sources.sample import scattered

ALIASED = 1e-11  # R's glm drops a column when less than this share of it is new.
MEDIAN_ROWS = 31  # Their median is within a quarter of a standard deviation of the table's.
RARE = 3  # A column that departs from its centre in no more rows of a pilot than this is rare.


def rounding(dtype: Any) -> float:
    """Return the relative error to expect in data of this type. Text files keep 15 digits."""
    return 3e-7 if np.dtype(dtype) == np.float32 else 1e-14


class Medians(NamedTuple):
    """Each column's centre and spread, which neither outliers nor weightless junk can move.

    Attributes:
        centre: A value of the column itself, so that a constant becomes exactly 0.
        spread: The median of the deviations from it that are not 0; 0 if none was seen.
    """

    centre: Array
    spread: Array

    @classmethod
    def of(cls, rows: Rows, dtype: Any, all_counted: bool = False) -> "Medians":
        xp = namespace(rows)
        counted = np.ones(len(rows.X), bool) if all_counted else rows.weight > 0
        some = rows.X[scattered(counted, MEDIAN_ROWS)].T.astype(dtype).copy()  # A column a row.
        centre = xp.sort(some, axis=1)[:, MEDIAN_ROWS // 2].copy()
        deviations = xp.sort(xp.abs(some - centre[:, None]), axis=1)
        middle = xp.minimum((MEDIAN_ROWS + (deviations == 0).sum(axis=1)) // 2, MEDIAN_ROWS - 1)
        return cls(centre, deviations[np.arange(len(centre)), middle])

    def basis(self, rows: Rows, fit_intercept: Array, rounding: Array) -> Basis:
        """Return coordinates of about unit spread. `rows` supply that of the rare columns."""
        xp, (centre, spread) = namespace(self, rows), self
        if xp is not np:
            spread = xp.where(spread > 0, spread, _furthest(rows.X, rows.weight, centre))
        elif len(rare := np.flatnonzero(spread == 0)):
            furthest = _furthest(rows.X.take(rare, axis=1), rows.weight, centre[rare])
            spread = assigned(spread.copy(), rare, furthest)
        spread = xp.where(fit_intercept, spread, xp.hypot(spread, centre))
        spread = xp.maximum(xp.where(spread > 0, spread, 1), 1e3 * rounding * xp.abs(centre))
        scale = xp.concatenate([xp.ones(1, spread.dtype), 1 / spread])
        free = xp.concatenate([xp.atleast_1d(fit_intercept), xp.ones(len(centre), bool)])
        return Basis(centre * fit_intercept, scale, free)

    def yardstick(self, pilot: Array) -> Basis:
        """Return the coordinates in which a row's length says how unusual it is."""
        xp, dtype = namespace(self, pilot), self.centre.dtype
        spread = xp.where(self.spread > 0, self.spread, 1)
        squares = xp.minimum(((pilot - self.centre) / spread) ** 2, OUTLIER**2)
        # Any departure from a rare column makes a row very unusual, whether or not the pilot
        # happened to meet it.
        variance = squares.mean(axis=0) * (xp.count_nonzero(squares, axis=0) > RARE)
        scale = 1 / (spread * xp.sqrt(variance) + float(np.finfo(dtype).max) ** -0.2)
        return Basis(self.centre, xp.append(dtype.type(1), scale), xp.ones(len(scale) + 1, bool))


def _furthest(X: Array, weight: Array, centre: Array) -> Array:
    """Return each column's largest deviation in a row that counts."""
    xp = namespace(X, weight, centre)
    if xp is not np or not weight.all():
        X = xp.where(weight[:, None] > 0, X, centre)
    return xp.maximum(X.max(axis=0) - centre, centre - X.min(axis=0))


class _Normalised(NamedTuple):
    """A Gram matrix with its ridge, scaled to a unit diagonal.

    Attributes:
        length: What each column was divided by.
        noise: How far rounding of the caller's uncentred values may have moved each column.
    """

    gram: Array
    length: Array
    ridge: Array
    noise: Array

    @classmethod
    def of(cls, basis: Basis, gram: Array, l2: Array, data_rounding: Array) -> "_Normalised":
        xp, ours = namespace(gram, l2), rounding(gram.dtype)
        spread, ridge = xp.sqrt(xp.diag(gram)), xp.sqrt(l2) * basis.scale
        length = xp.hypot(spread, ridge)
        length = xp.where(length > 0, length, 1)
        shift = xp.append(0, xp.abs(basis.centre)) * basis.scale
        # A penalty makes any column's coefficient well defined, so then only our arithmetic counts.
        error = xp.where(l2 == 0, xp.append(ours, data_rounding), ours)
        noise = (error * (spread + shift) / length).astype(gram.dtype)
        ridge = ridge / length
        return cls(gram / length / length[:, None] + xp.diag(ridge**2), length, ridge, noise)

    def is_plain(self, free: Array) -> Array:
        """Return whether the free columns' Gram matrix keeps half its digits, and stands clear."""
        xp = namespace(self, free)
        identity = xp.eye(len(free), dtype=self.gram.dtype)
        noise = xp.sum(xp.where(free & (self.ridge == 0), self.noise, 0) ** 2)
        least = float(np.finfo(self.gram.dtype).eps) ** 0.5 + noise
        kept = xp.where(free & free[:, None], self.gram - least * identity, identity)
        return xp.isfinite(cholesky(kept)[-1, -1])


def conditioned(
    basis: Basis, gram: Array, root: Callable[[], Array], l2: Array, data_rounding: Array
) -> Basis:
    """Return coordinates in which `gram`, with the penalty, is well conditioned.

    Columns are always scaled. They are also mixed, which makes a pass as dear as a Hessian, only
    if their Gram matrix would lose half its digits. A traced basis then has the identity as `mix`.

    Args:
        gram: A mean of z z' in `basis`, which may be that of a sample.
        root: Returns R such that R'R is that mean over all rows. Only all can show that a column
            is redundant.
        l2: The penalty, for a total weight of 1.
    """
    xp, (centre, scale, free, *_) = namespace(basis, gram, l2), basis
    unmixed = [] if xp is np else [xp.eye(len(free), dtype=gram.dtype)] * 2
    seen = _Normalised.of(basis, gram * free * free[:, None], l2, data_rounding)

    def mixed() -> Basis:
        R = root() * free
        whole = _Normalised.of(basis, matmul(R.T, R), l2, data_rounding)
        kept, *mixes = _mixes(R / whole.length, whole.ridge, whole.noise)
        mixes = select(whole.is_plain(kept), unmixed, mixes)
        return Basis(centre, scale / whole.length, kept, *mixes)

    plain = Basis(centre, scale / seen.length, free, *unmixed)
    return when(~seen.is_plain(free), mixed, plain)


def _mixes(R: Array, ridge: Array, noise: Array) -> tuple[Array, Array, Array]:
    """Return the `free`, `mix` and `row_mix` of a `Basis`."""
    xp = namespace(R, ridge)
    identity = xp.eye(len(ridge), dtype=R.dtype)
    # First the data alone. Each redundant column becomes the combination that cancels.
    recipes, lengths = _orthogonalize(R, xp.where(ridge > 0, 0, ALIASED), noise)
    cancelling = xp.where(xp.abs(recipes) > 100 * xp.finfo(R.dtype).eps, recipes, 0)
    first = xp.where(lengths > 0, identity, cancelling)
    # Then data and penalty. What neither of them determines is aliased.
    stacked = xp.concatenate([R * (lengths > 0), ridge[:, None] * first])
    least = xp.where((lengths > 0) | (ridge > 0), 0, xp.finfo(R.dtype).eps ** 0.7)
    recipes, final = _orthogonalize(stacked, least * xp.linalg.norm(stacked, axis=0), 0 * noise)
    second = xp.where(final > 0, recipes / final, identity)
    return final > 0, matmul(first, second), second * (lengths > 0)[:, None]


def _orthogonalize(R: Array, least: Array, noise: Array) -> tuple[Array, Array]:
    """Return T such that R @ T has orthogonal columns, and their lengths; 0 for those dropped.

    Gram-Schmidt from left to right, so that of several redundant columns the later ones go. A
    column goes if what is new in it is under `least`, or could come from the columns' `noise`.
    """
    xp = namespace(R, least)
    identity = xp.eye(R.shape[1], dtype=R.dtype)

    def add(j: Array, found: tuple[Array, ...]) -> tuple[Array, ...]:
        Q, T, lengths = found  # One row for each column so far.
        new, recipe, inverse = R[:, j], identity[j], xp.where(lengths > 0, 1 / lengths, 0)
        for _ in range(2):  # Twice is enough to be orthogonal to working precision.
            overlap = matmul(Q, new) * inverse * inverse
            new, recipe = new - matmul(overlap, Q), recipe - matmul(overlap, T)
        length = xp.linalg.norm(new)
        length *= length > least[j] + xp.sum(xp.abs(recipe) * noise)
        return assigned(Q, j, new), assigned(T, j, recipe), assigned(lengths, j, length)

    _, T, lengths = fori_loop(len(identity), add, (0 * R.T, 1 * identity, 0 * noise))
    return T.T, lengths
