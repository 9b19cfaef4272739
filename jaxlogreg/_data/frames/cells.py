"""The cells of one column, read at the speed of the library that holds them."""

import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxlogreg._common.arrays import Array

Series = nw.Series[Any]
MISSING = -1
"""The code of a missing cell. As an index, it picks the last entry of a lookup table."""


class Cells(NamedTuple):
    """A column as its distinct values, and each row's position among them.

    Attributes:
        values: Those that are not blank. If `is_ordered`, some may occur in no row. None stands
            for a level that is to have no indicator.
        is_ordered: Whether the values stand in an order that the column declares.
        has_spaces: Whether a cell holds only spaces, which makes a CSV reader take numbers as text.
    """

    values: list[object]
    codes: np.ndarray
    is_ordered: bool
    has_spaces: bool

    @classmethod
    def of(cls, series: Series) -> "Cells":
        """Return the cells of a narwhals series."""
        values, codes = _factorized(series)
        blank = np.array([is_blank(value) for value in values], bool)
        if blank.any():
            codes = np.append(np.where(blank, MISSING, np.cumsum(~blank) - 1), MISSING)[codes]
        has_spaces = any(isinstance(value, str) and value.isspace() for value in values)
        filled = [values[k] for k in np.flatnonzero(~blank)]
        return cls(filled, codes, declares_order(series), has_spaces)

    def counts(self, rows: np.ndarray) -> np.ndarray:
        """Return how often each value occurs in the rows of a mask."""
        return np.bincount(self.codes[rows & (self.codes != MISSING)], minlength=len(self.values))

    def first_row(self, marked: list[bool], rows: np.ndarray) -> int | None:
        """Return the first of the rows whose value is marked, given a mark for each value."""
        if not any(marked):
            return None
        found = np.append(marked, False)[self.codes] & rows
        return int(np.argmax(found)) if found.any() else None


def declares_order(series: Series) -> bool:
    """Return whether a series has categories in an order. Polars' plain ones have none."""
    is_categorical = series.dtype == nw.Categorical and not series.implementation.is_polars()
    return is_categorical or series.dtype == nw.Enum


def is_blank(value: object) -> bool:
    """Return whether a value is None, NaN, blank text, or one of pandas' markers."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def blanks(vector: Array) -> np.ndarray:
    """Return which entries are missing."""
    if vector.dtype == object:
        return np.array([is_blank(value) for value in vector], bool)
    if vector.dtype.kind in "UT":
        return (vector == "") | np.strings.isspace(vector)
    return np.not_equal(vector, vector)


def is_number(value: object) -> bool:
    return isinstance(value, Real | Decimal) and not isinstance(value, bool)


def as_float(value: Any) -> float | None:
    """Return the number that a value is or spells, and otherwise None."""
    try:
        return None if isinstance(value, str) and "_" in value else float(value)
    except (TypeError, ValueError):
        return None


def unpadded(text: str) -> str:
    """Return text as it is compared: without spaces around it, and with its accents composed."""
    return unicodedata.normalize("NFC", text.strip())


def numbered(labels: Array) -> np.ndarray:
    """Return each label's position among the distinct ones, in order, with padding ignored."""
    if labels.dtype.kind not in "OUT":
        return np.unique(labels, return_inverse=True)[1]
    position: dict[object, int] = {}
    codes = [position.setdefault(label, len(position)) for label in labels.tolist()]
    return np.unique(list(map(spelt, position)), return_inverse=True)[1][codes]


def spelt(value: object) -> str:
    """Return a value as the name of a level."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return unpadded(str(value))


def matches(values: Iterable[object], known: Iterable[str]) -> list[str | None]:
    """Return the known name that each value stands for, or None unless there is just one.

    Text must be spelt as the name is, apart from padding: "1.10" is not "1.1". But a number has
    lost its spelling, and each library spells true and false in its own case.
    """
    exact = set(known)
    alike: dict[str | Decimal, list[str]] = {}
    for name in exact:
        alike.setdefault(_text_key(name), []).append(name)
        if as_float(name) is not None and Decimal(name).is_finite():
            alike.setdefault(Decimal(name), []).append(name)

    def match(value: object) -> str | None:
        if not is_number(value) and str(value) in exact:
            return str(value)
        text = spelt(value)
        is_numeral = is_number(value) and as_float(text) is not None
        names = alike.get(Decimal(text) if is_numeral else _text_key(text), [])
        return names[0] if len(names) == 1 else None

    return [None if value is None else match(value) for value in values]


def _text_key(text: str) -> str:
    text = unpadded(text)
    return text.lower() if text.lower() in ("true", "false") else text


def _factorized(series: Series) -> tuple[list[object], np.ndarray]:
    native, library = series.to_native(), series.implementation
    if library.is_pandas_like():
        if native.dtype == "category":
            return native.cat.categories.tolist(), native.cat.codes.to_numpy()
        codes, distinct = native.factorize()
        return distinct.tolist(), codes
    if series.null_count() == len(series):
        return [], np.full(len(series), MISSING)
    if library.is_pyarrow():
        encoded = native.combine_chunks().dictionary_encode()
        codes = encoded.indices.cast("int64").fill_null(MISSING)
        return encoded.dictionary.to_pylist(), codes.to_numpy()
    if series.dtype == nw.Object:  # Polars cannot compare Python objects.
        position: dict[object, int] = {}
        codes = [position.setdefault(value, len(position)) for value in native]
        return list(position), np.array(codes)
    if isinstance(dtype := series.dtype, nw.Enum):
        codes = native.to_physical().cast(int).fill_null(MISSING)
        return list(dtype.categories), codes.to_numpy()
    native = native.cast(str) if series.dtype == nw.Categorical else native
    distinct = native.drop_nulls().unique()
    codes = native.replace_strict(distinct, np.arange(len(distinct)), default=MISSING)
    return distinct.to_list(), codes.to_numpy()
