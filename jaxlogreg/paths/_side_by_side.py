"""A binary path and its folds, fitted many at a time so that they share each read of X.

Every few penalties are fitted roughly, each from the one before. All the others then start between
those, where their signs are nearly known, and are finished as the columns of one product.
"""

from typing import NamedTuple

import numpy as np

from jaxlogreg._common.arrays import Array
from jaxlogreg._engine import policy
from jaxlogreg._engine.likelihoods.side_by_side import SideBySide
from jaxlogreg._engine.objective.design import Design
from jaxlogreg._engine.objective.query import AtPoint
from jaxlogreg._engine.objective.rows import Rows
from jaxlogreg._engine.optimum.ties import Ties
from jaxlogreg._engine.penalties.lasso import Lasso
from jaxlogreg._engine.policy import ANCHOR_TOL, Plan
from jaxlogreg._engine.problem import Task
from jaxlogreg._engine.run import NO_LIMIT, minimise
from jaxlogreg._engine.solver.loop import Progress
from jaxlogreg._engine.sources.source import Resident
from jaxlogreg.errors import Status


class Fit(NamedTuple):
    """The fits at one penalty.

    Attributes:
        points: Each set's, in the coordinates of the task.
        losses: Each set's, over the rows that it is scored on.
    """

    points: np.ndarray
    losses: np.ndarray
    n_iter: int
    plan: str


class _Losses(AtPoint[Array]):
    """Each fit's loss."""

    def __call__(self, Z: Design, rows: Rows) -> Array:
        return self.terms(Z, rows).loss.sum(axis=0)


class Lanes:
    """The fits of some sets of rows at some penalties.

    Args:
        plan: That of one fit of all the rows, like `task`, whose coordinates are not mixed.
        l1: Shape (penalties, sets, columns + 1), or None. Likewise `l2`.
        train: Each row's weight in each set, shape (sets, rows). Likewise `scored`.
        has_ties: Whether a lasso's solutions can tie.
    """

    def __init__(
        self,
        plan: Plan,
        task: Task,
        l1: Array | None,
        l2: Array,
        train: np.ndarray,
        scored: np.ndarray,
        has_ties: bool,
    ) -> None:
        self._plan, self._task, self._l1, self._l2 = plan, task, l1, l2
        assert isinstance(task.source, Resident)
        source, (_, y, weight, _) = task.source, task.source.rows
        counted, self._sets = np.where(weight > 0, weight, 1), len(train)
        shares = [] if (train == weight).all() else [train / counted]
        self._training = source.replace(y=np.vstack([y, *shares]).T)
        self._scored = source.replace(y=np.vstack([y, scored / counted]).T)
        self._ties = [Ties(source.replace(weight=own)) for own in train] if has_ties else []

    def fitted(self, start: Array, n_lanes: int) -> list[Fit] | None:
        """Return the fits, or None if any of them needs more care than it can be given here."""
        count, sets, _ = self._l2.shape
        groups, rough = policy.anchors(count, sets), [np.tile(start, (1, sets, 1))]
        anchors = np.concatenate(groups)
        for some in groups:
            _, end = self._solved(some, rough[-1][[-1] * len(some)], is_rough=True)
            rough.append(self._by_fit(end.point))
        shares = np.array([np.interp(range(count), anchors, unit) for unit in np.eye(len(anchors))])
        starts = np.tensordot(shares.T, np.concatenate(rough[1:]), 1)

        fits = []
        for chosen in np.array_split(np.arange(count), min(-(-count * sets // n_lanes), count)):
            plan, end = self._solved(chosen, starts[chosen], is_rough=False)
            if end.status != Status.CONVERGED:
                return None
            points = self._untied(chosen, self._by_fit(end.point))
            query = _Losses(
                self._task.objective.basis, self._likelihood(len(chosen)), self._flat(points)
            )
            losses = self._scored.sum(query).reshape(-1, sets)
            words = plan.describe(end.offer, int(end.passes))
            fits += [Fit(*own, int(end.n_iter), words) for own in zip(points, losses, strict=True)]
        return fits

    def _solved(
        self, chosen: np.ndarray, points: np.ndarray, is_rough: bool
    ) -> tuple[Plan, Progress]:
        lanes, task = len(chosen) * self._sets, self._task
        objective = task.objective._replace(
            likelihood=self._likelihood(len(chosen)),
            l2=self._l2[chosen].reshape(lanes, -1),
            kinks=None if self._l1 is None else Lasso(self._l1[chosen].reshape(lanes, -1)),
        )
        # The gap of their sum could all be one fit's.
        tol = np.float64(max(ANCHOR_TOL * is_rough, task.tol / lanes))
        joint = task._replace(
            objective=objective, source=self._training, coarse=None, fine=None, tol=tol
        )
        plan = policy.in_lanes(self._plan, lanes, is_rough)
        return plan, minimise(plan, joint, Progress.at(self._flat(points)), NO_LIMIT)

    def _untied(self, chosen: np.ndarray, points: np.ndarray) -> np.ndarray:
        if self._l1 is None:
            return points
        for own, penalty in zip(points, chosen, strict=True):
            for k, ties in enumerate(self._ties):
                objective = self._task.objective._replace(
                    kinks=Lasso(self._l1[penalty, k]), l2=self._l2[penalty, k]
                )
                own[k] = ties.shortest(objective, own[k])
        return points

    def _likelihood(self, n_penalties: int) -> SideBySide:
        return SideBySide(np.arange(n_penalties * self._sets) % self._sets)

    def _by_fit(self, point: Array) -> np.ndarray:
        return np.asarray(point).reshape(self._l2.shape[2], -1, self._sets).transpose(1, 2, 0)

    @staticmethod
    def _flat(points: np.ndarray) -> np.ndarray:
        return points.transpose(2, 0, 1).ravel()
