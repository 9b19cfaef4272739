"""The loss summed over some rows, with whichever derivatives are asked for."""

import operator
from typing import Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxlogreg._arrays import QUICK_COMPILE, Array, has_tracer, namespace
from jaxlogreg._objective.design import Design
from jaxlogreg._objective.likelihood import Likelihood, Terms

Order: TypeAlias = Literal[1, 2, "diagonal", "reach", "shared", "product", "firth"]
"""What to evaluate. Order 1 is the value and the gradient; the others add to them:

- 2: the Hessian, with the `reach`.
- "diagonal": the Hessian's rows for the intercept, and its diagonal, stacked.
- "reach": no curvature, but the `reach`.
- "shared": one class's block of the Hessian, averaged over the classes.
- "product": the Hessian times a vector. The point and the vector are passed stacked.
- "firth": the second pass of `firth.penalised`. The point is stacked on a matrix.
"""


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
        curvature: See `Order`.
        reach: Each column's sum of fourth powers over the rows that have curvature. Its fourth
            root bounds their entries, and so how far a step can move their logits.
    """

    value: Array
    gradient: Array
    curvature: Array = None
    reach: Array = None


def add(a: Evaluation, b: Evaluation) -> Evaluation:
    return jax.tree.map(operator.add, a, b)


def evaluate(
    likelihood: Likelihood, Z: Design, rows: Rows, point: Array, order: Order
) -> Evaluation:
    """Return the sum over `rows`, whose matrix is Z. A point of K classes is (p, K), flat."""
    extra: Array
    point, extra = (point[0], point[1:]) if order in ("product", "firth") else (point, None)
    logits = (Z.times(point.reshape(-1, *likelihood.shape)).T + rows.offset).T
    terms = row_terms(likelihood, logits, rows)
    if order == "firth":
        terms = _with_leverage(terms, logits, terms.curvature * (Z.times(extra) ** 2).sum(axis=1))
    xp, value, gradient = namespace(logits), terms.loss.sum(), Z.transposed(terms.residual).ravel()
    if order == 1:
        return Evaluation(value, gradient)
    if order == "product":
        change = Z.times(extra.reshape(-1, *likelihood.shape))
        return Evaluation(value, gradient, Z.transposed(terms.bend(change)).ravel())
    c = terms.curvature
    if order in ("shared", "firth"):
        return Evaluation(value, gradient, Z.grams(c.reshape(len(c), -1).mean(axis=1)[None])[0])
    if order == "diagonal":
        return Evaluation(value, gradient, xp.stack([Z.transposed(c, k).ravel() for k in (1, 2)]))
    reach = Z.transposed((c != 0).astype(c.dtype), 4).ravel()
    return Evaluation(value, gradient, _hessian(Z, terms) if order == 2 else None, reach)


def row_terms(likelihood: Likelihood, logits: Array, rows: Rows) -> Terms:
    if has_tracer(logits):
        return likelihood.weighted(logits, rows.y, rows.weight)
    return jax.tree.map(np.asarray, _compiled_terms(likelihood, logits, rows.y, rows.weight))


_compiled_terms = jax.jit(
    lambda likelihood, *row: likelihood.weighted(*row), compiler_options=QUICK_COMPILE
)


def _with_leverage(terms: Terms, logits: Array, leverage: Array) -> Terms:
    """Return the terms as if each row came with `leverage` more, half of them of each class."""
    above_half = namespace(logits).tanh(logits / 2) / 2
    residual = terms.residual + leverage * above_half
    return Terms(terms.loss, residual, terms.curvature + leverage * (0.25 - above_half**2))


def _hessian(Z: Design, terms: Terms) -> Array:
    c, u = terms.curvature, terms.coupling
    if u is None:
        return Z.grams(c[None])[0]
    # One Gram matrix for each pair of classes.
    K = c.shape[1]
    first, second = np.triu_indices(K)
    blocks = Z.grams(
        namespace(c).where(first == second, c[:, first], -u[:, first] * u[:, second]).T
    )
    pair = np.zeros((K, K), int)
    pair[first, second] = pair[second, first] = range(len(first))
    return blocks[pair].transpose(2, 0, 3, 1).reshape(K * blocks.shape[1], -1)
