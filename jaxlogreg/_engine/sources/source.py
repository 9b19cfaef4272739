"""What every source of rows can do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg._arrays import Array
from jaxlogreg._engine.objective.basis import Basis
from jaxlogreg._engine.objective.derivatives import EachHessian, Evaluation, Gradient
from jaxlogreg._engine.objective.query import Query
from jaxlogreg._engine.objective.rows import Rows
from jaxlogreg._engine.sources.sample import Sample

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


class Source(ABC):
    """Rows, wherever they are kept. Answers come as NumPy arrays, or traced.

    Attributes:
        place: Where a pass runs, in words.
        n_stored: The entries of a sparse X.
        stored_basis: The coordinates that the rows are stored in, if they cannot give any others.
    """

    traits = Traits()
    place = "cpu"
    n_stored: int | None = None
    stored_basis: Basis | None = None

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """That of X."""

    @abstractmethod
    def sum(self, query: Query) -> Any:
        """Return the query's answer for all the rows."""

    @abstractmethod
    def chunks(self) -> Iterator[Rows]:
        """Yield this process's rows as NumPy arrays of modest size, for the slow, careful paths."""

    def mapped(self, change: Callable[[Rows], Rows]) -> "Source":
        """Return the same X with other vectors. `change` may be given a block, and None for X."""
        raise NotImplementedError

    def pilot(self) -> Rows:
        """Return about a thousand finite rows of positive weight, from all over a dense table."""
        raise NotImplementedError

    def sample(self, size: int, yardstick: Basis) -> Sample:
        """Return a sample of a dense table that favours the rows that are long in `yardstick`."""
        raise NotImplementedError

    def gather(self, part: np.ndarray) -> np.ndarray:
        """Return what every process found in its `chunks`, joined along the first axis."""
        return part

    def require_finite(self) -> None:
        """Raise if X is not finite, unless that is known already. `sample` raises too."""
        return

    def expand(self, query: Gradient) -> tuple[Evaluation, Any]:
        """Return the query's answer, and what `curved` would if that comes free, or else None."""
        return self.sum(query), None

    def curved(self, query: EachHessian) -> Any:
        """Return what answers `OfCurvature` queries at that query's point most cheaply."""
        return self

    def drawn(self, size: int) -> "Source":
        """Return about `size` rows whose curvature stands for that of all, or else all."""
        return self

    def in_float32(self, basis: Basis) -> "Source":
        """Return the rows, in these coordinates, as a source whose products are cheaper."""
        return self


class Resident(Source):
    """A source whose rows can be read in any order."""

    rows: Rows

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.X.shape

    @abstractmethod
    def per_row(self, query: Query) -> Any:
        """Return the answer to a query that has one entry for each row."""

    @abstractmethod
    def columns(self, index: Array) -> "Resident":
        """Return a copy of some columns."""

    def with_columns(self, X: Array) -> "Resident":
        """Return the same rows with other dense columns."""
        raise NotImplementedError

    def mapped(self, change: Callable[[Rows], Rows]) -> "Resident":
        _, y, weight, offset = change(self.rows._replace(X=None))
        return self.replace(y=y, weight=weight, offset=offset)

    @abstractmethod
    def replace(self, **vectors: Any) -> "Resident":
        """Return the same X, not copied, with another y, weight or offset."""
