"""A first look at the data: check that X is finite, draw samples, choose coordinates."""

from typing import NamedTuple

import numpy as np

from jaxlogreg._data.host import Host
from jaxlogreg._data.source import Source
from jaxlogreg._fitting.conditioning import Frame, rounding, triangle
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


def survey(problem: Problem, source: Source) -> Survey:
    n, p = source.n_rows, len(problem.l2)
    coarse_size = max(40 * p, 2048)
    if n < 6 * coarse_size and isinstance(source, Host):
        source.require_finite()
        coarse = fine = source
    else:
        size = int(np.clip(n // 20, coarse_size, 16 * coarse_size))
        sample = source.draw(size, *_yardstick(source))
        coarse, fine = Host(sample.draw(coarse_size).rows), Host(sample.rows)

    seen = _as_float64(coarse.rows)
    frame = Frame.of(seen, problem.fit_intercept, rounding(source.dtype))
    basis = frame.condition(frame.weighted(seen), problem.l2)
    if coarse is not source and (basis.cancels() or not basis.free[1:].all()):
        # Only all the rows can show that a column is redundant.
        R = source.gather(triangle(map(frame.weighted, source.chunks()), p))
        basis = frame.condition(R, problem.l2)
    return Survey(frame, basis, coarse, fine)


def _yardstick(source: Source) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and the scale by which to judge how unusual a row is."""
    pilot = _as_float64(source.pilot())
    pilot = pilot._replace(weight=np.ones(len(pilot.y)))
    frame = Frame.of(pilot, True, rounding(source.dtype))
    # Without its three largest entries a rare column looks constant, whether or not the pilot
    # happened to meet it. Any departure from such a column makes a row very unusual.
    spread = np.linalg.norm(np.sort(np.abs(frame.weighted(pilot)[:, 1:]), axis=0)[:-3], axis=0)
    return frame.basis.centre, frame.basis.scale[1:] / (spread + 1e-50)


def _as_float64(rows: Rows) -> Rows:
    return rows._replace(X=rows.X.astype(np.float64, copy=False))
