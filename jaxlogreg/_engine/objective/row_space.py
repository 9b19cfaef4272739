"""Coordinates in the row space, for a table that has fewer rows than columns."""

from typing import NamedTuple

from jaxlogreg._common.arrays import Array, matmul, namespace


class RowSpace(NamedTuple):
    """A row x reads (x - centre) @ axes."""

    centre: Array
    axes: Array

    def lift(self, inner: Array) -> Array:
        """Return an intercept and coefficients on the axes, as those on the columns."""
        return namespace(self, inner).concatenate([inner[:1], matmul(self.axes, inner[1:])])

    def project(self, outer: Array) -> Array:
        return namespace(self, outer).concatenate([outer[:1], matmul(self.axes.T, outer[1:])])

    def across(self, outer: Array) -> Array:
        return outer - self.lift(self.project(outer))
