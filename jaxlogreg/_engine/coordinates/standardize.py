"""Each column's weighted standard deviation: the unit in which `standardize=True` penalises it."""

import numpy as np
from jax import lax

from jaxlogreg._common.arrays import Array, Flag, has_tracer, namespace
from jaxlogreg._common.batching import pooled
from jaxlogreg._engine.objective.basis import Basis
from jaxlogreg._engine.objective.statistics import Moments
from jaxlogreg._engine.problem import Problem
from jaxlogreg._engine.sources.device import Device
from jaxlogreg._engine.sources.source import Source


def deviations(source: Source, problem: Problem) -> Array:
    """Return them over all rows. A column that is constant, to within rounding, gets 1."""
    basis = median_basis(source, problem, np.True_)
    if isinstance(source, Device) and has_tracer(source):
        sums, squares = source.sum_at_once(Moments(basis))
    else:
        sums, squares = source.sum(Moments(basis))
    xp, mean, scale = namespace(sums), sums[1:] / sums[0], basis.scale[1:]
    variance = squares[1:] / sums[0] - mean**2
    # What subtracting the squared mean can leave of a constant, and what rounding can have added.
    noise = 10 * np.finfo(mean.dtype).eps * mean**2 + (problem.rounding * basis.centre * scale) ** 2
    varies = variance > noise
    return xp.where(varies, xp.sqrt(xp.where(varies, variance, 1)) / scale, 1)


def median_basis(source: Source, problem: Problem, centred: Flag) -> Basis:
    """Return coordinates of about unit spread that the source can give."""
    if source.stored_basis is not None:
        return source.stored_basis
    if isinstance(source, Device) and has_tracer(source):
        source = lax.stop_gradient(source)
        source = source.replace(weight=pooled(source.rows.X, source.rows.weight))
    return source.robust_scale(problem.l2.dtype)[0].basis(centred, problem.rounding)
