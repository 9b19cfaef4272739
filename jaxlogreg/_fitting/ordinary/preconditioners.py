"""Cheap likenesses of a Hessian too large to form. They change the speed, never the answer."""

import numpy as np
from scipy.linalg import eigh, orth

from jaxlogreg._arrays import Array
from jaxlogreg._data.host import Host
from jaxlogreg._data.matrix import Matrix
from jaxlogreg._objective.design import Dense
from jaxlogreg._objective.evaluation import evaluate
from jaxlogreg._objective.objective import Objective
from jaxlogreg._solvers.matrix_free import Diagonal, Shared


def diagonal(objective: Objective, curvature: Array) -> Diagonal:
    """Return the Hessian without correlations, given the curvature of order "diagonal"."""
    # The intercept's column is 1 here, so the first row of sums is its row of the Hessian.
    sums, squares = curvature.reshape(2, len(objective.l2), -1)
    intercept = sums[0] + 1e-300
    mean = sums[1:] / intercept * objective.basis.free[0]
    spread = np.maximum(squares[1:] - mean * sums[1:], 1e-12 * squares[1:])
    return Diagonal(intercept, mean, spread + objective.ridge[1:, None])


def shared(objective: Objective, sample: Host | Matrix, point: Array, by_class: Array) -> Shared:
    """Return the sample's Hessian as one Gram matrix, which the classes share as `by_class`.

    A row's curvature depends on its logits alone. So the Hessian departs from that form mostly in
    the span of the K vectors of coefficients, which is small enough to treat exactly.
    """
    free, share = objective.basis.free, by_class / by_class.mean()
    p, K = len(free), len(share)
    gram = sample.total(objective, point, "shared").curvature * free * free[:, None]
    penalty = np.diag(objective.ridge + 1e-10 * np.diag(gram) + 1e-100 + ~free)
    # Along these axes, share * gram + penalty is diagonal whatever the share.
    from_data, axes = eigh(gram, gram + penalty)
    from_data = from_data.clip(0, 1)[:, None]
    blocks = axes * free[:, None], from_data * share + (1 - from_data)

    point = point.reshape(p, K)
    if not (point[1:].any() and 1 < K**3 < 100 * p):  # Any more classes would cost many passes.
        return Shared(*blocks, span=np.zeros((p, 0)), correction=np.zeros((0, 0)))
    span = orth(np.c_[np.eye(p, 1), point] * free[:, None], 1e-9) * free[:, None]
    exact, assumed = (
        np.linalg.pinv(hessian + np.kron(span.T @ penalty @ span, np.eye(K)), hermitian=True)
        for hessian in (
            _hessian_within(span, objective, sample, point),
            np.kron(span.T @ gram @ span, np.diag(share)),
        )
    )
    return Shared(*blocks, span, exact - assumed)


def _hessian_within(
    span: Array, objective: Objective, sample: Host | Matrix, point: Array
) -> Array:
    """Return the sample's Hessian in orthonormal directions, among which the point lies."""
    columns = np.concatenate([objective.basis.design(rows.X) @ span for rows in sample.chunks()])
    K, without_constant = point.shape[1], Dense(np.float64(0), columns)
    point = np.r_[np.zeros((1, K)), span.T @ point]
    hessian = evaluate(objective.likelihood, without_constant, sample.rows, point, 2).curvature
    # The same number added to all classes has no curvature. Give it some, to invert the rest.
    level = np.diag(hessian).mean() / K
    return hessian[K:, K:] + level * np.kron(np.eye(span.shape[1]), np.ones((K, K)))
