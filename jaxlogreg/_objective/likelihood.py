"""Likelihoods: one row's loss and its first two derivatives with respect to the logit."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxlogreg._arrays import Array


class Terms(NamedTuple):
    """Per-row values, before weighting."""

    loss: Array
    residual: Array
    curvature: Array


class Binary(NamedTuple):
    """The Bernoulli likelihood: the formulas of `core`, sharing one exponential."""

    def terms(self, logits: Array, y: Array) -> Terms:
        # Reflect so that the likelier class has probability `large`; each side is then an exact
        # identity that cannot overflow, and autodiff is right at 0.
        positive = logits > 0
        size = jnp.where(positive, logits, -logits)
        against = jnp.where(positive, 1 - y, y)
        odds = jnp.exp(-size)
        large = 1 / (1 + odds)
        small = odds * large
        return Terms(
            loss=against * size + _log1p(odds),
            residual=jnp.where(positive, against - small, small - against),
            curvature=small * large,
        )


def _log1p(x: Array) -> Array:
    """Return log(1 + x) for x in [0, 1], as 2 atanh(s) with s = x / (2 + x).

    XLA's own logarithm is not vectorised in float64, and would take a sixth of a pass.
    The series falls ninefold a term, so 17 terms reach rounding.
    """
    s, series = x / (2 + x), 0.0
    for k in reversed(range(17)):
        series = series * (s * s) + 2 / (2 * k + 1)
    return s * series
