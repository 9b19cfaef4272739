"""Fits that are solved side by side, each with step lengths of its own."""

from typing import NamedTuple

import numpy as np

from jaxlogreg._common.arrays import Array, namespace


class Blocks(NamedTuple):
    """A Hessian's independent blocks. Entry i of a vector is in block i modulo `number`.

    Each has one value in what `dot` and `least` return. For a single block that is a scalar.
    """

    number: int = 1

    def dot(self, a: Array, b: Array) -> Array:
        if self.number == 1:
            return namespace(a, b).vdot(a, b)
        return np.einsum("jk,jk->k", a.reshape(-1, self.number), b.reshape(-1, self.number))

    def least(self, vector: Array) -> Array:
        return vector.min() if self.number == 1 else vector.reshape(-1, self.number).min(axis=0)

    def spread(self, values: Array, like: Array) -> Array:
        """Return each block's value at its entries of a vector, or what broadcasts to that."""
        if self.number == 1:
            return values
        return values[None].repeat(len(like) // self.number, axis=0).ravel()

    def size(self, mask: Array) -> Array:
        if self.number == 1:
            return namespace(mask).count_nonzero(mask)
        return mask.reshape(-1, self.number).sum(axis=0)

    def largest(self, values: Array, count: Array) -> Array:
        """Return where each block has its `count` largest values, of those that are above 0."""
        xp, is_positive = namespace(values, count), values > 0
        if xp is np and np.all(self.size(is_positive) <= count):
            return is_positive
        by_block = values.reshape(-1, self.number)
        rank = xp.maximum(len(by_block) - count, 0)
        least = xp.sort(by_block, axis=0)[rank, np.arange(self.number)]
        return is_positive & (by_block >= least).ravel()
