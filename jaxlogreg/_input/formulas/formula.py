"""A formula with all that it has learned, and the matrix that it makes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxlogreg._errors import DataError, Fault
from jaxlogreg._input import coding
from jaxlogreg._input.formulas.bases import Learned
from jaxlogreg._input.formulas.expressions import LOGIC, Scope
from jaxlogreg._input.formulas.syntax import Node, parse
from jaxlogreg._input.terms import Term


class Factor(NamedTuple):
    """A variable or an expression, as it is coded in one term.

    Attributes:
        variable: The column that it is; None if it is the expression that `name` spells.
        levels: None if it is numeric. Each level but the reference gets an indicator.
        width: The number of its columns, if it is numeric.
        is_shrunk: As in `Term`.
    """

    name: str
    variable: str | None
    levels: tuple[str, ...] | None = None
    reference: str | None = None
    width: int = 1
    is_shrunk: bool = False

    @property
    def term(self) -> Term:
        return Term(self.name, self.levels, self.reference, self.is_shrunk)

    @property
    def names(self) -> list[str]:
        if self.width == 1:
            return self.term.names
        return [f"{self.name}[{k + 1}]" for k in range(self.width)]

    @property
    def variables(self) -> list[str]:
        return parse(self.name).variables() if self.variable is None else [self.variable]

    def value(self, scope: Scope) -> np.ndarray:
        """Return each row's position among the levels, shape (n,), or its numbers, (n, width)."""
        if self.variable is None:
            value = scope.value(parse(self.name))
        else:
            value = scope.values[self.variable] if self.levels else scope.numbers(self.variable)
        if not self.levels:
            return value.reshape(-1, self.width)
        # An unseen level is MISSING. Only a shrunk factor can do without any.
        return (value if self.is_shrunk else np.maximum(value, 0)).astype(int, copy=False)


Product = tuple[Factor, ...]
"""A term. It has a column for each combination of its factors', the first varying fastest."""


class Formula(NamedTuple):
    """All that is needed to code new rows as those of the fit were.

    Attributes:
        offsets: The text in each offset().
        learned: The numbers of each call of scale, poly or ns, after the call's text.
        is_counts: Whether the outcome is cbind(successes, failures).
        adds_offset: Whether the fit was given `offset=` as well.
    """

    text: str
    products: tuple[Product, ...]
    offsets: tuple[str, ...] = ()
    learned: tuple[tuple[str, Learned], ...] = ()
    has_intercept: bool = True
    is_counts: bool = False
    adds_offset: bool = False

    @classmethod
    def plain(cls, terms: Sequence[Term]) -> "Formula":
        """Return the formula that adds up some columns."""
        factors = (Factor(t.name, t.name, t.levels, t.reference, 1, t.is_shrunk) for t in terms)
        return cls("", tuple((factor,) for factor in factors))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for product in self.products for name in names_of(product))

    def conditions_on(self, variable: str) -> list[Node]:
        """Return the comparisons and other conditions that hold a variable."""
        computed = [f.name for product in self.products for f in product if f.variable is None]
        texts = dict.fromkeys([*computed, *self.offsets])
        nodes = (node for text in texts for node in parse(text).walk())
        return [node for node in nodes if node.kind in LOGIC and variable in node.variables()]

    def offset(self, scope: Scope) -> np.ndarray:
        return sum((scope.value(parse(text)) for text in self.offsets), np.zeros(len(scope.used)))

    def matrix(self, scope: Scope, may_be_sparse: bool = False) -> Any:
        n, widths = len(scope.used), [width_of(product) for product in self.products]
        per_row, entry = entries_per_row(self.products), np.float64().nbytes
        is_mostly_zero = sum(widths) > coding.LEAST_EXPANSION * per_row
        is_sparse = may_be_sparse and is_mostly_zero
        is_sparse &= coding.is_better_sparse(n * sum(widths) * entry, scope.terms.values())
        stored = per_row if is_sparse else sum(widths)
        is_expanded = stored > coding.LEAST_EXPANSION * len(scope.terms)
        if is_expanded and (size := n * stored * entry) > coding.MOST_DENSE_BYTES:
            raise too_wide(
                self.products,
                f"X would take {size / coding.GIB:.1f} GiB, where the limit is "
                f"{coding.MOST_DENSE_BYTES / coding.GIB:g} GiB",
            )
        if is_sparse:
            return sparse.hstack([_sparse(p, scope) for p in self.products], format="csr")
        dtype = np.result_type(float, *{values.dtype for values in scope.values.values()})
        X, first = np.zeros((n, sum(widths)), dtype, order="F"), 0
        for product, width in zip(self.products, widths, strict=True):
            for rows, columns, values in _entries(product, scope):
                X[rows, first + columns] = values
            first += width
        return X


def name_of(product: Product) -> str:
    return ":".join(factor.name for factor in product)


def names_of(product: Product) -> list[str]:
    combinations = itertools.product(*(factor.names for factor in reversed(product)))
    return [":".join(reversed(parts)) for parts in combinations]


def width_of(product: Product) -> int:
    return math.prod(len(factor.names) for factor in product)


def entries_per_row(products: Sequence[Product]) -> int:
    """Return how many of a row's columns can be other than 0."""
    return sum(math.prod(factor.width for factor in product) for product in products)


def too_wide(products: Sequence[Product], why: str) -> DataError:
    widest = max(products, key=width_of)
    problem = f"The term {name_of(widest)} has {width_of(widest):,} columns, and {why}"
    return DataError(Fault(problem, "Leave it out, merge levels, or lower its degrees."))


def _entries(product: Product, scope: Scope) -> Iterator[tuple[Any, Any, Any]]:
    """Yield the rows, columns and values of a term's entries that need not be 0.

    The levels of a row pick one cell of the term, which holds the products of its numbers.
    """
    cell: Any = 0
    in_cell: Any = True
    stride, numeric = 1, []
    for factor in product:
        value = factor.value(scope)
        if factor.levels:
            is_coded = np.array([level != factor.reference for level in factor.levels])
            cell = cell + stride * (np.cumsum(is_coded) - 1)[value]
            in_cell = in_cell & np.append(is_coded, False)[value]
        else:
            numeric.append([(stride * k, value[:, k]) for k in range(factor.width)])
        stride *= len(factor.names)
    rows = slice(None) if in_cell is True else np.flatnonzero(in_cell)
    cell = cell if in_cell is True else cell[rows]
    for parts in itertools.product(*numeric):
        shift = sum(shift for shift, _ in parts)
        yield rows, cell + shift, math.prod(column[rows] for _, column in parts)


def _sparse(product: Product, scope: Scope) -> Any:
    n = len(scope.used)
    entries = [
        np.broadcast_arrays(np.arange(n)[rows], columns, values)
        for rows, columns, values in _entries(product, scope)
    ]
    rows, columns, values = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csr_array((values.astype(float), (rows, columns)), (n, width_of(product)))
