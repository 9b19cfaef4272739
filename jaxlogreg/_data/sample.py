"""Samples of a large table. They choose the start and the preconditioner, never the answer."""

from typing import NamedTuple

import numpy as np

from jaxlogreg._objective.objective import Rows


class Sample(NamedTuple):
    """A priority sample (Duffield, Lund and Thorup, 2007), whose weighted sums are unbiased.

    Attributes:
        rows: The rows drawn, each reweighted to stand for those left out.
        importance: How much each was wanted, after reweighting.
    """

    rows: Rows
    importance: np.ndarray

    def draw(self, size: int) -> "Sample":
        """Return about `size` rows. Those whose importance is great are sure to be among them."""
        if 2 * size > len(self.importance):
            return self
        # The draw is seeded, so that a fit is repeatable to the last bit.
        priority = np.random.default_rng(size).random(len(self.importance))
        np.divide(self.importance, np.subtract(1, priority, out=priority), out=priority)
        stride = max(size // 4096, 1)  # Part of the priorities is enough to place the threshold.
        threshold = np.partition(priority[::stride], -size // stride)[-size // stride]
        index = np.flatnonzero(priority > threshold)
        rows, importance = self.rows.take(index), self.importance[index]
        boost = np.maximum(1, threshold / importance)
        return Sample(rows._replace(weight=rows.weight * boost), importance * boost)


def importance(rows: Rows, distances: np.ndarray) -> np.ndarray:
    """Return how much a sample should want each row: rare levels, heavy weights, the rare class.

    Args:
        rows: The whole table.
        distances: Each row's squared distance from the centre, in standard deviations.
    """
    d = rows.X.shape[1]
    # Beyond the cap a row is all but certain to be drawn, and would only crowd out others.
    result = np.clip(distances, d / 2, 1000 * d, out=distances)
    result *= rows.weight
    share = np.average(rows.y, weights=rows.weight)
    if 0 < share < 0.1 or 0.9 < share < 1:
        result *= np.abs(rows.y - share) + min(share, 1 - share)
    return result
