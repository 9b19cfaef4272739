"""A run of host rows that JAX reads in place, one cache-sized block at a time."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlogreg._arrays import QUICK_COMPILE, Array
from jaxlogreg._data.threads import cores
from jaxlogreg._objective.evaluation import Evaluation, Order, Rows, add
from jaxlogreg._objective.objective import Objective

ALIGNMENT = 64  # JAX shares a host buffer that starts on such a byte, and copies any other.
LARGEST_BLOCK = 1024
_slice = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)


def block_rows(n_columns: int) -> int:
    """Return the rows in a block: about 200 kB, so that its second product reads from cache."""
    return min(max(1 << (30_000 // (n_columns + 1)).bit_length() >> 1, 8), LARGEST_BLOCK)


def segment_rows(n_columns: int) -> int:
    """Return how many rows are copied at a time."""
    if n_columns > 8192:  # Padding a few long rows to a thousand would dwarf X.
        return 64
    return min(max(64 * block_rows(n_columns), LARGEST_BLOCK), 2**15)


def capacity(n_columns: int) -> int:
    """Return the rows that a table's segments have room for. One program serves any row count.

    Each call costs a third of a millisecond, so rows that need no copy go in longer runs.
    """
    return 2 * segment_rows(n_columns)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Segment:
    """Room for a fixed number of rows, of which the first `count` matter.

    Attributes:
        memory: Holds the rows. Entry (i, j) is memory[start + i * d + j] if it is flat, and
            otherwise memory[j, start + i].
        vectors: The outcomes, weights and offsets, each as long as the room.
    """

    memory: Array
    start: Array
    count: Array
    vectors: tuple[Array, ...]
    n_columns: int = field(metadata={"static": True})

    def rows(self) -> Rows:
        """Return views of the rows of a segment that `packed` made."""
        X = self.memory[: self.count * self.n_columns].reshape(self.count, self.n_columns)
        return Rows(X, *(vector[: self.count] for vector in self.vectors))

    def block(self, first: Array, size: int) -> Rows:
        d = self.n_columns
        if self.memory.ndim == 1:
            X = _slice(self.memory, self.start + first * d, size * d).reshape(size, d)
        else:
            X = _slice(self.memory, self.start + first, size, axis=1).T
        return Rows(X, *(_slice(v, first, size) for v in self.vectors))

    def total(self, objective: Objective, point: Array, order: Order) -> Evaluation:
        # Hessians and several classes are bound by arithmetic, which larger blocks do better.
        size = block_rows(
            min(self.n_columns, 50) if order in (2, "shared", "firth") else self.n_columns
        )
        size = min(
            max(size, 256) if objective.likelihood.shape else size, segment_rows(self.n_columns)
        )
        return sum_of_blocks(
            lambda first: self.block(first, size), self.count, size, objective, point, order
        )

    def distances(self, centre: Array, scale: Array) -> Array:
        """Return each row's squared distance from `centre`, in units of 1 / `scale`."""
        size = block_rows(self.n_columns)

        def fill(index: Array, result: Array) -> Array:
            squares = ((self.block(index * size, size).X - centre) * scale) ** 2
            return result.at[index].set(squares @ jnp.ones_like(scale))

        empty = jnp.zeros((len(self.vectors[0]) // size, size))
        return lax.fori_loop(0, (self.count + size - 1) // size, fill, empty).ravel()


total = jax.jit(Segment.total, static_argnames="order", compiler_options=QUICK_COMPILE)
distances = jax.jit(Segment.distances, compiler_options=QUICK_COMPILE)


def sum_of_blocks(
    block: Callable[[Array], Rows],
    count: Array,
    size: int,
    objective: Objective,
    point: Array,
    order: Order,
) -> Evaluation:
    """Return the total over the first `count` rows; `block(first)` gives `size` of them."""

    @jax.jit
    def part(index: Array) -> Evaluation:
        rows = block(index * size)
        return objective.over(rows._replace(X=objective.basis.columns(rows.X)), point, order)

    zero = jax.tree.map(jnp.zeros_like, part.eval_shape(np.int64(0)))
    return lax.fori_loop(
        np.int64(0), (count + size - 1) // size, lambda i, acc: add(acc, part(i)), zero
    )


def packed(batches: Iterable[Rows], n_columns: int, dtype: Any, room: int) -> Iterator[Segment]:
    """Yield segments that hold copies of the batches' rows, `segment_rows` at a time."""
    size, dtype = segment_rows(n_columns), np.float32 if dtype == np.float32 else np.float64

    def blank() -> Segment:
        vectors = tuple(_aligned(3 * room, np.float64).reshape(3, -1))
        memory = _aligned(_window(room * n_columns, dtype), dtype)
        return Segment(memory, np.int64(0), np.int64(size), vectors, n_columns)

    current, count = blank(), 0
    for rows in batches:
        while len(rows.y):
            if count == size:
                yield current
                current, count = blank(), 0
            part, rows = rows.take(slice(size - count)), rows.take(slice(size - count, None))
            for target, values in zip(current.rows(), part, strict=True):
                target[count : count + len(values)] = values
            count += len(part.y)
    for target in current.rows():  # The last block is read whole.
        target[count : count + -count % LARGEST_BLOCK] = 0
    yield replace(current, count=np.int64(count))


def copied(rows: Rows) -> list[Segment]:
    """Return copies of a table's rows, with the same room as the segments that share it."""
    d = rows.X.shape[1]
    return list(packed([rows], d, rows.X.dtype, capacity(d)))


def split(rows: Rows) -> list[Segment] | None:
    """Return segments that share the memory of X, or None if its layout or type forbids that."""
    X, (n, d) = rows.X, rows.X.shape
    if n <= capacity(d) + ALIGNMENT:
        return copied(rows)
    contiguous = X.flags.c_contiguous or X.flags.f_contiguous
    if not (d and contiguous and X.flags.aligned and X.dtype in (np.float32, np.float64)):
        return None
    flat, lead = _from_boundary(X.ravel(order="K"))
    transposed = None if X.flags.c_contiguous else jax.device_put(flat[: n * d].reshape(d, n))
    line, window = ALIGNMENT // X.itemsize, _window(capacity(d) * d, X.dtype)

    def shared(first: int, last: int) -> Segment:
        skipped = min(first * d, len(flat) - window) // line * line
        memory, start = flat[skipped:][:window], lead + first * d - skipped
        if transposed is not None:
            memory, start = transposed, lead + first
        vectors = tuple(_padded(vector[first:last], capacity(d)) for vector in rows[1:])
        return Segment(memory, np.int64(start), np.int64(last - first), vectors, d)

    # Whole blocks are dealt out evenly among the cores. The last few rows are copied.
    unit = min(LARGEST_BLOCK, segment_rows(d))
    units = (n - line) // unit
    count = min(-(-units * unit // (capacity(d) * cores())) * cores(), units)
    edges = [k * units // count * unit for k in range(count + 1)]
    rest = copied(rows.take(slice(edges[-1], None)))
    return [*itertools.starmap(shared, itertools.pairwise(edges)), *rest]


def _window(entries: int, dtype: Any) -> int:
    return entries + ALIGNMENT // np.dtype(dtype).itemsize


def _padded(values: np.ndarray, size: int) -> np.ndarray:
    if values.strides == (0,):
        return _constant(values[0], size)
    vector = _aligned(size, np.float64)
    vector[: len(values)] = values
    return vector


@functools.lru_cache(maxsize=8)
def _constant(value: float, size: int) -> np.ndarray:
    """Return a vector that every segment without weights, or without offsets, can share."""
    vector = _aligned(size, np.float64)
    vector[:] = value
    return vector


def _aligned(size: int, dtype: Any) -> np.ndarray:
    itemsize = np.dtype(dtype).itemsize
    spare = np.empty(size + ALIGNMENT // itemsize, dtype)
    return spare[-spare.ctypes.data % ALIGNMENT // itemsize :][:size]


def _from_boundary(flat: np.ndarray) -> tuple[np.ndarray, int]:
    """Return a view that starts at the aligned byte before `flat`, and how much it gained.

    The entries gained share a cache line with the first real one, and are never used.
    """
    lead = flat.ctypes.data % ALIGNMENT // flat.itemsize
    as_strided = np.lib.stride_tricks.as_strided
    boundary = as_strided(flat, (lead + 1,), (-flat.itemsize,))[lead:]
    return as_strided(boundary, (lead + flat.size,), (flat.itemsize,)), lead
