"""A first look at host data: check that X is finite, draw samples, choose coordinates."""

from typing import NamedTuple

import numpy as np

from jaxlogreg._data.host import Host
from jaxlogreg._data.sample import Sample, importance
from jaxlogreg._fitting.conditioning import Frame, rounding, scattered, triangle
from jaxlogreg._fitting.inputs import require_finite
from jaxlogreg._fitting.problem import Problem
from jaxlogreg._objective.basis import Basis
from jaxlogreg._objective.objective import Rows


class Survey(NamedTuple):
    """What is known before the first step. On a small table, both samples are the table itself.

    Attributes:
        coarse: A sample of about 40 rows a column: enough to find a start.
        fine: A sample whose Hessian costs about as much as one pass over all the rows.
    """

    frame: Frame
    basis: Basis
    coarse: Host
    fine: Host


def survey(problem: Problem, source: Host) -> Survey:
    rows, error = problem.rows, rounding(problem.rows.X.dtype)
    n, p = len(rows.y), len(problem.l2)
    coarse_size = max(40 * p, 2048)
    if n < 6 * coarse_size:
        require_finite("X", rows.X, problem.names)
        coarse = fine = source
    else:
        everything = Sample(rows, importance(rows, _distances(problem, source)))
        sample = everything.draw(int(np.clip(n // 20, coarse_size, 16 * coarse_size)))
        coarse, fine = Host(sample.draw(coarse_size).rows), Host(sample.rows)

    seen = _as_float64(coarse.rows)
    frame = Frame.of(seen, problem.fit_intercept, error)
    basis = frame.condition(frame.weighted(seen), problem.l2)
    if coarse is not source and (basis.cancels() or not basis.free[1:].all()):
        # Only all the rows can show that a column is redundant.
        basis = frame.condition(triangle(map(frame.weighted, source.chunks()), p), problem.l2)
    return Survey(frame, basis, coarse, fine)


def _distances(problem: Problem, source: Host) -> np.ndarray:
    """Return how unusual each row is. The same pass finds any NaN or infinity."""
    pilot = _as_float64(problem.rows.take(scattered(problem.rows.weight > 0, 1024)))
    if not np.isfinite(pilot.X).all():
        require_finite("X", problem.rows.X, problem.names)
    frame = Frame.of(pilot, True, rounding(problem.rows.X.dtype))
    # Without its three largest entries a rare column looks constant, whether or not the pilot
    # happened to meet it. Any departure from such a column makes a row very unusual.
    sizes = np.abs(frame.weighted(pilot._replace(weight=np.full(1024, frame.total / 1024)))[:, 1:])
    spread = np.linalg.norm(np.partition(sizes, -3, axis=0)[:-3], axis=0)
    distances = source.distances(frame.basis.centre, frame.basis.scale[1:] / (spread + 1e-50))
    if not np.isfinite(distances.max()):
        require_finite("X", problem.rows.X, problem.names)
    return distances


def _as_float64(rows: Rows) -> Rows:
    return rows._replace(X=rows.X.astype(np.float64, copy=False))
