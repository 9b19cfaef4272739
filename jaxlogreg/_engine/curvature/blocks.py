"""Fits that are solved side by side, each with step lengths of its own."""

from typing import NamedTuple

import numpy as np

from jaxlogreg._arrays import Array, namespace


class Blocks(NamedTuple):
    """A Hessian's independent blocks. Entry i of a vector is in block i modulo `count`.

    Each has one number in what `dot` and `least` return. For a single block that is a scalar.
    """

    count: int = 1

    def dot(self, a: Array, b: Array) -> Array:
        if self.count == 1:
            return namespace(a, b).vdot(a, b)
        return np.einsum("jk,jk->k", a.reshape(-1, self.count), b.reshape(-1, self.count))

    def least(self, vector: Array) -> Array:
        return vector.min() if self.count == 1 else vector.reshape(-1, self.count).min(axis=0)

    def spread(self, numbers: Array, like: Array) -> Array:
        """Return each block's number at its entries of a vector, or what broadcasts to that."""
        if self.count == 1:
            return numbers
        return numbers[None].repeat(len(like) // self.count, axis=0).ravel()
