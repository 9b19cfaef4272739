"""Rows that are read afresh for every pass, so that only a few segments are ever in memory."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxlogreg._arrays import Array
from jaxlogreg._data import segment
from jaxlogreg._data.fingerprint import fingerprint
from jaxlogreg._data.sample import Reservoir, Sample, importance
from jaxlogreg._data.segment import Segment
from jaxlogreg._data.source import Sampled
from jaxlogreg._data.threads import cores, on_cpu
from jaxlogreg._objective.evaluation import Evaluation, Order, Rows, add
from jaxlogreg._objective.objective import Objective


class Streamed(Sampled):
    """A source over batches of any sizes.

    Args:
        read: Returns the batches, checked for shape.
        pilot: Rows from the first reading, which also found `n_rows` and `dtype`.
    """

    def __init__(
        self, read: Callable[[], Iterable[Rows]], pilot: Rows, n_rows: int, dtype: Any
    ) -> None:
        self._read, self._pilot, self.n_rows, self.dtype = read, pilot, n_rows, dtype
        self._fingerprint: int | None = None

    def pilot(self) -> Rows:
        return self._pilot

    def total(self, objective: Objective, point: Array, order: Order) -> Evaluation:
        parts = self._pass(lambda part: segment.total(part, objective, point, order))
        return functools.reduce(add, (total for _, total in parts))

    def draw(self, size: int, centre: Array, scale: Array) -> Sample:
        reservoir = Reservoir(size)
        for rows, distances in self._pass(lambda part: segment.distances(part, centre, scale)):
            if np.isnan(distances[: len(rows.y)]).any():
                raise ValueError("The stream changed between passes: it now holds a NaN.")
            reservoir.add(importance(rows, distances[: len(rows.y)].copy()), rows.take)
        return reservoir.sample()

    def chunks(self) -> Iterator[Rows]:
        return (rows for rows, _ in self._pass(lambda part: None))

    def _pass(self, function: Callable[[Segment], Any]) -> Iterator[tuple[Rows, Any]]:
        """Yield each segment's rows and result. This thread reads while others compute."""

        def work(part: Segment) -> tuple[Rows, int, Any]:
            with on_cpu():
                result, rows = function(part), part.rows()
                return rows, fingerprint(rows), jax.tree.map(np.asarray, result)

        def finished() -> Iterator[tuple[Rows, int, Any]]:
            threads = min(cores(), 4)  # One reader cannot keep more busy.
            with ThreadPoolExecutor(threads) as pool:
                started: collections.deque[Any] = collections.deque()
                d = self._pilot.X.shape[1]
                for part in segment.packed(self._read(), d, self.dtype, segment.segment_rows(d)):
                    started.append(pool.submit(work, part))
                    if len(started) > threads:
                        yield started.popleft().result()
                yield from (future.result() for future in started)

        count = checksum = 0
        for rows, digest, result in finished():
            count, checksum = count + len(rows.y), (checksum + digest) % 2**64
            yield rows, result
        self._require_same(count, checksum)

    def _require_same(self, count: int, checksum: int) -> None:
        if count == 0 < self.n_rows:
            raise ValueError(
                "The stream was empty on a later pass, so it can be read only once. make_batches "
                "must return a fresh iterator each time it is called."
            )
        self._fingerprint = checksum if self._fingerprint is None else self._fingerprint
        if (count, checksum) != (self.n_rows, self._fingerprint):
            how = (
                "other values" if count == self.n_rows else f"{self.n_rows:,} rows, then {count:,}"
            )
            raise ValueError(
                f"The stream changed between passes: it gave {how}. Every pass must give the same "
                "rows, in any order. Seed whatever is random inside make_batches."
            )
