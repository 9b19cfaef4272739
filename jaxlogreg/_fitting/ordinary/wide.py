"""Ridge fits that form no Hessian, for many columns or many classes."""

import numpy as np

from jaxlogreg._arrays import Array
from jaxlogreg._data.matrix import Matrix
from jaxlogreg._fitting.ordinary import preconditioners
from jaxlogreg._fitting.ordinary.descent import Descent
from jaxlogreg._fitting.ordinary.survey import MOST_SHARED_COLUMNS
from jaxlogreg._objective.evaluation import Evaluation
from jaxlogreg._solvers.lbfgs import LBFGS
from jaxlogreg._solvers.matrix_free import Local, NewtonCG


def minimise(descent: Descent, limit: int, newton: bool) -> None:
    """Run L-BFGS until the penalty proves the gap small, and Newton-CG if it cannot."""
    sparse = isinstance(descent.source, Matrix)
    sampled = len(descent.objective.l2) <= MOST_SHARED_COLUMNS and not sparse
    # Curvature is taken afresh after each stage. The first steps change a sparse column's greatly.
    stages = (5, 20, 60, 150, 400) if sampled else (10, 400) if sparse else (400,)
    for steps in () if newton else stages:
        _lbfgs(descent, min(limit, steps), sampled)
        if descent.converged or descent.steps >= limit:
            return
    descent.stage(NewtonCG(descent.newton.tol, lambda point: _local(descent, point)), limit)


def _lbfgs(descent: Descent, limit: int, sampled: bool) -> None:
    objective, point, tol = descent.objective, descent.point, descent.newton.tol
    total = (descent.fine if sampled else descent.source).total(objective, point, "diagonal")
    diagonal = preconditioners.diagonal(objective, total.curvature)
    lower_bound = diagonal._replace(diagonal=objective.ridge[1:, None])
    if sampled:
        shared = preconditioners.shared(objective, descent.fine, point, diagonal.intercept)
        descent.stage(LBFGS(tol, shared, lower_bound), limit)
    else:
        descent.stage(LBFGS(tol, diagonal, lower_bound), limit, total._replace(curvature=None))


def _local(descent: Descent, point: Array) -> Local:
    objective, source = descent.objective, descent.source

    def times(vector: Array) -> Array:
        product = source.total(objective, np.stack([point, vector]), "product").curvature
        # The penalty is quadratic, so its gradient at the vector is its Hessian times the vector.
        return objective.complete(vector, Evaluation(0.0, product)).gradient

    sums = source.total(objective, point, "diagonal").curvature
    reach = source.total(objective, point, "reach").reach
    return Local(times, preconditioners.diagonal(objective, sums), reach**0.25)
