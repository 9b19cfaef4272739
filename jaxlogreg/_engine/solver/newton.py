"""The one loop: evaluate, step to the minimum of a quadratic model, and stop on a proof.

How the model is minimised depends on the curvature that has been bought. On the top rung the
Hessian is formed at every step, and below it conjugate gradients multiply by it.
"""

from typing import Any, NamedTuple, Protocol

from jaxlogreg._arrays import Array, namespace, select
from jaxlogreg._engine.solver import faces, line_search
from jaxlogreg._engine.solver.state import State
from jaxlogreg._status import Status


class Step(NamedTuple):
    """A change of the point, which is the last if the status is CONVERGED.

    Attributes:
        products: Those of the Hessian with a vector that it took, each a pass over the rows.
    """

    change: Array
    status: Array
    memory: Any
    products: Array = 0


class Steps(Protocol):
    """A way to minimise the quadratic model."""

    def start(self, point: Array) -> Any:
        """Return the first memory."""

    def step(self, state: State, evaluation: Any) -> Step:
        """Return the step from `state.trial`, where the evaluation was made."""


class Newton(NamedTuple):
    """Damped Newton steps. Any L1 term is sum(l1_weights * |point|)."""

    steps: Steps
    l1_weights: Array = None

    def init(self, point: Array) -> State:
        return State.at(point, self.steps.start(point))

    def update(self, state: State, evaluation: Any) -> State:
        rise = faces.l1_rise(self.l1_weights, state.point, state.trial)
        return line_search.settle(state, evaluation, lambda: self._onward(state, evaluation), rise)

    def _onward(self, state: State, evaluation: Any) -> State:
        point, step = state.trial, self.steps.step(state, evaluation)
        change = line_search.capped(point, step.change)
        moved = state.accept(evaluation, point + change, step.status, step.memory)
        moved = moved._replace(passes=moved.passes + step.products)
        # The last step is taken on trust, which saves an evaluation.
        slope = namespace(point).vdot(evaluation.gradient, change)
        gain = (slope + faces.l1_rise(self.l1_weights, point, moved.trial)) / 2
        is_last = step.status == Status.CONVERGED.value
        point, value = select(is_last, (moved.trial, moved.value + gain), (point, moved.value))
        return moved._replace(point=point, value=value)
