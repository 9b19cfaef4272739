"""Z' diag(c) Z, arranged so that `vmap` over c alone never copies Z."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from jaxlogreg._arrays import Array, has_tracer, matmul

BLOCK_ENTRIES = 2**21  # The rows' outer products are made this many entries at a time.


def gram(Z: Array, c: Array) -> Array:
    if has_tracer(Z, c):
        return _gram(Z, c)
    # NumPy halves the work of a product of a matrix with its own transpose.
    if c.min(initial=0) < 0:
        return gram(Z, c.clip(min=0)) - gram(Z[c < 0], -c[c < 0])
    rooted = Z * np.sqrt(c)[:, None]
    return rooted.T @ rooted


@custom_vmap
def _gram(Z: Array, c: Array) -> Array:
    return matmul(Z.T * c, Z)


@_gram.def_vmap
def _(lanes: int, batched: list[bool], Z: Array, c: Array) -> tuple[Array, bool]:
    if batched[0]:
        return matmul(Z.mT * (c[:, None] if batched[1] else c[None, None]), Z), True
    return _grams(Z, c), True


@custom_vmap
def _grams(Z: Array, c: Array) -> Array:
    """Return every lane's Gram matrix, as one product of c with the rows' outer products."""
    (n, p), lanes = Z.shape, len(c)
    if lanes < p // 4:
        return jax.lax.map(lambda lane: _gram(Z, lane), c)
    left, right = np.triu_indices(p)
    size = min(max(BLOCK_ENTRIES // len(left), 16), n)

    def part(first: Array, count: int) -> Array:
        rows = jax.lax.dynamic_slice_in_dim(Z, first, count)
        return matmul(
            jax.lax.dynamic_slice_in_dim(c, first, count, 1), rows[:, left] * rows[:, right]
        )

    head = n % size or size
    upper = jax.lax.fori_loop(
        0, (n - head) // size, lambda i, total: total + part(head + i * size, size), part(0, head)
    )
    place = np.zeros((p, p), int)
    place[left, right] = place[right, left] = range(len(left))
    return upper[:, place]


@_grams.def_vmap
def _(lanes: int, batched: list[bool], Z: Array, c: Array) -> tuple[Array, bool]:
    if batched[0]:
        c = c if batched[1] else jnp.broadcast_to(c, (lanes, *c.shape))
        return jax.lax.map(lambda pair: _grams(*pair), (Z, c)), True
    grams = _grams(Z, c.reshape(-1, len(Z)))
    return grams.reshape(lanes, -1, *grams.shape[1:]), True
