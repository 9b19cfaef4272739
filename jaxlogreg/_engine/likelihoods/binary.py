"""The Bernoulli likelihood: the formulas of `core`, sharing one exponential."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from jaxlogreg._arrays import Array, namespace, pytree, weighted
from jaxlogreg._engine.likelihoods.terms import DiagonalHessians, Terms, odds_of


@pytree
@dataclass(frozen=True)
class Binary:
    can_separate: ClassVar[bool] = True
    has_firth_penalty: ClassVar[bool] = False
    has_compact_hessians: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def ignores_shift(self) -> bool:
        return False

    def terms(self, logits: Array, y: Array, weight: Array) -> Terms:
        # Reflect so that the likelier class has probability `large`; each side is then an exact
        # identity that cannot overflow, and autodiff is right at 0.
        positive = (logits > 0).astype(logits.dtype)
        sign = 1 - 2 * positive
        below, against = sign * logits, positive + sign * y
        odds = odds_of(below)
        large = 1 / (1 + odds)
        small = odds * large
        return Terms(
            loss=weighted(weight, _log1p(odds) - against * below),
            residual=weighted(weight, sign * (small - against)),
            hessians=DiagonalHessians(weighted(weight, small * large)),
        )

    def class_weights(self, y: Array, weight: Array) -> Array:
        return namespace(y, weight).stack([(weight * (1 - y)).sum(0), (weight * y).sum(0)])

    def null_intercept(self, class_weights: Array) -> Array:
        logs = namespace(class_weights).log(class_weights)
        return logs[1] - logs[0]

    def size(self, y: Array, weight: Array) -> Array:
        return weight.sum()

    def is_bad_label(self, y: Array) -> Array:
        return (y < 0) | (y > 1)

    def margins(self, logits: Array, y: Array) -> Array:
        """Return by how much each row's own class leads each other one, shape (n, 1)."""
        return namespace(logits, y).where(y == 0, -logits, logits)[:, None]

    def may_grow(self, y: Array) -> Array:
        """Return the margins that can grow without limit: not those of a proportion."""
        return ((y == 0) | (y == 1))[:, None]


def _log1p(x: Array) -> Array:
    """Return log(1 + x) for x in [0, 1].

    XLA's own is not vectorised in float64, and would take a sixth of a pass. There it is
    2 atanh(s) with s = x / (2 + x), whose series falls ninefold a term: 17 terms reach rounding.
    """
    if isinstance(x, np.ndarray) or x.dtype != np.float64:
        return namespace(x).log1p(x)
    s, series = x / (2 + x), 0.0
    square = s * s
    for k in reversed(range(17)):
        series = series * square + 2 / (2 * k + 1)
    return s * series
