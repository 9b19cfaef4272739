"""A checksum of rows that ignores their order, and how they are cut into batches."""

import numpy as np

from jaxlogreg._objective.evaluation import Rows


def fingerprint(rows: Rows) -> int:
    """Return the sum of the rows' hashes. The parts of a table add up to it, modulo 2^64."""
    X = rows.X if rows.X.dtype in (np.float32, np.float64) else rows.X.astype(np.float64)
    odd = np.random.default_rng(0).integers(2**62, size=X.shape[1], dtype=np.uint64) * 2 + 1
    hashes = np.einsum("ij,j->i", X.view(f"u{X.itemsize}"), odd.astype(f"u{X.itemsize}")).astype(
        np.uint64
    )
    for vector in (*rows[1:], np.zeros(1)):
        hashes ^= hashes >> 29
        hashes = hashes * np.uint64(0xBF58476D1CE4E5B9) + vector.astype(np.float64).view(np.uint64)
    return int(hashes.sum())
