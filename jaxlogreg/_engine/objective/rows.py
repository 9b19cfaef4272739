"""Some observations."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from jaxlogreg._common.arrays import Array, Tree
from jaxlogreg._engine.likelihoods.likelihood import RowHessians


class Rows(NamedTuple):
    """X has shape (n, d), and `weight` (n,). A row's y and offset are numbers or vectors."""

    X: Array
    y: Array
    weight: Array
    offset: Array

    def take(self, index: Array | slice) -> "Rows":
        return Rows(*(part[index] for part in self))


class CurvedRows(NamedTuple):
    """Rows whose Hessians in their logits are known, and so need not be worked out again."""

    X: Array
    hessians: RowHessians


def joined(tables: Iterable[Tree]) -> Tree:
    """Return tables, or any trees of NumPy arrays with one entry a row, one after the other."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *tables)
