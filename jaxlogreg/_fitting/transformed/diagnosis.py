"""What an ordinary call would raise, found under a transform and returned as a status."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlogreg._arrays import Array, matmul
from jaxlogreg._data.table import Table
from jaxlogreg._fitting.problem import Problem
from jaxlogreg._fitting.transformed import implicit
from jaxlogreg._objective.custom import Custom
from jaxlogreg._objective.evaluation import Rows
from jaxlogreg._objective.objective import Objective
from jaxlogreg._solvers.state import RUNNING, State
from jaxlogreg._status import Status

MOST_ROUNDING = 1e-3  # Of a coefficient's size or standard error, whichever is larger.


def of_inputs(problem: Problem, rows: Rows) -> Array:
    """Return the status that bad input earns, or `RUNNING`."""
    _, y, weight, _ = rows
    penalties = jax.tree.leaves((problem.l2, problem.l1))
    numbers = *rows, *penalties, *(problem.init or ())
    built_in, counted = not isinstance(problem.likelihood, Custom), weight > 0
    class_missing = ~(counted & (y > 0)).any() | ~(counted & (y < 1)).any()
    bad_label = (y < 0) | (y > 1)
    for K in problem.likelihood.shape:
        own = y[:, None] == np.arange(K, dtype=np.int32)
        bad_label, class_missing = ~own.any(axis=1), ~(own & counted[:, None]).any(axis=0).all()
    faults = {
        Status.NOT_FINITE: ~jnp.stack([jnp.isfinite(values).all() for values in numbers]).all(),
        Status.BAD_WEIGHT: (weight < 0).any() | ~counted.any(),
        Status.BAD_PENALTY: (jnp.stack(penalties) < 0).any(),
        Status.BAD_LABEL: built_in & bad_label.any(),
        Status.SEPARATED: built_in & class_missing,
    }
    return jnp.select(
        list(faults.values()), [np.int32(fault) for fault in faults], np.int32(RUNNING)
    )


def is_separated(objective: Objective, rows: Rows, state: State) -> Array:
    """Return whether Newton's last step is a separating direction.

    On separated data the steps settle on such a direction, each adding about 1 to the margins.
    """
    likelihood: Any = objective.likelihood
    if isinstance(likelihood, Custom):
        return jnp.bool_(False)
    Z, step = objective.basis.with_constant(rows.X), state.trial - state.point

    def margins(point: Array, offset: Array) -> Array:
        logits = matmul(Z, point.reshape(Z.shape[1], -1)) + offset
        return jnp.sum(likelihood.contrasts(rows.y) * logits[:, None], axis=2).T

    eps, certain, counted = np.finfo(Z.dtype).eps, likelihood.is_certain(rows.y), rows.weight > 0
    gain = jnp.where(certain, margins(step, 0), -jnp.abs(margins(step, 0)))
    unharmed = gain >= -(eps**0.6) * jnp.linalg.norm(Z, axis=1) * jnp.linalg.norm(step)
    settled = certain & (margins(state.point, rows.offset[:, None]) > -np.log(eps) / 2)
    helped = (counted & (gain > 0.05)).any()
    return objective.unpenalised[1:].any() & (unharmed | settled | ~counted).all() & helped


def rounding_matters(objective: Objective, raw: Rows, rows: Rows, state: State) -> Array:
    """Return whether rounding X and the offset to float32 can have moved the answer too far.

    Each trial nudges every value by up to half its last place, as rounding did, and takes the
    Newton step that follows. Equal values get equal nudges, since they were rounded alike.
    """
    basis, point = objective.basis, state.point
    local = implicit.Local.at(
        point, objective, Table(rows), getattr(state.memory, "curvature", None)
    )
    mix = jnp.eye(len(basis.scale), dtype=point.dtype) if basis.mix is None else basis.mix

    def in_raw_units(point: Array) -> Array:
        return jnp.append(*objective.to_raw(point))

    def movement(trial: Array) -> Array:
        def gradient(Z: Array, offset: Array) -> Array:
            return Table(rows._replace(X=Z, offset=offset)).total(objective, point, 1).gradient

        nudge = _nudge(raw.X, trial) * basis.scale[1:]
        nudges = matmul(nudge.clip(-1e15, 1e15), mix[1:, 1:]), _nudge(raw.offset, trial)
        return in_raw_units(local.solve(jax.jvp(gradient, (rows.X, rows.offset), nudges)[1]))

    # Column j of the map to the caller's units gives the variance of coefficient j.
    to_raw = jax.vmap(in_raw_units)(jnp.eye(len(point), dtype=point.dtype))
    largest = jnp.abs(to_raw).max(axis=0) + 1e-30  # Keeps the squares within float32's range.
    variance = jax.vmap(lambda a: jnp.sum(a * local.solve(a)), 1)(to_raw / largest)
    size = jnp.maximum(jnp.abs(in_raw_units(point)), largest * jnp.sqrt(variance)) + 1e-30
    trials = lax.map(movement, jnp.arange(8, dtype=jnp.uint32)) / size
    spread = jnp.sqrt(jnp.mean(trials**2, axis=0))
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
