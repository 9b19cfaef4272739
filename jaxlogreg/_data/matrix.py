"""A matrix that NumPy or SciPy multiplies: sparse data, or a few columns of dense data."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxlogreg._arrays import Array
from jaxlogreg._data.source import Source
from jaxlogreg._data.threads import cores, on_cpu
from jaxlogreg._objective.basis import Basis
from jaxlogreg._objective.design import Dense, largest_power
from jaxlogreg._objective.evaluation import Evaluation, Order, Rows, add, evaluate
from jaxlogreg._objective.objective import Objective


class Sparse(NamedTuple):
    """The design [1, columns], for a CSR matrix of columns."""

    columns: Any

    def times(self, point: Array) -> Array:
        return point[0] + self.columns @ point[1:]

    def transposed(self, values: Array, power: int = 1) -> Array:
        Z = self.columns
        if power > 1:
            entries = np.square(Z.data) if power == 2 else np.square(np.square(Z.data))
            Z = sparse.csr_array(
                (entries.clip(max=largest_power(Z.dtype)), Z.indices, Z.indptr), Z.shape
            )
        return np.concatenate([values.sum(axis=0, keepdims=True), Z.T @ values])

    def grams(self, weights: Array) -> Array:
        Z = sparse.hstack([np.ones((self.columns.shape[0], 1)), self.columns], format="csr")
        return np.array([(Z.T @ (sparse.diags_array(c) @ Z)).toarray() for c in weights])


class Matrix(Source):
    """A source over columns that are already in the coordinates of `basis`, which mixes none."""

    def __init__(self, rows: Rows, basis: Basis, dtype: Any = np.float64) -> None:
        self.rows, self.basis, self.n_rows, self.dtype = rows, basis, len(rows.y), np.dtype(dtype)
        self._parts = [rows]
        if rows.X.size > 500_000:  # For a sparse matrix, that is the number of entries stored.
            size = -(-self.n_rows // cores())
            self._parts = [rows.take(slice(i, i + size)) for i in range(0, self.n_rows, size)]

    def total(self, objective: Objective, point: Array, order: Order) -> Evaluation:
        def work(rows: Rows) -> Evaluation:
            with on_cpu(), np.errstate(all="ignore"):
                return evaluate(objective.likelihood, _design(rows.X), rows, point, order)

        if len(self._parts) == 1:
            return work(self.rows)
        with ThreadPoolExecutor(len(self._parts)) as pool:
            return functools.reduce(add, pool.map(work, self._parts))

    def drift(self, objective: Objective, step: Array) -> float:
        return np.abs(
            _design(self.rows.X).times(objective.shaped(step))[self.rows.weight > 0]
        ).max()

    def picked(self, basis: Basis, index: np.ndarray) -> Array:
        return self.rows.X[:, index]

    def chunks(self) -> Iterator[Rows]:
        """Yield small dense blocks. Only the search for a separating direction asks for them."""
        size = 2**20 // len(self.basis.scale) + 1
        for first in range(0, self.n_rows, size):
            rows = self.rows.take(slice(first, first + size))
            Z = rows.X.toarray() if sparse.issparse(rows.X) else rows.X
            yield rows._replace(X=Z / self.basis.scale[1:] + self.basis.centre)


def of_sparse(rows: Rows, fit_intercept: bool) -> Matrix:
    """Return a source over a finite CSR matrix, with its columns scaled and none filled in."""
    dtype, rows = rows.X.dtype, rows if rows.weight.all() else rows.take(rows.weight > 0)
    X = rows.X.astype(np.float64, copy=False)
    n, d = X.shape
    # A column that is mostly stored anyway, as a timestamp is, can be centred at little cost.
    full = np.flatnonzero((np.bincount(X.indices, minlength=d) > 0.9 * n) & fit_intercept)
    centre = np.zeros(d)
    if len(full):
        some = np.sort(X[:: n // 1000 + 1][:, full].toarray(), axis=0)
        centre[full] = some[len(some) // 2]
        X = X - sparse.csr_array(np.ones((n, 1))) @ sparse.csr_array(centre[None])
    # The geometric mean of the stored sizes, which no outlier can move far.
    logs = np.bincount(X.indices, np.log2(np.abs(X.data), dtype=np.float64), d)
    scale = np.exp2(-np.round(logs / np.maximum(np.bincount(X.indices, minlength=d), 1)))
    Z = sparse.csr_array((X.data * scale[X.indices], X.indices, X.indptr), X.shape)
    return Matrix(
        rows._replace(X=Z),
        Basis(centre, np.r_[1, scale], np.r_[fit_intercept, np.ones(d, bool)]),
        dtype,
    )


def _design(X: Any) -> Sparse | Dense:
    return Sparse(X) if sparse.issparse(X) else Dense(np.float64(1), X)
