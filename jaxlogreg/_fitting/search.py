"""The way to the optimum in an ordinary call: cheap curvature first, exact curvature in doubt."""

from collections.abc import Callable

import numpy as np

from jaxlogreg._data.source import Source
from jaxlogreg._fitting.conditioning import triangle
from jaxlogreg._fitting.problem import Problem
from jaxlogreg._fitting.survey import survey
from jaxlogreg._objective.likelihood import Binary
from jaxlogreg._objective.objective import Objective, Rows
from jaxlogreg._solvers.curvature import Curvature
from jaxlogreg._solvers.drivers import Run, advance, python_loop, sliced_loop
from jaxlogreg._solvers.lbfgs import LBFGS
from jaxlogreg._solvers.state import Solver, State
from jaxlogreg._status import Status

ROUGH = np.float64(1e-5)  # A sample's optimum is further than this from the table's anyway.


class Search:
    """A minimisation in stages, each starting where the last one ended.

    Attributes:
        point: The best point so far, in the coordinates of `objective`.
        run: The last stage's state, with the count and history of all stages.
    """

    run: Run

    def __init__(self, problem: Problem, source: Source, report: Callable[[State], None]) -> None:
        self.problem, self.report, self.source = problem, report, source
        self.frame, basis, self.coarse, self.fine = survey(problem, self.source)
        self.objective = Objective(problem.likelihood, basis, problem.l2)
        self.newton = problem.newton(self.coarse.rows)
        self.point = problem.start(basis, self.coarse.rows)
        self.history: list[float] = []

    @property
    def status(self) -> Status:
        return Status(self.run.state.status)

    @property
    def converged(self) -> bool:
        return self.status == Status.CONVERGED

    def minimise(self, limit: int) -> None:
        """Take up to `limit` steps with the built-in solver that the problem names."""
        name = self.problem.solver
        sampled = self.fine is not self.source and name != "newton"
        if sampled and self.problem.init is None:
            self._start_from_samples()
        if not ((sampled or name == "lbfgs") and self._quasi_newton(limit)):
            self.exact_newton(limit)

    def exact_newton(self, limit: int) -> None:
        self._stage(self.newton, limit)

    def curvature(self) -> Curvature:
        """Return the fine sample's Hessian at the current point."""
        total = self.fine.total(self.objective, self.point, 2)
        state = advance(self.newton, self.objective, self.newton.init(self.point), total)
        return state.memory.curvature

    def recondition(self) -> None:
        """Move to coordinates in which the Hessian at the current point is a multiple of I.

        This resolves an optimum that rests on a few rows, or on a very weak penalty.
        """
        old, l2 = self.objective.basis, self.objective.l2
        centred = old.centred(self.point)

        def weighted(rows: Rows) -> np.ndarray:
            logits = old.design(rows.X) @ self.point + rows.offset
            root = np.sqrt(
                np.abs(self.objective.likelihood.weighted(logits, rows.y, rows.weight).curvature)
            )
            return old.unmixed().design(rows.X) * root[:, None] * old.free

        # Separation has been ruled out, so a tiny objective is no longer a reason to give up.
        size = np.abs(self.run.state.value)
        if isinstance(self.problem.likelihood, Binary):
            self.newton = self.newton._replace(floor=0 * size)
        size = size + self.newton.floor
        R = self.source.gather(triangle(map(weighted, self.source.chunks()), len(l2))) / np.sqrt(
            size
        )
        new = self.frame._replace(basis=old, total=size).condition(R, l2)
        if np.array_equal(new.free, old.free) and not new.cancels():
            self.objective = self.objective._replace(basis=new)
            self.point = new.from_centred(centred)

    def _start_from_samples(self) -> None:
        newton = self.newton._replace(tol=ROUGH)
        state = self._loop(newton, self.coarse, self.point, 12).state
        if state.status == Status.CONVERGED:  # A sample can be separated when the table is not.
            lbfgs = LBFGS(ROUGH, state.memory.curvature)
            self.point = self._loop(lbfgs, self.fine, state.point, 3).state.point

    def _quasi_newton(self, limit: int) -> bool:
        """Run L-BFGS on all rows, and return whether it provably reached the optimum.

        Its stopping test is sound while the preconditioner is regular and current. A logit that
        has moved by less than 1 has kept its curvature to within a factor of e.
        """
        rows = self.fine.rows
        for _ in range(3):
            before, curvature = self.point, self.curvature()
            if not curvature.regular:
                return False
            self._stage(LBFGS(self.problem.tol, curvature), min(limit, self._steps + 25))
            intercept, coef = self.objective.basis.to_raw(self.point - before)
            drift = np.abs(rows.X @ coef + intercept)[rows.weight > 0].max()
            if self.converged and drift < 1:
                return True
        return False

    @property
    def _steps(self) -> int:
        return max(len(self.history) - 1, 0)

    def _stage(self, solver: Solver, limit: int) -> None:
        state, history = self._loop(solver, self.source, self.point, limit - self._steps)
        self.point, self.history[-1:] = state.point, history
        self.run = Run(state._replace(n_iter=self._steps), np.array(self.history))

    def _loop(self, solver: Solver, source: Source, start: np.ndarray, limit: int) -> Run:
        if self.fine is self.source and (segment := self.fine.traceable()):
            return sliced_loop(solver, self.objective, segment, start, limit, self.report)
        return python_loop(solver, self.objective, source, start, limit, self.report)
