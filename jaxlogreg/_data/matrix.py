"""A matrix that NumPy or SciPy multiplies: sparse data, or a few columns of dense data."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxlogreg._arrays import Array
from jaxlogreg._data.source import Source
from jaxlogreg._data.threads import in_threads, shares
from jaxlogreg._objective.basis import Basis
from jaxlogreg._objective.design import Dense, Design, largest_power
from jaxlogreg._objective.evaluation import Evaluation, Order, Rows, add, evaluate
from jaxlogreg._objective.objective import Objective


class Sparse(NamedTuple):
    """The design [1, columns], stored by rows and by columns: a product that scatters is slower."""

    columns: Any
    transpose: Any

    @classmethod
    def of(cls, X: Any) -> "Sparse":
        return cls(X, X.T.tocsr())

    def times(self, point: Array) -> Array:
        return point[0] + self.columns @ point[1:]

    def transposed(self, values: Array, power: int = 1) -> Array:
        Z = self.transpose
        if power > 1:
            entries = np.square(Z.data) if power == 2 else np.square(np.square(Z.data))
            Z = _like(Z, entries.clip(max=largest_power(Z.dtype), out=entries))
        return np.concatenate([values.sum(axis=0, keepdims=True), Z @ values])

    def grams(self, weights: Array) -> Array:
        Z = sparse.hstack([np.ones((self.columns.shape[0], 1)), self.columns], format="csr")
        return np.array([(Z.T @ (sparse.diags_array(c) @ Z)).toarray() for c in weights])


class Matrix(Source):
    """A source over columns that are already in the coordinates of `basis`, which mixes none."""

    def __init__(self, rows: Rows, basis: Basis, dtype: Any = np.float64) -> None:
        self.rows, self.basis, self.n_rows, self.dtype = rows, basis, len(rows.y), np.dtype(dtype)
        whole = range(self.n_rows)
        # The size of a sparse matrix is the number of entries stored.
        runs = shares(whole) if rows.X.size > 500_000 else [whole]

        def part(run: range) -> tuple[Design, Rows]:
            some = rows if run == whole else rows.take(slice(run.start, run.stop))
            design = Sparse.of(some.X) if sparse.issparse(some.X) else Dense(np.float64(1), some.X)
            return design, some

        self._parts = in_threads(part, runs)

    def total(self, objective: Objective, point: Array, order: Order) -> Evaluation:
        def work(part: tuple[Design, Rows]) -> Evaluation:
            return evaluate(objective.likelihood, *part, point, order)

        return functools.reduce(add, in_threads(work, self._parts))

    def drift(self, objective: Objective, step: Array) -> float:
        changes = in_threads(lambda part: part[0].times(objective.shaped(step)), self._parts)
        return np.abs(np.concatenate(changes)[self.rows.weight > 0]).max()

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
    counts = np.bincount(X.indices, minlength=d)
    full, centre = np.flatnonzero((counts > 0.9 * n) & fit_intercept), np.zeros(d)
    if len(full):
        some = np.sort(X[:: n // 1000 + 1][:, full].toarray(), axis=0)
        centre[full] = some[len(some) // 2]
        X = X - sparse.csr_array(np.ones((n, 1))) @ sparse.csr_array(centre[None])
        counts = np.bincount(X.indices, minlength=d)
    # The geometric mean of the stored sizes, which no outlier can move far.
    entries = np.abs(X.data)
    logs = np.ones(n) @ _like(X, np.log2(entries, out=entries))
    scale = np.exp2(-np.round(logs / np.maximum(counts, 1)))
    Z = _like(X, np.multiply(X.data, scale[X.indices], out=entries))
    basis = Basis(centre, np.r_[1, scale], np.r_[fit_intercept, np.ones(d, bool)])
    return Matrix(rows._replace(X=Z), basis, dtype)


def _like(X: Any, entries: np.ndarray) -> Any:
    """Return a CSR matrix with these entries where X has its own."""
    return sparse.csr_array((entries, X.indices, X.indptr), X.shape)
