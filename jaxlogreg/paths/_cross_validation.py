"""A table and its folds, with the fits made of them so far."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg._common.arrays import Array, is_constant, to_host
from jaxlogreg._data import reading
from jaxlogreg._data.penalties import PenaltyLike, penalty
from jaxlogreg._data.standardized import Standardized
from jaxlogreg._data.tables import Table
from jaxlogreg._engine.coordinates.standardize import deviations
from jaxlogreg._engine.objective.derivatives import Gradient
from jaxlogreg._engine.objective.objective import Objective
from jaxlogreg._engine.objective.rows import Rows
from jaxlogreg._engine.optimum import absent
from jaxlogreg._engine.optimum.ties import Ties
from jaxlogreg._engine.policy import Plan
from jaxlogreg._engine.problem import Outcome, Problem, Solution
from jaxlogreg._engine.solver.task import Progress
from jaxlogreg._engine.sources.source import Resident
from jaxlogreg.errors import Status
from jaxlogreg.fitting import _eager
from jaxlogreg.fitting._fit import finished_model, model_of
from jaxlogreg.fitting._options import Options
from jaxlogreg.model._model import Model
from jaxlogreg.paths import _counts, _folds, _scales
from jaxlogreg.paths._batches import Batches, Fit, batch_size
from jaxlogreg.paths._folds import FoldsLike
from jaxlogreg.paths._grids import Grid
from jaxlogreg.paths._leave_one_out import LeaveOneOut
from jaxlogreg.paths._path import Path

Start = tuple[Array, Array] | None


class FoldFit(NamedTuple):
    intercept: Array
    coef: Array
    n_iter: int

    @classmethod
    def of(cls, problem: Problem, end: Outcome) -> "FoldFit":
        estimates = end.task.objective.estimates(end.progress.point)
        return cls(*absent.put_back(*estimates, problem.is_present), int(end.progress.n_iter))


class CrossValidation:
    """The fits of a table and of its folds.

    Args:
        factor: Multiplies each column's penalties.
        scales_penalty: Give each fold its share of the penalty. scikit-learn gives each all of it.
        weights: What kind they are, if the caller says.
    """

    def __init__(
        self,
        table: Table,
        options: Options,
        cv: FoldsLike | None,
        seed: int = 0,
        factor: PenaltyLike = 1.0,
        scales_penalty: bool = True,
        weights: str | None = None,
    ) -> None:
        self._options, self._scales_penalty = options, scales_penalty
        data = _checked(table, options)
        self._weights, counts = None, None
        if _folds.are_ours(cv, table.groups) and not is_constant(table.rows.weight, 1):
            if (counted := _counts.as_counts(table, weights)) is not None:
                data = data if counted[0] is table else _checked(counted[0], options)
                table, counts = counted
            self._weights = "sampling" if counts is None else "counts"
        source = data.source
        assert isinstance(source, Resident)
        self._data, self._source = data, source
        self._rows = Rows(table.rows.X, *to_host(source.rows[1:]))
        self._units: Array = np.ones(data.columns.width)
        if options.standardize:
            self._units = self._deviations()
        self._factor = penalty("penalty_factor", factor, data.columns, rest=1.0)
        if data.columns.width and not self._factor.any():
            raise ValueError("penalty_factor is 0 for every column, so there is no path. Use fit.")
        self._leave_one_out, every = None, []
        if _folds.is_loo(cv):
            self._leave_one_out = LeaveOneOut(source, table.rows.X, len(data.classes), counts)
        elif cv is not None:
            how = seed, table.groups, counts, options.fit_intercept
            every = list(_folds.split(cv, self._rows, data.classes, *how))
        self._folds = [fold for fold in every if fold.test.any()]
        self._n_left_out = sum(fold.n_left_out for fold in every)
        if every and not self._folds:
            raise ValueError(
                "No held-out row has a class that its fold trains on. Shuffle the folds."
            )
        self._grid: Grid | None = None
        self._models: list[Model] = []
        self._last_in_fold: list[Start] = [None] * len(self._folds)
        self._losses = np.zeros((len(self._folds), 0))
        self._scores: list[tuple[float, float]] = []

    def ends(self, name: str) -> tuple[float, float]:
        """Return the first and the last value of an automatic penalty."""
        if name == "l2":
            return _scales.of_ridge(self._problem(0, 1), self._data, self._units)
        return _scales.of_lasso(self._problem(1, 0), self._data, self._rows, self._options)

    def along(self, grid: Grid) -> Path:
        """Fit at more penalties, and return the whole path so far."""
        self._grid = grid if self._grid is None else self._grid.followed_by(grid)
        problems = [self._problem(*penalties) for penalties in zip(grid.l1, grid.l2, strict=True)]
        with _eager.solving():
            models, losses = self._with_losses(problems)
        self._models += models
        standardize = bool(self._options.standardize)
        l1: np.ndarray | Standardized = self._grid.l1
        l2: np.ndarray | Standardized = self._grid.l2
        if standardize:
            l1, l2 = (Standardized(own, is_per_column=own.ndim == 2) for own in self._grid[:2])
        path = l1, l2, tuple(self._models), standardize
        if self._leave_one_out is not None:
            with _eager.solving(threads_in_blas=True):
                self._scores += map(self._leave_one_out.score, models)
            cv_loss, cv_se = np.transpose(self._scores)
            return Path(*path, cv_loss, cv_se, self._leave_one_out.n_left_out, self._weights)
        if not self._folds:
            return Path(*path)
        self._losses = np.c_[self._losses, losses]
        cv_loss = self._mean_over_folds(self._losses)
        variance = self._mean_over_folds((self._losses - cv_loss) ** 2)
        cv_se = np.sqrt(variance / max(len(self._folds) - 1, 1))
        return Path(*path, cv_loss, cv_se, self._n_left_out, self._weights)

    def in_folds(self, grid: Grid) -> list[list[FoldFit]]:
        """Return each fold's fit at each penalty, with none of all the rows."""
        problems = [self._problem(*penalties) for penalties in zip(grid.l1, grid.l2, strict=True)]
        train, numbers = np.array([fold.train for fold in self._folds]), range(len(self._folds))
        with _eager.solving():
            if not (together := self._in_batches(problems, train, train)):
                return [[FoldFit.of(*fit) for fit in self._in_fold(k, problems)] for k in numbers]
        objective, fits = together
        return [
            [FoldFit(*objective.to_raw(fit.points[k]), fit.n_iter) for fit in fits] for k in numbers
        ]

    def _share(self, train: Array) -> float:
        return float(train.sum() / self._rows.weight.sum()) if self._scales_penalty else 1.0

    def _mean_over_folds(self, values: np.ndarray) -> np.ndarray:
        return np.average(values, axis=0, weights=[fold.test.sum() for fold in self._folds])

    def _deviations(self) -> Array:
        with _eager.solving():
            return deviations(self._source, self._options.problem(self._data))

    def _problem(self, l1: ArrayLike, l2: ArrayLike) -> Problem:
        l1, l2 = (self._factored(name, own) for name, own in (("l1", l1), ("l2", l2)))
        return self._options._replace(l1=l1, l2=l2).problem(self._data).in_units(self._units)

    def _factored(self, name: str, strength: ArrayLike) -> ArrayLike:
        if not self._factor.ndim and self._factor == 1:
            return strength
        return penalty(name, strength, self._data.columns) * self._factor

    def _last_start(self) -> Start:
        return (self._models[-1].intercept, self._models[-1].coef) if self._models else None

    def _with_losses(self, problems: list[Problem]) -> tuple[list[Model], np.ndarray]:
        """Return the models of all the rows, and each fold's held-out losses."""
        data, weight = self._data, self._rows.weight
        train = np.array([weight, *(fold.train for fold in self._folds)])
        scored = np.array([weight, *(fold.test for fold in self._folds)])
        if together := self._in_batches(problems, train, scored):
            objective, batched = together
            models = [self._model(objective, *own) for own in zip(problems, batched, strict=True)]
            losses = np.transpose([fit.losses[1:] for fit in batched])
        else:
            fits = self._fits(data, problems, self._last_start())
            models = [finished_model(*fit, data, self._options) for fit in fits]
            losses = np.zeros((len(self._folds), len(problems)))
            for number, fold in enumerate(self._folds):
                test = self._source.reweighted(fold.test)
                for k, (problem, end) in enumerate(self._in_fold(number, problems)):
                    rows = absent.renumbered(test, problem.is_present)
                    point = end.progress.point
                    losses[number, k] = end.task.objective.ask(rows, Gradient, point).value
        return models, losses / scored[1:].sum(axis=1, keepdims=True)

    def _in_batches(
        self, problems: list[Problem], train: np.ndarray, scored: np.ndarray
    ) -> tuple[Objective, list[Fit]] | None:
        """Return the fits of some sets of rows, if all can share their passes."""
        data, first = self._data, problems[0]
        plan = self._options.plan(first, data.source, n_fits=len(problems))
        size = batch_size(plan, len(problems) * len(train))
        is_bounded = first.nonsmooth is not None and first.nonsmooth.has_bounds
        if size == 1 or is_bounded or len({_kind(problem) for problem in problems}) > 1:
            return None
        outcome, _ = _eager.outcome(plan, first._replace(init=self._last_start()), data)
        if outcome.task.objective.basis.is_whitened:
            return None

        shares = np.array([[self._share(own)] for own in train])
        l2 = np.array([shares * each.l2 for each in problems])
        strengths = [
            shares * each.nonsmooth.strength for each in problems if each.nonsmooth is not None
        ]
        l1 = np.array(strengths) if strengths else None
        has_ties = l1 is not None and data.columns.has_shrunk_levels
        batches = Batches(plan, outcome.task, l1, l2, train, scored, has_ties)
        fits = batches.fitted(outcome.progress.point, size)
        return None if fits is None else (outcome.task.objective, fits)

    def _model(self, objective: Objective, problem: Problem, fit: Fit) -> Model:
        point, nll = fit.points[0], fit.losses[0]
        value = nll + objective.replace(nonsmooth=problem.nonsmooth, l2=problem.l2).penalty(point)
        solution = Solution(
            *objective.to_raw(point),
            free=objective.basis.free,
            status=Status.CONVERGED,
            nll=nll,
            n_iter=fit.n_iter,
            history=np.array([value]),
            l2=problem.l2,
        )
        return model_of(solution, problem, self._options.schema(self._data, fit.plan))

    def _in_fold(self, number: int, problems: list[Problem]) -> Iterator[tuple[Problem, Outcome]]:
        train, _, has_weight, _ = self._folds[number]
        data = self._data._replace(source=self._source.reweighted(train), has_weight=has_weight)
        scaled = [each.scaled(self._share(train)) for each in problems]
        try:
            for _, problem, end in self._fits(data, scaled, self._last_in_fold[number]):
                yield problem, end
        except ValueError as error:
            error.add_note(f"This happened in the training rows of fold {number}.")
            raise
        self._last_in_fold[number] = _estimates(problem, end)

    def _fits(
        self, whole: reading.Data, problems: list[Problem], init: Start
    ) -> Iterator[tuple[Plan, Problem, Outcome]]:
        """Yield a fit at each penalty, each going on from those before."""
        for _, alike in itertools.groupby(problems, _kind):
            run = [absent.left_out(each._replace(init=init), whole.has_weight) for each in alike]
            data = whole._replace(source=absent.renumbered(whole.source, run[0].is_present))
            plan, ties = self._options.plan(run[0], data.source, n_fits=len(run)), Ties(data.source)
            ends: list[Outcome] = []
            for k, problem in enumerate(run):
                last = None
                if ends and ends[-1].is_fallback:  # Its coordinates served only that penalty.
                    problem = problem._replace(
                        init=ends[-1].task.objective.to_raw(ends[-1].progress.point)
                    )
                    ends = []
                elif ends:
                    last = _continued(plan, ends, run[max(k - 2, 0) : k + 1])
                ends = [*ends[-1:], _eager.outcome(plan, problem, data, last, ties)[0]]
                yield plan, problem, ends[-1]
            init = _estimates(problem, ends[-1])


def _checked(table: Table, options: Options) -> reading.Data:
    data = reading.for_fit(table, options.reading, options.target)
    data.source.require_finite()
    return data


def _kind(problem: Problem) -> tuple[bool, bool, bytes]:
    """Return what must be alike for two problems to share a plan and their preprocessing."""
    return (
        problem.nonsmooth is None,
        bool((problem.l2[1:] == problem.l2[-1]).all()),
        np.asarray(problem.unpenalised).tobytes(),
    )


def _estimates(problem: Problem, end: Outcome) -> Start:
    return absent.put_back(*end.task.objective.to_raw(end.progress.point), problem.is_present)


def _continued(plan: Plan, ends: list[Outcome], problems: list[Problem]) -> Outcome:
    """Return the last outcome as a start for the last problem, with its curvature."""
    last = ends[-1]
    point, memory = last.progress.point, last.progress.memory
    strengths = [
        each.l2.sum() + (0 if each.nonsmooth is None else each.nonsmooth.strength.sum())
        for each in problems
    ]
    if (
        len(ends) == 2 and last.row_space is None
    ):  # A path is nearly straight in the penalty's logarithm.
        before, ahead = np.diff(np.log(strengths))
        if 0 < ahead / before < 2 and abs(ahead) < 1:
            further = point + ahead / before * (point - ends[0].progress.point)
            point = (
                further
                if problems[-1].nonsmooth is None
                else np.where(further * point > 0, further, 0)
            )
    progress = Progress.at(point)
    if memory is not None and not plan.needs_hessian and plan.sample_rows is None:
        progress = progress._replace(memory=memory.for_another_fit())
    return last._replace(progress=progress)
