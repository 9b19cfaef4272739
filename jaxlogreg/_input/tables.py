"""The caller's table, frame or not, as arrays of matching shapes."""

import functools
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxlogreg._arrays import Array
from jaxlogreg._input import inputs
from jaxlogreg._input.frames import Frame, Term, is_blank, is_frame, require_one_spelling
from jaxlogreg._objective.evaluation import Rows


class Columns(NamedTuple):
    """What all parts of the data must agree on.

    Attributes:
        terms: How a frame's columns were coded; None if X was not a frame.
    """

    width: int
    terms: tuple[Term, ...] | None
    has_offset: bool

    @property
    def names(self) -> tuple[str, ...]:
        if self.terms is None:
            return _unnamed(self.width)
        return tuple(name for term in self.terms for name in term.names)


class Arrays(NamedTuple):
    """The caller's data.

    Attributes:
        n_dropped: None unless rows with missing values were to be dropped. They are kept, with a
            weight of 0, so that every row keeps its number.
    """

    rows: Rows
    columns: Columns
    n_dropped: int | None = None
    cluster: Array = None


def arrays(
    X: Any,
    y: Any,
    sample_weight: Any,
    offset: Any,
    *,
    cluster: Any = None,
    missing: str = "error",
    fit_intercept: bool = True,
    terms: tuple[Term, ...] | None = None,
) -> Arrays:
    """Return the data with their shapes checked. With a frame, a vector may be a column's name."""
    if missing not in ("error", "drop"):
        raise ValueError(f"missing is {missing!r}. Pass 'error' or 'drop'.")
    if y is None:
        raise ValueError("y is missing. Pass one outcome for each row of X.")
    vectors = {"y": y, "sample_weight": sample_weight, "offset": offset, "cluster": cluster}
    frame = Frame(X) if is_frame(X) else None
    if frame is None:
        X = inputs.matrix(X)
    n = X.shape[0] if frame is None else len(frame)
    for name, vector in vectors.items():
        if frame is not None and isinstance(vector, str):
            vector = frame.pop(vector)
        _require_same_order(name, vector, X)
        vectors[name] = None if vector is None else inputs.per_row(name, vector, n)

    kept = np.ones(n, bool)
    if missing == "drop":
        features = (
            [] if frame is None else frame.names if terms is None else [t.name for t in terms]
        )
        kept = ~(_rows_with_nan(X) if frame is None else frame.is_missing(features))
        for name in ("y", "sample_weight", "offset"):
            kept &= True if vectors[name] is None else ~blanks(vectors[name])
        if not kept.any():
            raise ValueError("Every row has a missing value. Leave out the columns that are empty.")
    if frame is not None:
        terms = frame.terms(kept, fit_intercept) if terms is None else terms
        X = frame.matrix(terms, kept)
        if vectors["y"].dtype.kind in "OU":
            texts = {label for label in vectors["y"][kept].tolist() if isinstance(label, str)}
            require_one_spelling(
                y if isinstance(y, str) else getattr(y, "name", None) or "y", sorted(texts)
            )
    if not kept.all():
        stand_in = np.where(kept, np.arange(n), np.argmax(kept))
        X, vectors = X[stand_in], {k: v if v is None else v[stand_in] for k, v in vectors.items()}

    weight = inputs.numbers_per_row("sample_weight", vectors["sample_weight"], n, 1.0)
    offsets = inputs.numbers_per_row("offset", vectors["offset"], n, 0.0)
    rows = Rows(X, vectors["y"], weight if kept.all() else np.where(kept, weight, 0), offsets)
    columns = Columns(X.shape[1], None if frame is None else terms, offset is not None)
    n_dropped = int(n - kept.sum()) if missing == "drop" else None
    return Arrays(rows, columns, n_dropped, vectors["cluster"])


def matrix_like(X: Any, columns: Columns) -> Array:
    """Return new rows coded as a model's were. A frame's columns are matched by name."""
    if is_frame(X):
        frame = Frame(X)
        X = frame.matrix(columns.terms or tuple(map(Term, frame.names)), np.ones(len(frame), bool))
    X = inputs.matrix(X)
    require_width(X, columns)
    return X


def require_width(X: Array, columns: Columns) -> None:
    if X.shape[1] != columns.width:
        raise ValueError(
            f"X has {X.shape[1]} columns, but the model was fitted on {columns.width}. "
            "Pass the same columns, in the same order."
        )


def blanks(vector: np.ndarray) -> np.ndarray:
    return (
        np.array([is_blank(v) for v in vector], bool)
        if vector.dtype == object
        else vector != vector
    )


def _rows_with_nan(X: Array) -> np.ndarray:
    return np.isnan(abs(X).sum(axis=1)) if sparse.issparse(X) else np.isnan(X).any(axis=1)


def _require_same_order(name: str, vector: Any, X: Any) -> None:
    """Rows are paired by position, which pandas users may not expect."""
    ours: Any = getattr(X, "index", None)
    theirs: Any = getattr(vector, "index", None)
    differ = hasattr(ours, "equals") and hasattr(theirs, "equals") and not ours.equals(theirs)
    if differ and ours.is_unique and len(ours) == len(theirs) and ours.isin(theirs).all():
        raise ValueError(
            f"X and {name} have the same index in different orders. Align them, or pass "
            f"{name}.to_numpy() to pair the rows by position."
        )


@functools.lru_cache(maxsize=4)
def _unnamed(width: int) -> tuple[str, ...]:
    return tuple(f"x{j}" for j in range(width))
