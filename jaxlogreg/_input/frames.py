"""Data frames: which columns are numbers, which are categories, and how they become a matrix."""

import re
import unicodedata
from collections import Counter
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxlogreg._status import listed

MOST_LEVELS = 1000
NUMERAL = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
AMOUNT = re.compile(r"[-+]?[$€£¥] ?[-+]?[\d., ]+|[-+]?[\d., ]+ ?[%$€£¥]")
MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = re.compile(
    rf"\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}([T ].*)?|(\d\d?[- ])?{MONTH}[- ](\d\d?,? )?\d{{2,4}}",
    re.IGNORECASE,
)


class Term(NamedTuple):
    """One column of a frame.

    Attributes:
        levels: None for a numeric column. Each level but the reference gets an indicator.
    """

    name: str
    levels: tuple[str, ...] | None = None
    reference: str | None = None

    @property
    def indicators(self) -> list[str]:
        return [level for level in self.levels or () if level != self.reference]

    @property
    def names(self) -> list[str]:
        return (
            [self.name] if self.levels is None else [f"{self.name}[{v}]" for v in self.indicators]
        )


class Frame:
    """A pandas, polars or other frame, seen through narwhals."""

    def __init__(self, native: Any) -> None:
        given = getattr(native, "column_names", None) or list(native.columns)
        self.names = [
            f"x{name}" if isinstance(name, int | np.integer) else str(name) for name in given
        ]
        _require_distinct(self.names)
        self._frame = nw.from_native(native, eager_only=True)
        self._columns = dict(zip(self.names, self._frame.columns, strict=True))

    def __len__(self) -> int:
        return len(self._frame)

    def series(self, name: str) -> Any:
        if name not in self._columns:
            raise ValueError(f"X has no column {name!r}. It has {listed(self.names)}.")
        return self._frame.get_column(self._columns[name])

    def pop(self, name: str) -> np.ndarray:
        """Return a column that is not a feature, and set it aside."""
        series = self.series(name)
        self.names = [other for other in self.names if other != name]
        return series.to_numpy()

    def is_missing(self, names: list[str]) -> np.ndarray:
        missing = np.zeros(len(self), bool)
        for name in names:
            missing |= _is_missing(self.series(name))
        return missing

    def terms(self, kept: np.ndarray, fit_intercept: bool) -> tuple[Term, ...]:
        """Return how to code each column, judging by the rows `kept`."""
        terms = [_term(name, self.series(name), kept) for name in self.names]
        first = next((j for j, term in enumerate(terms) if term.levels), None)
        if not fit_intercept and first is not None:  # Its levels then stand in for the intercept.
            terms[first] = terms[first]._replace(reference=None)
        _require_distinct([name for term in terms for name in term.names])
        return tuple(terms)

    def matrix(self, terms: tuple[Term, ...], kept: np.ndarray) -> np.ndarray:
        """Return the coded columns. In the rows not `kept`, indicators are 0."""
        columns = [self.series(term.name) for term in terms]
        if terms and all(
            t.levels is None and s.dtype.is_float() for t, s in zip(terms, columns, strict=True)
        ):
            wanted = [column.name for column in columns]
            X = (
                self._frame
                if wanted == self._frame.columns
                else self._frame[:, [self._frame.columns.index(w) for w in wanted]]
            ).to_numpy()
            if X.dtype.kind == "f":  # For pandas this is no copy.
                return X
        X, j = np.empty((len(self), sum(len(term.names) for term in terms)), order="F"), 0
        for term, column in zip(terms, columns, strict=True):
            X[:, j : j + len(term.names)] = _coded(term, column, kept)
            j += len(term.names)
        return X


def is_frame(X: Any) -> bool:
    return not isinstance(X, np.ndarray) and nw.dependencies.is_into_dataframe(X)


def is_blank(value: Any) -> bool:
    """Return whether a value is None, NaN, or one of pandas' markers for a missing one."""
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def require_one_spelling(name: str, levels: list[str]) -> None:
    seen: dict[str, str] = {}
    for level in levels:
        if (
            other := seen.setdefault(unicodedata.normalize("NFKC", level).strip().casefold(), level)
        ) != level:
            raise ValueError(
                f"Column {name!r} has the levels {other!r} and {level!r}, which differ only in "
                "case or spaces. Spell them alike."
            )


def _is_missing(series: Any) -> np.ndarray:
    missing = series.is_null().to_numpy().astype(bool)
    return (
        missing | np.isnan(series.to_numpy().astype(float))
        if series.dtype.is_float() and not missing.all()
        else missing
    )


def _texts(name: str, series: Any, kept: np.ndarray) -> np.ndarray:
    if len(rows := np.flatnonzero(_is_missing(series) & kept)):
        raise ValueError(
            f"X has a missing value in row {rows[0]}, column {name!r}, and {len(rows)} in all "
            "there. Drop or impute those rows."
        )
    values = np.array(series.to_list(), object)[kept]
    return np.array([_spelt(value) for value in values], object)


def _spelt(value: Any) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _meaning(level: str) -> Any:
    """Return what is left of a level when files and libraries spell it in their own ways."""
    try:
        return float(level)
    except ValueError:
        return level.title() if level.title() in ("True", "False") else level


def _is_number(value: Any) -> bool:
    return is_blank(value) or (isinstance(value, Real | Decimal) and not isinstance(value, bool))


def _term(name: str, series: Any, kept: np.ndarray) -> Term:
    dtype = series.dtype
    if dtype.is_numeric():
        return Term(name)
    if dtype.is_temporal():
        raise _date_error(name)
    if dtype.is_nested():
        raise ValueError(
            f"Column {name!r} has the type {dtype}. Spread it into columns of its own."
        )
    declared = dtype == nw.Categorical or dtype == nw.Enum
    if dtype in (nw.Object, nw.Unknown) and all(map(_is_number, series.to_list())):
        return Term(name)
    texts = _texts(name, series, kept)
    counts = Counter(texts)
    if not declared:
        _refuse_disguises(name, counts, texts, np.flatnonzero(kept))
        require_one_spelling(name, sorted(counts))
    if (
        len(counts) > MOST_LEVELS
        or len(counts) > max(len(texts) / 2, 20)
        or len(counts) == len(texts) > 3
    ):
        raise ValueError(
            f"Column {name!r} has {len(counts):,} levels in {len(texts):,} rows, so it looks like "
            "an identifier. Leave it out, merge its levels, or code it yourself as a sparse matrix."
        )
    levels = sorted(counts)
    # Polars' plain categoricals have no order of their own.
    if dtype == nw.Enum or (declared and not series.implementation.is_polars()):
        levels = [
            _spelt(level)
            for level in series.cat.get_categories().to_list()
            if _spelt(level) in counts
        ]
        levels = levels if len(levels) == len(counts) else sorted(counts)
    return Term(name, tuple(levels), levels[0] if levels else None)


def _refuse_disguises(name: str, counts: Counter[str], texts: np.ndarray, rows: np.ndarray) -> None:
    """Raise if text is really dates or numbers, which would turn into a heap of indicators."""

    def mostly(pattern: re.Pattern[str]) -> bool:
        matching = [count for text, count in counts.items() if pattern.fullmatch(text.strip())]
        return 2 * sum(matching) > len(texts) or len(matching) > max(len(counts) / 2, 10)

    if mostly(DATE):
        raise _date_error(name)
    remedy = "If it really holds categories, declare it categorical."
    if mostly(AMOUNT):
        raise ValueError(
            f"Column {name!r} holds numbers with units, such as {texts[0]!r}. Remove the units. "
            f"{remedy}"
        )
    if mostly(NUMERAL):
        for row, text in zip(rows, texts, strict=True):
            if not NUMERAL.fullmatch(text.strip()):
                raise ValueError(
                    f"Column {name!r} holds numbers, but has {text!r} in row {row}. Correct that "
                    f"value, or leave it empty. {remedy}"
                )
        if len(counts) > 20 or not all(text.strip().isdigit() for text in counts):
            raise ValueError(
                f"Column {name!r} holds numbers stored as text. Convert it to numbers. {remedy}"
            )


def _date_error(name: str) -> ValueError:
    return ValueError(
        f"Column {name!r} holds dates or times. Leave it out, or turn it into a number, such as "
        "days since the start, or into a category, such as the month."
    )


def _coded(term: Term, series: Any, kept: np.ndarray) -> np.ndarray:
    if term.levels is None:
        if series.dtype.is_numeric() or series.dtype == nw.Boolean:
            return series.cast(nw.Float64).to_numpy()[:, None]
        values = series.to_list()
        for row, value in enumerate(values):
            if not (_is_number(value) or NUMERAL.fullmatch(str(value))):
                raise ValueError(
                    f"Column {term.name!r} must hold numbers, but has {value!r} in row {row}. "
                    "Correct it."
                )
        return np.array([np.nan if is_blank(value) else float(value) for value in values])[:, None]
    texts, position = _texts(term.name, series, kept), {v: k for k, v in enumerate(term.levels)}
    codes = np.full(len(kept), -1)
    by_meaning = {_meaning(level): k for level, k in position.items()}
    known = {text: position.get(text, by_meaning.get(_meaning(text), -2)) for text in set(texts)}
    codes[kept] = [known[text] for text in texts]
    if len(unseen := np.flatnonzero(codes[kept] == -2)):
        raise ValueError(
            f"Column {term.name!r} has the level {texts[unseen[0]]!r} in row "
            f"{np.flatnonzero(kept)[unseen[0]]}, which the model has not seen. It knows "
            f"{listed(term.levels)}. Recode or drop such rows."
        )
    return codes[:, None] == [position[level] for level in term.indicators]


def _require_distinct(names: list[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"X has several columns named {listed(repeated)}. Rename or drop them.")
