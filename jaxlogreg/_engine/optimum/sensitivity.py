"""Solve with the Hessian at an optimum, as its derivatives must: closely, or else not at all.

Rounding parts the residual that conjugate gradients keep from the true one. So the true one is
solved for again until the corrections no longer shrink (Wilkinson, 1963), and the last of them
stands for the error. If that is too large a share of the solution, the solution is NaN.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlogreg._common.arrays import Array, Flag, Scalar, absolute, identity, matmul
from jaxlogreg._common.linalg import triangular_solve
from jaxlogreg._engine.coordinates.spanning import SpanCurvature
from jaxlogreg._engine.curvature.cholesky import factorize, probe
from jaxlogreg._engine.curvature.conjugate import MOST_PRODUCTS, ConjugateGradients
from jaxlogreg._engine.curvature.curvature import Curvature
from jaxlogreg._engine.curvature.ladder import Rung
from jaxlogreg._engine.curvature.rungs import gauged
from jaxlogreg._engine.descent import hessians_of
from jaxlogreg._engine.objective.basis import Basis
from jaxlogreg._engine.objective.derivatives import EachHessian, Product
from jaxlogreg._engine.objective.design import Design
from jaxlogreg._engine.objective.objective import Objective, Summable
from jaxlogreg._engine.objective.query import AtPoint
from jaxlogreg._engine.objective.rows import Rows
from jaxlogreg._engine.policy import Plan
from jaxlogreg._engine.problem import Outcome

MOST_ERROR = 1e-3  # A third of what a derivative may be off by, since it is itself an estimate.
MOST_ROUNDS = 8
LATER_GOAL = 1e-3  # The share of its residual's energy that a correction leaves.


def moving(objective: Objective, point: Array) -> tuple[Array, Array | None]:
    """Return the coordinates that are free to move near an optimum, and the level columns there."""
    if (kinks := objective.point_kinks) is None:
        return objective.free, objective.is_level
    active = objective.free & ~kinks.is_kink(point)
    if objective.is_level is None:
        return active, None
    # If none of a row is held, then a lasso is flat along its shift, and a ridge keeps it level.
    is_whole = objective.shaped(active == objective.free).all(axis=1)
    return active, objective.is_level | (is_whole & ((objective.l2 == 0) | objective.has_no_l1))


def curvature(plan: Plan, outcome: Outcome) -> Curvature:
    """Return a likeness of the Hessian at the outcome's point: its own run's, if it has that."""
    if outcome.span is not None and outcome.inner is not None:
        inner = outcome.inner.task.objective
        shape, scale, l2 = inner.likelihood.shape, inner.basis.scale, inner.l2[1]
        return SpanCurvature(outcome.span, curvature(plan, outcome.inner), scale, l2, shape)
    task, objective, point = outcome.task, outcome.task.objective, outcome.progress.point
    (active, is_level), own = moving(objective, point), outcome.progress.curvature
    if own is None and plan.offer is None:
        value, _, hessian, _ = objective.with_hessian(task.source, point)
        hessian, held = gauged(objective, hessian, is_level), 1 + absolute(value)
        return factorize(
            jnp.where(active & active[:, None], hessian, held * identity(hessian)), absolute(value)
        )
    if own is None:
        assert plan.offer is not None
        hessians = hessians_of(plan, task, point.dtype)
        rows = functools.partial(hessians.curved, point)
        own = hessians.buy(plan.offer, rows, point, active, absolute(outcome.progress.value))
    return own.on(active) if isinstance(own, Rung) and objective.kinks is not None else own


class Sensitivity:
    """The inverse Hessian at an outcome's point, on the coordinates that can move."""

    def __init__(self, plan: Plan, outcome: Outcome) -> None:
        self._source, self._objective = outcome.task.source, outcome.task.objective
        objective, point = self._objective, outcome.progress.point
        rows: Summable = self._source
        self._point, (self._active, is_level) = point, moving(objective, point)
        levelled = functools.partial(objective.levelled, is_level=is_level)
        if plan.keeps_hessians:
            rows = self._source.curved(EachHessian(objective.basis, objective.likelihood, point))

        def times(vector: Array) -> Array:
            product = objective.ask(rows, Product, point, vector)
            return levelled(product + objective.penalty_gradient(vector))

        likeness = _Level(curvature(plan, outcome), levelled)
        self._hessian = ConjugateGradients(times, likeness, self._active)
        self._is_exact = plan.is_exact

    def forward(self, change: Array) -> Array:
        """Return the change of the point that makes up for one of the gradient."""
        right, size = self._scaled(change)
        x, error = self._refined(right, 0)
        return x * jnp.where(self._is_close_by_column(x, error), size, jnp.nan)

    def reverse(self, cotangent: Array, by_row: bool, by_column: bool) -> Array:
        """As `forward`, for a derivative that is to be spread over the rows, or the columns.

        An error that is small beside the whole solution may be large in either. One along a
        nearly redundant combination of columns moves no logit, and so shows only by column.
        """
        right, size = self._scaled(cotangent)
        x, error = self._refined(right, _rounding(self._objective.basis, right))
        is_close = self._is_close_by_column(x, error) if by_column else np.True_
        if by_row:
            squares = self._objective.ask(self._source, _Influences, self._point, x, error)
            is_close &= ~(squares[1] > MOST_ERROR**2 * squares[0])
        return x * jnp.where(is_close, size, jnp.nan)

    def _scaled(self, vector: Array) -> tuple[Array, Array]:
        """Return a right-hand side whose squares are within range, and what it was divided by."""
        vector = jnp.where(self._active, vector, 0)
        size = absolute(vector).max() + np.finfo(vector.dtype).tiny
        return vector / size, size

    def _refined(self, right: Array, noise: Array | int) -> tuple[Array, Array]:
        """Return the solution and its error, given the `noise` to expect in `right`."""
        hessian, limits = self._hessian, np.finfo(right.dtype)
        enough = float(limits.eps) ** 1.25

        def correction(residual: Array, goal: Array) -> Array:
            direction = hessian.precondition(residual)
            if self._is_exact:  # The likeness is then the Hessian itself, from one step before.
                return direction
            goal *= jnp.vdot(residual, direction)
            solved = hessian.approach(residual, goal, MOST_PRODUCTS, direction)
            return jnp.where(solved.products < MOST_PRODUCTS, solved.x, jnp.nan)

        def refine(last: _Refined) -> _Refined:
            change = correction(last.residual, jnp.where(last.rounds == 0, enough, LATER_GOAL))
            x, count = last.x + change, last.rounds + 1
            share = absolute(jnp.vdot(change, last.residual)) / (
                absolute(jnp.vdot(x, right)) + limits.tiny
            )
            goes_on = (enough < share) & (share < last.share / 2) & (count < MOST_ROUNDS)
            # With another factor each time the product is rounded anew, and shows its own noise.
            factor = 1 + count.astype(x.dtype) / 11
            residual = right + noise * (count % 2) - hessian.times(factor * x) / factor
            return _Refined(x, residual, change, share, goes_on, count)

        zeros, unknown = jnp.zeros_like(right), right.dtype.type(np.inf)
        first = _Refined(zeros, right, zeros, unknown, np.True_, np.int32(0))
        end = lax.while_loop(lambda last: last.goes_on, refine, first)
        return jnp.where(end.share <= MOST_ERROR**2, end.x, jnp.nan), end.correction

    def _is_close_by_column(self, x: Array, error: Array) -> Array:
        mix, both = self._objective.basis.mix, jnp.stack([x, error])
        both = both.reshape(2, len(self._objective.l2), -1)
        sizes = absolute(both if mix is None else matmul(mix, both)).max(axis=(1, 2))
        return sizes[1] <= MOST_ERROR * sizes[0]


class _Level(NamedTuple):
    """A curvature for the steps that add nothing in common to a column's K coefficients."""

    inner: Curvature
    levelled: Callable[[Array], Array]

    def solve(self, vector: Array) -> Array:
        return self.levelled(self.inner.solve(self.levelled(vector)))


class _Refined(NamedTuple):
    """A solution, its true residual, the last correction, and that one's share of its energy."""

    x: Array
    residual: Array
    correction: Array
    share: Array
    goes_on: Flag
    rounds: Scalar


def _rounding(basis: Basis, cotangent: Array) -> Array:
    """Return noise such as centring and mixing make of rounding in the caller's own cotangent."""
    columns: Array = cotangent.reshape(len(basis.scale), -1)
    if basis.mix is not None:
        columns = triangular_solve(basis.mix[::-1, ::-1].T, columns[::-1])[::-1]
    shift = jnp.append(0, absolute(basis.centre)) * basis.scale / basis.scale[0]
    sizes: Array = absolute(columns) + shift[:, None] * absolute(columns[0])
    if basis.mix is not None:  # An entry that is small may be a sum of terms that are not.
        sizes = matmul(absolute(basis.mix.T), sizes + absolute(columns).mean())
    signs = np.sign(probe(sizes.size, sizes.dtype))
    return sizes.ravel() * signs * float(np.finfo(sizes.dtype).eps / 2)


class _Influences(AtPoint[Array]):
    """For each of two solutions, the sum of squares of the derivatives in the rows' weights."""

    x: Array
    error: Array

    def __call__(self, Z: Design, rows: Rows) -> Array:
        counted = rows._replace(weight=(rows.weight > 0).astype(rows.weight.dtype))
        residual = self.terms(Z, counted).residual.reshape(len(rows.weight), -1)
        changes = [Z.times(self.shaped(v)).reshape(residual.shape) for v in (self.x, self.error)]
        return ((jnp.stack(changes) * residual).sum(axis=2) ** 2).sum(axis=1)
