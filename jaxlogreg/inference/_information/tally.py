"""What inference needs to know of the rows, whatever the estimates."""

from typing import NamedTuple

import numpy as np
from scipy import special

from jaxlogreg._common.arrays import Array
from jaxlogreg._engine.likelihoods.likelihood import Likelihood
from jaxlogreg._engine.objective.rows import Rows

WHOLE = 1e-12  # A count that was computed, such as 0.1 * 30, is off by a few roundings.


def are_whole(weight: np.ndarray) -> bool:
    return np.allclose(weight, np.round(weight), rtol=WHOLE, atol=0)


class Tally(NamedTuple):
    """Totals and extremes over the rows of positive weight.

    Attributes:
        class_rows: What `class_weights` would be if every weight were 1.
        saturated_nll: That of a model which predicts each row's own proportion.
        log_binomial: The sum of the logarithms of the rows' binomial or multinomial coefficients.
        low: Each column's least value, as `high` is its greatest.
        is_indicator: Which columns hold only 0 and 1.
    """

    n_rows: int
    class_rows: Array
    class_weights: Array
    saturated_nll: float
    log_binomial: float
    has_proportions: bool
    has_weights: bool
    has_whole_weights: bool
    low: np.ndarray
    high: np.ndarray
    is_indicator: np.ndarray

    @classmethod
    def of(cls, likelihood: Likelihood, rows: Rows) -> "Tally":
        X, y, w, _ = map(np.asarray, rows)
        # The other rows add nothing to the next two sums.
        is_proportion = (y % 1 != 0).reshape(len(y), -1).any(axis=1)
        shares, trials = y[is_proportion].astype(float), w[is_proportion]
        shares = np.c_[shares, 1 - shares] if y.ndim == 1 else shares
        return cls(
            n_rows=len(y),
            class_rows=likelihood.class_weights(y, np.ones(len(y))),
            class_weights=likelihood.class_weights(y, w),
            saturated_nll=trials @ special.entr(shares).sum(axis=1),
            log_binomial=_log_binomials(shares, trials).sum(),
            has_proportions=bool(is_proportion.any()),
            has_weights=bool((w != 1).any()),
            has_whole_weights=are_whole(w),
            low=X.min(axis=0),
            high=X.max(axis=0),
            is_indicator=((X == 0) | (X == 1)).all(axis=0),
        )

    def with_trials(self, y: Array, weight: Array, trials: Array) -> "Tally":
        """Return the tally of rows that have their own trials, and repeat weight / trials times."""
        y, weight, trials = (values[weight > 0] for values in (y, weight, trials))
        return self._replace(
            log_binomial=float(weight / trials @ _log_binomials(np.c_[y, 1 - y], trials))
        )

    def merge(self, other: "Tally") -> "Tally":
        return Tally(
            n_rows=self.n_rows + other.n_rows,
            class_rows=self.class_rows + other.class_rows,
            class_weights=self.class_weights + other.class_weights,
            saturated_nll=self.saturated_nll + other.saturated_nll,
            log_binomial=self.log_binomial + other.log_binomial,
            has_proportions=self.has_proportions or other.has_proportions,
            has_weights=self.has_weights or other.has_weights,
            has_whole_weights=self.has_whole_weights and other.has_whole_weights,
            low=np.minimum(self.low, other.low),
            high=np.maximum(self.high, other.high),
            is_indicator=self.is_indicator & other.is_indicator,
        )

    @property
    def weight(self) -> float:
        return float(self.class_weights.sum())


def _log_binomials(shares: np.ndarray, trials: Array) -> np.ndarray:
    return special.gammaln(trials + 1) - special.gammaln(trials[:, None] * shares + 1).sum(axis=1)
