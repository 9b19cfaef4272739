"""Rows in host memory, evaluated a segment at a time on every core."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxlogreg._arrays import Array
from jaxlogreg._data import segment
from jaxlogreg._data.segment import Segment
from jaxlogreg._data.source import Resident
from jaxlogreg._data.threads import ahead, in_threads, shares
from jaxlogreg._objective.basis import Basis
from jaxlogreg._objective.evaluation import Evaluation, Order, Rows, add
from jaxlogreg._objective.objective import Objective


class Host(Resident):
    """A source over NumPy arrays. It never holds a second copy of X."""

    def __init__(self, rows: Rows, names: Sequence[str] | None = None) -> None:
        super().__init__(rows, names)
        self._size = segment.segment_rows(rows.X.shape[1])
        self._firsts = range(0, max(self.n_rows, 1), self._size)
        self._segments = segment.split(rows)

    def traceable(self) -> Segment | None:
        """Return the same rows as a source that a compiled loop can hold, if they are few."""
        return self._segment(0) if len(self._firsts) == 1 else None

    def chunks(self) -> Iterator[Rows]:
        return (self._chunk(first) for first in self._firsts)

    def total(self, objective: Objective, point: Array, order: Order) -> Evaluation:
        return self._fold(lambda part: segment.total(part, objective, point, order), add)

    def distances(self, centre: Array, scale: Array) -> np.ndarray:
        parts = self._fold(
            lambda part: [(segment.distances(part, centre, scale), part.count)], operator.add
        )
        return np.concatenate([distances[:count] for distances, count in parts])

    def drift(self, objective: Objective, step: Array) -> float:
        """Return the most that `step` moves a logit."""
        intercept, coef = objective.to_raw(step)
        return np.abs(self.rows.X @ coef + intercept)[self.rows.weight > 0].max()

    def picked(self, basis: Basis, index: np.ndarray) -> Array:
        """Return a copy of some columns, in the coordinates of a basis that mixes none."""
        few = Basis(basis.centre[index], basis.scale[np.r_[0, 1 + index]], basis.free)
        X, result = self.rows.X, np.empty((self.n_rows, len(index)))

        def fill(firsts: range) -> None:
            for first in firsts:
                result[first : first + 128] = few.columns(X[first : first + 128].take(index, 1))

        in_threads(fill, shares(range(0, self.n_rows, 128)))
        return result

    def _chunk(self, first: int) -> Rows:
        return self.rows.take(slice(first, first + self._size))

    def _segment(self, index: int) -> Segment:
        if self._segments is None:
            return segment.copied(self._chunk(self._firsts[index]))[0]
        return self._segments[index]

    def _fold(self, function: Callable[[Segment], Any], combine: Callable[[Any, Any], Any]) -> Any:
        """Combine the segments' results in row order, whatever the timing of the threads."""

        def work(indices: range) -> Any:
            return functools.reduce(combine, ahead(function(self._segment(i)) for i in indices))

        # XLA runs a loop over small blocks on one core, so the threads are ours.
        indices = range(len(self._segments or self._firsts))
        return functools.reduce(combine, in_threads(work, shares(indices)))
