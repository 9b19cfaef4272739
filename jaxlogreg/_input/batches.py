"""The caller's stream of batches, checked, counted and turned into a source."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from jaxlogreg._engine.objective.rows import Rows
from jaxlogreg._engine.sources.fingerprint import fingerprint, label_numbers
from jaxlogreg._engine.sources.host import Host
from jaxlogreg._engine.sources.sample import PILOT, Reservoir, Sample
from jaxlogreg._engine.sources.stream import Labels, Streamed
from jaxlogreg._errors import DataError
from jaxlogreg._input import declared, inputs, labels, tables
from jaxlogreg._input.frames import is_label
from jaxlogreg._input.indexes import require_aligned
from jaxlogreg._input.penalties import Penalties
from jaxlogreg._input.terms import Level, Term, contrasted

T = TypeVar("T")


@dataclass(frozen=True)
class Stream:
    """Data too large for memory, to pass to `fit` or `summarize` in place of X and y.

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


class _OfArrays(Stream):
    """Its rows need no checksum, any more than an array in memory does."""


def of_arrays(X: np.ndarray, y: Any, sample_weight: Any, offset: Any) -> Stream:
    """Return a stream over arrays on disk. The weights and the offset may be None."""
    require_aligned(y=y, sample_weight=sample_weight, offset=offset)
    named = {"y": declared.as_labels(y), "sample_weight": sample_weight, "offset": offset}
    parts = [
        np.asarray(X),
        *(v if v is None else inputs.per_row(name, v, len(X)) for name, v in named.items()),
    ]
    size = 2**21 // (X[:1].size + 1) + 1
    return _OfArrays(
        lambda: (
            [a if a is None else a[i : i + size] for a in parts] for i in range(0, len(X), size)
        )
    )


class Census:
    """What the first reading of a stream finds. It checks every value.

    Args:
        terms: How to code frames, if a model has settled that.

    Attributes:
        labels: A few rows of y and their weights, which stand for all the others.
        narrow: For each coded column, whether it was float32 or narrower in any batch.
    """

    def __init__(
        self,
        stream: Stream,
        has_classes: bool,
        fit_intercept: bool = True,
        terms: tuple[Term, ...] | None = None,
        penalties: Penalties = tables.NO_PENALTY,
    ) -> None:
        self._stream, self._has_classes, self._fit_intercept = stream, has_classes, fit_intercept
        self._terms, self._penalties = terms, penalties
        self._may_change = not isinstance(stream, _OfArrays)
        weightless = self._take()
        self._terms = self.columns and self.columns.terms
        if weightless and self._terms:  # Only now is it known that these levels need no column.
            fewer = [term.without(weightless) for term in self._terms]
            self._terms = contrasted(fewer, fit_intercept, penalties.shrinks)
            self._take()

    def source(self, encode: labels.Encode, n_columns: int, n_logits: int) -> Streamed:
        def labelled(batch: tables.Arrays) -> Rows:
            rows = batch.rows
            return rows._replace(y=Labels(encode(rows.y, rows.weight), label_numbers(rows.y)))

        checksum = self._checksum % 2**64 if self._may_change else None
        nothing = Rows(np.zeros((0, n_columns)), *np.zeros((3, 0)))
        pilot = self._reservoir.sample().rows if self.n_rows else nothing
        return Streamed(lambda: self._each(labelled), pilot, self.n_rows, checksum)

    def _take(self) -> frozenset[Level]:
        """Read the stream from the start, and return the levels that have no weight in it."""
        self.columns: Any = None
        self.n_rows = self._checksum = 0
        self.narrow: Any = np.False_
        self.labels: list[labels.Summary] = []
        self._reservoir, weightless = Reservoir(PILOT), None
        for levels in self._each(self._count):
            weightless = levels if weightless is None else weightless & levels
            self.labels = [labels.merged(self.labels, self._has_classes)]
        return weightless or frozenset()

    def _count(self, batch: tables.Arrays) -> frozenset[Level]:
        rows = batch.rows
        Host(rows, self.columns.names).require_finite()
        inputs.require_vectors(rows)
        self.labels.append(labels.summarise(rows.y, rows.weight, self._has_classes))
        self._reservoir.add(Sample(rows._replace(y=rows.weight), (rows.weight > 0) * 1.0))
        if self._may_change:
            self._checksum += fingerprint(rows._replace(y=label_numbers(rows.y)))
        self.n_rows += len(rows.y)
        self.narrow = self.narrow | batch.narrow
        return batch.weightless

    def _each(self, function: Callable[[tables.Arrays], T]) -> Iterator[T]:
        before = 0
        for number, batch in enumerate(self._stream.make_batches()):
            try:
                if (arrays := self._arrays(batch)) is not None:
                    yield function(arrays)
                    before += len(arrays.rows.y)
            except DataError as error:
                # Rows are counted from the start of the stream, not of the batch.
                raise error.after(before).without_drop().in_batch(number) from None
            except ValueError as error:
                raise ValueError(f"In batch {number}: {error}") from None

    def _arrays(self, batch: Any) -> tables.Arrays | None:
        if not isinstance(batch, tuple | list) or not 2 <= len(batch) <= 4:
            raise ValueError("A batch must be a tuple of X and y, then any weights and offset.")
        X, y, *more = batch
        weight, offset = (*more, None, None)[:2]
        if sparse.issparse(X):
            raise ValueError("It is sparse. Stack the batches, and pass one sparse matrix to fit.")
        if len(X) == 0 and (is_label(y) or len(y) == 0):
            return None
        arrays = tables.arrays(
            X,
            y,
            weight,
            offset,
            fit_intercept=self._fit_intercept,
            penalties=self._penalties,
            terms=self._terms,
            is_batch=True,
        )
        rows, columns = arrays.rows, arrays.columns
        self.columns = self.columns or columns
        if columns.layout != self.columns.layout:
            raise ValueError(
                f"It differs from the first batch, which had {self.columns.width} columns and "
                f"{'an' if self.columns.has_offset else 'no'} offset. Give every batch the same "
                "columns, in the same order and with the same levels."
            )
        return arrays._replace(rows=rows._replace(X=np.asarray(rows.X)))
