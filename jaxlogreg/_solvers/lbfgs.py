"""Limited-memory BFGS, started from an approximate Hessian."""

from typing import Any, Literal, NamedTuple

from jaxlogreg._arrays import Array, matmul, namespace, select, triangular_solve
from jaxlogreg._objective.evaluation import Evaluation
from jaxlogreg._solvers import line_search
from jaxlogreg._solvers.newton import SAFE_MOVEMENT
from jaxlogreg._solvers.state import RUNNING, State
from jaxlogreg._status import Status


class Pairs(NamedTuple):
    """The last steps and the changes of gradient they made, one a row, oldest first."""

    steps: Array
    changes: Array


class LBFGS(NamedTuple):
    """L-BFGS, with its two loops written as two triangular solves.

    Its own estimate of the objective gap proves nothing, so it has one of two stopping tests.

    Attributes:
        preconditioner: Without `lower_bound`, a `Curvature`, with which Newton's test must pass.
            The caller must check that it is still close to the Hessian.
        lower_bound: A `Diagonal` that the Hessian is sure to exceed. It bounds the gap from above.
    """

    tol: Array
    preconditioner: Any
    lower_bound: Any = None

    @property
    def order(self) -> Literal[1, 2]:
        return 1

    def init(self, point: Array) -> State:
        # A rough preconditioner repays a long memory, until the pairs cost as much as a pass.
        pairs = 40 if self.lower_bound is not None and len(point) < 10_000 else 10
        zeros = namespace(point).zeros((pairs, len(point)), point.dtype)
        return State.at(point, Pairs(zeros, zeros))

    def update(self, state: State, evaluation: Evaluation) -> State:
        return line_search.settle(state, evaluation, lambda: self._onward(state, evaluation))

    def _onward(self, state: State, evaluation: Evaluation) -> State:
        xp = namespace(state, evaluation)
        step, change = state.trial - state.point, evaluation.gradient - state.gradient
        before = -xp.sum(state.gradient * step) / 2
        shifted = Pairs(
            xp.concatenate([state.memory.steps[1:], step[None]]),
            xp.concatenate([state.memory.changes[1:], change[None]]),
        )
        pairs = select(xp.sum(step * change) > 0, shifted, state.memory)
        step = -self._solve(pairs, evaluation.gradient)
        gap = -xp.sum(evaluation.gradient * step) / 2
        status = self._status(evaluation, gap, before)
        return line_search.propose(state, evaluation, step, status, pairs)

    def _status(self, evaluation: Evaluation, gap: Array, gap_before: Array) -> Array:
        xp, gradient, goal = namespace(gap), evaluation.gradient, self.tol * abs(evaluation.value)
        if self.lower_bound is not None:
            # The bound is usually thousands of times too large. Past 1e-12 the estimate takes over.
            most = self.lower_bound.gap(gradient)
            proven = (most <= xp.maximum(goal, 1e-12 * abs(evaluation.value))) & (abs(gap) <= goal)
            proven &= self.lower_bound.shift(gradient) ** 4 <= self.tol
            # A very weak penalty proves nothing before rounding error sets in.
            return select(
                proven, Status.CONVERGED, select(gap <= 1e-6 * goal, Status.STALLED, RUNNING)
            )
        movement = self.preconditioner.movement(self.preconditioner.solve(gradient))
        # The last step is free, and gains what the one before it did, up to tenfold.
        gain = xp.clip(xp.nan_to_num(gap_before / gap), 1, 10)
        close = (movement < SAFE_MOVEMENT) & (movement**4 <= self.tol) & (gap <= gain * goal)
        return select(close, Status.CONVERGED, RUNNING)

    def _solve(self, pairs: Pairs, gradient: Array) -> Array:
        xp, (S, Y) = namespace(pairs, gradient), pairs
        products = matmul(S, Y.T)
        diagonal = xp.diag(products)
        R = xp.triu(products, 1) + xp.diag(xp.where(diagonal > 0, diagonal, 1))
        alpha = triangular_solve(R, matmul(S, gradient))
        # The newest pair rescales the preconditioner.
        newest = xp.sum(Y[-1] * self.preconditioner.solve(Y[-1]))
        inner = self.preconditioner.solve(gradient - matmul(alpha, Y))
        inner = inner * xp.where(newest > 0, diagonal[-1] / newest, 1)
        return inner + matmul(triangular_solve(R, diagonal * alpha - matmul(Y, inner), True), S)
