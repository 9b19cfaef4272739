"""The one thing that solvers and implicit derivatives ask of a Hessian."""

from typing import Protocol

from jaxlogreg._common.arrays import Array


class Curvature(Protocol):
    """A Hessian H, or a likeness of one."""

    def solve(self, vector: Array) -> Array:
        """Return H^-1 vector."""
