"""Compiled passes over a large host table, which JAX reads in place a segment at a time.

They take two thirds of NumPy's time, since a block stays in the L2 cache and no thread waits for
the GIL. Segments have a fixed room, so one program serves any number of rows.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jaxlogreg._common.arrays import QUICK_COMPILE, Array, is_broadcast, to_host
from jaxlogreg._common.precision import cpu, on_cpu
from jaxlogreg._common.threads import cores, in_threads, shares
from jaxlogreg._engine.objective.query import Answer, Query
from jaxlogreg._engine.objective.rows import Rows
from jaxlogreg._engine.sources.blocks import CPU_BLOCK_BYTES, block_rows, merged_blocks

LEAST_BYTES = 2**27  # A smaller table is fitted in about the time that compiling takes.
ROOM_BYTES = 2**26  # A call costs a third of a millisecond, and this much takes four to read.
ALIGNMENT = 64  # JAX shares a host buffer that starts on such a byte, and copies any other.
UNIT = 512  # Segments hold a multiple of this many rows, which every block size divides.
MOST_WIDTHS = 16  # Each program keeps 150 memory mappings, and Linux allows 65,530.


class Segment(NamedTuple):
    """Room for some rows, of which the first `n_rows` matter.

    Attributes:
        memory: Entry (i, j) is memory[start + i * d + j].
        vectors: The outcomes, weights and offsets, each as long as the room.
    """

    memory: Array
    start: Array | np.int64
    n_rows: Array | np.int64
    vectors: tuple[Array, ...]

    def sum(self, query: Query[Answer]) -> Answer:
        d, size = len(query.basis.centre), min(block_rows(query, CPU_BLOCK_BYTES), UNIT)
        cut = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)

        def answer(index: Array) -> Answer:
            X = cut(self.memory, self.start + index * size * d, size * d).reshape(size, d)
            rows = Rows(X, *(cut(vector, index * size, size) for vector in self.vectors))
            return query(query.basis.design(X), rows)

        return merged_blocks(query, answer, self.n_rows // size)


class Segments(NamedTuple):
    """A table as segments that share its memory, and its last few rows."""

    parts: list[Segment]
    rest: Rows

    @classmethod
    def of(cls, rows: Rows) -> "Segments | None":
        """Return None if the table is small, or its layout or type cannot be shared."""
        X, (n, d) = np.asarray(rows.X), rows.X.shape
        room = max(ROOM_BYTES // (8 * (d + 3)) // UNIT, 1) * UNIT
        plain = X.flags.c_contiguous and X.flags.aligned and X.dtype in (np.float32, np.float64)
        if (
            not plain
            or X.nbytes <= LEAST_BYTES
            or n < 2 * room
            or rows.y.ndim + rows.offset.ndim > 2
            or cpu().platform != "cpu"
        ):
            return None
        line, flat = ALIGNMENT // X.itemsize, X.reshape(-1)
        lead = -X.ctypes.data % ALIGNMENT // X.itemsize
        # Entries before the first aligned byte cannot be shared, so their rows join the rest.
        head, window, flat = -(-lead // d), room * d + line, flat[lead:]

        def shared(first: int, last: int) -> Segment:
            start = first * d - lead
            skipped = min(start, len(flat) - window) // line * line
            vectors = tuple(_padded(vector[first:last], room) for vector in rows[1:])
            count = np.int64(last - first)
            return Segment(flat[skipped:][:window], np.int64(start - skipped), count, vectors)

        # Whole units are dealt out evenly among the cores.
        units = (n - head - line) // UNIT
        count = min(-(-units * UNIT // (room * cores())) * cores(), units)
        edges = [head + k * units // count * UNIT for k in range(count + 1)]
        parts = list(itertools.starmap(shared, itertools.pairwise(edges)))
        return cls(parts, rows.take(np.r_[:head, edges[-1] : n]))

    def sum(self, query: Query[Answer]) -> Answer:
        program = _program(len(query.basis.centre))

        def work(indices: range) -> Answer:
            # XLA runs a loop over small blocks on one core, so the threads are ours.
            with on_cpu():
                answers, latest = [], program(self.parts[indices[0]], query)
                for index in indices[1:]:  # The next is started before this is awaited.
                    answer, latest = latest, program(self.parts[index], query)
                    answers.append(to_host(answer))
                return functools.reduce(query.merge, [*answers, to_host(latest)])

        return functools.reduce(query.merge, in_threads(work, shares(range(len(self.parts)))))


@functools.lru_cache(MOST_WIDTHS)
def _program(n_columns: int) -> Callable[[Segment, Query[Answer]], Answer]:
    """Return a function of its own for each width, so that its programs can be let go."""
    return jax.jit(lambda segment, query: segment.sum(query), compiler_options=QUICK_COMPILE)


def _padded(values: Array, size: int) -> np.ndarray:
    if is_broadcast(values):
        return _constant(float(values[0]), size)
    vector = _aligned(size)
    vector[: len(values)] = values
    return vector


@functools.lru_cache(maxsize=8)
def _constant(value: float, size: int) -> np.ndarray:
    """Return a vector that every segment without weights, or without offsets, can share."""
    vector = _aligned(size)
    vector[:] = value
    return vector


def _aligned(size: int) -> np.ndarray:
    spare = np.empty(size + ALIGNMENT // 8)
    return spare[-spare.ctypes.data % ALIGNMENT // 8 :][:size]
