"""A compiled loop over blocks of rows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxlogreg._common.arrays import Array, Scalar
from jaxlogreg._engine.objective.query import Answer, Query

# XLA copies a block before it multiplies. This much stays in the L2 cache for both products.
CPU_BLOCK_BYTES = 240_000
LEAST_ROWS_OF_A_PRODUCT = 1024  # Hessians and several logits are bound by arithmetic instead.


def block_rows(query: Query, n_bytes: int) -> int:
    """Return a power of two. Other sizes, and larger ones, can take twice as long."""
    rows = query.block_rows(n_bytes)
    if query.is_quadratic or query.n_logits > 1:
        rows = max(rows, min(LEAST_ROWS_OF_A_PRODUCT, query.block_rows(100 * n_bytes)))
    return 1 << (rows.bit_length() - 1)


def merged_blocks(query: Query[Answer], answer: Callable[[Array], Answer], count: Scalar) -> Answer:
    """Return the query's answer for `count` blocks, given that for each by its index."""
    once = jax.jit(answer)  # So that it is traced only once.
    index = jnp.zeros((), jnp.result_type(count))
    zero = jax.tree.map(jnp.zeros_like, once.eval_shape(index))
    return lax.fori_loop(index, count, lambda i, total: query.merge(total, once(i)), zero)
