"""The penalties along a path: the caller's own, or a grid fitted to the data."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg._data import inputs
from jaxlogreg._data.penalties import Penalties, PenaltyLike

GridLike: TypeAlias = ArrayLike
"""A number, "auto", or a sequence of numbers or of one number for each column."""

POINTS = 100
# An automatic grid's first and last values, as multiples of its scale. The 1e-9 keeps rounding
# error from letting a coefficient in at the start.
SPANS = {"l1": (1 + 1e-9, (1 + 1e-9) / 100), "l2": (10, 1e-6)}


class Grid(NamedTuple):
    """Penalties, one for each fit.

    Attributes:
        automatic: The names of those that the caller left to us.
    """

    l1: np.ndarray
    l2: np.ndarray
    automatic: tuple[str, ...]

    def next_decade(self) -> "Grid":
        """Return the automatic penalties' next decade, as closely spaced. Others stay put."""
        first, last = SPANS[self.automatic[0]]
        count = round(POINTS / np.log10(first / last))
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


def strongest(l1: GridLike | None, l2: GridLike, factor: PenaltyLike) -> Penalties:
    """Return penalties that code a table as the whole path needs it."""
    names, given = automatic(l1, l2), {"l1": 0.0 if l1 is None else l1, "l2": l2}
    grids = (1.0 if name in names else _as_grid(name, given[name]) for name in given)
    l1, l2 = (np.max(np.atleast_1d(grid), axis=0, initial=0) for grid in grids)
    return Penalties(l1, l2, factor)


def _as_grid(name: str, values: GridLike) -> np.ndarray:
    return np.array(inputs.as_numbers(name, inputs.as_array(name, values)), float, ndmin=1)


def automatic(l1: GridLike | None, l2: GridLike) -> tuple[str, ...]:
    """Return the names of the penalties whose values are ours to choose."""
    if l1 is None and np.ndim(l2) == 0 and not isinstance(l2, str):
        l1 = "auto"
    given = {"l1": l1, "l2": l2}
    return tuple(name for name in given if isinstance(given[name], str) and given[name] == "auto")


def resolve(l1: GridLike | None, l2: GridLike, scale: Callable[[str], float]) -> Grid:
    """Return the grid. `scale` gives the size of an automatic penalty, by its name."""
    names, given = automatic(l1, l2), {"l1": 0.0 if l1 is None else l1, "l2": l2}
    for name in names:
        size = scale(name)  # A NaN in X is left for the fit to report.
        given[name] = (size if 0 < size < np.inf else 1.0) * np.geomspace(*SPANS[name], POINTS)
    l1, l2 = (_as_grid(name, values) for name, values in given.items())
    length = max(len(l1), len(l2), 1)
    if not {len(l1), len(l2)} <= {1, length}:
        raise ValueError(f"l1 has {len(l1)} values and l2 {len(l2)}. Pass one, or as many of each.")
    l1, l2 = (np.repeat(values, length // len(values), axis=0) for values in (l1, l2))
    return Grid(l1, l2, names)
