"""The shortest of a lasso's solutions, where redundant columns leave it several.

All solutions have the same probabilities and the same gradient (Tibshirani, 2013). So they differ
only in coefficients whose slope has reached their l1, along directions that change no probability,
for as long as no sign changes and the L1 term does not grow.
"""

import numpy as np
from scipy.linalg import lapack, solve_triangular

from jaxlogreg._fitting.plan import MOST_PARAMETERS
from jaxlogreg._fitting.problem import Outcome
from jaxlogreg._objective.statistics import Gram

TIGHT = 0.99  # Of l1: a lesser slope has not reached it, however loose the fit's tol.
REDUNDANT = 1e-11  # Of a column's sum of squares: what rounding leaves of a redundant one.
ROUNDING = 1e-10  # Of the L1 term.


def shortest(outcome: Outcome) -> Outcome:
    """Return the outcome at the solution with the least sum of (l1 coef)^2."""
    objective, source, point = outcome.task.objective, outcome.task.source, outcome.progress.point
    if objective.l1 is None:
        return outcome
    weights, may_move = objective.l1_weights, objective.free & objective.spread(objective.l2 == 0)
    if not point[may_move & (weights > 0)].any():
        return outcome
    slope = objective.with_gradient(source, point).gradient
    tight = np.flatnonzero(may_move & ((abs(slope) >= TIGHT * weights) | (point != 0)))
    if len(tight) > MOST_PARAMETERS:
        return outcome
    directions = _null_space(_overlaps(outcome, tight))
    signed = (weights * np.sign(np.where(point == 0, -slope, point)))[tight]
    sizes = signed * point[tight]
    along = _least_change(sizes / sizes.sum(), signed[:, None] * directions / sizes.sum())
    if not along.any():
        return outcome
    moved = point[tight] + directions @ along
    is_zero = (signed != 0) & (signed * moved < 100 * ROUNDING * sizes.sum())
    point = point.copy()
    point[tight] = np.where(is_zero, 0, moved)
    return outcome._replace(progress=outcome.progress._replace(point=objective.levelled(point)))


def _overlaps(outcome: Outcome, entries: np.ndarray) -> np.ndarray:
    """Return a matrix over some entries of a point, whose null space changes no probability."""
    objective = outcome.task.objective
    K = len(outcome.progress.point) // len(objective.l2)
    column, logit = np.divmod(entries, K)
    used = np.union1d(0, column)
    gram = outcome.task.source.sum(Gram(objective.basis, used[1:] - 1))
    place = np.searchsorted(used, column)
    of_logits = (logit == logit[:, None]) - objective.likelihood.ignores_shift / K
    # A shift of all the classes in a column with no penalty, as of the intercepts, is no tie.
    is_shift = (column == column[:, None]) & (objective.l1_weights[entries] == 0)
    return gram[np.ix_(place, place)] * (of_logits + is_shift)


def _null_space(gram: np.ndarray) -> np.ndarray:
    """Return a basis of it, from a pivoted Cholesky factor: a tenth the work of eigenvectors."""
    length = np.sqrt(np.diag(gram))
    length[length == 0] = 1
    upper, order, rank, _ = lapack.dpstrf(gram / length / length[:, None], tol=REDUNDANT)
    basis = np.zeros((len(gram), len(gram) - rank))
    basis[order[:rank] - 1] = -solve_triangular(upper[:rank, :rank], upper[:rank, rank:])
    basis[order[rank:] - 1] = np.eye(len(gram) - rank)
    return basis / length[:, None]


def _least_change(sizes: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return c that minimises |sizes + directions c|, with no entry negative and no greater sum.

    That is least distance programming (Lawson and Hanson, 1974, chapter 23).
    """
    from scipy.optimize import nnls

    axes, lengths, rotation = np.linalg.svd(directions, full_matrices=False)
    real = lengths > ROUNDING * lengths.max(initial=0)
    if not real.any():
        return np.zeros(directions.shape[1])
    axes, position = axes[:, real], sizes @ axes[:, real]
    # The constraints on the new position along the axes read rows @ position >= limits.
    rows = np.vstack([axes, -axes.sum(axis=0)])
    limits = rows @ position - np.append(sizes, 0) - ROUNDING
    system, target = np.vstack([rows.T, limits]), np.append(0 * position, 1)
    residual = system @ nnls(system, target, maxiter=30 * len(rows))[0] - target
    return (-residual[:-1] / residual[-1] - position) / lengths[real] @ rotation[real]
