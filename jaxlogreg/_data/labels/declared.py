"""Outcomes whose classes are declared in an order, as in a pandas categorical or a polars enum.

The order travels in the metadata of the labels' dtype, as the members of h5py's enums do. Any
selection of rows then keeps it.
"""

from collections.abc import Sequence

import narwhals.stable.v2 as nw
import numpy as np

from jaxlogreg._common.arrays import Array
from jaxlogreg._common.wording import listed
from jaxlogreg._data.frames.cells import MISSING, Cells, Series, unpadded
from jaxlogreg.errors import DataError, Fault

Order = tuple[str | float, ...]
"""Labels as plain Python values, first to last; empty if no order is declared."""


def as_labels(y: object) -> object:
    """Return a series as an array that carries any declared order, and anything else as it is."""
    series = _as_series(y)
    if series is None:
        return y
    if series.dtype not in (nw.String, nw.Categorical, nw.Enum):
        return series.to_numpy()
    cells = Cells.of(series)
    if not cells.is_ordered and not all(isinstance(value, str) for value in cells.values):
        return series.to_numpy()
    if all(isinstance(value, int | float) for value in cells.values):
        classes, blank = np.array(cells.values), np.array([None])
    else:  # Intervals and dates go by their text, which a saved model can hold.
        first: dict[str, str] = {}  # Labels that differ only in padding take the first spelling.
        texts = [first.setdefault(unpadded(text), text) for text in map(str, cells.values)]
        classes, blank = np.array(texts), np.array([""])
    table = np.append(classes, blank) if (cells.codes == MISSING).any() else classes
    if cells.is_ordered:
        order = tuple(dict.fromkeys(classes.tolist()))
        table = table.astype(np.dtype(table.dtype, metadata={"order": order}))
    return table[cells.codes]


def order_of(y: Array) -> Order:
    return y.dtype.metadata.get("order", ()) if y.dtype.metadata else ()


def common_order(orders: Sequence[Order], labels: Sequence[str | float]) -> Order:
    """Return the order of all the `labels`, given that of each part of y."""
    longest = max(orders, key=len)
    if not longest:
        return ()
    agree = all(list(order) == [v for v in longest if v in order] for order in orders)
    if agree and set(labels) <= set(longest):
        return tuple(longest)
    if all(list(order) == sorted(order) for order in orders):  # As astype("category") leaves them.
        return tuple(sorted(labels))
    found = " and ".join(dict.fromkeys(f"({listed(order)})" for order in orders if order))
    raise DataError(
        Fault(
            f"The parts of y hold {listed(labels)}, and declare the categories {found}",
            "Give every part the same categories, in the same order.",
        )
    )


def _as_series(y: object) -> Series | None:
    """Return y as a narwhals series, or None if it is not a column of some frame library."""
    if isinstance(y, np.ndarray):
        return None
    pandas, pyarrow = nw.dependencies.get_pandas(), nw.dependencies.get_pyarrow()
    if pandas and isinstance(y, pandas.Categorical | pandas.CategoricalIndex):
        y = pandas.Series(y)
    elif pyarrow and isinstance(y, pyarrow.Array):
        y = pyarrow.chunked_array([y])
    return nw.from_native(y, series_only=True) if nw.dependencies.is_into_series(y) else None
