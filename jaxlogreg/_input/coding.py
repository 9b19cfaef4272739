"""From the cells of columns to a matrix: numbers as they are, and levels as indicators."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from jaxlogreg._errors import DataError, Fault
from jaxlogreg._input import kinds
from jaxlogreg._input.cells import MISSING, Cells, as_float, matches, spelt
from jaxlogreg._input.terms import Term
from jaxlogreg._status import listed

GIB = 2**30
# A sparse fit holds three copies of 12 bytes an entry, so it saves memory from about here.
LEAST_EXPANSION = 4
# The dense route is the more accurate, so it is taken while any laptop has the room.
SPARSE_FROM_BYTES = GIB // 2
# What needs a dense matrix holds a few copies of it, which at this size fill 16 GB.
MOST_DENSE_BYTES = 4 * GIB


def numbers(name: str, cells: Cells, kept: np.ndarray) -> np.ndarray:
    """Return each row's number, or NaN if it has none."""
    floats = [as_float(value) for value in cells.values]
    if (row := cells.first_row([value is None for value in floats], kept)) is not None:
        problem = f"must hold numbers, but has {cells.values[cells.codes[row]]!r}"
        raise DataError(Fault(problem, "Correct it.", row=row, column=name))
    return np.array([*floats, None], float)[cells.codes]


def indicator_positions(term: Term, cells: Cells, counted: np.ndarray) -> np.ndarray:
    """Return which of the term's indicators is 1 in each row, or MISSING if none is.

    Only the rows `counted` need have a level that the term knows.
    """
    levels = matches(cells.values, term.levels or ())
    pairs = zip(levels, cells.values, strict=True)
    is_unseen = [level is None and value is not None for level, value in pairs]
    if (row := cells.first_row(is_unseen, counted)) is not None:
        problem = f"has the level {spelt(cells.values[cells.codes[row]])!r}"
        remedy = (
            f"The model has not seen it; it knows {listed(term.levels or ())}. Recode or drop "
            "such rows."
        )
        raise DataError(Fault(problem, remedy, row=row, column=term.name))
    position: dict[str | None, int] = {level: k for k, level in enumerate(term.indicators)}
    return np.array([*(position.get(level, MISSING) for level in levels), MISSING])[cells.codes]


def matrix(
    terms: Sequence[Term], columns: Sequence[np.ndarray], n_rows: int, may_be_sparse: bool
) -> Any:
    """Return the matrix, given each term's `numbers` or `indicator_positions`."""
    width = sum(len(term.names) for term in terms)
    size = n_rows * width * np.float64().nbytes
    if width > LEAST_EXPANSION * len(terms):
        if may_be_sparse and is_better_sparse(size, terms):
            return sparse.hstack(list(map(_sparse_block, terms, columns)), format="csr")
        if size > MOST_DENSE_BYTES:
            widest = max(terms, key=lambda term: len(term.names))
            raise kinds.unusable(
                widest.name,
                f"has {len(widest.levels or ()):,} levels. This call needs X dense, which would "
                f"take {size / GIB:.1f} GiB, and the limit is {MOST_DENSE_BYTES / GIB:g} GiB",
                "merge its levels",
            )
    X, first = np.zeros((n_rows, width), order="F"), 0
    for term, column in zip(terms, columns, strict=True):
        if term.levels is None:
            X[:, first] = column
        else:
            rows = np.flatnonzero(column != MISSING)
            X[rows, first + column[rows]] = 1
        first += len(term.names)
    return X


def is_better_sparse(dense_bytes: int, terms: Iterable[Term]) -> bool:
    """Return whether a matrix that is mostly indicators is too large, or too wide, to be dense."""
    has_many_levels = any(len(term.levels or ()) > kinds.MOST_LEVELS for term in terms)
    return dense_bytes > SPARSE_FROM_BYTES or has_many_levels


def _sparse_block(term: Term, column: np.ndarray) -> Any:
    if term.levels is None:
        return sparse.csr_array(column.astype(np.float64)[:, None])
    rows = np.flatnonzero(column != MISSING)
    shape = len(column), len(term.names)
    return sparse.csr_array((np.ones(len(rows)), (rows, column[rows])), shape)
