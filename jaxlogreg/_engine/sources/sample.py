"""Samples of a large table. They choose the start and the preconditioner, never the answer."""

import math
from typing import NamedTuple

import numpy as np

from jaxlogreg._arrays import Array, has_tracer, namespace
from jaxlogreg._engine.objective.lanes import pooled
from jaxlogreg._engine.objective.rows import Rows, joined

PILOT = 1024
MOST_CLASSES = 1024  # Beyond this many, classes share a count. A rare one may then be missed.
GOLDEN = (5**0.5 - 1) / 2  # Its multiples fall evenly in [0, 1), with no period.


class Sample(NamedTuple):
    """Rows whose weighted sums are unbiased estimates of the table's.

    Attributes:
        rows: The rows drawn, each reweighted to stand for those left out.
        importance: How much each was wanted, after reweighting.
    """

    rows: Rows
    importance: Array

    def draw(self, size: int) -> "Sample":
        """Return about `size` of the rows. One of great importance is sure to be among them."""
        if size >= len(self.importance):
            return self
        return self.thinned(rate_for(self.importance, size), size)

    def thinned(self, rate: Array, size: int, first: int = 0) -> "Sample":
        """Return each row with the chance min(1, rate importance); it is row `first` onward."""
        xp, n = namespace(self.importance), len(self.importance)
        drawn = _uniform(self.importance, first + size) < rate * self.importance
        if has_tracer(drawn):  # The length must be fixed: the mean and four deviations.
            ranks, wanted = xp.cumsum(drawn), xp.arange(min(size + 4 * math.isqrt(size), n))
            index = xp.minimum(xp.searchsorted(ranks, wanted, side="right"), n - 1)
            real = wanted < ranks[-1]
        else:
            index, real = np.flatnonzero(drawn), True
        rows, importance = self.rows.take(index), self.importance[index]
        boost = xp.where(real, 1 / xp.minimum(rate * importance, 1), 0)
        return Sample(rows._replace(weight=rows.weight * boost), importance * boost)


def rate_for(importance: Array, size: float) -> Array:
    """Return r such that the chances, min(1, r importance), add up to about `size`."""
    xp, rate = namespace(importance), size / importance.sum()
    for _ in range(2):  # The rows that are sure to be drawn leave room for the others.
        rate = rate * size / xp.minimum(rate * importance, 1).sum()
    return rate


def chosen(importance: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return about `size` rows by their importance, and how many rows each stands for."""
    chance = rate_for(importance, size) * importance
    index = np.flatnonzero(_uniform(importance, size) < chance)
    return index, 1 / np.minimum(chance[index], 1)


def _uniform(like: Array, first: int) -> Array:
    counts = namespace(like).arange(len(like), dtype=np.uint32) + np.uint32(first % 2**32)
    return (counts * np.uint32(GOLDEN * 2**32)).astype(like.dtype) / 2.0**32


class Reservoir:
    """A `Sample` of rows that arrive in batches."""

    def __init__(self, size: int) -> None:
        self._size, self._rate, self._seen = size, np.inf, 0
        self._parts: list[Sample] = []

    def add(self, batch: Sample) -> None:
        with np.errstate(invalid="ignore"):  # An infinite rate leaves out rows of no importance.
            self._parts.append(batch.thinned(self._rate, self._size, self._seen))
        self._seen += len(batch.importance)
        if sum(len(part.importance) for part in self._parts) > 1.3 * self._size:
            whole = self.sample()
            self._rate = rate_for(whole.importance, self._size)
            self._parts = [whole.thinned(self._rate, self._size, self._seen)]

    def sample(self) -> Sample:
        return joined(self._parts)


def importance(rows: Rows, distances: Array) -> Array:
    """Return how much a sample should want each row: rare levels, heavy weights, a rare class.

    Args:
        rows: The table, or a batch of it.
        distances: Each row's squared distance from the centre, in standard deviations.
    """
    xp, (n, d) = namespace(rows, distances), rows.X.shape
    # Beyond the cap a row is all but certain to be drawn, and would only crowd out others.
    wanted = xp.fmax(xp.fmin(distances, 1000 * (d + 1)), (d + 1) / 2) * rows.weight
    labels = rows.y if rows.y.ndim == 1 else rows.y.argmax(axis=1)
    classes = (labels.clip(0, 2**30) + 0.5).astype(np.int32) & (MOST_CLASSES - 1)
    counts = np.bincount(classes) if xp is np else xp.bincount(classes, length=MOST_CLASSES)
    boost = n / (4 * xp.maximum(xp.count_nonzero(counts), 2) * xp.maximum(counts, 1))
    return pooled(rows.X, wanted * xp.maximum(boost, 1).astype(wanted.dtype)[classes])


def scattered(active: Array, count: int) -> Array:
    """Return the indices of `count` active rows, spread evenly but with no period."""
    xp = namespace(active)
    fractions = np.sort(np.arange(count) * GOLDEN % 1)
    if xp is np and (active.all() or not count):
        return (fractions * len(active)).astype(int)
    rank = xp.cumsum(active)
    return xp.searchsorted(rank, (fractions * rank[-1]).astype(rank.dtype), side="right")
