"""The solvers behind `GradientAscent` and `Optax`, which take a step whether or not it helps."""

from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from jaxlogreg._common.arrays import Array, PyTree, Scalar, absolute, namespace
from jaxlogreg._common.control import select
from jaxlogreg._engine.objective.derivatives import Derivatives
from jaxlogreg._engine.optimizers.choices import Optimizer
from jaxlogreg._engine.optimizers.loop import State
from jaxlogreg._engine.solver import stopping
from jaxlogreg._engine.solver.task import RUNNING
from jaxlogreg.errors import Status


class NeedsDenseError(ValueError):
    """The optimizer asks for evaluations that this source cannot give it."""


class Goal(NamedTuple):
    """A stopping test free of units, for solvers that know no curvature of their own.

    Near an optimum x*, the gap is g . (x - x*) / 2. Until x* is known, sum(g^2 / bound) / 2 is
    less than the gap, and says when it is worth finding.

    Attributes:
        bound: A diagonal that exceeds the Hessian.
        value: The objective at `optimum`; infinite while that is not known.
        tol: Negative if there is no optimum to stop at.
        is_level: The columns in which what the logits have in common changes nothing; shape (p, 1).
    """

    bound: Array
    optimum: Array
    value: Array
    tol: Scalar
    is_level: Array

    def status(self, point: Array, value: Array, gradient: Array) -> Array:
        xp = namespace(self, point, gradient)
        known = xp.isfinite(self.value)
        apart = (point - self.optimum).reshape(len(self.is_level), -1)
        apart = (apart - self.is_level * apart.mean(axis=1, keepdims=True)).ravel()
        gap = absolute(xp.vdot(gradient, xp.where(known, apart, gradient / self.bound)))
        reached = stopping.optimizer_has_arrived(gap / 2, value, self.value, self.tol)
        return xp.int32(xp.where(reached, Status.CONVERGED, RUNNING))

    def judge(self, state: State, evaluation: Derivatives, trial: Array, memory: PyTree) -> State:
        xp, (value, gradient) = namespace(evaluation), evaluation
        moved = state.accept(evaluation, trial, self.status(state.trial, value, gradient), memory)
        diverged = state._replace(status=xp.int32(Status.DIVERGED))
        return select(xp.isfinite(value), moved, diverged)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ascent:
    learning_rate: Array
    goal: Goal

    def init(self, point: Array) -> State:
        return State.at(point, None)

    def update(self, state: State, evaluation: Derivatives) -> State:
        trial = state.trial - self.learning_rate * evaluation.gradient
        return self.goal.judge(state, evaluation, trial, None)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OptaxSolver:
    """An optax optimizer, which sees the point as (intercept, coef).

    Attributes:
        estimate: Takes a point, and the indices of some rows or None for all. Returns an unbiased
            estimate of the whole evaluation. Line searches and minibatches need it.
        factor: Multiplies the objective that the optimizer sees.
        shape: That of one row's logits.
    """

    estimate: jax.tree_util.Partial
    factor: Array
    seed: Array | int
    goal: Goal
    optimizer: Optimizer = field(metadata={"static": True})
    batch_size: int | None = field(metadata={"static": True})
    n_rows: int = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})

    @jax.jit
    def init(self, point: Array) -> State:
        import optax

        memory = self.optimizer.init(self._parts(point))
        parts = jax.tree.leaves(memory, lambda node: isinstance(node, optax.LookaheadState))
        if any(isinstance(part, optax.LookaheadState) for part in parts):
            raise ValueError(
                "optax.lookahead keeps two sets of coefficients, and a fit has one. Pass its inner "
                "optimizer, or write the loop yourself with jaxlogreg.core."
            )
        return State.at(point, memory)

    @jax.jit
    def update(self, state: State, evaluation: Derivatives) -> State:
        current = state.trial, state.memory
        if self.batch_size is None:
            return self.goal.judge(state, evaluation, *self._step(current, evaluation, None))

        def minibatch(
            current: tuple[Array, PyTree], index: Array
        ) -> tuple[tuple[Array, PyTree], None]:
            return self._step(current, self.estimate(current[0], index), index), None

        key = jax.random.fold_in(jax.random.key(self.seed), state.n_iter + 1)
        shuffled = jax.random.permutation(key, self.n_rows)
        # The last batch is filled from the first, so that every row is seen in every pass.
        batches = jnp.resize(shuffled, (-(-self.n_rows // self.batch_size), self.batch_size))
        return self.goal.judge(state, evaluation, *lax.scan(minibatch, current, batches)[0])

    def _parts(self, vector: Array) -> tuple[Array, Array]:
        shaped = vector.reshape(-1, *self.shape)
        return shaped[0], shaped[1:]

    def _step(
        self, current: tuple[Array, PyTree], evaluation: Derivatives, index: Array | None
    ) -> tuple[Array, PyTree]:
        import optax

        @jax.custom_jvp
        def value(point: Array) -> Array:
            return self.estimate(point, index).value

        @value.defjvp
        def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
            at = self.estimate(primals[0], index)
            return at.value, jnp.vdot(at.gradient, tangents[0])

        (point, memory), gradient = current, self._parts(self.factor * evaluation.gradient)
        try:
            step, memory = optax.with_extra_args_support(self.optimizer).update(
                gradient,
                memory,
                self._parts(point),
                value=self.factor * evaluation.value,
                grad=gradient,
                value_fn=lambda parts: self.factor * value(jnp.append(*parts)),
            )
        except (TypeError, IndexError, AttributeError, AssertionError, ValueError) as error:
            if isinstance(error, NeedsDenseError):
                raise
            raise ValueError(
                f"The optimizer could not take a step ({type(error).__name__}: {error}). It gets "
                "one gradient of the pair (intercept, coef), with value, grad and value_fn. If it "
                "needs more, as dpsgd needs each row's gradient, write the loop yourself with "
                "jaxlogreg.core."
            ) from error
        return _constant(jnp.append(*optax.apply_updates(self._parts(point), step))), memory


@jax.custom_jvp
def _constant(point: Array) -> Array:
    """Return the point, which has a derivative only if the optimizer closes over one."""
    return point


@_constant.defjvp
def _refuse_derivative(primals: tuple[Array], tangents: tuple[Array]) -> NoReturn:
    raise ValueError(
        "A fit has no derivative in an optimizer's settings, such as its learning rate, since only "
        "the optimum is differentiated. Pass them through jax.lax.stop_gradient or, to "
        "differentiate the steps, write the loop yourself with jaxlogreg.core."
    )
