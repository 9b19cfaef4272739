"""Products of a table with a few vectors, one for each logit.

BLAS first packs a large matrix, which takes longer than multiplying it by a few vectors. It has
kernels that do not for small ones, so NumPy is given the rows as a stack of those.
"""

import numpy as np

from jaxlogreg._arrays import Array, matmul

MOST_ENTRIES, MOST_WORK = 2**17, 900_000  # Of a small matrix: entries, and those times the logits.
LEAST_ROWS = 64


def times(X: Array, coef: Array) -> Array:
    """Return X @ coef. NumPy is slow along a short axis, so there the longer is contiguous."""
    if not _are_on_host(X, coef) or len(X) < coef.shape[1]:
        return matmul(X, coef)
    if X.shape[1] < 4 * coef.shape[1] or not X.flags.c_contiguous:
        return (coef.T @ X.T).T
    stack, rest = _stacked(X, coef.shape[1])
    head, product = len(X) - len(rest), np.empty((len(X), coef.shape[1]), X.dtype, "F")
    coef = np.ascontiguousarray(coef)
    product[:head], product[head:] = (stack @ coef).reshape(head, coef.shape[1]), rest @ coef
    return product


def transposed(X: Array, values: Array) -> Array:
    """Return values' X."""
    if not _are_on_host(X, values) or not X.flags.c_contiguous:
        return matmul(values.T, X)
    stack, rest = _stacked(X, values.shape[1])
    if not (head := len(X) - len(rest)):
        return values.T @ X
    parts = values[:head].reshape(len(stack), -1, values.shape[1]).swapaxes(1, 2) @ stack
    return parts.sum(axis=0) + values[head:].T @ rest


def _are_on_host(X: Array, vectors: Array) -> bool:
    return isinstance(X, np.ndarray) and isinstance(vectors, np.ndarray) and vectors.ndim == 2


def _stacked(X: np.ndarray, n_logits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a stack of small matrices, which may be empty, and the rows left over."""
    n, d = X.shape
    size = min(MOST_ENTRIES, MOST_WORK // n_logits) // max(d, 1)
    count = n // size if size >= LEAST_ROWS else 0
    return X[: count * size].reshape(count, size, d), X[count * size :]
