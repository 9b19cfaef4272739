"""A table and its folds, with the fits made of them so far."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxlogreg._arrays import to_host
from jaxlogreg._fitting import absent, intake, ordinary
from jaxlogreg._fitting.fit import finished_model, fit_quietly, model_of
from jaxlogreg._fitting.options import Options
from jaxlogreg._fitting.plan import Plan
from jaxlogreg._fitting.problem import Outcome, Problem, Solution
from jaxlogreg._fitting.standardize import deviations, median_basis
from jaxlogreg._input import tables
from jaxlogreg._model.model import Model
from jaxlogreg._model.path import Path
from jaxlogreg._model.standardized import marked
from jaxlogreg._objective.derivatives import Gradient
from jaxlogreg._objective.rows import Rows
from jaxlogreg._paths import folds, lanes
from jaxlogreg._paths.grids import Grid
from jaxlogreg._solvers.loop import Progress
from jaxlogreg._status import Status

SIDE_BY_SIDE = (
    "Newton steps by conjugate gradients, beside other penalties that share its reads of X"
)
LEAST_FITS = 8  # Fewer are as quick one at a time.


class Study:
    def __init__(self, table: tables.Arrays, options: Options, cv: Any, seed: int) -> None:
        self._table, self._options = table, options
        self._data = data = intake.read(table, options)
        source: Any = data.source
        self._rows = Rows(table.rows.X, *to_host(source.rows[1:]))
        self._units = np.ones(data.columns.width)
        if options.standardize:
            self._units = self._deviations()
        every = (
            []
            if cv is None
            else list(folds.split(cv, self._rows, data.classes, seed, table.groups))
        )
        self._folds = [fold for fold in every if fold.test.any()]
        self._n_left_out = sum(fold.n_left_out for fold in every)
        if every and not self._folds:
            raise ValueError(
                "No held-out row has a class that its fold trains on. Shuffle the folds."
            )
        self._grid: Grid | None = None
        self._models: list[Model] = []
        self._last_in_fold: list[Model | None] = [None] * len(self._folds)
        self._losses = np.zeros((len(self._folds), 0))

    def scale(self, name: str) -> float:
        """Return the size of a penalty that competes with the data."""
        if name == "l2":
            variance = 1 if self._options.standardize else np.mean(self._deviations() ** 2)
            return self._rows.weight.sum() * variance
        # The least l1 that keeps every coefficient at 0 is the loss's steepest slope there.
        problem = absent.left_out(self._problem(0, 1), self._data.has_weight)
        source: Any = absent.renumbered(self._data.source, problem.is_present)
        _, y, weight, offset = self._rows
        offset = offset if self._table.columns.has_offset else None
        n_classes = len(self._data.classes)
        options = self._options._replace(standardize=False, class_weight=None, n_classes=n_classes)
        null, _ = fit_quietly(np.zeros((len(y), 1)), y, weight, offset, options)
        intercept = (
            null.intercept if problem.is_present is None else null.intercept[problem.is_present]
        )
        with ordinary.solving():
            basis = median_basis(source, problem, problem.fit_intercept)
            point = basis.from_raw(intercept, np.zeros((len(self._units), *np.shape(intercept))))
            slopes = source.sum(Gradient(basis, problem.likelihood, point.ravel())).gradient
            slopes = slopes.reshape(len(basis.scale), -1)[1:].T / basis.scale[1:] / self._units
        return np.abs(slopes).max(initial=0)

    def along(self, grid: Grid) -> Path:
        """Fit at more penalties, and return the whole path so far."""
        self._grid = grid if self._grid is None else self._grid.followed_by(grid)
        models, losses = self._side_by_side(grid) or self._one_by_one(grid)
        self._models += models
        standardize = bool(self._options.standardize)
        l1, l2 = (marked(values) if standardize else values for values in self._grid[:2])
        path = l1, l2, tuple(self._models), standardize
        if not self._folds:
            return Path(*path)
        self._losses = np.c_[self._losses, losses]
        variance = self._mean_over_folds((self._losses - self.cv_loss) ** 2)
        cv_se = np.sqrt(variance / max(len(self._folds) - 1, 1))
        return Path(*path, self.cv_loss, cv_se, self._n_left_out)

    @property
    def cv_loss(self) -> np.ndarray:
        return self._mean_over_folds(self._losses)

    def _mean_over_folds(self, values: np.ndarray) -> np.ndarray:
        return np.average(values, axis=0, weights=[fold.test.sum() for fold in self._folds])

    def _deviations(self) -> np.ndarray:
        data = self._data
        problem = self._options.problem(data.columns, data.likelihood, data.narrow)
        with ordinary.solving():
            return deviations(data.source, problem)

    def _problem(self, l1: Any, l2: Any, init: Model | None = None) -> Problem:
        data, options = self._data, self._options._replace(l1=l1, l2=l2, init=init)
        problem = options.problem(data.columns, data.likelihood, data.narrow)
        return problem.in_units(self._units)

    def _side_by_side(self, grid: Grid) -> tuple[list[Model], np.ndarray] | None:
        """Return the models and the folds' held-out losses, if all can share their passes."""
        data, weight = self._data, self._rows.weight
        count = len(grid.l1) * (1 + len(self._folds))
        if len(data.classes) > 2 or data.source.traits.traceable or count < LEAST_FITS:
            return None
        problems = [self._problem(*penalties) for penalties in zip(grid.l1, grid.l2, strict=True)]
        first = self._problem(grid.l1[0], grid.l2[0], self._models[-1] if self._models else None)
        plan = self._options.plan(first, data.source)
        if data.columns.has_shrunk_levels and first.l1 is not None:
            return None
        alike = all((each.l1 is None) == (first.l1 is None) for each in problems)
        is_tall = plan.forms_hessian and plan.samples is not None
        if not alike or is_tall or plan.coordinates == "span":
            return None
        if any(len(each.unpenalised) for each in problems):
            return None
        outcome, _ = ordinary.outcome(plan, first, data)
        objective = outcome.task.objective
        if objective.basis.is_mixed:
            return None

        train, test = np.transpose(
            [(weight, weight), *(fold[:2] for fold in self._folds)], (1, 2, 0)
        )
        shares = train.sum(axis=0)[:, None] / weight.sum()
        l2 = np.array([shares * each.l2 for each in problems])
        l1 = None if first.l1 is None else np.array([shares * each.l1 for each in problems])
        times = (part / np.where(weight > 0, weight, 1)[:, None] for part in (train, test))
        with ordinary.solving():
            task = outcome.task._replace(coarse=None, fine=None)
            fits = lanes.fitted(task, outcome.progress.point, l1, l2, *times)
        if fits is None:
            return None

        schema = self._options.schema(
            data.columns, data.classes, data.source.place, SIDE_BY_SIDE, data.n_dropped
        )
        models = []
        for problem, (points, losses, _, n_iter) in zip(
            problems, zip(*fits, strict=True), strict=True
        ):
            value = losses[0] + objective._replace(l1=problem.l1, l2=problem.l2).penalty(points[0])
            intercept, coef = objective.to_raw(points[0])
            ending = Status.CONVERGED, losses[0], int(n_iter), np.array([value])
            solution = Solution(intercept, coef, objective.basis.free, *ending)
            models.append(model_of(solution, problem, schema))
        return models, (fits.held_out / test.sum(axis=0)).T[1:]

    def _one_by_one(self, grid: Grid) -> tuple[list[Model], np.ndarray]:
        init = self._models[-1] if self._models else None
        models = [model for model, *_ in self._fits(self._data, grid, 1, init)]
        losses = []
        for number, (train, test, has_weight, _) in enumerate(self._folds):
            source: Any = self._data.source
            data = self._data._replace(source=source.replace(weight=train), has_weight=has_weight)
            share, held_out = train.sum() / self._rows.weight.sum(), source.replace(weight=test)
            own = []
            try:
                for model, end, is_present in self._fits(
                    data, grid, share, self._last_in_fold[number]
                ):
                    rows = absent.renumbered(held_out, is_present)
                    with ordinary.solving():
                        loss = end.task.objective.ask(rows, Gradient, end.progress.point).value
                    own.append(loss / test.sum())
                    self._last_in_fold[number] = model
            except ValueError as error:
                error.add_note(f"This happened in the training rows of fold {number}.")
                raise
            losses.append(own)
        return models, np.array(losses)

    def _fits(
        self, whole: intake.Data, grid: Grid, share: float, init: Model | None
    ) -> Iterator[tuple[Model, Outcome, np.ndarray | None]]:
        """Yield a fit at each penalty, each going on from the one before."""
        last: Outcome | None = None
        last_kind: tuple[Plan, bool, bytes] | None = None
        for l1, l2 in zip(grid.l1, grid.l2, strict=True):
            problem = absent.left_out(self._problem(share * l1, share * l2, init), whole.has_weight)
            data = whole._replace(source=absent.renumbered(whole.source, problem.is_present))
            plan = self._options.plan(problem._replace(init=None), data.source)
            kind = plan, problem.l1 is None, problem.unpenalised.tobytes()
            # The survey still holds if the same columns have the same kinds of penalty.
            if last is None or kind != last_kind or last.fallback:
                last = None
            else:
                last = last._replace(progress=Progress.at(last.progress.point))
            last, last_kind = ordinary.outcome(plan, problem, data, last)[0], kind
            yield (
                (init := finished_model(plan, problem, last, data, self._options)),
                last,
                problem.is_present,
            )
