"""The objective at a point: a sum over rows, plus the penalty."""

import math
from typing import NamedTuple

from jaxlogreg._arrays import Array, matmul, namespace
from jaxlogreg._objective.basis import Basis
from jaxlogreg._objective.design import Dense
from jaxlogreg._objective.evaluation import Evaluation, Order, Rows, evaluate
from jaxlogreg._objective.likelihood import Likelihood
from jaxlogreg._objective.multinomial import canonical


class Objective(NamedTuple):
    """sum_i w_i loss(logit_i, y_i) + sum_j (l2_j coef_j^2 / 2 + l1_j |coef_j|), in `basis`.

    Attributes:
        l2: Shape (d + 1,). Its first entry, the intercept's, is 0.
        l1: Likewise, or None. The basis then mixes no columns. The gradient leaves this term out.
        gauge: With K classes, adding a number to all K coefficients of a column changes no
            probability. A penalty of this strength on their sum picks the solution that sums to 0.
    """

    likelihood: Likelihood
    basis: Basis
    l2: Array
    l1: Array = None
    gauge: Array = None

    @property
    def free(self) -> Array:
        """Which entries of a point may move."""
        return self.spread(self.basis.free)

    @property
    def ridge(self) -> Array:
        """The curvature of the L2 term in each column, before any mixing."""
        return self.l2 * self.basis.scale * self.basis.scale

    @property
    def kinks(self) -> Array:
        """The L1 term is sum(kinks * |point|)."""
        return self.spread(self.l1 * self.basis.scale)

    @property
    def unpenalised(self) -> Array:
        """Which columns, the intercept first, are solved for with no penalty."""
        return self.basis.free & (self.l2 == 0) & (True if self.l1 is None else self.l1 == 0)

    def spread(self, per_column: Array) -> Array:
        return per_column.repeat(math.prod(self.likelihood.shape))

    def shaped(self, point: Array) -> Array:
        return point.reshape(-1, *self.likelihood.shape)

    def to_raw(self, point: Array) -> tuple[Array, Array]:
        """Return the caller's intercept and coefficients."""
        return self.basis.to_raw(self.shaped(point))

    def from_raw(self, intercept: Array, coef: Array) -> Array:
        return self.basis.from_raw(intercept, coef).ravel()

    def estimates(self, point: Array) -> tuple[Array, Array]:
        """As `to_raw`, with the freedom that several classes leave taken up in a stated way."""
        intercept, coef = self.to_raw(point)
        if not self.likelihood.shape:
            return intercept, coef
        l1 = None if self.l1 is None else self.l1[1:]
        return intercept - intercept.mean(), canonical(coef, l1, self.l2[1:])

    def over(self, rows: Rows, point: Array, order: Order) -> Evaluation:
        """Return these rows' share of the objective. Their X has been through `basis.columns`."""
        return evaluate(self.likelihood, Dense(self.basis.constant, rows.X), rows, point, order)

    def penalty(self, point: Array) -> Array:
        centred = self.basis.centred(self.shaped(point)).T
        total = (self.l2 * centred * centred).sum() / 2
        if self.gauge is not None:
            total += (self.gauge * self.shaped(point).sum(axis=1) ** 2).sum() / 2
        return total if self.l1 is None else total + (self.kinks * abs(point)).sum()

    def complete(self, point: Array, total: Evaluation) -> Evaluation:
        """Return the whole objective, given the total over all rows, of order 1 or 2."""
        xp, (_, scale, _, mix, _), free = namespace(self, point, total), self.basis, self.free
        slope = self.l2 * self.basis.centred(self.shaped(point)).T * scale
        slope = slope if mix is None else matmul(slope, mix)
        if self.gauge is not None:
            slope += self.gauge * self.shaped(point).sum(axis=1)
        value, gradient = total.value + self.penalty(point), total.gradient + slope.T.ravel()
        if total.curvature is None:
            return Evaluation(value, xp.where(free, gradient, 0))
        bend = xp.diag(self.ridge) if mix is None else matmul(mix.T * self.ridge, mix)
        for K in self.likelihood.shape:
            bend = xp.kron(bend, xp.eye(K, dtype=bend.dtype))
            if self.gauge is not None:
                bend += xp.kron(xp.diag(self.gauge), xp.ones((K, K), bend.dtype))
        # Coordinates held at 0 get no slope and a curvature of their own, so no step moves them.
        held = xp.diag(xp.where(free, 0, 1 + xp.abs(value)))
        curvature = xp.where(free & free[:, None], total.curvature + bend, held)
        return Evaluation(value, xp.where(free, gradient, 0), curvature, total.reach)
