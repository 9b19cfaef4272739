"""What shows that a point is the optimum. A small gradient does not: separated data have one too.

A Newton step that moves no logit by as much as 1 proves that a finite optimum exists, and one that
moves none by more than m leaves a relative objective gap of about m^4. And if the Hessian is at
least diag(m), as an L2 penalty makes it, a gradient g leaves a gap of at most sum(g^2 / m) / 2.
"""

import numpy as np

from jaxlogreg._common.arrays import Array, Flag, Scalar, absolute, namespace, select
from jaxlogreg._engine.curvature.ladder import FLATTEST, Rung
from jaxlogreg._engine.objective.objective import Objective
from jaxlogreg._engine.solver.loop import RUNNING
from jaxlogreg.errors import Status

SAFE_MOVEMENT = 0.05  # Well short of 1, to leave room for an inexact Hessian.
LIGHT = 1e-4  # Of the heaviest class's curvature.
SLACK = 1e4  # The bound on the gap is usually thousands of times too large, and may be tol * this.


def is_exhausted(decrease: Array) -> Array:
    """Return whether a step's relative decrease of the objective is rounding error."""
    return decrease <= 100 * np.finfo(decrease.dtype).eps


def least_loss(dtype: np.dtype) -> float:
    """Return the objective that counts as 0, since the squares of its slopes are out of range."""
    return float(np.finfo(dtype).tiny) ** 0.5


def is_close(tol: Scalar, decrease: Array, movement: Array, before: Array | float) -> Array:
    """Return whether a Newton step is the last, given its movement and that of the one before."""
    # Steps shrink quadratically until they are nothing but rounding error.
    at_rounding = is_exhausted(decrease) & (movement > before / 2)
    least = float(np.finfo(decrease.dtype).eps) ** 3  # A shorter step may change no digit at all.
    return (movement < SAFE_MOVEMENT) & (at_rounding | (movement**4 <= tol + least))


def status(is_optimum: Flag | bool, is_flat: Flag | bool) -> Scalar:
    running = select(is_flat, np.int32(Status.SINGULAR), np.int32(RUNNING))
    return select(is_optimum, np.int32(Status.CONVERGED), running)


def intercept_errors(
    objective: Objective, rung: Rung, point: Array, slope: Array
) -> tuple[Array, Array]:
    """Return about how far off each intercept is, and whether its class is light.

    Such a class barely adds to the gap. Its curvature goes with the exponential of its intercept.
    """
    xp, K = namespace(point, slope), len(point) // len(objective.basis.scale)
    is_light = rung.diagonal[:K] < LIGHT * rung.diagonal[:K].max()
    drift = xp.minimum(absolute(point[:K] - rung.point[:K]), 30) * is_light
    return absolute(slope[:K]) / rung.diagonal[:K] * xp.exp(drift), is_light


def shortfall(
    objective: Objective, rung: Rung, point: Array, slope: Array, size: Array, tol: Scalar
) -> Array:
    """Return how many times too large the slope's square is to certify a penalised optimum.

    The gap must be small, the intercepts settled, and each coefficient's error small beside the
    largest. Where there is no L2 term, a cautious share of the diagonal stands in for it.
    """
    if objective.basis.mix is not None:  # The penalty bounds the curvature of the columns alone.
        return point.dtype.type(np.inf)
    xp, p = namespace(point), len(objective.basis.scale)
    K, diagonal = len(point) // p, rung.diagonal.reshape(p, -1)
    ridge = objective.spread(objective.ridge).reshape(p, K)[1:]
    of_intercepts, _ = intercept_errors(objective, rung, point, slope)
    slope = absolute(slope).reshape(p, K)
    allowed = SLACK * tol
    if objective.kinks is None:
        error, units = slope[1:] / ridge, objective.basis.scale[1:, None]
    else:
        is_ridge = (ridge > 0) & objective.spread(objective.is_smooth).reshape(p, K)[1:]
        error = slope[1:] / xp.where(
            is_ridge, ridge, xp.maximum(ridge, diagonal[1:] * rung.flattest)
        )
        units = objective.basis.scale[1:, None] * is_ridge
    bound = (xp.vdot(error, slope[1:]) + xp.vdot(of_intercepts, slope[0]) / FLATTEST) / 2
    worst = (units * error).max(initial=0)
    largest = (units * absolute(point.reshape(p, K)[1:])).max(initial=np.finfo(point.dtype).tiny)

    relative = xp.maximum(worst / largest, 10 * of_intercepts.max())
    return xp.maximum(bound / size, relative**2) / allowed
