"""Rows in host memory, evaluated a segment at a time on every core."""

import collections
import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxlogreg._arrays import QUICK_COMPILE, Array
from jaxlogreg._data import segment
from jaxlogreg._data.segment import Segment
from jaxlogreg._objective.objective import Evaluation, Objective, Rows, add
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
        return self._fold(lambda part: _total(part, objective, point, order), add)

    def distances(self, centre: Array, scale: Array) -> np.ndarray:
        """Return each row's squared distance from `centre`, in units of 1 / `scale`."""
        parts = self._fold(lambda part: [_distances(part, centre, scale)], operator.add)
        return np.concatenate(parts)[: len(self.rows.y)]

    def _chunk(self, first: int) -> Rows:
        return self.rows.take(slice(first, first + self._size))

    def _segment(self, first: int) -> Segment:
        if self._segments is None:
            return segment.copied(self._chunk(first))
        return self._segments[first // self._size]

    def _fold(self, function: Callable[[Segment], Any], combine: Callable[[Any, Any], Any]) -> Any:
        """Combine the segments' results in row order, whatever the timing of the threads."""

        def work(firsts: range) -> Any:
            with float64():
                return functools.reduce(combine, ahead(function(self._segment(i)) for i in firsts))

        # XLA runs a loop over small blocks on one core, so the threads are ours.
        count = len(self._firsts)
        threads = min(_cores(), count)
        shares = [
            self._firsts[k * count // threads : (k + 1) * count // threads] for k in range(threads)
        ]
        if threads == 1:
            return work(shares[0])
        with ThreadPoolExecutor(threads) as pool:
            return functools.reduce(combine, pool.map(work, shares))


def ahead(results: Iterator[Any]) -> Iterator[Any]:
    """Yield JAX results as NumPy arrays, with the next ones already started so no core waits."""
    started = collections.deque(itertools.islice(results, 2))
    while started:
        started.extend(itertools.islice(results, 1))
        yield jax.tree.map(np.asarray, started.popleft())


def _cores() -> int:
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    return len(usable) if usable else os.cpu_count() or 1
