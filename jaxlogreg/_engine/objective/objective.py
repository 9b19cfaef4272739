"""The objective at a point: a sum over rows, plus the penalty."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxlogreg._arrays import Array, identity, matmul, namespace
from jaxlogreg._engine.likelihoods.multinomial import canonical, mean_over
from jaxlogreg._engine.likelihoods.terms import Likelihood
from jaxlogreg._engine.objective.basis import Basis
from jaxlogreg._engine.objective.derivatives import Evaluation, FirthGradient, Gradient, Hessian
from jaxlogreg._engine.objective.query import AtPoint, Query
from jaxlogreg._linalg import cholesky, triangular_solve


class Summable(Protocol):
    def sum(self, query: Query) -> Any: ...


class Objective(NamedTuple):
    """sum_i w_i loss(logit_i, y_i) + sum_j (l2_j coef_j^2 / 2 + l1_j |coef_j|), in `basis`.

    Attributes:
        l2: Shape (d + 1,). Its first entry, the intercept's, is 0. Fits side by side have a
            row each.
        l1: Likewise, or None. The basis then mixes no columns. The gradient leaves this term out.
    """

    likelihood: Likelihood
    basis: Basis
    l2: Array
    l1: Array = None

    @property
    def free(self) -> Array:
        """Which entries of a point may move."""
        if self.is_present is None:
            return self.spread(self.basis.free)
        return (self.basis.free[:, None] & self.is_present).ravel()

    @property
    def is_present(self) -> Array:
        """Which logits take part, or None if all do."""
        return getattr(self.likelihood, "is_present", None)

    @property
    def ridge(self) -> Array:
        """The curvature of the L2 term in each column, before any mixing."""
        return self.l2 * self.basis.scale * self.basis.scale

    @property
    def ridge_diagonal(self) -> Array:
        """That curvature in each coordinate, after any mixing."""
        return self.ridge if self.basis.mix is None else matmul(self.ridge, self.basis.mix**2)

    @property
    def l1_weights(self) -> Array:
        """The L1 term is sum(l1_weights * |point|)."""
        return self.spread(self.l1 * self.basis.scale)

    @property
    def unpenalised(self) -> Array:
        """Which columns, the intercept first, are solved for with no penalty."""
        return self.basis.free & (self.l2 == 0) & (True if self.l1 is None else self.l1 == 0)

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
        l1 = None if self.l1 is None else self.l1[..., entries]
        return Objective(self.likelihood, self.basis.take(columns), self.l2[..., entries], l1)

    def to_raw(self, point: Array) -> tuple[Array, Array]:
        """Return the caller's intercept and coefficients."""
        return self.basis.to_raw(self.shaped(point))

    def from_raw(self, intercept: Array, coef: Array) -> Array:
        return self.basis.from_raw(intercept, coef).ravel() * self.free

    @property
    def is_level(self) -> Array:
        """The columns whose K coefficients add up to 0, or None if their sum matters.

        Adding a number to all K changes no probability. Only an L1 term prefers another sum.
        """
        if not self.likelihood.ignores_shift:
            return None
        return np.ones(len(self.l2), bool) if self.l1 is None else self.l1 == 0

    def levelled(self, point: Array, is_level: Array = None) -> Array:
        """Return the point with the same probabilities whose columns that are level add up to 0."""
        if not self.likelihood.ignores_shift:
            return point
        point, is_level = self.shaped(point), self.is_level if is_level is None else is_level
        shift = mean_over(point, self.is_present) * is_level[:, None]
        return (point - (shift if self.is_present is None else shift * self.is_present)).ravel()

    def estimates(self, point: Array) -> tuple[Array, Array]:
        """As `to_raw`, with the freedom that several classes leave taken up in a stated way."""
        intercept, coef = self.to_raw(point)
        if not self.likelihood.ignores_shift:
            return intercept, coef
        l1 = None if self.l1 is None else self.l1[1:]
        intercept = intercept - mean_over(intercept, self.is_present)
        return intercept, canonical(coef, l1, self.l2[1:], self.is_present)

    def ask(self, source: Summable, kind: type[AtPoint], point: Array, *more: Array) -> Any:
        """Return the source's answer to a query of this kind at `point`."""
        return source.sum(kind(self.basis, self.likelihood, point, *more))

    def with_gradient(self, source: Summable, point: Array) -> Evaluation:
        if self.likelihood.has_firth_penalty:
            return Evaluation(*self.with_hessian(source, point)[:2])
        return self.complete(point, self.ask(source, Gradient, point))

    def with_hessian(
        self, source: Summable, point: Array, penalty_hessian: Array = None
    ) -> Evaluation:
        """Return the evaluation. A caller that makes many can keep the `penalty_hessian`."""
        total = self.ask(source, Hessian, point)
        if self.likelihood.has_firth_penalty:
            total = self._with_firth_penalty(source, point, total)
        return self.complete(point, total, penalty_hessian)

    def penalty(self, point: Array) -> Array:
        xp = namespace(point, self.l2, self.basis.scale)
        if self.basis.mix is None:
            total = xp.vdot(self.spread(self.ridge) * point, point) / 2
        else:
            total = (self.l2 * self.basis.centred(self.shaped(point)).T ** 2).sum() / 2
        return total if self.l1 is None else total + xp.vdot(self.l1_weights, abs(point))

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

    def complete(
        self, point: Array, total: Evaluation, penalty_hessian: Array = None
    ) -> Evaluation:
        """Return the whole objective, given the sum over all rows."""
        xp, free = namespace(point, total.value, self.l2, self.basis.scale), self.free
        are_all_free = xp is np and free.all()
        value, gradient = (
            total.value + self.penalty(point),
            total.gradient + self.penalty_gradient(point),
        )
        gradient = gradient if are_all_free else xp.where(free, gradient, 0)
        if total.hessian is None:
            return Evaluation(value, gradient)
        hessian = total.hessian + (
            self.penalty_hessian() if penalty_hessian is None else penalty_hessian
        )
        if not are_all_free:
            # Those held at 0 get no slope and a curvature of their own, so no step moves them.
            hessian = xp.where(free & free[:, None], hessian, identity(hessian) * (1 + abs(value)))
        return Evaluation(value, gradient, hessian, total.fourth_moments)

    def _with_firth_penalty(self, source: Summable, point: Array, plain: Evaluation) -> Evaluation:
        """Leverages need the information matrix, so Firth's gradient takes a second pass."""
        xp, (_, scale, free, mix, _) = namespace(point), self.basis
        identity = xp.eye(len(point), dtype=point.dtype)
        lower = cholesky(xp.where(free & free[:, None], plain.hessian, identity))
        root = triangular_solve(lower.T, identity) * free[:, None]
        adjusted = self.ask(source, FirthGradient, point, root)
        # The determinant is that of the caller's own columns.
        units = xp.where(free, abs(scale if mix is None else scale * xp.diag(mix)), 1)
        value = plain.value - xp.log(xp.diag(lower)).sum() + xp.log(units).sum()
        return adjusted._replace(value=value, fourth_moments=plain.fourth_moments)
