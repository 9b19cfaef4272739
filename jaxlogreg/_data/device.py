"""Rows on an accelerator, or split by rows over several devices. X stays where it is."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlogreg._arrays import Array
from jaxlogreg._data.segment import block_rows, segment_rows, sum_of_blocks
from jaxlogreg._data.source import Resident
from jaxlogreg._objective.evaluation import Evaluation, Order, Rows
from jaxlogreg._objective.objective import Objective

BY_ROWS, EVERYWHERE = PartitionSpec("rows"), PartitionSpec()
# A fit reads X about 8 times and a transfer once, but a GPU also compiles its own programs.
LEAST_BYTES = 2**25


def stays_on_device(X: Any) -> bool:
    """Return whether X is on a GPU or split over devices. Otherwise the host path is the faster."""
    if not isinstance(X, jax.Array) or isinstance(X, jax.core.Tracer):
        return False
    return not X.sharding.is_fully_replicated or next(iter(X.devices())).platform == "gpu"


def worth_moving(n_bytes: int, device: Any) -> bool:
    """Return whether host data repay a transfer to `device`, and leave it room to work."""
    if device.platform != "gpu" or n_bytes < LEAST_BYTES:
        return False
    memory = device.memory_stats() or {}
    return 1.5 * n_bytes < memory.get("bytes_limit", 0) - memory.get("bytes_in_use", 0)


class Device(Resident):
    """A source over a `jax.Array`. Blocks are widened to float64, so sums keep their digits."""

    def __init__(self, rows: Rows, names: Sequence[str] | None = None) -> None:
        super().__init__(rows, names)
        X, self._shards = rows.X, _row_shards(rows.X)
        devices: list[Any] = [shard.device for shard in self._shards]
        count = f"{len(devices)} x " if len(devices) > 1 else ""
        self.place = count + " ".join(dict.fromkeys([devices[0].platform, devices[0].device_kind]))
        # The caller's mesh may have explicit axes, and others that X is merely repeated over.
        self._mesh = Mesh(np.array(devices), ("rows",))
        sharding = NamedSharding(self._mesh, BY_ROWS)
        X = jax.make_array_from_single_device_arrays(X.shape, sharding, self._shards)
        self._placed = Rows(
            X, *jax.device_put([np.ascontiguousarray(v) for v in rows[1:]], sharding)
        )
        # A GPU wants few, large blocks; in float64 each is at most an eighth of X.
        n, d = self._shards[0].shape
        self._block = min(n, block_rows(d) if devices[0].platform == "cpu" else max(n // 16, 4096))

    def total(self, objective: Objective, point: Array, order: Order) -> Evaluation:
        block = min(self._block, 2**16) if order == 2 else self._block
        return jax.device_get(_total(self._placed, objective, point, order, block, self._mesh))

    def distances(self, centre: Array, scale: Array) -> np.ndarray:
        return np.concatenate(
            [_distances(shard, centre, scale, self._block) for shard in self._shards]
        )

    def take(self, index: np.ndarray) -> Rows:
        which, within = np.divmod(index, len(self._shards[0]))
        parts = [_rows_of(shard, within[which == k]) for k, shard in enumerate(self._shards)]
        return Rows(np.concatenate(parts), *(vector[index] for vector in self.rows[1:]))

    def chunks(self) -> Iterator[Rows]:
        size = segment_rows(self.rows.X.shape[1])
        for first in range(0, self.n_rows, size):
            yield self.take(np.arange(first, min(first + size, self.n_rows)))


def _row_shards(X: jax.Array) -> list[jax.Array]:
    if not X.is_fully_addressable:
        raise ValueError(
            "X is spread over several processes. Pass each process its own rows, with "
            "across_hosts=True."
        )
    if X.sharding.shard_shape(X.shape)[1] != X.shape[1]:
        raise ValueError(
            "X is split by columns. Shard it by rows alone, as PartitionSpec(axis, None)."
        )
    by_start = {shard.index[0].start or 0: shard.data for shard in X.addressable_shards}
    return [by_start[start] for start in sorted(by_start)]


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _total(
    rows: Rows, objective: Objective, point: Array, order: Order, size: int, mesh: Mesh
) -> Evaluation:
    def local(rows: Rows, objective: Objective, point: Array) -> Evaluation:
        n = len(rows.y)

        def block(first: Array) -> Rows:
            # The last block steps back to stay inside X, and gives the overlap no weight.
            start = jnp.minimum(first, n - size)
            X, y, weight, offset = (lax.dynamic_slice_in_dim(a, start, size) for a in rows)
            return Rows(X, y, jnp.where(start + jnp.arange(size) < first, 0, weight), offset)

        flat, unflatten = ravel_pytree(sum_of_blocks(block, n, size, objective, point, order))
        return unflatten(lax.psum(flat, "rows"))

    specs = BY_ROWS, EVERYWHERE, EVERYWHERE
    mapped = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=EVERYWHERE, check_vma=False)
    return mapped(rows, objective, point)


@functools.partial(jax.jit, static_argnums=3)
def _distances(X: Array, centre: Array, scale: Array, size: int) -> Array:
    def fill(index: Array, result: Array) -> Array:
        # Both the read and the write step back at the end, by the same amount.
        block = (lax.dynamic_slice_in_dim(X, index * size, size) - centre) * scale
        return lax.dynamic_update_slice_in_dim(result, jnp.sum(block**2, axis=1), index * size, 0)

    return lax.fori_loop(0, -(-len(X) // size), fill, jnp.zeros(len(X)))


def _rows_of(X: jax.Array, index: np.ndarray) -> np.ndarray:
    padded = np.resize(index, 1 << len(index).bit_length())  # Few sizes, so few compilations.
    return np.asarray(jnp.take(X, padded, axis=0))[: len(index)]
