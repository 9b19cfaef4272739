"""Two classes. The logistic likelihood has the formulas of `core`, sharing one exponential."""

import numpy as np

from jaxlogreg._common.arrays import Array, namespace, weighted
from jaxlogreg._engine.likelihoods.likelihood import DiagonalHessians, Likelihood, Terms, odds_of
from jaxlogreg._engine.likelihoods.link import LOGISTIC, Link


class Bernoulli(Likelihood):
    """One logit, and a y between 0 and 1. A subclass gives its `link` and its `terms`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def ignores_shift(self) -> bool:
        return False

    def class_weights(self, y: Array, weight: Array) -> Array:
        return namespace(y, weight).stack([(weight * (1 - y)).sum(0), (weight * y).sum(0)])

    def null_intercept(self, class_weights: Array) -> Array:
        logs = namespace(class_weights).log(class_weights)
        return logs[1] - logs[0]

    def is_bad_label(self, y: Array) -> Array:
        return (y < 0) | (y > 1)

    def margins(self, logits: Array, y: Array) -> Array:
        return namespace(logits, y).where(y == 0, -logits, logits)[:, None]

    def may_grow(self, y: Array) -> Array:
        """A proportion's cannot."""
        return ((y == 0) | (y == 1))[:, None]


class Binary(Bernoulli):
    """loss = -y log p - (1 - y) log(1 - p), where p is the sigmoid of the logit."""

    @property
    def link(self) -> Link:
        return LOGISTIC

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


def _log1p(x: Array) -> Array:
    """Return log(1 + x) for x in [0, 1].

    XLA's own is not vectorised in float64, and would take a sixth of a pass. There it is
    2 atanh(s) with s = x / (2 + x), whose series falls ninefold a term: 17 terms reach rounding.
    """
    if isinstance(x, np.ndarray) or x.dtype != np.float64:
        return namespace(x).log1p(x)
    s = x / (2 + x)
    series: Array | float = 0.0
    square = s * s
    for k in reversed(range(17)):
        series = series * square + 2 / (2 * k + 1)
    return s * series
