"""From logits to probabilities. A model keeps its likelihood's link, and predicts by it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from scipy import special

from jaxlogreg._common.arrays import Array, namespace
from jaxlogreg._common.precision import float64, is_traced, to_jax

InverseLink = Callable[[Array], Array]


class Link(NamedTuple):
    """Logits have shape (n,) or (n, K), and probabilities a column for each class.

    Attributes:
        inverse: From one row's logit to the second class's probability, or from its K logits to
            K probabilities. It is written in JAX. None if it is logistic, or not known.
        is_logistic: Whether the logits are log-odds, as odds ratios and summaries need.
    """

    inverse: InverseLink | None = None
    is_logistic: bool = False

    def proba(self, logits: Array) -> Array:
        if self.is_logistic:
            return namespace(logits).exp(self.log_proba(logits))
        if self.inverse is None:
            raise ValueError(
                "This model was fitted with your own loss, so its logits are not known to be "
                "log-odds. Pass inverse_link= to fit for probabilities, or use decision_function."
            )
        inverse = jax.vmap(self.inverse)
        if is_traced(logits):
            p: Array = inverse(to_jax(logits, float))
        else:
            with float64():
                p = np.asarray((inverse if logits.ndim > 1 else self.inverse)(logits))
        return p if logits.ndim > 1 else namespace(p).stack([1 - p, p], axis=1)

    def log_proba(self, logits: Array) -> Array:
        xp = namespace(logits)
        if not self.is_logistic:
            with np.errstate(divide="ignore"):
                return xp.log(self.proba(logits))
        if logits.ndim > 1:
            return (special if xp is np else jax.nn).log_softmax(logits, axis=1)
        return -xp.logaddexp(0, xp.stack([logits, -logits], axis=1))

    def likeliest(self, logits: Array) -> Array:
        """Return the position of each row's likeliest class. With no link, the logits decide."""
        scores = logits if self.inverse is None else self.proba(logits)
        return scores.argmax(axis=1) if scores.ndim > 1 else (scores > 0).astype(int)


LOGISTIC = Link(is_logistic=True)
