"""The objective at a point: a sum over rows, plus the penalty."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlogreg._arrays import Array, matmul, namespace
from jaxlogreg._objective.basis import Basis
from jaxlogreg._objective.gram import gram
from jaxlogreg._objective.likelihood import Likelihood


class Rows(NamedTuple):
    """Some observations: X has shape (n, d), and the others (n,)."""

    X: Array
    y: Array
    weight: Array
    offset: Array

    def take(self, index: Array | slice) -> "Rows":
        return Rows(*(part[index] for part in self))


class Evaluation(NamedTuple):
    """What a solver learns at a point. Every field is a sum over rows, so parts just add up.

    Attributes:
        value: The objective.
        gradient: Its gradient.
        curvature: Its Hessian, at order 2.
        reach: At order 2, each column's sum of fourth powers over the rows that have curvature.
            Its fourth root bounds their entries, and so how far a step can move their logits.
    """

    value: Array
    gradient: Array
    curvature: Array | None = None
    reach: Array | None = None


def largest_power(dtype: Any) -> float:
    """Return where the terms of `reach` are capped. A sum this large bounds nothing."""
    return float(jnp.finfo(dtype).max) ** 0.8


def add(a: Evaluation, b: Evaluation) -> Evaluation:
    return jax.tree.map(operator.add, a, b)


class Objective(NamedTuple):
    """sum_i w_i loss(logit_i, y_i) + sum_j l2_j coef_j^2 / 2, as a function of a point in `basis`.

    `l2` has shape (d + 1,), and its first entry, the intercept's, is 0.
    """

    likelihood: Likelihood
    basis: Basis
    l2: Array

    def over(self, rows: Rows, point: Array, order: int) -> Evaluation:
        """Return these rows' share of the objective, with derivatives up to `order`.

        Their X has already been through `basis.columns`.
        """
        # The constant column stays apart: joining it to the others can triple the time of a pass.
        Z, constant = rows.X, self.basis.constant
        logits = constant * point[0] + matmul(Z, point[1:]) + rows.offset
        loss, residual, curvature = self.likelihood.weighted(logits, rows.y, rows.weight)
        gradient = jnp.append(constant * residual.sum(), matmul(residual, Z))
        if order == 1:
            return Evaluation(loss.sum(), gradient)
        Z = self.basis.with_constant(Z)
        powers = jnp.minimum(Z**4, largest_power(Z.dtype))
        reach = matmul((curvature != 0).astype(Z.dtype), powers)
        return Evaluation(loss.sum(), gradient, gram(Z, curvature), reach)

    def penalty(self, point: Array) -> Array:
        centred = self.basis.centred(point)
        return (self.l2 * centred * centred).sum() / 2

    def complete(self, point: Array, total: Evaluation) -> Evaluation:
        """Return the whole objective, given the total over all rows."""
        xp, (_, scale, free, mix, _) = namespace(self, point, total), self.basis
        slope = self.l2 * self.basis.centred(point) * scale
        gradient = total.gradient + (slope if mix is None else matmul(slope, mix))
        value = total.value + self.penalty(point)
        if total.curvature is None:
            return Evaluation(value, xp.where(free, gradient, 0))
        bend = self.l2 * scale * scale
        curvature = total.curvature + (xp.diag(bend) if mix is None else matmul(mix.T * bend, mix))
        # Coordinates held at 0 get no slope and a curvature of their own, so no step moves them.
        held = xp.diag(xp.where(free, 0, 1 + xp.abs(value)))
        curvature = xp.where(free & free[:, None], curvature, held)
        return Evaluation(value, xp.where(free, gradient, 0), curvature, total.reach)
