"""What the caller asks of the outcome, and the likelihood that follows."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxlogreg._common.arrays import Scalar
from jaxlogreg._data.labels.classes import require_plausible
from jaxlogreg._engine.likelihoods.binary import Binary
from jaxlogreg._engine.likelihoods.custom import Custom
from jaxlogreg._engine.likelihoods.firth import Firth
from jaxlogreg._engine.likelihoods.likelihood import Likelihood
from jaxlogreg._engine.likelihoods.multinomial import Multinomial

Loss: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array] | Likelihood
ClassWeight: TypeAlias = str | Mapping[Any, Scalar]


class Target(NamedTuple):
    """The arguments of `fit` that say how y is modelled."""

    loss: Loss | None = None
    n_classes: int | None = None
    class_weight: ClassWeight | None = None
    firth: bool = False

    @property
    def has_classes(self) -> bool:
        """False for a function of the caller's, which gets y unchanged."""
        return not callable(self.loss)

    def likelihood(
        self, classes: np.ndarray, y_dtype: np.dtype, y_shape: tuple[int, ...]
    ) -> tuple[Likelihood, np.ndarray]:
        """Return the likelihood and its classes, given those found in y."""
        if callable(self.loss):
            shape = () if self.n_classes is None else (int(self.n_classes),)
            classes = np.arange(shape[0]) if shape else classes
            return Custom.of(self.loss, y_dtype, shape, y_shape[1:]), classes
        if self.n_classes not in (None, len(classes)):
            raise ValueError(
                f"n_classes is {self.n_classes}, but y has {len(classes)}. Every class needs a row."
            )
        if self.n_classes is None and len(y_shape) == 1:
            require_plausible(classes, y_shape[0])
        usual = logistic(len(classes))
        if self.loss is None:
            return Firth() if self.firth and len(classes) == 2 else usual, classes
        if self.loss.shape != usual.shape:
            raise ValueError(f"y has {len(classes)} classes, which {self.loss} does not take.")
        return self.loss, classes


def logistic(n_classes: int) -> Binary | Multinomial:
    return Binary() if n_classes == 2 else Multinomial(n_classes)
