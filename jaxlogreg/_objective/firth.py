"""Firth's penalty: the objective is nll - log det(information) / 2 (Firth, 1993).

Its gradient is the usual one with h_i (yhat_i - 1/2) added to each residual, where h_i is the
row's leverage. Leverages need the information matrix, so an evaluation takes two passes.
"""

from collections.abc import Callable

import numpy as np

from jaxlogreg._arrays import Array, cholesky, triangular_solve
from jaxlogreg._objective.evaluation import Evaluation, Order

TOLERANCE_POWER = 2.5
"""Newton's `tol` is raised to this power, since with the curvature below it converges linearly."""


def penalised(
    total: Callable[[Array, Order], Evaluation], free: np.ndarray, point: np.ndarray
) -> Evaluation:
    """Return Firth's objective and gradient, and the curvature it would have at fixed leverages.

    Args:
        total: Returns the plain sum over all rows, at a point and of an order.
        free: The coordinates that are solved for.
        point: Where to evaluate.
    """
    plain, identity = total(point, 2), np.eye(len(point))
    lower = cholesky(np.where(free & free[:, None], plain.curvature, identity))
    root = triangular_solve(lower.T, identity) * free[:, None]  # root root' = information^-1
    adjusted = total(np.concatenate([point[None], root]), "firth")
    return adjusted._replace(value=plain.value - np.log(np.diag(lower)).sum(), reach=plain.reach)
