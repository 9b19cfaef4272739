"""The way to the optimum in an ordinary call, chosen by the size and kind of the problem."""

import numpy as np

from jaxlogreg._data.firth import WithFirth
from jaxlogreg._data.source import Source
from jaxlogreg._data.threads import quiet_blas
from jaxlogreg._fitting.conditioning import triangle
from jaxlogreg._fitting.ordinary import wide
from jaxlogreg._fitting.ordinary.descent import Descent
from jaxlogreg._fitting.ordinary.screening import WorkingSet
from jaxlogreg._fitting.ordinary.survey import Route, route, survey
from jaxlogreg._fitting.problem import MOST_STEPS, Problem
from jaxlogreg._objective.custom import Custom
from jaxlogreg._objective.evaluation import Rows, row_terms
from jaxlogreg._solvers.drivers import Report
from jaxlogreg._solvers.lbfgs import LBFGS
from jaxlogreg._solvers.proximal import exact_solver
from jaxlogreg._status import Status

ROUGH = np.float64(1e-5)  # A sample's optimum is further than this from the table's anyway.


class Search(Descent):
    """A descent that has surveyed its data.

    Attributes:
        given: The source without Firth's penalty.
    """

    def __init__(
        self, problem: Problem, source: Source, report: Report, way: Route | None = None
    ) -> None:
        self.problem, self.route = problem, way or route(problem, source)
        self.rough, basis, self.coarse, fine = survey(problem, source, self.route)
        rows = self.coarse.rows
        objective = problem.objective(basis, rows.weight.sum())
        super().__init__(
            objective, source, fine, problem.start(objective, rows), problem.newton(rows), report
        )
        self.given, self.source = source, WithFirth(source) if problem.firth else source
        self._cold, self._working_set = problem.init is None, WorkingSet(self)
        if not self._cold and self.route != "hessian" and problem.max_iter is None:
            self._drop_wild_start()

    @property
    def most_steps(self) -> int:
        return MOST_STEPS if self.route == "hessian" else 10 * MOST_STEPS

    def repenalise(self, problem: Problem) -> None:
        """Go on to a problem that differs only in the strength of its penalties."""
        self.problem, self.history, self.kept = problem, [], None
        self.objective = self.objective._replace(l2=problem.l2, l1=problem.l1)

    def minimise(self, limit: int) -> None:
        """Take up to `limit` steps with the built-in solver that the problem names."""
        name, cold, self._cold = self.problem.solver, self._cold, False
        if self.route == "screened":
            with quiet_blas:
                self._working_set.minimise(limit)
        elif self.route == "matrix-free":
            with quiet_blas:
                wide.minimise(self, limit, newton=name == "newton")
        else:
            sampled = self.fine is not self.given and name != "newton"
            if sampled and cold:
                self._start_from_samples()
            cheap_first = sampled or name == "lbfgs" or self.problem.firth
            if not (cheap_first and self.quasi(self.problem.tol, limit)):
                self.exact(limit)

    def recondition(self) -> None:
        """Move to coordinates in which the Hessian at the current point is a multiple of I.

        This resolves an optimum that rests on a few rows, or on a very weak penalty.
        """
        likelihood, old, l2, l1, _ = objective = self.objective
        size, point = np.abs(self.run.state.value), objective.shaped(self.point)
        # Separation has been ruled out, so a tiny objective is no longer a reason to give up.
        if not isinstance(likelihood, Custom):
            self.newton = self.newton._replace(floor=0 * size)
        if self.rough is None or l1 is not None or self.problem.firth:
            return

        def weighted(rows: Rows) -> np.ndarray:
            logits = ((old.design(rows.X) @ point).T + rows.offset).T
            curvature = np.abs(row_terms(likelihood, logits, rows).curvature)
            root = np.sqrt(curvature.sum(axis=1) if likelihood.shape else curvature)
            return old.unmixed().design(rows.X) * root[:, None] * old.free

        size += self.newton.floor
        R = self.source.gather(triangle(map(weighted, self.source.chunks()), len(l2)))
        new = self.rough._replace(basis=old, total=size).condition(R / np.sqrt(size), l2)
        if np.array_equal(new.free, old.free) and not new.cancels():
            self.objective = self.problem.objective(new, size)
            self.point, self.kept = new.from_centred(old.centred(point)).ravel(), None

    def _drop_wild_start(self) -> None:
        """Start afresh if the caller's start is far worse: it would cost thousands of passes."""
        objective = self.objective
        fresh = self.problem._replace(init=None).start(objective, self.coarse.rows)
        given, null = (
            objective.complete(point, self.coarse.total(objective, point, 1)).value
            for point in (self.point, fresh)
        )
        self.point = self.point if given < 3 * null else fresh

    def _start_from_samples(self) -> None:
        solver = exact_solver(self.newton._replace(tol=ROUGH), self.objective)
        state = self.loop(solver, self.coarse, self.point, 12).state
        if state.status == Status.CONVERGED:  # A sample can be separated when the table is not.
            solver = LBFGS(ROUGH, state.memory.curvature) if self.objective.l1 is None else solver
            self.point = self.loop(solver, self.fine, state.point, 3).state.point
