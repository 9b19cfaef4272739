"""Some observations."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogreg._arrays import Array


class Rows(NamedTuple):
    """X has shape (n, d), and `weight` (n,). A row's y and offset are numbers or vectors."""

    X: Array
    y: Any
    weight: Array
    offset: Array

    def take(self, index: Array | slice) -> "Rows":
        return Rows(*(None if part is None else _taken(part, index) for part in self))


def _taken(part: Any, index: Array | slice) -> Any:
    return type(part)(*(leaf[index] for leaf in part)) if isinstance(part, tuple) else part[index]


class CurvedRows(NamedTuple):
    """Rows whose Hessians in their logits are known, and so need not be worked out again."""

    X: Array
    hessians: Any


def joined(tables: Iterable[Any]) -> Any:
    """Return tables, or any trees of NumPy arrays with one entry a row, one after the other."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *tables)
