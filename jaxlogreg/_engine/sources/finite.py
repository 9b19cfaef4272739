"""Find NaN and infinity, and say where they are."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy import sparse

from jaxlogreg._common.arrays import Array
from jaxlogreg.errors import DROP, IMPUTE, SHELL_DROP, DataError, Fault


def require_finite(name: str, values: Array, names: Sequence[str] | None = None) -> None:
    """Raise an error that counts the bad values, and locates the first. `values` may be CSR."""
    if name != "X" and np.ndim(values) == 2:
        names = [str(k) for k in range(values.shape[1])]
    if not isinstance(values, sparse.csr_array):
        require_finite_rows(name, [np.atleast_1d(values)], names)
    elif len(bad := np.flatnonzero(~np.isfinite(values.data))):
        row = np.searchsorted(values.indptr, bad[0], side="right") - 1
        where = place((row, values.indices[bad[0]]), names)
        raise DataError(not_finite(name, len(bad), values.data[bad[0]], *where))


def require_finite_rows(name: str, blocks: Iterable[Array], names: Sequence[str] | None) -> None:
    """Raise an error that counts the bad values in consecutive blocks, and locates the first."""
    count, rows_before, first = 0, 0, None
    for block in blocks:
        finite = np.isfinite(block)
        count += finite.size - int(np.count_nonzero(finite))
        if count and first is None:
            index = np.unravel_index(np.argmin(finite), finite.shape)
            row, column = place(index, names)
            first = float(block[index]), rows_before + row, column
        rows_before += len(block)
    if first is not None:
        raise DataError(not_finite(name, count, *first))


def not_finite(name: str, count: int, first: float, row: int, column: str | None) -> Fault:
    """Return the fault of so many values that are not finite, given the first and its place."""
    found = "1 value that is" if count == 1 else f"{count} values that are"
    problem = f"has {found} NaN or infinite; the first is"
    if np.isnan(first):
        return Fault(f"{problem} a missing value", DROP, name, row, column, SHELL_DROP)
    return Fault(problem, IMPUTE, name, row, column)


def place(index: Sequence[int | np.integer], names: Sequence[str] | None) -> tuple[int, str | None]:
    """Return the row of an entry, and the name of its column if it is in a matrix."""
    if len(index) < 2:
        return int(index[0]) if index else 0, None
    return int(index[0]), names[int(index[1])] if names else f"x{index[1]}"
