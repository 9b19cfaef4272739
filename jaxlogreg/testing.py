"""For your own tests: an assertion on gradients, and strategies, which need `hypothesis`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxlogreg.checking._gradient import check_gradient

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

__all__ = ["Example", "assert_gradient", "examples", "labels", "reals"]


def assert_gradient(
    loss: Callable[..., Any],
    gradient: Callable[..., Any] | None = None,
    *,
    at: Any = None,
    argnums: int | Sequence[int] | None = None,
    hessian: Callable[..., Any] | None = None,
    within: float | None = None,
) -> None:
    """Raise `AssertionError` with the report, unless `check_gradient` says "right"."""
    __tracebackhide__ = True
    report = check_gradient(loss, gradient, at=at, argnums=argnums, hessian=hessian, within=within)
    if not report:
        raise AssertionError(report.text)


class Example(NamedTuple):
    """The arguments of `core.nll`, as float64 NumPy arrays."""

    coef: np.ndarray
    X: np.ndarray
    y: np.ndarray
    sample_weight: np.ndarray
    offset: np.ndarray


def reals(shape: int | tuple[int, ...], bound: float) -> "SearchStrategy[np.ndarray]":
    """Return a strategy for arrays with entries in [-bound, bound], zeros often among them."""
    return _arrays(shape, -bound, bound)


def labels(n: int, *, soft: bool = False) -> "SearchStrategy[np.ndarray]":
    """Return a strategy for n outcomes: 0 or 1, and with `soft` also proportions."""
    hard = _arrays(n, 0, 1).map(np.round)
    return hard | _arrays(n, 0, 1) if soft else hard


def examples(
    n: int = 8, d: int = 3, *, bound: float = 30, soft: bool = True
) -> "SearchStrategy[Example]":
    """Return a strategy for weighted problems, with logits from exactly 0 to far in the tails.

    The shape is fixed, because JAX compiles anew for each one.

    Args:
        n: Rows.
        d: Columns, with entries up to 10 in size.
        bound: The largest size of a coefficient.
        soft: Whether y may hold proportions.
    """
    from hypothesis.strategies import builds, just

    # Logits are exactly 0 only where both are, which chance alone would seldom bring about.
    coef = builds(np.zeros, just(d)) | reals(d, min(bound, 0.3)) | reals(d, bound)
    offset = builds(np.zeros, just(n)) | reals(n, 3)
    return builds(Example, coef, reals((n, d), 10), labels(n, soft=soft), _arrays(n, 0, 5), offset)


def _arrays(shape: int | tuple[int, ...], low: float, high: float) -> "SearchStrategy[np.ndarray]":
    from hypothesis.extra.numpy import arrays
    from hypothesis.strategies import floats

    # XLA flushes subnormal numbers to zero, and NumPy does not.
    return arrays(np.float64, shape, elements=floats(low, high, allow_subnormal=False))
