"""What every source of rows can do."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, Self

import numpy as np

from jaxlogreg._common.arrays import Array
from jaxlogreg._engine.objective.basis import Basis
from jaxlogreg._engine.objective.derivatives import Derivatives, EachHessian, Gradient
from jaxlogreg._engine.objective.query import Answer, Query
from jaxlogreg._engine.objective.rows import Rows
from jaxlogreg._engine.objective.statistics import Distances
from jaxlogreg._engine.sources.sample import PILOT, Reservoir, Sample, of_blocks

ALWAYS_COPIED = 200 * 10**6  # Bytes. A larger X is read in place wherever that is nearly as quick.


class Traits(NamedTuple):
    """What a plan needs to know of a source.

    Attributes:
        traceable: A compiled program can hold the rows.
        resident: The rows are in this process's memory, or its devices', as `rows`.
        divided: They are split among devices or processes.
        narrow: float32 holds X exactly.
    """

    traceable: bool = False
    resident: bool = True
    divided: bool = False
    sparse: bool = False
    narrow: bool = False


class Drawable(Protocol):
    """Rows that answer `OfCurvature` queries, and from which fewer can be drawn."""

    def sum(self, query: Query[Answer]) -> Answer: ...

    def drawn(self, size: int) -> "Drawable":
        """Return about `size` rows whose curvature stands for that of all, or else all."""


class Source(ABC):
    """Rows, wherever they are kept. Answers come as NumPy arrays, or traced.

    A subclass needs only `shape` and `chunks`. The other methods go through those, and it
    overrides any that it can do more quickly.

    Attributes:
        place: Where a pass runs, in words.
        n_stored: The entries of a sparse X.
        stored_basis: The coordinates that the rows are stored in, if they cannot give any others.
    """

    traits = Traits(resident=False)
    place = "cpu"
    n_stored: int | None = None
    stored_basis: Basis | None = None

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """That of X."""

    @abstractmethod
    def chunks(self) -> Iterator[Rows]:
        """Yield this process's rows as NumPy arrays of floats, in blocks of modest size."""

    def sum(self, query: Query[Answer]) -> Answer:
        """Return the query's answer for all the rows."""
        answers = (query(query.basis.design(rows.X), rows) for rows in self.chunks())
        return functools.reduce(query.merge, answers)

    def mapped(self, change: Callable[[Rows], Rows]) -> "Source":
        """Return the same X with other vectors. `change` is given blocks, and must not read X."""
        return _Mapped(self, change)

    def pilot(self) -> Rows:
        """Return about a thousand finite rows of positive weight, from all over a dense table."""
        reservoir = Reservoir(PILOT)
        for rows in self.chunks():
            reservoir.add(Sample(rows, (rows.weight > 0) * 1.0))
        return reservoir.sample().rows

    def sample(self, size: int, yardstick: Basis) -> Sample:
        """Return a sample of a dense table that favours the rows that are long in `yardstick`."""
        distances = Distances(yardstick)
        blocks = ((rows, distances(yardstick.design(rows.X), rows)) for rows in self.chunks())
        return of_blocks(blocks, size, self.shape[0])

    def gather(self, part: np.ndarray) -> np.ndarray:
        """Return what every process found in its `chunks`, joined along the first axis."""
        return part

    def require_finite(self) -> None:
        """Raise if X is not finite, unless that is known already. `sample` raises too."""
        return

    def expand(self, query: Gradient) -> tuple[Derivatives, Drawable | None]:
        """Return the query's answer, and what `curved` would if that comes free, or else None."""
        return self.sum(query), None

    def curved(self, query: EachHessian) -> Drawable:
        """Return what answers `OfCurvature` queries at that query's point most cheaply."""
        return self

    def drawn(self, size: int) -> Drawable:
        return self

    def in_float32(self, basis: Basis) -> Self:
        """Return the rows, in these coordinates, as a source whose products are cheaper."""
        return self


class _Mapped(Source):
    def __init__(self, inner: Source, change: Callable[[Rows], Rows]) -> None:
        self._inner, self._change, self.place = inner, change, inner.place

    @property
    def shape(self) -> tuple[int, int]:
        return self._inner.shape

    def chunks(self) -> Iterator[Rows]:
        return map(self._change, self._inner.chunks())


class Resident(Source):
    """A source whose rows can be read in any order."""

    traits = Traits()
    rows: Rows

    @property
    def shape(self) -> tuple[int, int]:
        n, d = self.rows.X.shape
        return n, d

    @abstractmethod
    def per_row(self, query: Query[Answer]) -> Answer:
        """Return the answer to a query that has one entry for each row."""

    @abstractmethod
    def columns(self, index: Array) -> "Resident":
        """Return a copy of some columns."""

    @abstractmethod
    def with_columns(self, X: Array) -> "Resident":
        """Return the same rows with other dense columns."""

    @abstractmethod
    def replace(self, **vectors: Array) -> Self:
        """Return the same X, not copied, with another y, weight or offset."""

    def reweighted(self, weight: Array) -> "Resident":
        """Return the rows with other weights. Those that have none may be left out."""
        return self.replace(weight=weight)

    def mapped(self, change: Callable[[Rows], Rows]) -> Self:
        _, y, weight, offset = change(self.rows._replace(X=np.empty((self.shape[0], 0))))
        return self.replace(y=y, weight=weight, offset=offset)
