"""Targets that are shares of 1, and moves that keep them so.

The usual rule for a cross-entropy, P - Y, is its derivative only while each row of Y adds up to 1.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxlogreg._common.arrays import Array
from jaxlogreg.core import SHARES_TOLERANCE


class Shares(NamedTuple):
    """The caller's shares, made to add up to 1 in float64, and the axis along which they do."""

    given: np.ndarray
    axis: int

    @classmethod
    def of(cls, value: Any) -> "Shares | None":
        if type(value) is not np.ndarray or value.dtype.kind != "f" or not np.all(value >= 0):
            return None
        for axis in reversed(range(value.ndim)):
            total = value.sum(axis, keepdims=True)
            if value.shape[axis] > 1 and np.all(np.abs(total - 1) < SHARES_TOLERANCE):
                return cls(value / total, axis)
        return None

    @property
    def start(self) -> np.ndarray:
        return np.sqrt(self.given)

    def at(self, free: Array) -> Array:
        """Return shares, smoothly, for any array. They are the caller's at `start` and at 0."""
        return (free**2 + self.given) / ((free**2).sum(self.axis, keepdims=True) + 1)
