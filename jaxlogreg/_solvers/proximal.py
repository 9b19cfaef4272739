"""Proximal Newton steps, for an objective with an L1 term (Lee, Sun and Saunders, 2014)."""

from typing import Any, Literal, NamedTuple

import numpy as np

from jaxlogreg._arrays import Array, namespace, select
from jaxlogreg._objective.evaluation import Evaluation
from jaxlogreg._objective.objective import Objective
from jaxlogreg._solvers import line_search
from jaxlogreg._solvers.active_set import Quadratic, lasso_step
from jaxlogreg._solvers.newton import SAFE_MOVEMENT, Newton, verdict
from jaxlogreg._solvers.state import RUNNING, State
from jaxlogreg._status import Status


class ProximalNewton(NamedTuple):
    """Its step is 0 exactly where the optimality conditions hold, and it stops as `Newton` does.

    Attributes:
        kinks: The L1 term is sum(kinks * |point|).
        unpenalised: The coordinates that have no penalty of either kind.
        fixed: A Hessian to use throughout. The caller must check that it stays current. The
            solver stalls as soon as a step with it is hard to find.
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
        point, gradient, size = state.trial, evaluation.gradient, abs(evaluation.value) + self.floor
        # After a long step, flat directions are damped, or the next would run far along them.
        far = state.memory >= 1
        quadratic = self.fixed or Quadratic(
            evaluation, self.floor, self.unpenalised, far * self._unmet(point, gradient) / 2
        )
        most = 10 if self.fixed else 100 + 2 * len(point)
        step, solved = lasso_step(quadratic, point, gradient, self.kinks, most)
        kink = (self.kinks * (abs(point + step) - abs(point))).sum()
        decrease, movement = -(gradient * step).sum() - kink, quadratic.movement(step)
        if self.fixed is None:
            status = verdict(self.tol, quadratic.regular, decrease / size, movement, state.memory)
            status = select(solved & ~(far & quadratic.regular), status, RUNNING)
        else:
            # The free last step gains the 5.
            small = decrease / 2 <= 5 * self.tol * abs(evaluation.value)
            status = select(small & (movement < SAFE_MOVEMENT), Status.CONVERGED, RUNNING)
            status = select(solved, status, Status.STALLED)
        return line_search.propose(state, evaluation, step, status, movement, kink)

    def _unmet(self, point: Array, gradient: Array) -> Array:
        """Return the most by which a coordinate misses its optimality condition."""
        slope = gradient + self.kinks * namespace(point).sign(point)
        return (abs(slope) - self.kinks * (point == 0)).max(initial=0)


def exact_solver(newton: Newton, objective: Objective) -> Any:
    """Return `newton`, or its proximal form if the objective has an L1 term."""
    if objective.l1 is None:
        return newton
    return ProximalNewton(*newton, objective.kinks, objective.spread(objective.unpenalised))
