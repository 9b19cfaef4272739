"""What an ordinary call would raise, found under a transform and returned as a status."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlogreg._arrays import Array, matmul
from jaxlogreg._fitting.problem import Problem
from jaxlogreg._objective.likelihood import Binary
from jaxlogreg._objective.objective import Objective, Rows
from jaxlogreg._solvers.state import RUNNING, State
from jaxlogreg._status import Status

MOST_ROUNDING = 1e-3  # Of a coefficient's size or standard error, whichever is larger.


def of_inputs(problem: Problem, rows: Rows) -> Array:
    """Return the status that bad input earns, or `RUNNING`."""
    _, y, weight, _ = rows
    numbers = *rows, problem.l2, *(problem.init or ())
    built_in, counted = isinstance(problem.likelihood, Binary), weight > 0
    one_class = ~(counted & (y > 0)).any() | ~(counted & (y < 1)).any()
    faults = {
        Status.NOT_FINITE: ~jnp.stack([jnp.isfinite(values).all() for values in numbers]).all(),
        Status.BAD_WEIGHT: (weight < 0).any() | ~counted.any(),
        Status.BAD_PENALTY: (problem.l2 < 0).any(),
        Status.BAD_LABEL: built_in & ((y < 0) | (y > 1)).any(),
        Status.SEPARATED: built_in & one_class,
    }
    return jnp.select(
        list(faults.values()), [np.int32(fault) for fault in faults], np.int32(RUNNING)
    )


def is_separated(objective: Objective, rows: Rows, state: State) -> Array:
    """Return whether Newton's last step is a separating direction.

    On separated data the steps settle on such a direction, each adding about 1 to the margins.
    """
    if not isinstance(objective.likelihood, Binary):
        return jnp.bool_(False)
    Z, step = objective.basis.with_constant(rows.X), state.trial - state.point
    eps, sign, counted = np.finfo(Z.dtype).eps, 2 * rows.y - 1, rows.weight > 0
    margin, gain = sign * (matmul(Z, state.point) + rows.offset), matmul(Z, step)
    gain = jnp.where(jnp.abs(sign) == 1, sign * gain, -jnp.abs(gain))
    unharmed = gain >= -(eps**0.6) * jnp.linalg.norm(Z, axis=1) * jnp.linalg.norm(step)
    certain = (jnp.abs(sign) == 1) & (margin > -np.log(eps) / 2)
    unpenalised = (objective.basis.free & (objective.l2 == 0))[1:].any()
    return unpenalised & (unharmed | certain | ~counted).all() & (counted & (gain > 0.05)).any()


def rounding_matters(objective: Objective, raw: Rows, rows: Rows, state: State) -> Array:
    """Return whether rounding X and the offset to float32 can have moved the answer too far.

    Each trial nudges every value by up to half its last place, as rounding did, and takes the
    Newton step that follows. Equal values get equal nudges, since they were rounded alike.
    """
    basis, curvature = objective.basis, state.memory.curvature
    Z, (intercept, coef) = basis.with_constant(rows.X), basis.to_raw(state.point)
    terms = objective.likelihood.weighted(matmul(Z, state.point) + rows.offset, rows.y, rows.weight)
    mix = jnp.eye(len(basis.scale), dtype=Z.dtype) if basis.mix is None else basis.mix

    def raw_step(gradient: Array) -> Array:
        return jnp.append(*basis.to_raw(curvature.solve(jnp.where(basis.free, gradient, 0))))

    def movement(trial: Array) -> Array:
        nudge = _nudge(raw.X, trial)
        logits = jnp.where(rows.weight > 0, matmul(nudge, coef) + _nudge(raw.offset, trial), 0)
        direct = matmul(jnp.append(0, matmul(terms.residual, nudge)) * basis.scale, mix)
        return raw_step(matmul(terms.curvature * logits, Z) + direct)

    # Column j of the map to the caller's units gives the variance of coefficient j.
    to_raw = jax.vmap(lambda point: jnp.append(*basis.to_raw(point)))(jnp.diag(basis.free * 1.0))
    largest = jnp.abs(to_raw).max(axis=0) + 1e-30  # Keeps the squares within float32's range.
    error = largest * jax.vmap(lambda a: jnp.sqrt(jnp.sum(a * curvature.solve(a))), 1)(
        to_raw / largest
    )
    size = jnp.maximum(jnp.abs(jnp.append(intercept, coef)), error) + 1e-30
    spread = jnp.sqrt(
        jnp.mean((lax.map(movement, jnp.arange(8, dtype=jnp.uint32)) / size) ** 2, axis=0)
    )
    # What rounding really did is one more such trial, and seldom lies beyond three deviations.
    # A column that looks aliased may have lost to rounding all that was its own.
    lost = ~basis.free[1:] & ~_is_exact(raw.X).all(axis=0)
    return ~(3 * spread <= MOST_ROUNDING).all() | lost.any()


def _is_exact(values: Array) -> Array:
    """Return where a value is a small whole number, and so is taken to be unrounded."""
    return (values == jnp.round(values)) & (jnp.abs(values) < 2**16)


def _nudge(values: Array, trial: Array) -> Array:
    bits = lax.bitcast_convert_type(values, jnp.uint32) + trial * np.uint32(0x9E3779B9)
    for _ in range(2):  # Multiplying and folding scrambles the bits.
        bits = (bits ^ (bits >> 15)) * np.uint32(0x2C1B3C6D)
    return jnp.where(_is_exact(values), 0, jnp.spacing(values) * (bits / 2.0**32 - 0.5))
