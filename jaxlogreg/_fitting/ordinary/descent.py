"""A minimisation in stages: cheap curvature first, and exact curvature in doubt."""

from typing import Any

import numpy as np

from jaxlogreg._data.host import Host
from jaxlogreg._data.matrix import Matrix
from jaxlogreg._data.source import Source
from jaxlogreg._objective.evaluation import Evaluation
from jaxlogreg._objective.objective import Objective
from jaxlogreg._solvers.active_set import Quadratic
from jaxlogreg._solvers.curvature import factorize
from jaxlogreg._solvers.drivers import Report, Run, python_loop, sliced_loop
from jaxlogreg._solvers.lbfgs import LBFGS
from jaxlogreg._solvers.newton import Newton
from jaxlogreg._solvers.proximal import exact_solver
from jaxlogreg._solvers.state import Solver
from jaxlogreg._status import Status


class Descent:
    """Each stage starts where the last one ended.

    Attributes:
        fine: The rows that a cheap Hessian is taken from: a sample, or `source` itself.
        point: The best point so far, in the coordinates of `objective`.
        run: The last stage's state, with the count and history of all stages.
    """

    run: Run

    def __init__(
        self,
        objective: Objective,
        source: Source,
        fine: Host | Matrix,
        point: np.ndarray,
        newton: Newton,
        report: Report,
    ) -> None:
        self.objective, self.source, self.fine, self.point = objective, source, fine, point
        self.newton, self.report = newton, report
        self.history: list[float] = []
        self.kept: tuple[np.ndarray, Any] | None = None  # The last cheap Hessian, and its point.

    @property
    def status(self) -> Status:
        return Status(self.run.state.status)

    @property
    def converged(self) -> bool:
        return self.status == Status.CONVERGED

    @property
    def steps(self) -> int:
        return max(len(self.history) - 1, 0)

    def exact(self, limit: int) -> None:
        """Take Newton steps, each with the Hessian of all rows."""
        self.stage(exact_solver(self.newton, self.objective), limit)

    def quasi(self, tol: np.float64, limit: int) -> bool:
        """Take steps with a cheap Hessian, and return whether they provably reached the optimum.

        Their stopping test is sound while that Hessian is regular and current. A logit that has
        moved by less than 1 has kept its curvature to within a factor of e.
        """
        for _ in range(4):
            anchor, curvature = self.kept = self.kept or (self.point, self.curvature())
            if not curvature.regular:
                break
            solver: Any = LBFGS(tol, curvature)
            if self.objective.l1 is not None:
                solver = exact_solver(self.newton, self.objective)._replace(fixed=curvature)
            self.stage(solver, min(limit, self.steps + (25 if self.objective.l1 is None else 12)))
            if self.converged and self.fine.drift(self.objective, self.point - anchor) < 1:
                return True
            if self.status == Status.STALLED:
                break
            self.kept = None
        self.kept = None
        return False

    def curvature(self) -> Any:
        """Return the Hessian of `fine` at the current point, ready to step with."""
        objective, floor = self.objective, self.newton.floor
        at = objective.complete(self.point, self.fine.total(objective, self.point, 2))
        if objective.l1 is None:
            return factorize(at.curvature, at.reach, abs(at.value) + floor)
        return Quadratic(at, floor, objective.spread(objective.unpenalised))

    def stage(self, solver: Solver, limit: int, known: Evaluation | None = None) -> None:
        self.record(self.loop(solver, self.source, self.point, limit - self.steps, known))

    def record(self, run: Run) -> None:
        self.point, self.history[-1:] = run.state.point, run.history
        self.run = Run(run.state._replace(n_iter=self.steps), np.array(self.history))

    def loop(
        self,
        solver: Solver,
        source: Source,
        start: np.ndarray,
        limit: int,
        known: Evaluation | None = None,
    ) -> Run:
        small = isinstance(source, Host) and self.fine is self.source and len(start) <= 200
        if small and isinstance(solver, Newton | LBFGS) and (segment := source.traceable()):  # type: ignore[attr-defined]
            return sliced_loop(solver, self.objective, segment, start, limit, self.report)
        return python_loop(solver, self.objective, source, start, limit, self.report, known)
