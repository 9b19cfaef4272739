"""Ridge fits that form no Hessian, for many columns or many classes."""

import numpy as np
from numpy.linalg import pinv
from scipy.linalg import eigh, orth

from jaxlogreg._arrays import Array
from jaxlogreg._data.matrix import Matrix
from jaxlogreg._fitting.ordinary.descent import Descent
from jaxlogreg._fitting.ordinary.survey import MOST_SHARED_COLUMNS
from jaxlogreg._objective.design import Dense
from jaxlogreg._objective.evaluation import Evaluation, evaluate
from jaxlogreg._solvers.lbfgs import LBFGS
from jaxlogreg._solvers.matrix_free import Diagonal, Local, NewtonCG, Shared


def minimise(descent: Descent, limit: int, newton: bool) -> None:
    """Run L-BFGS until the penalty proves the gap small, and Newton-CG if it cannot."""
    sparse = isinstance(descent.source, Matrix)
    sampled = len(descent.objective.l2) <= MOST_SHARED_COLUMNS and not sparse
    # Curvature is taken afresh after each stage. The first steps change a sparse column's greatly.
    stages = (5, 20, 60, 150, 400) if sampled else (10, 400) if sparse else (400,)
    for steps in () if newton else stages:
        source = descent.fine if sampled else descent.source
        total = source.total(descent.objective, descent.point, "diagonal")
        diagonal = _diagonal(descent, total.curvature)
        lower_bound = diagonal._replace(diagonal=_ridge(descent)[1:, None])
        solver = LBFGS(
            descent.newton.tol, _shared(descent, diagonal) if sampled else diagonal, lower_bound
        )
        descent.stage(
            solver, min(limit, steps), None if sampled else total._replace(curvature=None)
        )
        if descent.converged or descent.steps >= limit:
            return
    descent.stage(NewtonCG(descent.newton.tol, lambda point: _local(descent, point)), limit)


def _diagonal(descent: Descent, curvature: Array) -> Diagonal:
    objective = descent.objective
    # The intercept's column is 1 here, so the first row of sums is its row of the Hessian.
    sums, squares = curvature.reshape(2, len(objective.l2), -1)
    intercept = sums[0] + 1e-300
    mean = sums[1:] / intercept * objective.basis.free[0]
    spread = np.maximum(squares[1:] - mean * sums[1:], 1e-12 * squares[1:])
    return Diagonal(intercept, mean, spread + _ridge(descent)[1:, None])


def _shared(descent: Descent, diagonal: Diagonal) -> Shared:
    """Return the sample's Hessian as one Gram matrix for all classes, except along the logits.

    A row's curvature depends on its logits alone. So the Hessian departs from that form mostly in
    the span of the K vectors of coefficients, which is small enough to treat exactly.
    """
    objective, ridge = descent.objective, _ridge(descent)
    free, share = objective.basis.free, diagonal.intercept / diagonal.intercept.mean()
    (p, K), point = (len(free), len(share)), descent.point.reshape(len(free), -1)
    gram = descent.fine.total(objective, descent.point, "shared").curvature
    gram, penalty = (
        gram * free * free[:, None],
        np.diag(ridge + 1e-10 * np.diag(gram) + 1e-100 + ~free),
    )
    # Along these axes, share * gram + penalty is diagonal whatever the share.
    from_data, axes = eigh(gram, gram + penalty)
    from_data = from_data.clip(0, 1)[:, None]
    blocks = Shared(
        axes * free[:, None],
        from_data * share + (1 - from_data),
        np.zeros((p, 0)),
        np.zeros((0, 0)),
    )
    if not (point[1:].any() and 1 < K**3 < 100 * p):  # Any more classes would cost many passes.
        return blocks
    span = orth(np.c_[np.eye(p, 1), point] * free[:, None], 1e-9) * free[:, None]
    gram, penalty = span.T @ gram @ span, span.T @ penalty @ span
    exact = _hessian_within(descent, span) + np.kron(penalty, np.eye(K))
    assumed = np.kron(gram, np.diag(share)) + np.kron(penalty, np.eye(K))
    return blocks._replace(
        span=span, correction=pinv(exact, hermitian=True) - pinv(assumed, hermitian=True)
    )


def _hessian_within(descent: Descent, span: Array) -> Array:
    """Return the sample's Hessian in orthonormal directions, among which the point lies."""
    (likelihood, basis, *_), (K,) = descent.objective, descent.objective.likelihood.shape
    columns = np.concatenate([basis.design(rows.X) @ span for rows in descent.fine.chunks()])
    point = np.r_[np.zeros((1, K)), span.T @ descent.point.reshape(-1, K)]
    hessian = evaluate(likelihood, Dense(np.float64(0), columns), descent.fine.rows, point, 2)
    # The same number added to all classes has no curvature. Give it some, to invert the rest.
    level = np.trace(hessian.curvature) / len(hessian.curvature) / K
    return hessian.curvature[K:, K:] + level * np.kron(np.eye(span.shape[1]), np.ones((K, K)))


def _local(descent: Descent, point: Array) -> Local:
    objective, source = descent.objective, descent.source

    def times(vector: Array) -> Array:
        product = source.total(objective, np.stack([point, vector]), "product").curvature
        # The penalty is quadratic, so its gradient at the vector is its Hessian times the vector.
        return objective.complete(vector, Evaluation(0.0, product)).gradient

    diagonal = _diagonal(descent, source.total(objective, point, "diagonal").curvature)
    return Local(times, diagonal, source.total(objective, point, "reach").reach ** 0.25)


def _ridge(descent: Descent) -> Array:
    scale = descent.objective.basis.scale
    return descent.objective.l2 * scale * scale
