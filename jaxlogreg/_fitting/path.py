"""`fit_path`: fits along a sequence of penalties, and the choice among them by cross-validation."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlogreg._fitting import folds, grids, intake
from jaxlogreg._fitting.fit import finished_model, warn_of
from jaxlogreg._fitting.options import Options
from jaxlogreg._fitting.ordinary import eager
from jaxlogreg._input import labels, tables
from jaxlogreg._input.batches import Stream
from jaxlogreg._model.model import Model
from jaxlogreg._objective.evaluation import Rows
from jaxlogreg._precision import float64, is_traced


@dataclass(frozen=True, repr=False)
class Path:
    """The result of `fit_path`. Arrays have one entry for each penalty.

    Attributes:
        cv_loss: The held-out log loss per unit of weight, or None without `cv`.
        cv_se: Its standard error over the folds.
    """

    l1: np.ndarray
    l2: np.ndarray
    models: tuple[Model, ...]
    cv_loss: np.ndarray | None = None
    cv_se: np.ndarray | None = None

    @property
    def coef(self) -> np.ndarray:
        return np.array([model.coef for model in self.models])

    @property
    def intercept(self) -> np.ndarray:
        return np.array([model.intercept for model in self.models])

    @property
    def best_index(self) -> int:
        """The position of the lowest held-out loss."""
        if self.cv_loss is None:
            raise ValueError("This path has no held-out loss to choose by. Pass cv=5 to fit_path.")
        return int(np.argmin(self.cv_loss))

    @property
    def one_se_index(self) -> int:
        """The position of the strongest penalty within one standard error of the best."""
        best = self.best_index
        assert self.cv_loss is not None
        assert self.cv_se is not None
        near = np.flatnonzero(self.cv_loss <= self.cv_loss[best] + self.cv_se[best])
        return int(max(near, key=lambda k: (self.l1[k].sum(), self.l2[k].sum())))

    @property
    def best(self) -> Model:
        return self.models[self.best_index]

    @property
    def one_se(self) -> Model:
        return self.models[self.one_se_index]

    def __repr__(self) -> str:
        marks = {0: "first", len(self.models) - 1: "last"}
        if self.cv_loss is not None:
            marks |= {self.one_se_index: "one_se", self.best_index: "best"}
        lines = [
            f"  {name:<6} l1 {self.l1[k].mean():<10.4g} l2 {self.l2[k].mean():<10.4g} "
            f"{np.count_nonzero(self.models[k].coef)} non-zero"
            + ("" if self.cv_loss is None else f", held-out loss {self.cv_loss[k]:.4f}")
            for k, name in sorted(marks.items())
        ]
        return "\n".join([f"Path: {len(self.models)} fits", *lines])


def fit_path(
    X: Any,
    y: Any,
    *,
    l1: Any = None,
    l2: Any = 0.0,
    cv: Any = None,
    seed: int = 0,
    sample_weight: Any = None,
    offset: Any = None,
    fit_intercept: bool = True,
    missing: str = "error",
    tol: float | None = None,
) -> Path:
    """Return fits along a sequence of penalties, each started from the one before.

    Args:
        X: As for `fit`, but in memory.
        y: As for `fit`.
        l1: A number; a sequence of numbers, or of one number per column; or "auto", for 100
            values from the least that zeroes every coefficient down to a hundredth of it. The
            default is "auto" if `l2` is one number, and otherwise 0.
        l2: Likewise. Its "auto" runs from a penalty that dwarfs the data to one they dwarf.
        cv: A number of stratified folds; each row's fold; (train, test) pairs of row numbers; or
            an object with a `split` method. A fold's penalty is scaled by its share of the weight.
        seed: Seeds the folds.
        sample_weight: As for `fit`, like `offset`, `fit_intercept`, `missing` and `tol`.
    """
    if is_traced(X, y, l1, l2, sample_weight, offset) or isinstance(X, Stream):
        raise ValueError(
            "fit_path needs data in memory, outside jit, vmap and grad. Loop over fit instead."
        )
    options = Options(l2=1.0, fit_intercept=fit_intercept, tol=tol)
    with float64():
        table = tables.arrays(
            X, y, sample_weight, offset, missing=missing, fit_intercept=fit_intercept
        )
        data = intake.read(table, options)
        rows = table.rows._replace(y=data.outcomes(table.rows.y))
        l1, l2 = grids.resolve(l1, l2, rows, lambda: _null_residuals(rows, table, options))
        models = _along(data, options, l1, l2)
        warn_of(next((model for model in models if model.aliased), models[0]), "")
        if cv is None:
            return Path(l1, l2, models)

        losses, weights = [], []
        for number, (train, test) in enumerate(folds.split(cv, rows, seed)):
            share = train.sum() / rows.weight.sum()
            try:
                fold = intake.read(table._replace(rows=table.rows._replace(weight=train)), options)
                fits = _along(fold, options, share * l1, share * l2)
            except ValueError as error:
                error.add_note(
                    f"This happened in the training rows of fold {number}. They need every class, "
                    "so each must have two rows or more, and may need a penalty above 0."
                )
                raise
            held_out = rows._replace(weight=test).take(np.flatnonzero(test))
            losses.append([_log_loss(model, held_out) for model in fits])
            weights.append(test.sum())
    mean = np.average(losses, axis=0, weights=weights)
    variance = np.average((np.array(losses) - mean) ** 2, axis=0, weights=weights)
    return Path(l1, l2, models, mean, np.sqrt(variance / max(len(losses) - 1, 1)))


def _along(
    data: intake.Data, options: Options, l1: np.ndarray, l2: np.ndarray
) -> tuple[Model, ...]:
    problems = [
        options._replace(l1=a, l2=b).problem(data.columns, data.classes, data.y_dtype)
        for a, b in zip(l1, l2, strict=True)
    ]
    solutions = zip(eager.solve_along(problems, data.source), problems, strict=True)
    return tuple(
        finished_model(solution, problem, data, options) for solution, problem in solutions
    )


def _log_loss(model: Model, rows: Rows) -> float:
    offset = rows.offset if model.schema.columns.has_offset else None
    log_proba = model.predict_log_proba(rows.X, offset=offset)
    shares = labels.shares(rows.y, np.arange(len(model.classes)))
    return -np.average((shares * log_proba).sum(axis=1), weights=rows.weight)


def _null_residuals(rows: Rows, table: tables.Arrays, options: Options) -> np.ndarray:
    """Return each row's weighted residual for each class, when all coefficients are 0."""
    zeros, has_offset = np.zeros((len(rows.y), 1)), table.columns.has_offset
    nothing = tables.Arrays(table.rows._replace(X=zeros), tables.Columns(1, None, has_offset))
    (null,) = _along(intake.read(nothing, options), options, np.zeros(1), np.ones(1))
    proba = null.predict_proba(zeros, offset=rows.offset if has_offset else None)
    return rows.weight[:, None] * (proba - labels.shares(rows.y, np.arange(proba.shape[1])))
