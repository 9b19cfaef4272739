"""The objective at a point: a sum over rows, plus the penalty."""

import math
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jaxlogreg._common.arrays import Array, absolute, identity, matmul, namespace
from jaxlogreg._common.linalg import cholesky, triangular_solve
from jaxlogreg._engine.likelihoods.likelihood import Likelihood
from jaxlogreg._engine.likelihoods.multinomial import mean_over
from jaxlogreg._engine.objective.basis import Basis
from jaxlogreg._engine.objective.derivatives import (
    Derivatives,
    FirthGradient,
    Gradient,
    Hessian,
    SecondOrder,
)
from jaxlogreg._engine.objective.query import Answer, AtPoint, Query
from jaxlogreg._engine.penalties.bounded import Bounded
from jaxlogreg._engine.penalties.penalty import Penalty


class Summable(Protocol):
    def sum(self, query: Query[Answer]) -> Answer: ...


class Objective(NamedTuple):
    """sum_i w_i loss(logit_i, y_i) + sum_j (l2_j coef_j^2 / 2 + kinks_j(coef_j)), in `basis`.

    Attributes:
        l2: Shape (d + 1,). Its first entry, the intercept's, is 0. Fits side by side have a
            row each.
        kinks: Such as an L1 term, with fields of that shape. The basis then mixes no columns. The
            gradient leaves it out.
    """

    likelihood: Likelihood
    basis: Basis
    l2: Array
    kinks: Penalty | None = None

    @property
    def free(self) -> Array:
        """Which entries of a point may move."""
        if self.is_present is None:
            return self.spread(self.basis.free)
        return (self.basis.free[:, None] & self.is_present).ravel()

    @property
    def is_present(self) -> Array | None:
        return self.likelihood.is_present

    @property
    def ridge(self) -> Array:
        """The curvature of the L2 term in each column, before any mixing."""
        return self.l2 * self.basis.scale * self.basis.scale

    @property
    def ridge_diagonal(self) -> Array:
        """That curvature in each coordinate, after any mixing."""
        return self.ridge if self.basis.mix is None else matmul(self.ridge, self.basis.mix**2)

    @property
    def point_kinks(self) -> Penalty | None:
        """The `kinks`, as a penalty on the entries of a point."""
        if self.kinks is None:
            return None
        kinks = self.kinks.rescaled(self.basis.scale)
        return jax.tree.map(self.spread, kinks) if self.likelihood.shape else kinks

    @property
    def is_smooth(self) -> Array:
        """Which columns, the intercept first, have no kinks."""
        return np.ones(self.l2.shape, bool) if self.kinks is None else ~self.kinks.has_kinks

    @property
    def has_no_l1(self) -> Array:
        """Which columns have no kinks but for bounds."""
        return self.is_smooth if self.kinks is None else self.kinks.strength == 0

    @property
    def unpenalised(self) -> Array:
        """Which columns are solved for with nothing to keep them finite."""
        has_no_ridge = self.basis.free & (self.l2 == 0)
        return has_no_ridge if self.kinks is None else has_no_ridge & ~self.kinks.keeps_finite

    def spread(self, per_column: Array) -> Array:
        """Return a value for each entry of a point."""
        if per_column.ndim == 2:
            return per_column.T.ravel()
        shape = self.likelihood.shape
        return per_column.repeat(math.prod(shape)) if shape else per_column

    def shaped(self, point: Array) -> Array:
        return point.reshape(-1, *self.likelihood.shape)

    def take(self, columns: Array) -> "Objective":
        """Return the objective of the intercept and some columns of X."""
        entries = namespace(columns).append(0, 1 + columns)
        l2, kinks = jax.tree.map(lambda values: values[..., entries], (self.l2, self.kinks))
        return Objective(self.likelihood, self.basis.take(columns), l2, kinks)

    def to_raw(self, point: Array) -> tuple[Array, Array]:
        """Return the caller's intercept and coefficients."""
        intercept, coef = self.basis.to_raw(self.shaped(point))
        if not isinstance(self.kinks, Bounded):
            return intercept, coef
        # A coefficient at its bound becomes that bound, and so takes its derivative.
        held = self.held(coef)
        return intercept - matmul(self.basis.centre, held - coef), held

    def held(self, coef: Array) -> Array:
        """As `allowed`, for the caller's coefficients."""
        if not isinstance(self.kinks, Bounded):
            return coef
        return jax.tree.map(lambda values: values[1:], self.kinks).allowed(coef.T).T

    def allowed(self, point: Array) -> Array:
        """Return the nearest point within any bounds, and on those that it misses by rounding."""
        kinks = self.point_kinks if isinstance(self.kinks, Bounded) else None
        return point if kinks is None else kinks.allowed(point)

    def from_raw(self, intercept: Array, coef: Array) -> Array:
        return self.basis.from_raw(intercept, coef).ravel() * self.free

    @property
    def is_level(self) -> Array | None:
        """The columns whose K coefficients add up to 0, or None if their sum matters.

        Adding a number to all K changes no probability. Only kinks prefer another sum.
        """
        return self.is_smooth if self.likelihood.ignores_shift else None

    def levelled(self, point: Array, is_level: Array | None = None) -> Array:
        """Return the point with the same probabilities whose columns that are level add up to 0."""
        if not self.likelihood.ignores_shift:
            return point
        if is_level is None:
            point, is_level = self.levelled_to_bounds(point), self.is_smooth
        return self._less(point, mean_over(self.shaped(point), self.is_present) * is_level[:, None])

    def levelled_to_bounds(self, point: Array) -> Array:
        """Return the point whose columns with only bounds add up as nearly to 0 as those allow.

        Nothing but the ridge prefers that, and it may be too weak for any step to see.
        """
        if not (self.likelihood.ignores_shift and isinstance(self.kinks, Bounded)):
            return point
        kinks, rows = self.kinks.rescaled(self.basis.scale), self.shaped(point)
        shift = kinks.free_shift(rows, mean_over(rows, self.is_present), self.shaped(self.free))
        return jax.tree.map(self.spread, kinks).allowed(self._less(point, shift), point)

    def _less(self, point: Array, shift: Array) -> Array:
        shift = shift if self.is_present is None else shift * self.is_present
        return (self.shaped(point) - shift).ravel()

    def estimates(self, point: Array) -> tuple[Array, Array]:
        """As `to_raw`, but the shortest estimates that have the same probabilities and penalty.

        Adding a number to a row of `coef` changes no probability. Without kinks, it then sums to 0.
        """
        intercept, coef = self.to_raw(point)
        if not self.likelihood.ignores_shift:
            return intercept, coef
        xp, shift = namespace(coef, self.l2, self.kinks), mean_over(coef, self.is_present)[:, 0]
        is_present = np.ones(coef.shape[1], bool) if self.is_present is None else self.is_present
        if self.kinks is not None:
            flat = xp.where(self.l2[1:] == 0, self.kinks.flat_shift(coef, shift, is_present), 0)
            shift = xp.where(self.is_smooth[1:], shift, flat)
        return intercept - mean_over(intercept, self.is_present), coef - shift[:, None] * is_present

    def ask(
        self, source: Summable, kind: type[AtPoint[Answer]], point: Array, *more: Array
    ) -> Answer:
        """Return the source's answer to a query of this kind at `point`."""
        return source.sum(kind(self.basis, self.likelihood, point, *more))

    def with_gradient(self, source: Summable, point: Array) -> Derivatives:
        if self.likelihood.has_firth_penalty:
            return Derivatives(*self.with_hessian(source, point)[:2])
        return self.complete(point, self.ask(source, Gradient, point))

    def with_hessian(
        self, source: Summable, point: Array, penalty_hessian: Array | None = None
    ) -> SecondOrder:
        """Return the evaluation. A caller that makes many can keep the `penalty_hessian`."""
        total = self.ask(source, Hessian, point)
        if self.likelihood.has_firth_penalty:
            total = self._with_firth_penalty(source, point, total)
        value, gradient = self.complete(point, Derivatives(total.value, total.gradient))
        hessian = total.hessian + (
            self.penalty_hessian() if penalty_hessian is None else penalty_hessian
        )
        xp, free = namespace(hessian), self.free
        if xp is not np or not free.all():
            # Those held at 0 get no slope and a curvature of their own, so no step moves them.
            hessian = xp.where(
                free & free[:, None], hessian, identity(hessian) * (1 + absolute(value))
            )
        return SecondOrder(value, gradient, hessian, total.fourth_moments)

    def penalty(self, point: Array) -> Array:
        xp = namespace(point, self.l2, self.basis.scale)
        if self.basis.mix is None:
            total = xp.vdot(self.spread(self.ridge) * point, point) / 2
        else:
            total = (self.l2 * self.basis.centred(self.shaped(point)).T ** 2).sum() / 2
        kinks = self.point_kinks
        return total if kinks is None else total + kinks.value(point).sum()

    def penalty_gradient(self, point: Array) -> Array:
        """Return that of the smooth terms. It is also their Hessian times the point."""
        if self.basis.mix is None:
            return self.spread(self.ridge) * point
        slope = self.l2 * self.basis.centred(self.shaped(point)).T * self.basis.scale
        return matmul(slope, self.basis.mix).T.ravel()

    def penalty_hessian(self) -> Array:
        xp, mix = namespace(self.l2, self.basis.scale), self.basis.mix
        penalty = (
            identity(self.ridge) * self.ridge if mix is None else matmul(mix.T * self.ridge, mix)
        )
        for K in self.likelihood.shape:
            penalty = xp.kron(penalty, np.eye(K, dtype=penalty.dtype))
        return penalty

    def complete(self, point: Array, total: Derivatives) -> Derivatives:
        """Return the whole objective, given the sum over all rows."""
        xp, free = namespace(point, total.value, self.l2, self.basis.scale), self.free
        gradient = total.gradient + self.penalty_gradient(point)
        if xp is not np or not free.all():
            gradient = xp.where(free, gradient, 0)
        return Derivatives(total.value + self.penalty(point), gradient)

    def _with_firth_penalty(
        self, source: Summable, point: Array, plain: SecondOrder
    ) -> SecondOrder:
        """Leverages need the information matrix, so Firth's gradient takes a second pass."""
        xp, (_, scale, free, mix, _) = namespace(point), self.basis
        identity = xp.eye(len(point), dtype=point.dtype)
        lower = cholesky(xp.where(free & free[:, None], plain.hessian, identity))
        root = triangular_solve(lower.T, identity) * free[:, None]
        gradient, hessian = self.ask(source, FirthGradient, point, root)
        # The determinant is that of the caller's own columns.
        units = xp.where(free, absolute(scale if mix is None else scale * xp.diag(mix)), 1)
        value = plain.value - xp.log(xp.diag(lower)).sum() + xp.log(units).sum()
        return SecondOrder(value, gradient, hessian, plain.fourth_moments)
