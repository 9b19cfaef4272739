"""The penalties along a path: the caller's own, or a grid fitted to the data."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from jaxlogreg._input import inputs
from jaxlogreg._objective.evaluation import Rows


def resolve(
    l1: Any, l2: Any, rows: Rows, null_residuals: Callable[[], np.ndarray]
) -> list[np.ndarray]:
    """Return l1 and l2 as arrays of equal length. A NaN in X is left for the fit to report."""
    if l1 is None:
        l1 = "auto" if np.ndim(l2) == 0 and not isinstance(l2, str) else 0.0
    with np.errstate(invalid="ignore", over="ignore"):
        if isinstance(l1, str) and l1 == "auto":
            # The least l1 that keeps every coefficient at 0 is the loss's steepest slope there.
            steepest = np.abs(null_residuals().T @ rows.X).max(initial=0)
            l1 = _usable(steepest) * (1 + 1e-9) * np.geomspace(1, 0.01, 100)
        if isinstance(l2, str) and l2 == "auto":
            l2 = _usable(rows.weight.sum() * _mean_variance(rows)) * np.geomspace(10, 1e-6, 100)
    l1, l2 = (
        np.atleast_1d(inputs.as_numbers(name, np.asarray(grid))).astype(float)
        for name, grid in (("l1", l1), ("l2", l2))
    )
    length = max(len(l1), len(l2), 1)
    if not {len(l1), len(l2)} <= {1, length}:
        raise ValueError(f"l1 has {len(l1)} values and l2 {len(l2)}. Pass one, or as many of each.")
    return [np.repeat(grid, length // len(grid), axis=0) for grid in (l1, l2)]


def _usable(scale: Any) -> float:
    return float(scale) if 0 < scale < np.inf else 1.0


def _mean_variance(rows: Rows) -> float:
    counted = np.flatnonzero(rows.weight)
    X = rows.X[counted[:: len(counted) // 2000 + 1]].astype(float)
    if not sparse.issparse(X):
        return X.var(axis=0).mean()
    (n, d), mean = X.shape, X.mean(axis=0)
    zeros = n - np.bincount(X.indices, minlength=d)
    return (np.sum((X.data - mean[X.indices]) ** 2) + zeros @ mean**2) / (n * d)
