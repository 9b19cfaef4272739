"""Samples of a large table. They choose the start and the preconditioner, never the answer."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from jaxlogreg._arrays import Array, namespace
from jaxlogreg._objective.evaluation import Rows

PILOT = 1024


class Sample(NamedTuple):
    """Rows whose weighted sums are unbiased estimates of the table's.

    Attributes:
        rows: The rows drawn, each reweighted to stand for those left out.
        importance: How much each was wanted, after reweighting.
    """

    rows: Rows
    importance: np.ndarray

    def draw(self, size: int) -> "Sample":
        if 2 * size > len(self.importance):
            return self
        reservoir = Reservoir(size)
        reservoir.add(self.importance, self.rows.take)
        return reservoir.sample()


class Reservoir:
    """A priority sample (Duffield, Lund and Thorup, 2007) of rows that arrive in batches.

    A row's priority is its importance over a uniform number, and about `size` of the highest
    are kept. A row of great importance is sure to be among them.
    """

    def __init__(self, size: int) -> None:
        self._size, self._threshold = size, 0.0
        self._random = np.random.default_rng(size)  # Seeded, so a fit repeats to the last bit.
        self._parts: list[tuple[Rows, np.ndarray, np.ndarray]] = []

    def add(self, importance: np.ndarray, take: Callable[[np.ndarray], Rows]) -> None:
        priority = self._random.random(len(importance))
        np.divide(importance, np.subtract(1, priority, out=priority), out=priority)
        self._raise_threshold(priority)
        index = np.flatnonzero(priority > self._threshold)
        self._parts.append((take(index), importance[index], priority[index]))
        if sum(len(part[2]) for part in self._parts) > 1.3 * self._size:
            self._prune()

    def sample(self) -> Sample:
        if len(self._parts) > 1:
            self._prune()
        rows, importance, _ = self._parts[0]
        boost = np.maximum(1, self._threshold / importance)
        return Sample(rows._replace(weight=rows.weight * boost), importance * boost)

    def _raise_threshold(self, priority: np.ndarray) -> None:
        if len(priority) > self._size:
            stride = max(self._size // 4096, 1)  # Part of the priorities is enough to place it.
            rank = -(self._size // stride)
            self._threshold = max(self._threshold, np.partition(priority[::stride], rank)[rank])

    def _prune(self) -> None:
        self._raise_threshold(np.concatenate([part[2] for part in self._parts]))
        for k, (rows, importance, priority) in enumerate(self._parts):
            kept = priority > self._threshold
            self._parts[k] = rows.take(kept), importance[kept], priority[kept]
        tables, importances, priorities = zip(*self._parts, strict=True)
        self._parts = [(joined(tables), np.concatenate(importances), np.concatenate(priorities))]


def joined(tables: Iterable[Rows]) -> Rows:
    return Rows(*map(np.concatenate, zip(*tables, strict=True)))


def importance(rows: Rows, distances: np.ndarray) -> np.ndarray:
    """Return how much a sample should want each row: rare levels, heavy weights, the rare class.

    Args:
        rows: The table, or a batch of it.
        distances: Each row's squared distance from the centre, in standard deviations.
    """
    d = rows.X.shape[1] + 1
    # Beyond the cap a row is all but certain to be drawn, and would only crowd out others.
    result = np.clip(distances, d / 2, 1000 * d, out=distances)
    result *= rows.weight
    classes = (rows.y.clip(0, 1000) + 0.5).astype(np.intp)
    counts = np.bincount(classes)
    if (
        len(classes)
        and (boost := len(classes) / (4 * len(counts) * np.maximum(counts, 1))).max() > 1
    ):
        result *= np.maximum(boost, 1)[classes]
    return result


def scattered(active: Array, count: int) -> Array:
    """Return the indices of `count` active rows, spread evenly but with no period."""
    xp = namespace(active)
    fractions = np.sort(np.arange(count) * (5**0.5 - 1) / 2 % 1)
    if xp is np and (active.all() or not count):
        return (fractions * len(active)).astype(int)
    rank = xp.cumsum(active)
    return xp.searchsorted(rank, (fractions * rank[-1]).astype(rank.dtype), side="right")
