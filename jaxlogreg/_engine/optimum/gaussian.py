"""Laplace's approximation: the Gaussian whose precision is the Hessian at a ridge's optimum.

A row's K logits enter the likelihood only by their m = K - 1 orthonormal contrasts.
If row i has the slope g and the Hessian B in those, and their posterior variance is V, then one
Newton step without the row moves them by V (I - B V)^-1 g (Pregibon, 1981).
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse, special

from jaxlogreg._common.arrays import Array
from jaxlogreg._common.threads import quiet_blas
from jaxlogreg._engine.objective.rows import Rows
from jaxlogreg._engine.optimum.graded import GradedRowSpace, dense
from jaxlogreg._engine.policy import LARGE_FACTOR, MOST_PARAMETERS
from jaxlogreg._engine.sources.source import Resident, Source

MOST_ENTRIES = 2**28  # Of the rows, which are kept in float64: 2 GiB.
BLOCK_ENTRIES = 2**22
LEAST_PIVOT = 1e-6  # Of a Hessian with a unit diagonal. Below this, under four digits are left.
MOST_INFLATION = 1e10  # Of 1 / (1 - leverage). Beyond it, the leverage is 1 but for rounding,
NUDGE = 1e-14  # and this keeps the division from being by 0.


def require_room(n_rows: int, n_columns: int, n_classes: int) -> None:
    width = min(n_rows, n_columns)
    if width * (n_classes - 1) > MOST_PARAMETERS or n_rows * width > MOST_ENTRIES:
        raise ValueError(
            f"{n_rows:,} rows, {n_columns:,} columns and {n_classes:,} classes are too many for "
            f"Laplace's approximation. The lesser of rows and columns may be {MOST_PARAMETERS:,} "
            f"over one less than the classes, and {MOST_ENTRIES:,} over the rows. Use fewer, or "
            "cross-validate with folds."
        )


def on_host(source: Source, X: Array | None) -> Rows:
    """Return all of a source's rows. One in memory was made of `X`, which is dense or CSR."""
    if isinstance(source, Resident):
        X = X if source.traits.sparse else source.rows.X
        return Rows(*map(in_float64, (X, *source.rows[1:])))
    if math.prod(source.shape) > MOST_ENTRIES:
        raise ValueError(
            f"Laplace's approximation keeps a stream's rows, and at most {MOST_ENTRIES:,} entries. "
            "Use fewer rows."
        )
    chunks = [[np.array(part, float) for part in chunk] for chunk in source.chunks()]
    return Rows(*map(np.concatenate, zip(*chunks, strict=True)))


def in_float64(values: Any) -> Any:
    return (
        values.astype(float, copy=False) if sparse.issparse(values) else np.asarray(values, float)
    )


class Space:
    """Coordinates in which the prior is flat on the first few, and a unit ridge on the others.

    If the penalised columns outnumber the rows, only the row space has coordinates. Outside it
    the data say nothing, and the prior stands.

    Args:
        l2: For each column. Any multiple of it has the same space.
        is_free: False for an aliased column.
    """

    def __init__(self, rows: Rows, l2: Array, is_free: Array, fit_intercept: bool) -> None:
        self.l2, self._fit_intercept = l2, fit_intercept
        self._flat, self._ridged = np.flatnonzero(is_free & (l2 == 0)), np.flatnonzero(l2 > 0)
        self.n_flat, self._scale = fit_intercept + len(self._flat), l2[self._ridged] ** -0.5
        X: Any = rows.X if (rows.weight > 0).all() else rows.X[np.flatnonzero(rows.weight > 0)]
        self._centre = np.asarray(X.mean(axis=0, dtype=float)) * fit_intercept
        self._row_space = None
        if X.shape[0] >= len(self._ridged):
            self.Z, _ = self.of(X)
            return
        if sparse.issparse(X):  # It stays sparse, and is centred in its row space.
            self._centre[self._ridged] = 0
        self._row_space = GradedRowSpace(self._scaled(X), is_centred=fit_intercept)
        self.Z = self._with_flat(X, self._row_space.rows)

    def of(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return some rows' coordinates, and the squared length of what those leave out."""
        if self._row_space is None:
            return self._with_flat(X, self._scaled(dense(X))), np.zeros(X.shape[0])
        inside, outside = self._row_space.of(self._scaled(X))
        return self._with_flat(X, inside), outside

    def prior_variance(self, X: Any) -> np.ndarray:
        """Return that of a logit, from the penalised columns alone."""
        return (X[:, self._ridged] ** 2) @ self._scale**2

    def _with_flat(self, X: Any, ridged: np.ndarray) -> np.ndarray:
        flat = dense(X[:, self._flat]) - self._centre[self._flat]
        return np.hstack([np.ones((len(flat), int(self._fit_intercept))), flat, ridged])

    def _scaled(self, X: Any) -> Any:
        X, centre = X[:, self._ridged], self._centre[self._ridged]
        if sparse.issparse(X) and not centre.any():
            return sparse.csr_array(X * self._scale)
        return (dense(X) - centre) * self._scale


class LeftOut(NamedTuple):
    """For each row of positive weight: its logits had it been left out, and their log loss.

    Both are NaN for a row that alone determines a coefficient, so that the others predict nothing.

    Attributes:
        counts: How many observations each row stands for, of which one was left out.
    """

    logits: np.ndarray
    loss: np.ndarray
    counts: np.ndarray

    def mean(self, weight: Array) -> tuple[float, float]:
        """Return the loss per unit of weight, and its standard error, over the rows with one."""
        is_known = ~np.isnan(self.loss)
        if not is_known.any():
            return np.nan, np.nan
        loss, weight = self.loss[is_known], weight[is_known]
        mean = np.average(loss, weights=weight)
        variance = np.average((loss - mean) ** 2, weights=weight)
        return float(mean), float(np.sqrt(variance / max(self.counts[is_known].sum() - 1, 1)))


class Gaussian:
    """The posterior around an optimum.

    Args:
        strength: The penalty, as a multiple of the space's.
        logits: Those of the optimum, like `y` and `weight` for the rows of positive weight.
    """

    def __init__(
        self, space: Space, strength: float, logits: np.ndarray, y: Array, weight: Array
    ) -> None:
        self._space, self._strength, self._weight = space, strength, np.asarray(weight)
        self._is_binary = logits.ndim == 1
        if self._is_binary:
            logits, y = np.c_[0 * logits, logits], np.c_[1 - y, y]
        K = logits.shape[1]
        self._logits, self._y = logits, y if y.ndim == 2 else np.eye(K)[y.astype(int)]
        self._p = special.softmax(logits, axis=1)
        self.contrasts = np.array([[0.0], [1.0]]) if self._is_binary else linalg.helmert(K).T
        (_, p), m = space.Z.shape, K - 1
        ridge = np.tile(np.arange(p) >= space.n_flat, m) * strength
        hessian = self._hessian().reshape(m * p, m * p)
        hessian[np.diag_indices(m * p)] += ridge
        # SciPy and NumPy each have a BLAS, and the threads of one would wait for the other's.
        with quiet_blas if m * p <= LARGE_FACTOR else contextlib.nullcontext():
            covariance, log_determinant = _inverse(hessian)
        self._covariance = covariance.reshape(m, p, m * p).transpose(1, 0, 2).reshape(p, -1)
        # What turns the objective at the optimum into the logarithm of the evidence.
        flat_part = m * space.n_flat * np.log(2 * np.pi)
        self.log_volume = (flat_part + np.log(ridge[ridge > 0]).sum() - log_determinant) / 2

    def nll(self) -> float:
        return float(self._weight @ self._losses(self._logits))

    def variance(self, X: Any) -> np.ndarray:
        """Return that of some rows' contrasts, shape (n, m, m)."""
        m, parts = self.contrasts.shape[1], []
        for block in self._blocks(X.shape[0], X.shape[1] * (not sparse.issparse(X))):
            Z, outside = self._space.of(X[block])
            parts.append(self._variance(Z) + np.eye(m) * outside[:, None, None] / self._strength)
        return np.concatenate(parts)

    def shift_variance(self, X: Any) -> np.ndarray:
        """Return that of the mean of K logits, of which the data say nothing."""
        return self._space.prior_variance(X) / self._strength / len(self.contrasts)

    def left_out(self, counts: np.ndarray | None = None) -> LeftOut:
        """Leave out each row in turn or, if it stands for so many `counts`, one of those."""
        C, logits = self.contrasts, self._logits.copy()
        counts = np.ones(len(logits)) if counts is None else counts
        residual = self._p * self._y.sum(axis=1, keepdims=True) - self._y
        slopes = (self._weight[:, None] * residual @ C)[..., None]
        for block in self._blocks(len(logits)):
            V = self._variance(self._space.Z[block]) / counts[block, None, None]
            rest = np.eye(C.shape[1]) * (1 + NUDGE) - self._curvature(block) @ V
            inflation = 1 / rest if self._is_binary else np.linalg.inv(rest)
            inflation[np.abs(inflation).max(axis=(1, 2)) > MOST_INFLATION] = np.nan
            logits[block] += (V @ inflation @ slopes[block])[..., 0] @ C.T
        return LeftOut(logits[:, 1] if self._is_binary else logits, self._losses(logits), counts)

    def _losses(self, logits: np.ndarray) -> np.ndarray:
        return -(self._y * special.log_softmax(logits, axis=1)).sum(axis=1)

    def _curvature(self, block: slice) -> np.ndarray:
        """Return some rows' Hessians in the contrasts, which are the contrasts' covariance."""
        p, C = self._p[block], self.contrasts
        weight = self._weight[block] * self._y[block].sum(axis=1)
        centred = C - (p @ C)[:, None]
        return ((weight[:, None] * p)[..., None] * centred).transpose(0, 2, 1) @ centred

    def _hessian(self) -> np.ndarray:
        """Return the likelihood's, shape (m, p, m, p). Only its lower blocks are filled in."""
        (n, p), m = self._space.Z.shape, self.contrasts.shape[1]
        hessian = np.zeros((m, p, m, p))
        for block in self._blocks(n):
            Z, B = self._space.Z[block], self._curvature(block)
            for k in range(m):
                rooted = np.sqrt(B[:, k, k, None]) * Z
                hessian[k, :, k] += rooted.T @ rooted
                weighted = (B[:, k, :k, None] * Z[:, None]).reshape(len(Z), k * p)
                hessian[k, :, :k] += (Z.T @ weighted).reshape(p, k, p)
        return hessian

    def _variance(self, Z: np.ndarray) -> np.ndarray:
        (n, p), m = Z.shape, self.contrasts.shape[1]
        return ((Z @ self._covariance).reshape(n, m * m, p) @ Z[..., None]).reshape(n, m, m)

    def _blocks(self, n: int, more: int = 0) -> Iterator[slice]:
        per_row = self.contrasts.shape[1] ** 2 * self._space.Z.shape[1] + more
        size = BLOCK_ENTRIES // per_row + 1
        return (slice(first, first + size) for first in range(0, max(n, 1), size))


def _inverse(lower_half: np.ndarray) -> tuple[np.ndarray, float]:
    """Return a positive definite matrix's inverse, and the logarithm of its determinant."""
    unit = np.sqrt(lower_half.diagonal())
    factor, failure = linalg.lapack.dpotrf(lower_half / unit / unit[:, None], lower=True)
    pivots = factor.diagonal()
    if failure or not pivots.min() > LEAST_PIVOT:
        raise ValueError(
            "The columns are too nearly collinear for Laplace's approximation. Raise l2, or centre "
            "variables before taking their powers and products."
        )
    half, _ = linalg.lapack.dpotri(factor, lower=True)
    inverse = (half + np.tril(half, -1).T) / unit / unit[:, None]
    return inverse, 2 * np.log(pivots * unit).sum()
