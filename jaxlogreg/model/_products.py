"""X times coefficients in float64, with only a block of X widened at a time."""

import jax
import numpy as np
from scipy import sparse

from jaxlogreg._common.arrays import Array, matmul
from jaxlogreg._common.programs import compiled

BLOCK_ENTRIES = 2**23  # 64 MB once widened: small beside a card, and few waits for it.


def times(X: Array, coef: np.ndarray) -> np.ndarray:
    """Return X @ coef on the host. Each shard of X is multiplied where it is."""
    is_spread = isinstance(X, jax.Array) and not X.is_fully_addressable
    if sparse.issparse(X) or X.dtype == np.float64 or is_spread:
        return np.asarray(X @ coef)
    if isinstance(X, np.ndarray):
        return _in_blocks(X, coef)
    product = np.zeros((len(X), *coef.shape[1:]))
    for shard in X.addressable_shards:
        if shard.replica_id == 0:
            rows, columns = shard.index
            product[rows] += _in_blocks(shard.data, coef[columns])
    return product


def _in_blocks(X: Array, coef: np.ndarray) -> np.ndarray:
    size, product = BLOCK_ENTRIES // (X.shape[1] + 1) + 1, np.empty((len(X), *coef.shape[1:]))
    multiply = np.matmul if isinstance(X, np.ndarray) else _on_device
    for first in range(0, len(X), size):
        product[first : first + size] = multiply(X[first : first + size], coef)
    return product


@compiled
def _on_device(block: Array, coef: Array) -> Array:
    return matmul(block.astype(coef.dtype), coef)
