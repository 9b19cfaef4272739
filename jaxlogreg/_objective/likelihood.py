"""Likelihoods: one row's loss and its first two derivatives with respect to the logit."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxlogreg._precision import Array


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
            loss=against * size + jnp.log1p(odds),
            residual=jnp.where(positive, against - small, small - against),
            curvature=small * large,
        )
