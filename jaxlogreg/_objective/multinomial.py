"""The softmax likelihood, for more than two classes."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg._arrays import Array, namespace
from jaxlogreg._objective.likelihood import Terms


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Multinomial:
    """loss = logsumexp(z) - z_y. Its gradient is p - onehot(y), and its Hessian diag(p) - pp'."""

    n_classes: int = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n_classes,)

    def weighted(self, logits: Array, y: Array, weight: Array) -> Terms:
        classes = np.arange(self.n_classes, dtype=np.int32)
        top, own = jnp.argmax(logits, axis=1, keepdims=True) == classes, y[:, None] == classes
        below = logits - jnp.sum(jnp.where(top, logits, 0), axis=1, keepdims=True)
        # The likeliest class stays out of the sum, so that 1 - p keeps its digits as p nears 1.
        odds = jnp.where(top, 0, jnp.exp(below))
        others = jnp.sum(odds, axis=1, keepdims=True)
        p = jnp.where(top, 1, odds) / (1 + others)
        rest = jnp.where(top, others / (1 + others), 1 - p)
        loss = jnp.log1p(others[:, 0]) - jnp.sum(jnp.where(own, below, 0), axis=1)
        w = weight[:, None]
        return Terms(weight * loss, w * jnp.where(own, -rest, p), w * p * rest, jnp.sqrt(w) * p)

    def null_intercept(self, y: Array, share: Array) -> Array:
        xp = namespace(y, share)
        logits = xp.log(
            xp.where(y[:, None] == np.arange(self.n_classes), share[:, None], 0).sum(0) + 1e-30
        )
        return logits - logits.mean()

    def size(self, y: Array, weight: Array) -> Array:
        return weight.sum()

    def contrasts(self, y: Array) -> Array:
        xp, K = namespace(y), self.n_classes
        identity, own = xp.eye(K, dtype=y.dtype), y.astype(np.int32)[:, None]
        return identity[own] - identity[(own + np.arange(1, K, dtype=np.int32)) % K]

    def is_certain(self, y: Array) -> Array:
        return y == y


def canonical(coef: Array, l1: Array | None, l2: Array) -> Array:
    """Return the shortest of the coefficients that have the same probabilities and penalty.

    Adding a number to a row of `coef` changes no probability. Without L1, the row then sums to 0.
    Under L1 alone, any shift between its two middle values is as good.
    """
    xp, K = namespace(coef, l1, l2), coef.shape[1]
    shift = coef.mean(axis=1)
    if l1 is not None:
        ordered = xp.sort(coef, axis=1)
        median = xp.clip(shift, ordered[:, (K - 1) // 2], ordered[:, K // 2])
        shift = xp.where(l1 == 0, shift, xp.where(l2 == 0, median, 0))
    return coef - shift[:, None]
