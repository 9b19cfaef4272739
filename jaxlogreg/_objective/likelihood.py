"""Likelihoods: one row's loss and its first two derivatives with respect to the logit."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp

from jaxlogreg._arrays import Array, namespace


class Terms(NamedTuple):
    """One value for each row and, where there are several logits, for each of those.

    A row's Hessian in its logits has `curvature` on the diagonal, and -coupling coupling' off it.
    """

    loss: Array
    residual: Array
    curvature: Array
    coupling: Array = None

    def bend(self, change: Array) -> Array:
        """Return each row's Hessian times its change of logits."""
        if self.coupling is None:
            return self.curvature * change
        coupled = self.coupling * change
        return self.curvature * change - self.coupling * (
            coupled.sum(axis=1, keepdims=True) - coupled
        )


class Likelihood(Protocol):
    """A pytree that gives each row's loss."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row's logits."""

    def weighted(self, logits: Array, y: Array, weight: Array) -> Terms:
        """Return each row's terms, times its weight."""

    def null_intercept(self, y: Array, share: Array) -> Array:
        """Return an intercept to start from, given weights that add up to 1."""

    def size(self, y: Array, weight: Array) -> Array:
        """Return the order of size of the objective before any fitting."""


class Binary(NamedTuple):
    """The Bernoulli likelihood: the formulas of `core`, sharing one exponential."""

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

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

    def weighted(self, logits: Array, y: Array, weight: Array) -> Terms:
        return Terms(*(weight * term for term in self.terms(logits, y)[:3]))

    def null_intercept(self, y: Array, share: Array) -> Array:
        odds = ((share * y).sum() + 1e-30) / ((share * (1 - y)).sum() + 1e-30)
        return namespace(odds).log(odds)

    def size(self, y: Array, weight: Array) -> Array:
        return weight.sum()

    def contrasts(self, y: Array) -> Array:
        """Return, for each row, the matrix from its logits to its margins over other classes."""
        return namespace(y).where(y == 0, -1, 1).astype(y.dtype)[:, None, None]

    def is_certain(self, y: Array) -> Array:
        """Return where the outcome is one class, and not a proportion."""
        return (y == 0) | (y == 1)


def _log1p(x: Array) -> Array:
    """Return log(1 + x) for x in [0, 1], as 2 atanh(s) with s = x / (2 + x).

    XLA's own logarithm is not vectorised in float64, and would take a sixth of a pass.
    The series falls ninefold a term, so 17 terms reach rounding.
    """
    s, series = x / (2 + x), 0.0
    for k in reversed(range(17)):
        series = series * (s * s) + 2 / (2 * k + 1)
    return s * series
