"""Solvers that the caller supplies: plain gradient ascent, and any optax optimizer."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import ClassVar, Protocol

import jax

from jaxlogreg._common.arrays import Array, PyTree
from jaxlogreg._common.wording import require_flag
from jaxlogreg._engine.optimizers.monitor import Monitor

DEFAULT_STEPS = 10_000
DEFAULT_PASSES = 100  # For minibatches, where an iteration is a pass over the rows.


class Optimizer(Protocol):
    """An `optax.GradientTransformation`."""

    @property
    def init(self) -> Callable[..., PyTree]: ...

    @property
    def update(self) -> Callable[..., tuple[PyTree, PyTree]]: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GradientAscent:
    """The textbook update, theta := theta + learning_rate * sum_i (y_i - h_i) x_i.

    It works on the caller's own columns and starts from zero, or from `init`. The sum is not
    divided by the number of rows.
    """

    __module__ = "jaxlogreg.fitting"

    learning_rate: float | Array
    raw: ClassVar[bool] = True
    is_literal: ClassVar[bool] = False
    monitor: ClassVar[None] = None
    default_steps: ClassVar[int] = DEFAULT_STEPS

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
        raw: Give the optimizer the caller's own columns, starting from zero. By default they are
            centred and whitened.
        mean: Divide the objective, penalty included, by the total weight. By default, `not raw`.
            With both, the fit is the loop that one would write, and returns its last iterate.
        monitor: `monitor(intercept, coef)`, written in JAX. Its results at the start and after
            each iteration are stacked in `model.monitored`.
    """

    __module__ = "jaxlogreg.fitting"

    optimizer: Optimizer = field(metadata={"static": True})
    _: KW_ONLY
    batch_size: int | None = field(default=None, metadata={"static": True})
    seed: int = 0
    raw: bool = field(default=False, metadata={"static": True})
    mean: bool | None = field(default=None, metadata={"static": True})
    monitor: Callable[[jax.Array, jax.Array], PyTree] | Monitor | None = None

    @property
    def is_literal(self) -> bool:
        """Whether neither an aliased column nor any sum over the classes is held at 0."""
        return self.raw and bool(self.mean)

    @property
    def default_steps(self) -> int:
        """The limit on iterations, unless `max_iter` is given."""
        return DEFAULT_PASSES if self.batch_size else DEFAULT_STEPS

    def __post_init__(self) -> None:
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise ValueError(
                f"{self.optimizer!r} is not a solver. Pass 'auto', 'newton', 'lbfgs', "
                "GradientAscent(learning_rate), or an optax optimizer such as optax.adam(0.1)."
            )
        if isinstance(self.monitor, str | Real | list | tuple | dict):
            raise ValueError(
                f"monitor is {self.monitor!r}. Pass one function of (intercept, coef)."
            )
        require_flag("raw", self.raw)
        if self.mean is not None:
            require_flag("mean", self.mean)
        size = self.batch_size
        if size is not None and not (isinstance(size, Integral) and size > 0):
            raise ValueError(f"batch_size is {size!r}. Pass a positive whole number, or None.")
