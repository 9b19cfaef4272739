"""A table, read as a model's own was."""

from typing import Any

import numpy as np
from scipy import sparse

from jaxlogreg._errors import DataError, Fault
from jaxlogreg._input import inputs, tables
from jaxlogreg._input.cells import MISSING
from jaxlogreg._input.formulas.expressions import Scope
from jaxlogreg._input.frames import Frame, is_frame, is_label
from jaxlogreg._model import structure
from jaxlogreg._model.model import Model
from jaxlogreg._status import listed, nearest_or_all

# f'(x) = Im f(x + ih) / h + O(h^2), and nothing cancels, so h can be far below any x in use.
COMPLEX_STEP = 1e-100

NO_OFFSET = "Add it, or pass offset= with another column's name or a value for each row."
NO_WEIGHT = (
    "Add it, or pass sample_weight= with another column's name, or np.ones(len(table)) to count "
    "every row once."
)


def arrays(
    model: Model,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    cluster: Any = None,
    *,
    missing: str | None = None,
    unseen: str = "error",
) -> tables.Arrays:
    """Return the data coded for a model. What is not given comes from the columns it remembers.

    Args:
        missing: By default, as in the fit.
    """
    columns = model.schema.columns
    if is_frame(X):
        if offset is None:
            offset = _remembered(X, columns.offset, "offset", NO_OFFSET)
        if y is None:
            y = columns.formula.text if columns.formula else columns.outcome
        if sample_weight is None:
            sample_weight = _remembered(X, columns.weight, "weights", NO_WEIGHT)
    return tables.arrays(
        X,
        y,
        sample_weight,
        offset,
        cluster=cluster,
        missing=missing or ("error" if model.schema.n_dropped is None else "drop"),
        terms=columns.terms,
        formula=columns.formula,
        unseen=unseen,
        may_be_sparse=True,
    )


def needed(model: Model, outcome: bool = False) -> list[str]:
    """Return the columns that predictions need, and on request those of the outcome and weight."""
    columns = model.schema.columns
    names = [*(term.name for term in columns.variables), columns.offset]
    if outcome:
        names += [*columns.outcome_columns, columns.weight]
    return [name for name in dict.fromkeys(names) if name is not None]


def require_streamable(model: Model) -> None:
    if model.schema.columns.formula is not None:
        raise ValueError(tables.NO_STREAM)


class Table:
    """The rows of a frame or an array, to be coded a block at a time with one variable changed."""

    def __init__(self, model: Model, X: Any, offset: Any = None) -> None:
        self._columns = columns = model.schema.columns
        self._variables = structure.variables(model)
        self._frame = frame = Frame(X) if is_frame(X) else None
        self._formula, self._X = columns.coding, None
        if frame is not None:
            offset = columns.offset if offset is None else offset
            offset = frame.pop(offset).to_numpy() if is_label(offset) else offset
        if frame is not None and columns.terms is not None:
            nothing = np.zeros(len(frame), bool)
            self._values = frame.values(columns.terms, nothing, nothing)
        elif columns.formula is not None:
            raise ValueError("This model has a formula, so it needs the table. Pass a data frame.")
        else:
            self._X = tables.new_rows(X, None, columns).X if frame is None else self._stacked()
            self._slices = {term.name: term.columns for term in structure.terms(model)}
        if offset is not None and not self._formula.adds_offset:
            self._formula = self._formula._replace(offsets=())
        self._offset = inputs.numbers_per_row("offset", offset, len(self), 0.0)

    def __len__(self) -> int:
        return len(self._frame or ()) if self._X is None else self._X.shape[0]

    def column(self, name: str) -> np.ndarray:
        """Return a column as numbers with NaN where missing, or as levels with None."""
        term = self._variables.get(name)
        if self._frame is not None and (term is None or self._X is None):
            if term is None or term.levels is None:
                return self._frame.raw(name)
            return np.array([*term.levels, None], object)[self._values[name]]
        self._require_variable(name)
        block = _dense(self._X[:, self._slices[name]])  # type: ignore[index]
        if term is None or term.levels is None:
            return block[:, 0]
        indicators = self._indicators(name)
        position = np.where(block.any(axis=1), block.argmax(axis=1), len(indicators))
        return np.array([*indicators, term.reference], object)[position]

    def coded(
        self, rows: Any, variable: str | None = None, value: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return X and the offset of some rows, with any `variable` set to `value`."""
        levels = None
        if variable is not None:
            self._require_variable(variable)
            if (levels := self._variables[variable].levels) and value not in levels:
                raise ValueError(f"{variable!r} has no level {value!r}. It has {listed(levels)}.")
        if self._X is None:
            changed = levels.index(value) if levels else np.asarray(value, float)
            scope = self._scope(rows, {} if variable is None else {variable: changed})
            offset = (self._offset[rows].T + self._formula.offset(scope)).T
            return self._formula.matrix(scope), offset
        X = _dense(self._X[rows])
        if variable is not None and levels:
            X[:, self._slices[variable]] = [level == value for level in self._indicators(variable)]
        elif variable is not None:
            X[:, self._slices[variable].start] = value
        return X, self._offset[rows]

    def derivative(self, rows: Any, variable: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the derivatives of X and of the offset in a numeric variable.

        At the very corner of a hinge, they are the mean of those on its two sides.
        """
        self._require_variable(variable)
        if self._variables[variable].levels is not None:
            raise ValueError(f"{variable!r} is categorical, so it has no slope. Compare levels.")
        if self._X is None:
            X, offset = self._one_sided(rows, variable, COMPLEX_STEP)
            if not self._formula.conditions_on(variable):
                return X, offset
            X_below, offset_below = self._one_sided(rows, variable, -COMPLEX_STEP)
            return (X + X_below) / 2, (offset + offset_below) / 2
        X = np.zeros((len(self._offset[rows]), self._columns.width))
        X[:, self._slices[variable]] = 1
        return X, np.zeros(len(X))

    def _one_sided(self, rows: Any, variable: str, step: float) -> tuple[np.ndarray, np.ndarray]:
        scope = self._scope(rows, {variable: self._values[variable][rows] + step * 1j})
        return self._formula.matrix(scope).imag / step, self._formula.offset(scope).imag / step

    def _stacked(self) -> Any:
        """Return a frame's features in order, for a model that was fitted on an array."""
        assert self._frame is not None
        terms = tuple(map(tables.Term, self._frame.names))
        X = self._frame.matrix(terms, np.zeros(len(self._frame), bool))
        tables.require_width(X, self._columns)
        return X

    def _scope(self, rows: Any, changed: dict[str, Any]) -> Scope:
        numbers = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        values = {name: column[rows] for name, column in self._values.items()}
        values |= {name: np.broadcast_to(value, len(numbers)) for name, value in changed.items()}
        for name, term in self._variables.items():
            if term.levels and (values[name] == MISSING).any():
                raise ValueError(f"Column {name!r} has a missing or unseen level. Drop such rows.")
        used, learned = np.ones(len(numbers), bool), dict(self._formula.learned)
        return Scope(self._variables, values, used, learned, row_numbers=numbers)

    def _indicators(self, name: str) -> list[str]:
        return next(term for term in self._columns.variables if term.name == name).indicators

    def _require_variable(self, name: str) -> None:
        if name not in self._variables:
            hint = nearest_or_all(name, self._variables)
            raise ValueError(f"The model has no variable {name!r}. {hint}")


def _remembered(X: Any, name: str | None, role: str, remedy: str) -> str | None:
    """Return the name of a column that the fit used, once it is known to be in this table too."""
    if name is not None and not Frame(X).has(name):
        problem = f"has no column {name!r}, from which the fit took its {role}"
        raise DataError(Fault(problem, remedy, "X", shell_remedy="Add it."))
    return name


def _dense(X: Any) -> np.ndarray:
    return np.array(X.toarray() if sparse.issparse(X) else X, np.float64)
