"""A checksum of rows that ignores their order, and how they are cut into batches.

It is a sum of hashes, one a row. Both an entry's part in its row and a row's part in the sum are
non-linear, since in a linear sum two changes of sign cancel, as does a swap between two rows.
"""

import functools
import zlib

import numpy as np

from jaxlogreg._common.arrays import Array
from jaxlogreg._common.threads import in_threads, share_count, shares
from jaxlogreg._engine.objective.rows import Rows

BLOCK = 2**16  # Entries hashed at a time: 512 kB, so that the temporaries stay in the L2 cache.
HASH_WORK = 4  # Hashing an entry takes about as long as reading so many.


def fingerprint(rows: Rows) -> int:
    """Return the sum of the rows' hashes. The parts of a table add up to it, modulo 2^64."""
    X, *others = rows
    vectors = [column for values in others for column in np.atleast_2d(values.T)]
    n, d = X.shape
    keys, hashes = _keys(d + len(vectors)), np.zeros(n, np.uint64)
    step = BLOCK // (d + 1) + 1

    def fill(firsts: range) -> None:
        for first in firsts:
            block = slice(first, first + step)
            hashes[block] = np.einsum("ij,j->i", _folded(X[block]), keys[:d])

    in_threads(fill, shares(range(0, n, step), share_count(HASH_WORK * n * d)))
    for vector, key in zip(vectors, keys[d:], strict=True):
        hashes += _folded(vector) * key
    return int(_mixed(hashes).sum())


@functools.lru_cache(maxsize=4)
def _keys(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64) | 1


def label_numbers(y: Array) -> np.ndarray:
    """Return labels as numbers that stand for them, before the classes are known."""
    if y.dtype.kind in "biuf":
        return np.asarray(y, np.float64)
    texts, which = np.unique(y.astype(str), return_inverse=True)
    return np.array([zlib.crc32(text.encode(errors="replace")) for text in texts], float)[which]


def _folded(values: Array) -> np.ndarray:
    """Return each number's bits, the upper half folded into the lower for a product to spread."""
    bits = np.asarray(values, np.float64).view(np.uint64)
    folded = bits >> 32
    folded ^= bits
    return folded


def _mixed(bits: np.ndarray) -> np.ndarray:
    """Return SplitMix64's finaliser, in which every bit of the input can change every other."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
