"""The caller's stream of batches, checked, counted and turned into a source."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from jaxlogreg._data.finite import require_finite
from jaxlogreg._data.sample import PILOT, Reservoir
from jaxlogreg._data.stream import Streamed
from jaxlogreg._input import inputs, labels, tables
from jaxlogreg._objective.evaluation import Rows

T = TypeVar("T")


@dataclass(frozen=True)
class Stream:
    """Data too large for memory, to pass to `fit` in place of X and y.

    Attributes:
        make_batches: Returns a fresh iterator of (X, y), (X, y, sample_weight) or
            (X, y, sample_weight, offset) each time it is called. Every pass must give the same
            rows, but in any order and in batches of any sizes. A buffer may be refilled.
    """

    make_batches: Callable[[], Iterable[Sequence[Any]]]

    def __post_init__(self) -> None:
        if not callable(self.make_batches):
            raise ValueError(
                f"Stream was given a {type(self.make_batches).__name__}, but a fit reads the data "
                "several times. Pass a function that returns a fresh iterator of batches."
            )


def of_arrays(X: np.ndarray, *vectors: Any) -> Stream:
    """Return a stream over arrays on disk: X, then y, the weights and the offset, or None."""
    named = zip(("y", "sample_weight", "offset"), vectors, strict=True)
    parts = [X, *(None if v is None else inputs.per_row(name, v, len(X)) for name, v in named)]
    size = 2**21 // (X[:1].size + 1) + 1
    return Stream(
        lambda: (
            [a if a is None else a[i : i + size] for a in parts] for i in range(0, len(X), size)
        )
    )


class Census:
    """What the first reading of a stream finds. It checks every value.

    Attributes:
        labels: A few rows of y and their weights, which stand for all the others.
    """

    def __init__(self, stream: Stream, has_classes: bool) -> None:
        self._stream, self._has_classes, self._reservoir = stream, has_classes, Reservoir(PILOT)
        self.columns: Any = None
        self.n_rows = 0
        self.dtype: np.dtype[Any] = np.dtype(np.float32)
        self.labels: list[labels.Summary] = []
        for _ in self._each(self._count):
            self.labels = [labels.merged(self.labels, has_classes)]

    def source(self, encode: Callable[[np.ndarray], np.ndarray], n_columns: int) -> Streamed:
        def read() -> Iterator[Rows]:
            return self._each(lambda rows: rows._replace(y=encode(rows.y)))

        nothing = Rows(np.zeros((0, n_columns)), *np.zeros((3, 0)))
        pilot = self._reservoir.sample().rows if self.n_rows else nothing
        return Streamed(read, pilot, self.n_rows, self.dtype)

    def _count(self, rows: Rows) -> None:
        require_finite("X", rows.X, self.columns.names)
        inputs.require_vectors(rows)
        self.labels.append(labels.summarise(rows.y, rows.weight, self._has_classes))
        self._reservoir.add((rows.weight > 0) * 1.0, rows._replace(y=rows.weight).take)
        self.n_rows += len(rows.y)
        self.dtype = self.dtype if rows.X.dtype == np.float32 else np.dtype(np.float64)

    def _each(self, function: Callable[[Rows], T]) -> Iterator[T]:
        before = 0
        for number, batch in enumerate(self._stream.make_batches()):
            try:
                if (rows := self._rows(batch)) is not None:
                    yield function(rows)
                    before += len(rows.y)
            except ValueError as error:
                # Rows are counted from the start of the stream, not of the batch.
                text = re.sub(r"(?<=in row )\d+", lambda row: str(before + int(row[0])), str(error))  # noqa: B023
                raise ValueError(f"In batch {number}: {text}") from None

    def _rows(self, batch: Any) -> Rows | None:
        if not isinstance(batch, tuple | list) or not 2 <= len(batch) <= 4:
            raise ValueError("A batch must be a tuple of X and y, then any weights and offset.")
        X, y, *more = batch
        weight, offset = (*more, None, None)[:2]
        if sparse.issparse(X):
            raise ValueError("It is sparse. Stack the batches, and pass one sparse matrix to fit.")
        if len(X) == 0 == len(y):
            return None
        rows, columns, *_ = tables.arrays(X, y, weight, offset)
        self.columns = self.columns or columns
        if columns != self.columns:
            raise ValueError(
                f"It differs from the first batch, which had {self.columns.width} columns and "
                f"{'an' if self.columns.has_offset else 'no'} offset. Give every batch the same "
                "columns, in the same order and with the same levels."
            )
        return rows._replace(X=np.asarray(rows.X))
