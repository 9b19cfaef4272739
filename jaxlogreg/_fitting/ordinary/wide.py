"""Ridge fits that form no Hessian, for many columns or many classes."""

import numpy as np

from jaxlogreg._arrays import Array, cholesky
from jaxlogreg._data.matrix import Matrix
from jaxlogreg._data.source import Source
from jaxlogreg._fitting.ordinary.descent import Descent
from jaxlogreg._fitting.ordinary.survey import MOST_SHARED_COLUMNS
from jaxlogreg._objective.evaluation import Evaluation
from jaxlogreg._solvers.lbfgs import LBFGS
from jaxlogreg._solvers.matrix_free import Diagonal, Local, NewtonCG, Shared


def minimise(descent: Descent, limit: int, newton: bool) -> None:
    """Run L-BFGS until the penalty proves the gap small, and Newton-CG if it cannot."""
    if not newton:
        # A sparse column's curvature rests on few rows, and the first steps change it greatly.
        for steps in (6, 400) if isinstance(descent.source, Matrix) else (400,):
            approximation, lower_bound = _preconditioners(descent)
            descent.stage(LBFGS(descent.newton.tol, approximation, lower_bound), min(limit, steps))
            if descent.converged or descent.steps >= limit:
                return
    descent.stage(
        NewtonCG(descent.newton.tol, lambda point: _hessian_at(descent, descent.source, point)),
        limit,
    )


def _preconditioners(descent: Descent) -> tuple[Diagonal | Shared, Diagonal]:
    """Return an approximation of the Hessian, and a matrix that it is sure to exceed."""
    objective = descent.objective
    ridge = _ridge(descent)
    sampled = len(ridge) <= MOST_SHARED_COLUMNS and not isinstance(descent.source, Matrix)
    source = descent.fine if sampled else descent.source
    diagonal = _hessian_at(descent, source, descent.point).approximation
    lower_bound = diagonal._replace(diagonal=ridge[1:, None])
    if not sampled:
        return diagonal, lower_bound
    shared, free = (
        descent.fine.total(objective, descent.point, "shared").curvature,
        objective.basis.free,
    )
    shared = np.where(
        free & free[:, None], shared + np.diag(ridge + 1e-10 * np.diag(shared)), np.eye(len(free))
    )
    return Shared(cholesky(shared), diagonal.intercept / diagonal.intercept.mean()), lower_bound


def _hessian_at(descent: Descent, source: Source, point: Array) -> Local:
    objective = descent.objective
    *_, curvature, reach = source.total(objective, point, "diagonal")
    # The intercept's column is 1 here, so the first row of sums is its row of the Hessian.
    sums, squares = curvature.reshape(2, len(objective.l2), -1)
    intercept = sums[0] + 1e-300
    mean = sums[1:] / intercept * objective.basis.free[0]
    spread = np.maximum(squares[1:] - mean * sums[1:], 1e-12 * squares[1:])

    def times(vector: Array) -> Array:
        product = source.total(objective, np.stack([point, vector]), "product").curvature
        # The penalty is quadratic, so its gradient at the vector is its Hessian times the vector.
        return objective.complete(vector, Evaluation(0.0, product)).gradient

    return Local(times, Diagonal(intercept, mean, spread + _ridge(descent)[1:, None]), reach**0.25)


def _ridge(descent: Descent) -> Array:
    scale = descent.objective.basis.scale
    return descent.objective.l2 * scale * scale
