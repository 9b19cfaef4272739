"""The penalties along a path: the caller's own, or a grid fitted to the data."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg._data import inputs
from jaxlogreg._data.penalties import BoundsLike, Penalties, PenaltyLike

GridLike: TypeAlias = ArrayLike
"""A number, "auto", or a sequence of numbers or of one number for each column."""

POINTS = 100


class Grid(NamedTuple):
    """Penalties, one for each fit.

    Attributes:
        automatic: The names of those that the caller left to us.
        per_decade: How many values the first of those has in a decade.
    """

    l1: np.ndarray
    l2: np.ndarray
    automatic: tuple[str, ...]
    per_decade: int = 0

    def next_decade(self) -> "Grid":
        """Return the automatic penalties' next decade, as closely spaced. Others stay put."""
        count = self.per_decade
        l1, l2 = (np.repeat(values[-1:], count, axis=0) for values in (self.l1, self.l2))
        fall = np.geomspace(1, 0.1, count + 1)[1:]
        return self._replace(
            l1=l1 * fall if "l1" in self.automatic else l1,
            l2=l2 * fall if "l2" in self.automatic else l2,
        )

    def followed_by(self, other: "Grid") -> "Grid":
        return self._replace(l1=np.r_[self.l1, other.l1], l2=np.r_[self.l2, other.l2])


def require_usable(name: str, values: GridLike | None) -> None:
    entries = values if isinstance(values, list | tuple) else ()
    has_names = isinstance(values, Mapping) or any(hasattr(entry, "keys") for entry in entries)
    if has_names or any(isinstance(label, str) for label in getattr(values, "keys", tuple)()):
        raise ValueError(
            f"{name} gives penalties by name, which fit_path does not take. Pass a sequence of "
            "numbers, or an array with a row for each fit and an entry for each column."
        )
    if isinstance(values, str) and values != "auto":
        raise ValueError(f"{name} is {values!r}. Pass 'auto', a number or a sequence of numbers.")


def strongest(
    l1: GridLike | None, l2: GridLike, factor: PenaltyLike, bounds: BoundsLike | None
) -> Penalties:
    """Return penalties that code a table as the whole path needs it."""
    names, given = automatic(l1, l2), {"l1": 0.0 if l1 is None else l1, "l2": l2}
    grids = (1.0 if name in names else _as_grid(name, given[name]) for name in given)
    l1, l2 = (np.max(np.atleast_1d(grid), axis=0, initial=0) for grid in grids)
    return Penalties(l1, l2, factor, bounds)


def _as_grid(name: str, values: GridLike) -> np.ndarray:
    return np.array(inputs.as_numbers(name, inputs.as_array(name, values)), float, ndmin=1)


def automatic(l1: GridLike | None, l2: GridLike) -> tuple[str, ...]:
    """Return the names of the penalties whose values are ours to choose."""
    if l1 is None and np.ndim(l2) == 0 and not isinstance(l2, str):
        l1 = "auto"
    given = {"l1": l1, "l2": l2}
    return tuple(name for name in given if isinstance(given[name], str) and given[name] == "auto")


def resolve(l1: GridLike | None, l2: GridLike, ends: Callable[[str], tuple[float, float]]) -> Grid:
    """Return the grid. `ends` gives those of an automatic penalty, by its name."""
    names, given = automatic(l1, l2), {"l1": 0.0 if l1 is None else l1, "l2": l2}
    per_decade = 0
    for name in names:
        first, last = ends(name)
        given[name] = np.geomspace(first, last, POINTS)
        per_decade = per_decade or max(round(POINTS / np.log10(first / last)), 1)
    l1, l2 = (_as_grid(name, values) for name, values in given.items())
    length = max(len(l1), len(l2), 1)
    if not {len(l1), len(l2)} <= {1, length}:
        raise ValueError(f"l1 has {len(l1)} values and l2 {len(l2)}. Pass one, or as many of each.")
    l1, l2 = (np.repeat(values, length // len(values), axis=0) for values in (l1, l2))
    return Grid(l1, l2, names, per_decade)
