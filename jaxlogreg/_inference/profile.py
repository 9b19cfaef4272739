"""Profile intervals: how far an estimate can move, the others following, at a given cost."""

import numpy as np
from scipy.linalg import null_space

from jaxlogreg._inference.whitened import Whitened
from jaxlogreg._objective import firth
from jaxlogreg._objective.evaluation import Evaluation
from jaxlogreg._solvers.newton import Newton
from jaxlogreg._solvers.state import RUNNING
from jaxlogreg._status import ConvergenceError, Status

MOST_STEPS = 500


def distances(fit: Whitened, z: float) -> np.ndarray:
    """Return, in standard errors, where each signed root of the deviance is -z and z."""
    best = fit.at(np.zeros(fit.size)).value
    directions = fit.to_raw / np.linalg.norm(fit.to_raw, axis=1, keepdims=True)
    return np.array(
        [[sign * _limit(fit, sign * d, best, z) for sign in (-1, 1)] for d in directions]
    )


def _limit(fit: Whitened, direction: np.ndarray, best: float, z: float) -> float:
    """The root of the deviance is nearly linear in the distance, so Newton's rule takes 3 steps."""
    others = null_space(direction[None])
    low, high, distance, position = 0.0, np.inf, z, np.zeros(others.shape[1])
    # The first steps stay short where the profile is flat, as it is near separation.
    for _ in range(MOST_STEPS):
        position, at = _minimum(fit, distance * direction, others, position)
        root = np.sqrt(2 * max(at.value - best, 0))
        low, high = (distance, high) if root < z else (low, distance)
        step = (z - root) * root / (at.gradient @ direction)
        if abs(step) < 1e-6 * distance and root > 0:  # What remains is about its square.
            return distance + step
        if high - low < 1e-10 * distance:
            return distance
        distance = (
            min(distance + step, 2 * distance)
            if low < distance + step < high
            else min((low + high) / 2, 2 * distance)
        )
    raise ConvergenceError("A profile interval could not be found. Use intervals='wald'.")


def _minimum(
    fit: Whitened, origin: np.ndarray, others: np.ndarray, start: np.ndarray
) -> tuple[np.ndarray, Evaluation]:
    """Return the best position along `others`, and the evaluation there."""
    newton = Newton(np.float64(1e-16 ** (firth.TOLERANCE_POWER if fit.firth else 1)), np.float64(0))
    state = newton.init(start)
    while len(start) and state.status == RUNNING and state.n_iter < MOST_STEPS:
        value, gradient, curvature, reach = fit.at(origin + others @ state.trial)
        reach = (reach**0.25 @ np.abs(others)) ** 4
        state = newton.update(
            state, Evaluation(value, gradient @ others, others.T @ curvature @ others, reach)
        )
    # Far out the objective may be flat in some direction. Its least value is still known then.
    if len(start) and state.status not in (Status.CONVERGED, Status.SINGULAR):
        raise ConvergenceError("A profile interval could not be found. Use intervals='wald'.")
    return state.point, fit.at(origin + others @ state.point)
