"""Choose the solver's coordinates, and find the aliased columns.

These functions run on NumPy arrays in an ordinary call, and on tracers under a transform.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg._common.arrays import (
    Array,
    DType,
    Flag,
    Scalar,
    absolute,
    assigned,
    fori_loop,
    identity,
    matmul,
    namespace,
    plus_diagonal,
    when,
    while_loop,
)
from jaxlogreg._common.lanes import lane_by_lane
from jaxlogreg._common.linalg import cholesky, triangle, triangular_solve
from jaxlogreg._engine.objective.basis import Basis
from jaxlogreg._engine.objective.rows import Rows
from jaxlogreg._engine.objective.statistics import OUTLIER
from jaxlogreg._engine.sources.sample import scattered

ALIASED = 1e-11  # R's glm drops a column when less than this share of it is new.
MEDIAN_ROWS = 31  # Their median is within a quarter of a standard deviation of the table's.
RARE = 3  # A column that departs from its centre in no more rows of a pilot than this is rare.


def rounding(dtype: DType) -> float:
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
    def of(cls, rows: Rows, dtype: DType, all_counted: bool = False) -> "Medians":
        xp = namespace(rows)
        counted = np.ones(len(rows.X), bool) if all_counted else rows.weight > 0
        some = rows.X[scattered(counted, MEDIAN_ROWS)].T.astype(dtype).copy()  # A column a row.
        centre = xp.sort(some, axis=1)[:, MEDIAN_ROWS // 2].copy()
        deviations = xp.sort(xp.abs(some - centre[:, None]), axis=1)
        middle = xp.minimum((MEDIAN_ROWS + (deviations == 0).sum(axis=1)) // 2, MEDIAN_ROWS - 1)
        return cls(centre, deviations[np.arange(len(centre)), middle])

    def basis(self, rows: Rows, fit_intercept: Flag, rounding: Array | float) -> Basis:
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
    return xp.where(weight[:, None] > 0, absolute(X - centre), 0).max(axis=0)


class _Columns(NamedTuple):
    """The columns with their ridge, scaled to a length of 1.

    Attributes:
        length: What each was divided by.
        noise: How far rounding of the caller's uncentred values may have moved each.
    """

    length: Array
    ridge: Array
    noise: Array

    @classmethod
    def of(cls, basis: Basis, squares: Array, l2: Array, data_rounding: Array) -> "_Columns":
        """Return them, given each column's mean square."""
        xp, ours = namespace(squares, l2), rounding(squares.dtype)
        spread, ridge = xp.sqrt(squares) * basis.free, xp.sqrt(l2) * basis.scale
        length = xp.hypot(spread, ridge)
        length = xp.where(length > 0, length, 1)
        shift = xp.append(0, xp.abs(basis.centre)) * basis.scale
        # A penalty makes any column's coefficient well defined, so then only our arithmetic counts.
        error = xp.where(l2 == 0, xp.append(ours, data_rounding), ours)
        noise = (error * (spread + shift) / length).astype(squares.dtype)
        return cls(length, ridge / length, noise)

    def are_plain(self, gram: Array, free: Array) -> Array:
        """Return whether the free columns' Gram matrix keeps half its digits, and stands clear."""
        xp = namespace(self, gram, free)
        noise = xp.sum(xp.where(free & (self.ridge == 0), self.noise, 0) ** 2)
        least = float(np.finfo(gram.dtype).eps) ** 0.5 + noise
        scaled = xp.where(free & free[:, None], gram / self.length / self.length[:, None], 0)
        lower = cholesky(plus_diagonal(scaled, xp.where(free, self.ridge**2 - least, 1)))
        return xp.isfinite(lower[-1, -1])


class _Round(NamedTuple):
    """What `_orthogonalize` found, and the combinations of columns that it was given."""

    recipes: Array
    lengths: Array
    given: Array
    is_new: Array


def whitened(basis: Basis, root: Array, l2: Array, data_rounding: Array) -> Basis:
    """Return coordinates in which the columns, with the penalty, are orthonormal.

    Args:
        root: R such that R'R is the mean of z z' in `basis`, over all the rows.
        l2: The penalty, for a total weight of 1.
    """
    xp = namespace(basis, root, l2)
    length, ridge, noise = _Columns.of(basis, (root**2).sum(axis=0), l2, data_rounding)
    R, eye = root * (basis.free / length), identity(root)
    eps = float(np.finfo(root.dtype).eps)

    def sifted(done: Array | int, last: _Round) -> _Round:
        """The first round takes the data alone. What the second drops, nothing determines."""
        is_first, is_new = done == 0, last.lengths > 0
        # Each column that the data found redundant becomes the combination that cancels.
        first = xp.where(is_new, eye, xp.where(absolute(last.recipes) > 100 * eps, last.recipes, 0))
        stacked = xp.concatenate([R * is_new, xp.where(is_first, 0, ridge)[:, None] * first])
        # The penalty determines it only by more than the error of that combination could give.
        error = (ALIASED + matmul(noise + eps, absolute(first))) * ~is_new
        weights = xp.where(is_new, matmul(ridge, absolute(last.recipes)) / last.lengths, 0)
        least = xp.where(is_first, ALIASED, error * xp.cumsum(weights)) * (ridge == 0)
        return _Round(*_orthogonalize(stacked, least, noise * is_first), first, is_new)

    # They are one loop so that a program holds them once.
    recipes, lengths, first, is_new = fori_loop(2, sifted, _Round(eye, length, eye, basis.free))
    second = xp.where(lengths > 0, recipes / lengths, eye)
    mixes = matmul(first, second), second * is_new[:, None]
    return Basis(basis.centre, basis.scale / length, lengths > 0, *mixes)


def conditioned(
    basis: Basis, gram: Array, root: Callable[[], Array], l2: Array, data_rounding: Array
) -> Basis:
    """Return coordinates in which `gram`, with the penalty, is well conditioned.

    Columns are always scaled. They are `whitened`, which takes a QR decomposition of all the rows,
    only if their Gram matrix would lose half its digits. A traced basis has a `mix` either way.

    Args:
        gram: A mean of z z' in `basis`, which may be that of a sample.
        root: Returns R for `whitened`. Only all the rows can show that a column is redundant.
    """
    xp, seen = namespace(basis, gram, l2), _Columns.of(basis, gram.diagonal(), l2, data_rounding)

    def mixed() -> Basis:
        R = root()
        new = whitened(basis, R, l2, data_rounding)
        if xp is not np:
            return new
        whole = _Columns.of(basis, (R**2).sum(axis=0), l2, data_rounding)
        return new.unmixed() if whole.are_plain(R.T @ R, new.free) else new

    unmixed = [] if xp is np else [identity(gram)] * 2
    plain = Basis(basis.centre, basis.scale / seen.length, basis.free, *unmixed)
    return when(~seen.are_plain(gram, basis.free), mixed, plain)


class _Sifting(NamedTuple):
    recipes: Array
    lengths: Array
    is_settled: Flag
    rounds: Scalar


@lane_by_lane
def _orthogonalize(R: Array, least: Array, noise: Array) -> tuple[Array, Array]:
    """Return T such that R @ T has orthogonal columns, and their lengths; 0 for those dropped.

    Each column loses what the kept ones before it explain, so of several redundant columns the
    later ones go. One goes if what is left is under `least`, or could come from their `noise`.
    A round takes the last one's word for which are kept, and is right up to its first change.
    """
    xp, limits = namespace(R, least), np.finfo(R.dtype)
    eye, sizes = identity(R), xp.linalg.norm(R, axis=0)
    slight = noise + limits.eps * sizes + limits.tiny**0.5

    def sift(last: _Sifting) -> _Sifting:
        is_kept = last.lengths > 0
        # A ridge keeps rounding error from explaining anything, and a huge one a dropped column.
        upper = triangle(xp.concatenate([R, eye * xp.where(is_kept, slight, 1 / limits.eps)]))
        recipes = triangular_solve(upper / upper.diagonal()[:, None], eye)
        recipes = xp.where(is_kept[:, None], recipes, eye)
        lengths = xp.linalg.norm(matmul(R, recipes), axis=0)
        lengths *= lengths > least + (absolute(recipes) * noise[:, None]).sum(axis=0)
        return _Sifting(recipes, lengths, ((lengths > 0) == is_kept).all(), last.rounds + 1)

    first = _Sifting(eye, sizes, np.False_, np.int32(0))
    end = while_loop(lambda last: ~last.is_settled & (last.rounds <= len(eye)), sift, first)
    return end.recipes, end.lengths
