"""Solvers that the caller supplies: plain gradient ascent, and any optax optimizer."""

import math
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlogreg._arrays import Array, matmul, namespace, select
from jaxlogreg._objective.evaluation import Evaluation
from jaxlogreg._solvers.state import RUNNING, State
from jaxlogreg._status import Status


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GradientAscent:
    """The textbook update, theta := theta + learning_rate * sum_i (y_i - h_i) x_i.

    It works on the caller's own columns and starts from zero, or from `init`. The sum is not
    divided by the number of rows.
    """

    learning_rate: float

    def __post_init__(self) -> None:
        rate = self.learning_rate
        if isinstance(rate, Real) and not 0 < rate < math.inf:
            raise ValueError(f"learning_rate is {rate!r}. Pass a positive number.")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Optax:
    """An optax optimizer with options. Passing the optimizer alone takes the defaults.

    Attributes:
        optimizer: Any `optax.GradientTransformation`.
        batch_size: Rows in a minibatch. An iteration is then one shuffled pass over the rows.
        seed: Seeds the shuffling.
        raw: Give the optimizer the summed objective and the caller's own columns, starting from
            zero. By default it sees the mean objective, with columns centred and whitened.
    """

    optimizer: Any = field(metadata={"static": True})
    _: KW_ONLY
    batch_size: int | None = field(default=None, metadata={"static": True})
    seed: int = 0
    raw: bool = field(default=False, metadata={"static": True})

    def __post_init__(self) -> None:
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise ValueError(
                f"{self.optimizer!r} is not a solver. Pass 'auto', 'newton', 'lbfgs', "
                "GradientAscent(learning_rate), or an optax optimizer such as optax.adam(0.1)."
            )
        size = self.batch_size
        if size is not None and not (isinstance(size, Integral) and size > 0):
            raise ValueError(f"batch_size is {size!r}. Pass a positive whole number, or None.")


class Goal(NamedTuple):
    """A stopping test free of units, for solvers that know no curvature of their own.

    Attributes:
        metric: M such that |M gradient|^2 / 2 is the objective gap near the optimum.
        gap: The gap to stop at; negative if there is no optimum to stop at.
        ceiling: The objective is below this near the optimum, and not on a distant plateau.
    """

    metric: Array
    gap: Array
    ceiling: Array

    def judge(self, state: State, evaluation: Evaluation, trial: Array, memory: Any) -> State:
        """Return the state after a step that is taken whether or not it helps."""
        xp = namespace(evaluation)
        gap = xp.sum(matmul(self.metric, evaluation.gradient) ** 2) / 2
        reached = (gap <= self.gap) & (evaluation.value <= self.ceiling)
        moved = state.accept(
            evaluation, trial, xp.where(reached, Status.CONVERGED, RUNNING), memory
        )
        diverged = state._replace(status=xp.int32(Status.DIVERGED))
        return select(xp.isfinite(evaluation.value), moved, diverged)


class Ascent(NamedTuple):
    """The solver behind `GradientAscent`."""

    learning_rate: Array
    goal: Goal

    @property
    def order(self) -> Literal[1, 2]:
        return 1

    def init(self, point: Array) -> State:
        return State.at(point, None)

    def update(self, state: State, evaluation: Evaluation) -> State:
        trial = state.trial - self.learning_rate * evaluation.gradient
        return self.goal.judge(state, evaluation, trial, None)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OptaxSolver:
    """The solver behind `Optax`.

    Attributes:
        estimate: Takes a point, and the indices of some rows or None for all. Returns an unbiased
            estimate of the whole evaluation. Line searches and minibatches need it.
        factor: Multiplies the objective that the optimizer sees.
    """

    estimate: jax.tree_util.Partial
    factor: Array
    key: Array
    goal: Goal
    optimizer: Any = field(metadata={"static": True})
    batch_size: int | None = field(metadata={"static": True})
    n_rows: int = field(metadata={"static": True})
    order: Literal[1, 2] = field(default=1, metadata={"static": True})

    @jax.jit
    def init(self, point: Array) -> State:
        return State.at(point, self.optimizer.init(point))

    def update(self, state: State, evaluation: Evaluation) -> State:
        current = state.trial, state.memory
        if self.batch_size is None:
            return self.goal.judge(state, evaluation, *self._step(current, evaluation, None))

        def minibatch(current: tuple[Array, Any], index: Array) -> tuple[tuple[Array, Any], None]:
            return self._step(current, self.estimate(current[0], index), index), None

        shuffled = jax.random.permutation(
            jax.random.fold_in(self.key, state.n_iter + 1), self.n_rows
        )
        # The last batch is filled from the first, so that every row is seen in every pass.
        batches = jnp.resize(shuffled, (-(-self.n_rows // self.batch_size), self.batch_size))
        return self.goal.judge(state, evaluation, *lax.scan(minibatch, current, batches)[0])

    def _step(
        self, current: tuple[Array, Any], evaluation: Evaluation, index: Array | None
    ) -> tuple[Array, Any]:
        import optax

        point, memory = current
        gradient = self.factor * evaluation.gradient
        step, memory = optax.with_extra_args_support(self.optimizer).update(
            gradient,
            memory,
            point,
            value=self.factor * evaluation.value,
            grad=gradient,
            value_fn=lambda trial: self.factor * self.estimate(trial, index).value,
        )
        return optax.apply_updates(point, step), memory
