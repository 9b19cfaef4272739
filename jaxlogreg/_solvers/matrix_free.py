"""Curvature for problems whose Hessian is too large to form, and Newton-CG, which uses it."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from jaxlogreg._arrays import Array
from jaxlogreg._objective.evaluation import Evaluation
from jaxlogreg._solvers import line_search
from jaxlogreg._solvers.newton import SAFE_MOVEMENT
from jaxlogreg._solvers.state import RUNNING, State
from jaxlogreg._status import Status

MOST_PRODUCTS = 1000


class Diagonal(NamedTuple):
    """A Hessian that is diagonal once the columns are centred. Arrays have one column per class.

    The centring takes place in `solve`, so that a sparse matrix need never undergo it.

    Attributes:
        intercept: The intercept's curvature, shape (K,).
        mean: The columns' means, weighted by curvature, shape (d, K).
        diagonal: The centred columns' curvatures, shape (d, K).
    """

    intercept: Array
    mean: Array
    diagonal: Array

    def solve(self, vector: Array) -> Array:
        vector = _level(vector.reshape(-1, len(self.intercept)))
        rest = (vector[1:] - self.mean * vector[0]) / self.diagonal
        first = vector[0] / self.intercept - (self.mean * rest).sum(axis=0)
        return _level(np.concatenate([first[None], rest])).ravel()

    def gap(self, gradient: Array) -> Array:
        """Return g' H^-1 g / 2, as a sum of squares that no rounding error can cancel."""
        first, rest = np.split(_level(gradient.reshape(-1, len(self.intercept))), [1])
        centred = rest - self.mean * first
        return (np.sum(first**2 / self.intercept) + np.sum(centred**2 / self.diagonal)) / 2

    def shift(self, gradient: Array) -> Array:
        """Return how far the intercepts alone would move. A light class barely adds to the gap."""
        return np.abs(gradient[: len(self.intercept)] / self.intercept).max()


class Shared(NamedTuple):
    """A Hessian whose blocks for the classes are all diagonal along the same axes.

    Attributes:
        axes: Shape (p, p). The inverse of block k is axes diag(1 / curvatures[:, k]) axes'.
        span: Directions, shape (p, r), in which a better Hessian is known.
        correction: What that adds to the inverse there, shape (r K, r K).
    """

    axes: Array
    curvatures: Array
    span: Array
    correction: Array

    def solve(self, vector: Array) -> Array:
        vector = _level(vector.reshape(self.curvatures.shape))
        blocks = self.axes @ (self.axes.T @ vector / self.curvatures)
        within = self.correction @ (self.span.T @ vector).ravel()
        return _level(blocks + self.span @ within.reshape(-1, vector.shape[1])).ravel()


def _level(matrix: Array) -> Array:
    """Return `matrix` less what its classes have in common, which changes no probability."""
    return matrix - matrix.mean(axis=1, keepdims=True) if matrix.shape[1] > 1 else matrix


class Local(NamedTuple):
    """The Hessian at a point: its products, an approximation, and the `bounds` of `Curvature`."""

    times: Callable[[Array], Array]
    approximation: Diagonal
    bounds: Array


class NewtonCG(NamedTuple):
    """Newton steps solved by conjugate gradients: roughly at first, and closely at the end."""

    tol: Array
    hessian_at: Callable[[Array], Local]

    @property
    def order(self) -> Literal[1, 2]:
        return 1

    def init(self, point: Array) -> State:
        return State.at(point, None)

    def update(self, state: State, evaluation: Evaluation) -> State:
        return line_search.settle(state, evaluation, lambda: self._onward(state, evaluation))

    def _onward(self, state: State, evaluation: Evaluation) -> State:
        hessian, gradient, size = (
            self.hessian_at(state.trial),
            evaluation.gradient,
            abs(evaluation.value),
        )
        near = hessian.approximation.gap(gradient) <= 1e6 * max(self.tol, 1e-16) * size
        H, M = (
            LinearOperator((len(gradient),) * 2, function, dtype=gradient.dtype)
            for function in (hessian.times, hessian.approximation.solve)
        )
        # What the classes have in common is rounding error, which no level step can remove.
        gradient = _level(gradient.reshape(-1, len(hessian.approximation.intercept))).ravel()
        step, unfinished = cg(H, -gradient, rtol=1e-5 if near else 0.03, maxiter=MOST_PRODUCTS, M=M)
        # A step solved to 1e-5 gains far more than the factor allowed for here.
        close = near and abs(gradient @ step) / 2 <= 1e4 * max(self.tol, 1e-24) * size
        close = close and hessian.bounds @ np.abs(step) < SAFE_MOVEMENT
        status = Status.STALLED if unfinished else Status.CONVERGED if close else RUNNING
        return line_search.propose(state, evaluation, step, status, None)
