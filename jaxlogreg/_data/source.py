"""What every source of rows can do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from jaxlogreg._arrays import Array
from jaxlogreg._data.finite import require_finite_rows
from jaxlogreg._data.sample import PILOT, Reservoir, Sample, importance, scattered
from jaxlogreg._objective.evaluation import Evaluation, Order, Rows
from jaxlogreg._objective.objective import Objective


class Source(ABC):
    """Rows, wherever they are kept.

    Attributes:
        dtype: That of X, which says how it was rounded.
        place: Where a pass runs, in words.
    """

    n_rows: int
    dtype: np.dtype
    place = "cpu"

    @abstractmethod
    def total(self, objective: Objective, point: Array, order: Order) -> Evaluation:
        """Return the sum over all rows, as NumPy arrays."""

    @abstractmethod
    def chunks(self) -> Iterator[Rows]:
        """Yield this process's rows as NumPy arrays of modest size, for the slow, careful paths."""

    def gather(self, part: np.ndarray) -> np.ndarray:
        """Return what every process found in its `chunks`, joined along the first axis."""
        return part


class Sampled(Source):
    """A source that samples can be drawn from."""

    @abstractmethod
    def pilot(self) -> Rows:
        """Return about a thousand finite rows of positive weight, from all over the table."""

    @abstractmethod
    def draw(self, size: int, centre: Array, scale: Array) -> Sample:
        """Return a sample that favours rows far from `centre`, and raise if any is not finite."""


class Resident(Sampled):
    """A source whose rows can be read in any order. All but X are NumPy arrays."""

    def __init__(self, rows: Rows, names: Sequence[str] | None = None) -> None:
        self.rows, self.names = rows, names
        self.n_rows, self.dtype = len(rows.y), rows.X.dtype

    @abstractmethod
    def distances(self, centre: Array, scale: Array) -> np.ndarray:
        """Return each row's squared distance from `centre`, in units of 1 / `scale`."""

    def take(self, index: np.ndarray) -> Rows:
        return self.rows.take(index)

    def require_finite(self) -> None:
        require_finite_rows("X", (rows.X for rows in self.chunks()), self.names)

    def pilot(self) -> Rows:
        active = self.rows.weight > 0
        rows = self.take(scattered(active, min(PILOT, 2 * int(active.sum()))))
        if not np.isfinite(rows.X).all():
            self.require_finite()
        return rows

    def draw(self, size: int, centre: Array, scale: Array) -> Sample:
        distances = self.distances(centre, scale)
        if not np.isfinite(distances.sum()):
            self.require_finite()
        reservoir = Reservoir(size)
        reservoir.add(importance(self.rows, distances), self.take)
        return reservoir.sample()
