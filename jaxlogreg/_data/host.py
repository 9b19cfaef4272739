"""Rows in host memory, evaluated a segment at a time on every core."""

import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxlogreg._arrays import QUICK_COMPILE, Array
from jaxlogreg._data import segment
from jaxlogreg._data.segment import Segment
from jaxlogreg._objective.objective import Evaluation, Objective, Rows
from jaxlogreg._precision import float64

_total = jax.jit(Segment.total, static_argnames="order", compiler_options=QUICK_COMPILE)
_distances = jax.jit(Segment.distances, compiler_options=QUICK_COMPILE)


class Host:
    """A source over NumPy arrays. It never holds a second copy of X."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self._size = segment.segment_rows(rows.X.shape[1])
        self._firsts = range(0, len(rows.y), self._size)
        self._segments = segment.split(rows)

    def traceable(self) -> Segment | None:
        """Return the same rows as a source that a compiled loop can hold, if they are few."""
        return self._segment(0) if len(self._firsts) == 1 else None

    def chunks(self) -> Iterator[Rows]:
        """Yield the rows as NumPy arrays of modest size, for the slow and careful paths."""
        return (self._chunk(first) for first in self._firsts)

    def total(self, objective: Objective, point: Array, order: int) -> Evaluation:
        parts = self._map(lambda part: _total(part, objective, point, order))
        return functools.reduce(lambda a, b: jax.tree.map(np.add, a, b), parts)

    def distances(self, centre: Array, scale: Array) -> np.ndarray:
        """Return each row's squared distance from `centre`, in units of 1 / `scale`."""
        parts = self._map(lambda part: _distances(part, centre, scale))
        return np.concatenate(list(parts))[: len(self.rows.y)]

    def _chunk(self, first: int) -> Rows:
        return self.rows.take(slice(first, first + self._size))

    def _segment(self, first: int) -> Segment:
        if self._segments is None:
            return segment.copied(self._chunk(first))
        return self._segments[first // self._size]

    def _map(self, function: Callable[[Segment], Any]) -> Iterator[Any]:
        """Yield results in row order, so that sums do not depend on the threads' timing."""

        def work(first: int) -> Any:
            with float64():
                return jax.tree.map(np.asarray, function(self._segment(first)))

        if len(self._firsts) == 1:
            yield work(0)
            return
        # XLA runs a loop over small blocks on one core, so the threads are ours.
        with ThreadPoolExecutor(_cores()) as pool:
            yield from pool.map(work, self._firsts)


def _cores() -> int:
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    return len(usable) if usable else os.cpu_count() or 1
