"""A run of host rows that JAX reads in place, one cache-sized block at a time."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlogreg._objective.objective import Evaluation, Objective, Rows
from jaxlogreg._precision import Array

ALIGNMENT = 64  # JAX shares a host buffer that starts on such a byte, and copies any other.


def block_rows(n_columns: int) -> int:
    """Return the rows in a block: about 200 kB, so that its second product reads from cache."""
    return int(np.clip(2 ** round(np.log2(25_000 / max(n_columns, 1))), 16, 1024))


def segment_rows(n_columns: int) -> int:
    """Return the rows in a segment. Its fixed size lets one program serve any row count."""
    return min(64 * block_rows(n_columns), 2**15)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Segment:
    """Up to `segment_rows` rows, of which the first `count` matter.

    Attributes:
        flat: Memory that holds the rows. Entry (i, j) is at start + i * d + j, or, when
            `stride` is set, at start + i + j * stride.
        vectors: The outcomes, weights and offsets, shape (3, segment_rows).
    """

    flat: Array
    start: Array
    stride: Array | None
    count: Array
    vectors: Array
    n_columns: int = field(metadata={"static": True})

    def block(self, first: Array, size: int) -> Rows:
        d = self.n_columns
        if self.stride is None:
            X = lax.dynamic_slice(self.flat, [self.start + first * d], [size * d]).reshape(size, d)
        else:
            starts = self.start + first + self.stride * jnp.arange(d)
            X = jax.vmap(lambda at: lax.dynamic_slice(self.flat, [at], [size]))(starts).T
        return Rows(X.astype(float), *lax.dynamic_slice_in_dim(self.vectors, first, size, axis=1))

    def total(self, objective: Objective, point: Array, order: int) -> Evaluation:
        # A Hessian is bound by arithmetic, which larger blocks do better.
        size = block_rows(self.n_columns if order == 1 else min(self.n_columns, 50))

        def part(index: Array) -> Evaluation:
            return objective.over_rows(point, self.block(index * size, size), order)

        zero = jax.tree.map(jnp.zeros_like, _like(point, order))
        return lax.fori_loop(
            0, -(-self.count // size), lambda i, acc: jax.tree.map(jnp.add, acc, part(i)), zero
        )

    def distances(self, centre: Array, scale: Array) -> Array:
        """Return each row's squared distance from `centre`, in units of 1 / `scale`."""
        size = block_rows(self.n_columns)

        def part(first: Array) -> Array:
            return ((self.block(first, size).X - centre) * scale) ** 2 @ jnp.ones_like(scale)

        return lax.map(part, jnp.arange(0, self.vectors.shape[1], size)).ravel()


def _like(point: Array, order: int) -> Evaluation:
    second = (jnp.outer(point, point), point) if order == 2 else ()
    return Evaluation(point.sum(), point, *second)


def copied(rows: Rows) -> Segment:
    """Return a segment that holds its own copy of the rows."""
    n, d = rows.X.shape
    dtype = np.float32 if rows.X.dtype == np.float32 else np.float64
    flat = _aligned_zeros(_window(d, dtype), dtype)
    flat[: n * d].reshape(n, d)[:] = rows.X
    return Segment(flat, np.int64(0), None, np.int64(n), _vectors(rows, 0), d)


def split(rows: Rows) -> list[Segment] | None:
    """Return segments that share the memory of X, or None if its layout or type forbids that."""
    X = rows.X
    (n, d), size = X.shape, segment_rows(X.shape[1])
    contiguous = X.flags.c_contiguous or X.flags.f_contiguous
    if n <= size:
        return [copied(rows)]
    if not (contiguous and X.flags.aligned and X.dtype in (np.float32, np.float64)):
        return None
    flat, lead = _from_boundary(X.ravel(order="K"))
    whole = None if X.flags.c_contiguous else jax.device_put(flat)
    segments = []
    for first in range(0, n, size):
        part = rows.take(slice(first, first + size))
        if whole is not None:
            # The last segment steps back to stay inside X, and gives the overlap no weight.
            overlap = size - len(part.y)
            where = whole, np.int64(lead + first - overlap), np.int64(n)
            segments.append(Segment(*where, np.int64(size), _vectors(part, overlap), d))
            continue
        window = flat[first * d :][: _window(d, X.dtype)]
        if len(window) < _window(d, X.dtype):
            segments.append(copied(part))
        else:
            segments.append(
                Segment(window, np.int64(lead), None, np.int64(size), _vectors(part, 0), d)
            )
    return jax.device_put(segments)


def _window(n_columns: int, dtype: Any) -> int:
    return segment_rows(n_columns) * n_columns + ALIGNMENT // np.dtype(dtype).itemsize


def _vectors(rows: Rows, skip: int) -> np.ndarray:
    vectors = _aligned_zeros(3 * segment_rows(rows.X.shape[1]), np.float64).reshape(3, -1)
    for vector, values in zip(vectors, rows[1:], strict=True):
        vector[skip : skip + len(values)] = values
    return vectors


def _aligned_zeros(size: int, dtype: Any) -> np.ndarray:
    itemsize = np.dtype(dtype).itemsize
    spare = np.zeros(size + ALIGNMENT // itemsize, dtype)
    return spare[-spare.ctypes.data % ALIGNMENT // itemsize :][:size]


def _from_boundary(flat: np.ndarray) -> tuple[np.ndarray, int]:
    """Return a view that starts at the aligned byte before `flat`, and how much it gained.

    The entries gained share a cache line with the first real one, and are never used.
    """
    lead = flat.ctypes.data % ALIGNMENT // flat.itemsize
    as_strided = np.lib.stride_tricks.as_strided
    boundary = as_strided(flat, (lead + 1,), (-flat.itemsize,))[lead:]
    return as_strided(boundary, (lead + flat.size,), (flat.itemsize,)), lead
