"""A query: something to be learnt about all the rows, a block at a time."""

import math
import operator
from dataclasses import dataclass
from typing import Any, ClassVar, dataclass_transform

import jax

from jaxlogreg._arrays import Array, is_constant, matmul, pytree
from jaxlogreg._engine.likelihoods.terms import Likelihood, Terms
from jaxlogreg._engine.objective.basis import Basis
from jaxlogreg._engine.objective.design import Design
from jaxlogreg._engine.objective.rows import Rows

TEMPORARIES = 8  # About how many arrays of the logits' size are alive at once.


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class Query:
    """A pytree that maps a block of rows to an answer. A row of weight 0 adds nothing to it.

    Attributes:
        basis: The coordinates in which it wants the block's matrix.
        is_quadratic: Whether its work grows with the square of the number of coefficients.
        copies_rows: Whether it needs a matrix as large as the block, such as the squares.
        is_repeated: Whether a fit asks it often enough to repay compiling it. Such a query
            has `unmixed`, to be put to the blocks, and `mixed`, to finish their answer.
    """

    basis: Basis
    is_quadratic: ClassVar[bool] = False
    copies_rows: ClassVar[bool] = False
    is_repeated: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        pytree(dataclass(frozen=True)(cls))

    def __call__(self, Z: Design, rows: Any) -> Any:
        raise NotImplementedError

    @staticmethod
    def merge(a: Any, b: Any) -> Any:
        """Return the answer for two blocks together. Zeros are the answer for none."""
        return jax.tree.map(operator.add, a, b)

    def only(self, rows: Any, kept: Array) -> Any:
        """Return a block in which the rows not `kept` add nothing."""
        return rows._replace(weight=rows.weight * kept)

    @property
    def n_logits(self) -> int:
        return 1

    @property
    def is_thin(self) -> bool:
        """Whether it only multiplies the rows by vectors."""
        return self.n_logits == 1 and not (self.is_quadratic or self.copies_rows)

    def block_rows(self, n_bytes: int) -> int:
        """Return the rows that fill `n_bytes` of cache, but enough to outweigh their answer."""
        p, K = len(self.basis.scale), self.n_logits
        if self.is_quadratic:
            return max(n_bytes // (8 * p * K), p * K)
        return max(n_bytes // (8 * (p + TEMPORARIES * K)), min(p, 8 * K) * (4 if K < 1000 else 1))


class AtPoint(Query):
    """A query about the likelihood at a point. With K logits a row, the point is (p, K), flat."""

    likelihood: Likelihood
    point: Array

    @property
    def n_logits(self) -> int:
        return math.prod(self.likelihood.shape)

    def shaped(self, vector: Array) -> Array:
        return vector.reshape(-1, *self.likelihood.shape)

    def in_columns(self, vector: Array) -> Array:
        """Return a vector that gives the same logits without the basis's mix."""
        return matmul(self.basis.row_mix, self.shaped(vector)).ravel()

    def from_columns(self, slope: Array) -> Array:
        return matmul(self.shaped(slope).T, self.basis.row_mix).T.ravel()

    def logits(self, Z: Design, rows: Rows) -> Array:
        logits = Z.times(self.shaped(self.point))
        if is_constant(rows.offset, 0):
            return logits
        offset = rows.offset if rows.offset.ndim == logits.ndim else rows.offset[:, None]
        return logits + offset.astype(logits.dtype, copy=False)

    def terms(self, Z: Design, rows: Rows) -> Terms:
        logits = self.logits(Z, rows)
        y = rows.y.astype(logits.dtype, copy=False)
        return self.likelihood.terms(logits, y, rows.weight.astype(logits.dtype, copy=False))
