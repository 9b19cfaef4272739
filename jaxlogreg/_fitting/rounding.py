"""Whether rounding X and the offset to float32 can have moved the answer too far."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlogreg._arrays import Array, when
from jaxlogreg._engine import implicit
from jaxlogreg._engine.objective.derivatives import Gradient
from jaxlogreg._engine.objective.design import Design
from jaxlogreg._engine.objective.query import AtPoint
from jaxlogreg._engine.objective.rows import Rows
from jaxlogreg._engine.policy import Plan
from jaxlogreg._engine.problem import Outcome

MOST_ROUNDING = 1e-3  # Of a coefficient's size or standard error, whichever is larger.
TRIALS = 8
NEAR_ORIGIN = 10  # A column within this many spreads of 0 loses at most a digit to centring.
EXACT_INTEGERS = 2**16  # Whole numbers below this are taken to be unrounded.


def rounding_matters(plan: Plan, outcome: Outcome) -> Array:
    basis, X = outcome.task.objective.basis, outcome.task.rows("coarse").rows.X
    if outcome.span is not None or not plan.forms_hessian:
        return _loses_digits(outcome)
    # A column that looks aliased may have lost to rounding all that was its own.
    lost = (~basis.free[1:] & ~_is_exact(X).all(axis=0)).any()
    if plan.samples is None:
        return lost | _moves_too_far(plan, outcome)
    # The trials would double the time of a large fit, so they are made only in doubt.
    in_doubt = basis.is_mixed | (abs(basis.centre) * basis.scale[1:] > NEAR_ORIGIN).any()
    in_doubt |= abs(outcome.task.source.rows.offset).max() > NEAR_ORIGIN
    return lost | when(in_doubt, lambda: _moves_too_far(plan, outcome), np.False_)


def _loses_digits(outcome: Outcome) -> Array:
    """Return whether any column of a wide fit lies so far from 0 that few digits of it vary."""
    task, centre = outcome.task, outcome.task.objective.basis.centre
    rows = task.source.rows if outcome.span is not None else task.source.pilot()
    counted = (rows.weight > 0)[:, None] | (outcome.span is None)
    deviations = jnp.where(counted, abs(rows.X - centre), 0).max(axis=0)
    is_coarse = jnp.spacing(abs(centre)) > MOST_ROUNDING * deviations
    return (is_coarse & (deviations > 0) & ~_is_exact(centre)).any()


def _moves_too_far(plan: Plan, outcome: Outcome) -> Array:
    """Round again in several other ways, and take the Newton step that follows each."""
    objective, source, point = outcome.task.objective, outcome.task.source, outcome.progress.point
    hessian, active = implicit.curvature(plan, outcome), implicit.moving(objective, point)[1]

    def solve(vector: Array) -> Array:
        return hessian.solve(jnp.where(active, vector, 0))

    def in_raw_units(point: Array) -> Array:
        return jnp.append(*objective.to_raw(point))

    def movement(trial: Array) -> Array:
        return in_raw_units(solve(objective.ask(source, _Nudged, point, trial)))

    # Column j of the map to the caller's units gives the variance of coefficient j.
    to_raw = jax.vmap(in_raw_units)(jnp.eye(len(point), dtype=point.dtype))
    largest = jnp.abs(to_raw).max(axis=0) + 1e-30  # Keeps the squares within float32's range.
    variance = jax.vmap(lambda a: jnp.sum(a * solve(a)), 1)(to_raw / largest)
    size = jnp.maximum(jnp.abs(in_raw_units(point)), largest * jnp.sqrt(variance)) + 1e-30
    trials = lax.map(movement, jnp.arange(TRIALS, dtype=jnp.uint32)) / size
    # What rounding really did is one more such trial, and seldom lies beyond three deviations.
    return ~(3 * jnp.sqrt(jnp.mean(trials**2, axis=0)) <= MOST_ROUNDING).all()


class _Nudged(AtPoint):
    """The change in the gradient if every value moves by up to half its last place.

    Equal values get equal nudges, since they were rounded alike.
    """

    trial: Array

    def __call__(self, Z: Design, rows: Rows) -> Array:
        def gradient(X: Array, offset: Array) -> Array:
            query = Gradient(self.basis, self.likelihood, self.point)
            return query(self.basis.design(X), rows._replace(offset=offset)).gradient

        values = rows.X.astype(np.float32), rows.offset
        counted = [(_nudge(value, self.trial).T * (rows.weight > 0)).T for value in values]
        return jax.jvp(gradient, values, tuple(counted))[1]


def _is_exact(values: Array) -> Array:
    return (values == jnp.round(values)) & (jnp.abs(values) < EXACT_INTEGERS)


def _nudge(values: Array, trial: Array) -> Array:
    bits = lax.bitcast_convert_type(values, jnp.uint32) + trial * np.uint32(0x9E3779B9)
    for _ in range(2):  # Multiplying and folding scrambles the bits.
        bits = (bits ^ (bits >> 15)) * np.uint32(0x2C1B3C6D)
    return jnp.where(_is_exact(values), 0, jnp.spacing(values) * (bits / 2.0**32 - 0.5))
