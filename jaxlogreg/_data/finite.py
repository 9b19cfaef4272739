"""Find NaN and infinity, and say where they are."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy import sparse


def require_finite(name: str, values: Any, names: Sequence[str] | None = None) -> None:
    """Raise an error that counts the bad values, and locates the first. `values` may be CSR."""
    if not sparse.issparse(values):
        require_finite_rows(name, [np.asarray(values)], names)
    elif len(bad := np.flatnonzero(~np.isfinite(values.data))):
        row = np.searchsorted(values.indptr, bad[0], side="right") - 1
        raise not_finite(name, len(bad), place((row, values.indices[bad[0]]), names))


def require_finite_rows(
    name: str, blocks: Iterable[np.ndarray], names: Sequence[str] | None
) -> None:
    """Raise an error that counts the bad values in consecutive blocks, and locates the first."""
    count, rows_before, first = 0, 0, None
    for block in blocks:
        finite = np.isfinite(block)
        count += finite.size - np.count_nonzero(finite)
        if count and first is None:
            row, *column = np.unravel_index(np.argmin(finite), finite.shape)
            first = rows_before + row, *column
        rows_before += len(block)
    if first is not None:
        raise not_finite(name, count, place(first, names))


def not_finite(name: str, count: int, where: str) -> ValueError:
    found = "1 value that is" if count == 1 else f"{count} values that are"
    return ValueError(
        f"{name} has {found} NaN or infinite; the first is in {where}. Drop or impute those rows."
    )


def place(index: Sequence[Any], names: Sequence[str] | None) -> str:
    if len(index) < 2:
        return f"row {index[0] if index else 0}"
    return f"row {index[0]}, column {names[index[1]] if names else f'x{index[1]}'!r}"
