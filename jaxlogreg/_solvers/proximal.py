"""Proximal Newton steps, for an objective with an L1 term (Lee, Sun and Saunders, 2014)."""

from typing import Any, Literal, NamedTuple

import numpy as np

from jaxlogreg._arrays import (
    Array,
    cholesky,
    cholesky_solve,
    cond,
    matmul,
    namespace,
    select,
    while_loop,
)
from jaxlogreg._objective.evaluation import Evaluation
from jaxlogreg._objective.objective import Objective
from jaxlogreg._solvers import line_search
from jaxlogreg._solvers.curvature import factorize
from jaxlogreg._solvers.newton import SAFE_MOVEMENT, Newton, verdict
from jaxlogreg._solvers.state import RUNNING, State
from jaxlogreg._status import Status


class Quadratic:
    """A Hessian made ready for steps on any set of active coordinates.

    L1 leaves many coordinates free of each other's curvature, so the matrix may be singular. Only
    the block of unpenalised coordinates has to be `regular` for an optimum to exist.
    """

    def __init__(self, evaluation: Evaluation, floor: Array, unpenalised: Array) -> None:
        value, _, hessian, reach = evaluation
        xp, size = namespace(hessian), abs(value) + floor
        whole = factorize(hessian, reach, size)
        self.movement, self.unit = whole.movement, whole.unit
        # Enough to keep rounding error from wandering along a flat direction. Unpenalised
        # coordinates get none of it, since it would hide their run to infinity.
        damping = 2 * whole.damping + np.finfo(hessian.dtype).eps ** 0.7 * ~unpenalised
        self.matrix = hessian + xp.diag(damping * whole.unit**2)
        block = xp.where(unpenalised & unpenalised[:, None], hessian, xp.diag(whole.unit**2))
        self.regular = factorize(block, reach, size).regular
        self._last: tuple[bytes, Array] = b"", None

    def solve(self, active: Array, right: Array) -> Array:
        """Return the solution on the active coordinates, and 0 on the others."""
        xp = namespace(self.matrix, active, right)
        if xp is not np:
            block = xp.where(active & active[:, None], self.matrix, xp.diag(self.unit**2))
            return cholesky_solve(cholesky(block), xp.where(active, right, 0))
        result = np.zeros_like(right)
        if active.any():
            if self._last[0] != active.tobytes():
                self._last = active.tobytes(), cholesky(self.matrix[active][:, active])
            result[active] = cholesky_solve(self._last[1], right[active])
        return result


class _Inner(NamedTuple):
    x: Array
    slope: Array
    barred: Array
    done: Array
    count: Array


def lasso_step(
    quadratic: Quadratic, point: Array, gradient: Array, kinks: Array
) -> tuple[Array, Array]:
    """Return the step that minimises the quadratic model plus the L1 term, and whether it does.

    An active-set method: guess the signs, solve exactly for them, and correct the guess. It ends
    on the optimality conditions, with exact zeros, however badly conditioned the columns are.
    """
    xp, smooth = namespace(point, gradient, quadratic.matrix), kinks == 0
    limit = kinks * (1 + 1000 * np.finfo(point.dtype).eps)

    def slope_at(x: Array) -> Array:
        return gradient + matmul(quadratic.matrix, x - point)

    def step(inner: _Inner) -> _Inner:
        x, slope = inner.x, inner.slope
        entering = (x == 0) & ~smooth & (abs(slope) > limit) & ~inner.barred
        sign = xp.where(entering, -xp.sign(slope), xp.sign(x))
        change = -quadratic.solve(smooth | (sign != 0), slope + kinks * sign)
        backwards = entering & ~(change * sign > 0)

        def moved() -> _Inner:
            crossing = ~smooth & (x * (x + change) < 0)
            reached = xp.where(crossing, -x / change, 1)
            # Stopping where the first sign changes always descends; zeroing them all may do more.
            first = xp.where(crossing & (reached == reached.min()), 0, x + reached.min() * change)
            whole = xp.where(crossing, 0, x + change)
            a, b = ((y, slope_at(y)) for y in (first, whole))
            rise = (a[1] + b[1]) / 2 * (whole - first) + kinks * (abs(whole) - abs(first))
            new, new_slope = select(rise.sum() < 0, b, a)
            pulled = (new == 0) & ~smooth & (abs(new_slope) > limit)
            # A barred coordinate that is still pulled after a null move is rounding error.
            pulled &= ~inner.barred | (abs(new_slope - slope) > limit - kinks)
            done = ~crossing.any() & ~pulled.any()
            return _Inner(new, new_slope, xp.zeros_like(smooth), done, inner.count + 1)

        def barred() -> _Inner:
            return inner._replace(barred=inner.barred | backwards, count=inner.count + 1)

        return cond(backwards.any(), barred, moved)

    start = _Inner(point, gradient, xp.zeros_like(smooth), np.False_, np.int32(0))
    end = while_loop(lambda inner: ~inner.done & (inner.count < 100 + 2 * len(point)), step, start)
    return end.x - point, end.done


class ProximalNewton(NamedTuple):
    """Its step is 0 exactly where the optimality conditions hold, and it stops as `Newton` does.

    Attributes:
        kinks: The L1 term is sum(kinks * |point|).
        unpenalised: The coordinates that have no penalty of either kind.
        fixed: A Hessian to use throughout. The caller must check that it stays current.
    """

    tol: Array
    floor: Array
    kinks: Array
    unpenalised: Array
    fixed: Quadratic | None = None

    @property
    def order(self) -> Literal[1, 2]:
        return 2 if self.fixed is None else 1

    def init(self, point: Array) -> State:
        return State.at(point, namespace(point).asarray(np.inf, point.dtype))

    def update(self, state: State, evaluation: Evaluation) -> State:
        kink = (self.kinks * (abs(state.trial) - abs(state.point))).sum()
        return line_search.settle(state, evaluation, lambda: self._onward(state, evaluation), kink)

    def _onward(self, state: State, evaluation: Evaluation) -> State:
        quadratic = self.fixed or Quadratic(evaluation, self.floor, self.unpenalised)
        point, size = state.trial, abs(evaluation.value) + self.floor
        step, solved = lasso_step(quadratic, point, evaluation.gradient, self.kinks)
        kink = (self.kinks * (abs(point + step) - abs(point))).sum()
        decrease, movement = -(evaluation.gradient * step).sum() - kink, quadratic.movement(step)
        if self.fixed is None:
            status = verdict(self.tol, quadratic.regular, decrease / size, movement, state.memory)
        else:
            close = (movement < SAFE_MOVEMENT) & (
                decrease / 2 <= 5 * self.tol * abs(evaluation.value)
            )
            status = select(close, Status.CONVERGED, RUNNING)  # The free last step gains the 5.
        status = select(solved, status, RUNNING)
        return line_search.propose(state, evaluation, step, status, movement, kink)


def exact_solver(newton: Newton, objective: Objective) -> Any:
    """Return `newton`, or its proximal form if the objective has an L1 term."""
    if objective.l1 is None:
        return newton
    return ProximalNewton(*newton, objective.kinks, objective.spread(objective.unpenalised))
