"""The softmax likelihood, for more than two classes."""

from dataclasses import dataclass, field
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg._arrays import Array, assigned, has_tracer, matmul, namespace, row_sums, weighted
from jaxlogreg._engine.likelihoods.terms import SoftmaxHessians, Terms, odds_of

SUM_TOLERANCE = 1e-5  # A softmax in float32 adds up to 1 at least this closely.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Multinomial:
    """loss = -sum_k y_k log p_k. Its gradient is p - y, and its Hessian diag(p) - pp'.

    A row's y is its share in each class, or the position of its one class.
    """

    n_classes: int = field(metadata={"static": True})
    can_separate: ClassVar[bool] = True
    has_firth_penalty: ClassVar[bool] = False
    has_compact_hessians: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n_classes,)

    @property
    def ignores_shift(self) -> bool:
        return True

    def terms(self, logits: Array, y: Array, weight: Array) -> Terms:
        if y.ndim == 2:
            return self._soft_terms(logits, y, weight)
        below = logits - logits.max(axis=1, keepdims=True)
        odds = odds_of(below)
        own = _OwnClass(y, odds)
        # The own class stays out of the sum, so that 1 - p keeps its digits as p nears 1.
        mine, odds = own.read(odds), own.written(odds, 0)
        others = odds.sum(axis=1)
        inverse = 1 / (others + mine)
        odds *= inverse[:, None]
        residual = own.written(1 * odds, -others * inverse)
        loss = namespace(odds).log1p(others + (mine - 1)) - own.read(below)
        hessians = SoftmaxHessians(own.written(odds, mine * inverse), weight)
        return Terms(weighted(weight, loss), weighted(weight, residual), hessians)

    def _soft_terms(self, logits: Array, y: Array, weight: Array) -> Terms:
        """Return the terms of each row's largest class, plus what is linear in the rest of y."""
        total = row_sums(y)  # Shares add up to 1 only to within their rounding.
        largest, weight = y.argmax(axis=1), weight * total[:, 0]
        loss, residual, hessians = self.terms(logits, largest, weight)
        shares = y / namespace(y).where(total == 0, 1, total)
        excess = weight[:, None] * (self._one_hot(largest, logits.dtype) - shares)
        below = logits - logits.max(axis=1, keepdims=True)
        return Terms(loss + row_sums(excess * below)[:, 0], residual + excess, hessians)

    def class_weights(self, y: Array, weight: Array) -> Array:
        if y.ndim == 2:
            return matmul(weight, y.astype(weight.dtype, copy=False))
        if has_tracer(y, weight):
            return jax.ops.segment_sum(weight, y.astype(np.int32), self.n_classes)
        return np.bincount(y.astype(np.intp), weight, self.n_classes)

    def null_intercept(self, class_weights: Array) -> Array:
        logs = namespace(class_weights).log(class_weights)
        return logs - logs.mean()

    def size(self, y: Array, weight: Array) -> Array:
        return weight.sum()

    def is_bad_label(self, y: Array) -> Array:
        return y < 0 if y.ndim == 2 else (y < 0) | (y >= self.n_classes) | (y % 1 != 0)

    def margins(self, logits: Array, y: Array) -> Array:
        """Return by how much each row's own class leads each class, shape (n, K)."""
        y = y.argmax(axis=1) if y.ndim == 2 else y
        return row_sums(self._one_hot(y, logits.dtype) * logits) - logits

    def may_grow(self, y: Array) -> Array:
        """Return the margins that can grow without limit."""
        return y == 0 if y.ndim == 2 else ~self._one_hot(y, np.bool_)

    def _one_hot(self, y: Array, dtype: type) -> Array:
        if has_tracer(y):
            return (y[:, None] == np.arange(self.n_classes, dtype=np.int32)).astype(dtype)
        zeros: Array = np.zeros((len(y), self.n_classes), dtype)
        return assigned(zeros, (np.arange(len(y)), y.astype(np.intp)), 1)


class _OwnClass:
    """Each row's entry for its own class, in contiguous matrices that are laid out alike."""

    def __init__(self, y: Array, like: Array) -> None:
        self._mask: Array = None
        self._index: Array = None
        if has_tracer(y, like):
            self._mask = y[:, None] == np.arange(like.shape[1], dtype=np.int32)
        else:
            by_row, by_class = (stride // like.itemsize for stride in like.strides)
            self._index = y.astype(np.intp) * by_class + np.arange(len(y)) * by_row

    def read(self, matrix: Array) -> Array:
        if self._index is None:
            return jnp.where(self._mask, matrix, 0).sum(axis=1)
        return matrix.ravel("K")[self._index]

    def written(self, matrix: Array, values: Array) -> Array:
        """Return the matrix with these entries. A NumPy array is changed in place."""
        if self._index is None:
            return jnp.where(self._mask, jnp.reshape(values, (-1, 1)), matrix)
        matrix.ravel("K")[self._index] = values
        return matrix


def canonical(coef: Array, l1: Array | None, l2: Array) -> Array:
    """Return the shortest of the coefficients that have the same probabilities and penalty.

    Adding a number to a row of `coef` changes no probability. Without L1, the row then sums to 0.
    Under L1 alone, any shift between its two middle values is as good.
    """
    xp, K = namespace(coef, l1, l2), coef.shape[1]
    shift = coef.mean(axis=1)
    if l1 is not None:
        ordered = xp.sort(coef, axis=1)
        median = xp.clip(shift, ordered[:, (K - 1) // 2], ordered[:, K // 2])
        shift = xp.where(l1 == 0, shift, xp.where(l2 == 0, median, 0))
    return coef - shift[:, None]
