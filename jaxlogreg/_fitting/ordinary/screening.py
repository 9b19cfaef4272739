"""L1 fits of many columns: solve on the few that can be non-zero, then check all the others."""

import numpy as np

from jaxlogreg._data.matrix import Matrix
from jaxlogreg._fitting.ordinary.descent import Descent
from jaxlogreg._fitting.problem import require_small
from jaxlogreg._objective.basis import Basis
from jaxlogreg._solvers.drivers import Run


class WorkingSet:
    """The columns in play. A path keeps them, and their Hessian, for as long as they suffice."""

    def __init__(self, whole: Descent) -> None:
        self._whole, self._chosen = whole, np.zeros(len(whole.objective.l2), bool)
        self._before: np.ndarray | None = None
        self._part: Descent | None = None
        self._gradient: tuple[np.ndarray, np.ndarray] | None = None

    def minimise(self, limit: int) -> None:
        whole = self._whole
        self._grow(afresh=True)
        # Along a path, a coefficient that is moving is likely to move as far again.
        last, before = whole.point, self._before if self._before is not None else whole.point
        onward, self._before = 2 * last - before, last
        whole.point = np.where((before != 0) & (onward * last > 0), onward, last)
        while True:
            part, objective, chosen = self._part, whole.objective, self._chosen
            assert part is not None
            scale, entries = objective.basis.scale[chosen], objective.spread(chosen)
            part.objective = objective._replace(
                basis=Basis(
                    np.zeros(len(scale) - 1), np.ones(len(scale)), objective.basis.free[chosen]
                ),
                l2=objective.ridge[chosen],
                l1=objective.l1[chosen] * scale,
                gauge=None if objective.gauge is None else objective.gauge[chosen],
            )
            part.point, part.history = whole.point[entries], []
            if not part.quasi(part.newton.tol, limit - whole.steps):
                part.exact(limit - whole.steps)
            point = np.zeros(len(entries))
            point[entries] = part.point
            whole.record(Run(part.run.state._replace(point=point), part.run.history))
            if not (whole.converged and self._grow()):
                return

    def _grow(self, afresh: bool = False) -> bool:
        """Add the columns that break the optimality conditions, and return whether any did.

        If any did and `afresh`, columns at 0 compete for their places too. Otherwise none leaves,
        which makes sure of an end.
        """
        whole, chosen, objective = self._whole, self._chosen, self._whole.objective
        if chosen.all():
            return False
        if self._gradient is None or self._gradient[0] is not whole.point:
            self._gradient = whole.point, whole.source.total(objective, whole.point, 1).gradient
        pull = np.abs(self._gradient[1]) / objective.kinks
        pull[(whole.point != 0) | (objective.kinks == 0)] = np.inf
        pull = pull.reshape(len(chosen), -1).max(axis=1)
        if not (pull[~chosen] > 1 + 1e-12).any():
            return False
        chosen &= (pull == np.inf) | (not afresh)
        pull[chosen] = -1
        breaking, size = np.count_nonzero(pull > 1), np.count_nonzero(chosen)
        # Take the runners-up too, which the next penalty would ask for; but at most double.
        count = max(min(breaking, size) + size // 3 + 30, np.count_nonzero(pull == np.inf))
        chosen[np.argsort(-pull)[:count]] = True
        require_small(objective.spread(chosen).sum(), "Raise l1, so that fewer are non-zero.")
        columns = whole.fine.picked(objective.basis, np.flatnonzero(chosen[1:]))
        source = Matrix(whole.fine.rows._replace(X=columns), objective.basis)
        self._part = Descent(objective, source, source, whole.point, whole.newton, whole.report)
        return True
