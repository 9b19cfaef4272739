"""What every solver is and keeps."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxlogreg._arrays import Array, namespace
from jaxlogreg._status import Status

RUNNING = Status.MAX_ITER  # What the status would be if the driver stopped now.


def is_retryable(status: Array) -> Array:
    """Return whether a run failed in a way that a more careful one may mend."""
    return (status > RUNNING.value) & (status <= Status.STALLED.value)


class State(NamedTuple):
    """A solver between two evaluations.

    Attributes:
        point: The best point so far, with the objective's `value` and `gradient` there.
        trial: The point to evaluate next.
        n_iter: Steps accepted; one fewer until the start has been evaluated.
        rejected: Trials refused since the last accepted one.
        passes: Evaluations and products made so far.
        memory: Whatever else the solver keeps.
    """

    point: Array
    value: Array
    gradient: Array
    trial: Array
    n_iter: Array
    rejected: Array
    status: Array
    passes: Array
    memory: Any

    @classmethod
    def at(cls, point: Array, memory: Any) -> "State":
        xp = namespace(point)
        value, zero = xp.asarray(np.inf, point.dtype), xp.zeros_like(point)
        none = np.int32(0)
        return cls(point, value, zero, point, np.int32(-1), none, np.int32(RUNNING), none, memory)

    def accept(self, evaluation: Any, trial: Array, status: Array, memory: Any) -> "State":
        """Return the state moved to the point just evaluated."""
        return State(
            point=self.trial,
            value=evaluation.value,
            gradient=evaluation.gradient,
            trial=trial,
            n_iter=self.n_iter + 1,
            rejected=np.int32(0),
            status=namespace(status).int32(status),
            passes=self.passes + 1,
            memory=memory,
        )


class Solver(Protocol):
    """A pytree whose numbers are leaves, so that changing one compiles nothing."""

    def init(self, point: Array) -> State: ...

    def update(self, state: State, evaluation: Any) -> State:
        """Return the next state, given the evaluation at `state.trial`."""
