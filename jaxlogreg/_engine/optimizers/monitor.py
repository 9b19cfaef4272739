"""Record what the caller's own function says of each iterate."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from jaxlogreg._common.arrays import Array, PyTree
from jaxlogreg._engine.likelihoods.program import Program
from jaxlogreg._engine.objective.derivatives import Derivatives
from jaxlogreg._engine.objective.objective import Objective
from jaxlogreg._engine.optimizers.loop import Solver, State

MOST_ENTRIES = 2**27  # In a whole record: a gigabyte.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Monitor:
    """A traced `monitor(intercept, coef)`, with `room` for so many results."""

    constants: list[Array]
    program: Program = field(metadata={"static": True})
    room: int = field(metadata={"static": True})

    @classmethod
    def of(cls, function: Callable[..., PyTree], shape: tuple[int, ...], room: int) -> "Monitor":
        real = jax.dtypes.canonicalize_dtype(float)
        arguments = jax.ShapeDtypeStruct(shape[1:], real), jax.ShapeDtypeStruct(shape, real)
        try:
            program, constants = Program.of(function, arguments, Program.__call__)
        except jax.errors.JAXTypeError as error:
            raise ValueError(
                "JAX cannot trace the monitor. Write it with jax.numpy, and return arrays."
            ) from error
        entries = room * sum(math.prod(result.shape) for result in program.outputs)
        if entries > MOST_ENTRIES:
            raise ValueError(
                f"The monitor would record {entries:,} numbers, and the limit is {MOST_ENTRIES:,}. "
                "Return fewer, or pass a smaller max_iter."
            )
        return cls(constants, program, room)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Monitored:
    """A solver whose memory is that of another, and a record with a row for each iteration.

    Attributes:
        estimates: Takes `objective` and a point. Returns the caller's intercept and coefficients.
    """

    solver: Solver
    monitor: Monitor
    estimates: Callable[[Objective, Array], tuple[Array, Array]]
    objective: Objective

    @jax.jit
    def init(self, point: Array) -> State:
        def empty(result: jax.ShapeDtypeStruct) -> Array:
            return jnp.zeros((self.monitor.room, *result.shape), point.dtype)

        state = self.solver.init(point)
        record = jax.tree.map(empty, jax.eval_shape(self._results, point))
        return state._replace(memory=(state.memory, record))

    @jax.jit
    def update(self, state: State, evaluation: Derivatives) -> State:
        memory, record = state.memory
        state = self.solver.update(state._replace(memory=memory), evaluation)

        def written(rows: jax.Array, result: Array) -> Array:
            return rows.at[state.n_iter].set(jnp.asarray(result, rows.dtype), mode="drop")

        record = jax.tree.map(written, record, self._results(state.point))
        return state._replace(memory=(state.memory, record))

    def _results(self, point: Array) -> PyTree:
        return self.monitor.program(self.monitor.constants, *self.estimates(self.objective, point))
