"""Rows that are read afresh for every pass, so that only a few blocks are ever in memory."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxlogreg._common.arrays import Array, Tree
from jaxlogreg._common.threads import shares
from jaxlogreg._engine.objective.basis import Basis
from jaxlogreg._engine.objective.query import Answer, Query
from jaxlogreg._engine.objective.rows import Rows, joined
from jaxlogreg._engine.objective.statistics import Distances
from jaxlogreg._engine.sources.fingerprint import fingerprint
from jaxlogreg._engine.sources.host import Host
from jaxlogreg._engine.sources.sample import of_blocks
from jaxlogreg._engine.sources.source import Source

BLOCK_BYTES = 2**24  # Enough for threads to share, and little to hold in memory.


class LabelledRows(NamedTuple):
    """Some rows, with y as the likelihood takes it; and their `labels`, as the checksum does."""

    rows: Rows
    labels: Array

    def take(self, run: range) -> "LabelledRows":
        return jax.tree.map(lambda part: part[run.start : run.stop], self)


class Streamed(Source):
    """A source over batches of any sizes.

    Args:
        read: Returns the batches, checked for shape.
        pilot: Rows from the first reading, which also found `n_rows` and `checksum`.
        checksum: None for an array on disk, which is trusted as one in memory is.
    """

    def __init__(
        self,
        read: Callable[[], Iterable[LabelledRows]],
        pilot: Rows,
        n_rows: int,
        checksum: int | None,
    ) -> None:
        self._read, self._pilot, self._n_rows, self._checksum = read, pilot, n_rows, checksum
        self._change: Callable[[Rows], Rows] = lambda rows: rows

    @property
    def shape(self) -> tuple[int, int]:
        return self._n_rows, self._pilot.X.shape[1]

    def sum(self, query: Query[Answer]) -> Answer:
        return functools.reduce(query.merge, (Host(rows).sum(query) for rows in self._pass()))

    def mapped(self, change: Callable[[Rows], Rows]) -> "Streamed":
        other = copy.copy(self)
        other._change = lambda rows: change(self._change(rows))
        return other

    def pilot(self) -> Rows:
        return self._pilot

    def sample(self, size: int, metric: Basis) -> Host:
        blocks = ((rows, Host(rows).per_row(Distances(metric))) for rows in self._pass())
        return Host(of_blocks(blocks, size, self._n_rows).rows)

    def chunks(self) -> Iterator[Rows]:
        return (_copy(chunk) for rows in self._pass() for chunk in Host(rows).chunks())

    def _pass(self) -> Iterator[Rows]:
        """Yield blocks. Each is good only until the next, as the caller may refill its buffer."""
        count = checksum = 0
        size = BLOCK_BYTES // (8 * self.shape[1] + 8) + 1
        for rows, labels in _blocks(self._read(), size):
            count += len(labels)
            if self._checksum is not None:
                checksum += fingerprint(rows._replace(y=labels))
            yield self._change(rows)
        self._require_same(count, None if self._checksum is None else checksum % 2**64)

    def _require_same(self, count: int, checksum: int | None) -> None:
        if count == 0 < self._n_rows:
            raise ValueError(
                "The stream was empty on a later pass, so it can be read only once. make_batches "
                "must return a fresh iterator each time it is called."
            )
        if (count, checksum) != (self._n_rows, self._checksum):
            same_count = count == self._n_rows
            how = "other values" if same_count else f"{self._n_rows:,} rows, then {count:,}"
            raise ValueError(
                f"The stream changed between passes: it gave {how}. Every pass must give the same "
                "rows, in any order. Seed whatever is random inside make_batches."
            )


def _blocks(batches: Iterable[LabelledRows], size: int) -> Iterator[LabelledRows]:
    """Yield the rows in blocks of at most `size`. Small batches are copied, and joined."""
    small: list[LabelledRows] = []
    for batch in batches:
        for run in shares(range(len(batch.labels)), -(-len(batch.labels) // size)):
            if 16 * len(run) >= size:
                yield batch.take(run)
                continue
            small.append(_copy(batch.take(run)))
            if 4 * sum(len(block.labels) for block in small) >= size or len(small) == 100:
                yield joined(small)
                small = []
    if small:
        yield joined(small)


def _copy(rows: Tree) -> Tree:
    return jax.tree.map(np.array, rows)
