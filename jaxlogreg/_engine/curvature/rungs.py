"""The rungs of curvature below the whole Hessian. They change the speed, never the answer.

Arrays have one row for each column of the design, the intercept's first, and one column a logit.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg._common.arrays import (
    Array,
    assigned,
    has_tracer,
    matmul,
    namespace,
    plus_diagonal,
    row_sums,
)
from jaxlogreg._common.linalg import cholesky, cholesky_inverse
from jaxlogreg._common.threads import in_threads, share_count, shares
from jaxlogreg._engine.curvature.curvature import Curvature
from jaxlogreg._engine.objective.objective import Objective

LEAST_SPREAD = 1e-6  # Of a column's sum of squares: what centring leaves of it in float32.


class Diagonal(NamedTuple):
    """A Hessian that is diagonal once the columns are centred.

    The centring takes place in `solve`, so that a sparse matrix need never undergo it.

    Attributes:
        mean: The columns' means, weighted by curvature; 0 in the intercept's row.
        inverse: The reciprocals of the centred columns' curvatures.
    """

    mean: Array
    inverse: Array

    @classmethod
    def of(cls, intercept_row: Array, diagonal: Array) -> "Diagonal":
        mean = assigned(intercept_row / diagonal[0], 0, 0)
        centred = diagonal - mean * intercept_row
        return cls(mean, 1 / namespace(centred).maximum(centred, LEAST_SPREAD * diagonal))

    def solve(self, vector: Array) -> Array:
        vector = vector.reshape(self.mean.shape)
        scaled = self.mean * -vector[0]
        scaled += vector
        scaled *= self.inverse
        if has_tracer(scaled):
            return scaled.at[0].add(-(self.mean * scaled).sum(axis=0)).ravel()
        scaled[0] -= np.einsum("jk,jk->k", self.mean, scaled)
        return scaled.ravel()


class Shared(NamedTuple):
    """A Hessian with its true diagonal, whose logits share one correlation matrix of the columns.

    On real pixels and embeddings it takes fewer steps than a product of two eigenbases, and needs
    only a Cholesky factor.

    Attributes:
        scale: The reciprocal of the diagonal's square root.
        inverse: That of the correlation matrix.
    """

    scale: Array
    inverse: Array

    def solve(self, vector: Array) -> Array:
        scaled = vector.reshape(self.scale.shape) * self.scale
        return (matmul(self.inverse, scaled) * self.scale).ravel()


class Separate(NamedTuple):
    """A Hessian with a correlation matrix for each logit, of the columns on that logit's face.

    Attributes:
        scale: As in `Shared`, flat.
        entries: Each logit's places in a point, padded with one past its end; shape (K, f).
        inverses: Those of the correlation matrices, padded with 0; shape (K, f, f).
    """

    scale: Array
    entries: np.ndarray
    inverses: np.ndarray

    @classmethod
    def of(
        cls,
        diagonal: Array,
        face: Array,
        correlations: Callable[[int, np.ndarray], Array],
    ) -> "Separate":
        """Return the rung, given a function of a logit and the columns on its face."""
        (p, K), most = face.shape, face.sum(axis=0).max()
        entries, inverses = np.full((K, most), p * K), np.zeros((K, most, most), diagonal.dtype)

        def fill(logits: range) -> None:
            for k in logits:
                if size := len(columns := np.flatnonzero(face[:, k])):
                    entries[k, :size] = columns * K + k
                    inverses[k, :size, :size] = inverted(correlations(k, columns))

        # Each matrix takes far longer to build than to read, so it is a share by itself.
        in_threads(fill, shares(range(K), K if share_count(inverses.size) > 1 else 1))
        return cls(diagonal.ravel() ** -0.5, entries, inverses)

    def solve(self, vector: Array) -> Array:
        scaled = np.append(vector * self.scale, vector.dtype.type(0))
        on_faces = scaled[self.entries, None]

        def apply(logits: range) -> None:
            own = slice(logits.start, logits.stop)
            scaled[self.entries[own], None] = self.inverses[own] @ on_faces[own]

        in_threads(apply, shares(range(len(self.inverses)), share_count(self.inverses.size)))
        return scaled[:-1] * self.scale


def correlation(gram: Array) -> Array:
    """Return a Gram matrix scaled to a unit diagonal."""
    scale = (gram.diagonal() + np.finfo(gram.dtype).tiny ** 0.5) ** -0.5
    scaled = gram * scale
    scaled *= scale[:, None]
    return scaled


def inverted(correlation: Array) -> Array:
    """Return the inverse of a correlation matrix, which may be singular."""
    # Rounding can take a few eps off an eigenvalue for each column that it involves.
    on_diagonal = 1 + (100 + len(correlation) / 4) * float(np.finfo(correlation.dtype).eps)
    damped = plus_diagonal(correlation, on_diagonal - correlation.diagonal())
    return cholesky_inverse(cholesky(damped))


class Levelled(NamedTuple):
    """A curvature whose steps add nothing in common to a column's K coefficients.

    That would change no probability, so the data give it no curvature.

    Attributes:
        shares: What counts as common is the mean with these weights; a row of 0 is left alone.
    """

    inner: Curvature
    shares: Array

    def level(self, slope: Array) -> Array:
        """Return a slope without what rounding has left of its sum over the logits."""
        slope = slope.reshape(self.shares.shape)
        return (slope - self.shares * row_sums(slope)).ravel()

    def solve(self, vector: Array) -> Array:
        """Return the step for a vector that is `level`."""
        step = self.inner.solve(vector).reshape(self.shares.shape)
        step -= row_sums(self.shares * step)
        return step.ravel()


def on_face(shares: Array, face: Array) -> Array:
    """Return `shares` without the rows in which a coefficient is held, and so fixes their sum."""
    return shares * (face.reshape(shares.shape) | (shares == 0)).all(axis=1, keepdims=True)


def gauged(
    objective: Objective, hessian: Array, is_level: Array | None, weights: Array | int = 1
) -> Array:
    """Return a Hessian whose steps leave the level columns' weighted sums as they are."""
    if is_level is None:
        return hessian
    weights = objective.shaped((objective.free * weights).astype(hessian.dtype))
    total = row_sums(weights)
    return with_gauge(hessian, weights * is_level[:, None] / (total + (total == 0)))


def with_gauge(hessian: Array, shares: Array) -> Array:
    """Return a Hessian with curvature in what the logits have in common, as `shares` weigh it.

    That is as strong as the Hessian's own, so as not to spoil its condition.
    """
    xp, (p, K) = namespace(hessian, shares), shares.shape
    strength = row_sums(hessian.diagonal().reshape(p, K))
    if xp is np:
        gauged = hessian.reshape(p, K, p, K).copy()
        gauged[range(p), :, range(p)] += (strength * shares)[:, :, None] * shares[:, None]
        return gauged.reshape(hessian.shape)
    column = xp.asarray(np.arange(p * K, dtype=np.int32) // K)
    return hessian + xp.where(column[:, None] == column, xp.outer(strength * shares, shares), 0)
