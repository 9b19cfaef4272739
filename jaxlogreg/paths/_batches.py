"""A binary path and its folds, fitted many at a time so that they share each read of X.

Every few penalties are fitted roughly, each from the one before. All the others then start between
those, where their signs are nearly known, and are finished as the columns of one product.
"""

from typing import NamedTuple

import numpy as np

from jaxlogreg._common.arrays import Array
from jaxlogreg._engine import policy, working_set
from jaxlogreg._engine.likelihoods.binary_batch import BinaryBatch
from jaxlogreg._engine.objective.design import Design
from jaxlogreg._engine.objective.query import AtPoint
from jaxlogreg._engine.objective.rows import Rows
from jaxlogreg._engine.optimum.ties import Ties
from jaxlogreg._engine.penalties.lasso import Lasso
from jaxlogreg._engine.policy import Plan
from jaxlogreg._engine.solver.task import NO_LIMIT, Progress, Task
from jaxlogreg._engine.sources.source import Resident
from jaxlogreg.errors import Status

MOST_MEMBERS = 32  # More gain nothing in a matrix product, and differ more in their working sets.
LEAST_MEMBERS = 8  # Fewer are as quick one at a time.
ANCHOR_SPACING = 8  # The penalty of an automatic grid falls by a third.
ANCHOR_MEMBERS = 12  # So few cost a pass little more than one does.
MOST_ANCHORS = 4  # Fitted at once. A further one would start too far from its optimum.
ANCHOR_TOL = 1e-4  # Less than what interpolating between them loses.


def batch_size(plan: Plan, n_fits: int) -> int:
    """Return how many of a path's fits to make at a time."""
    is_plain = plan.shape.n_logits == 1 and plan.request.n_unpenalised == 0
    is_plain &= not plan.traits.compiled and plan.sample_rows is None
    is_plain &= plan.coordinates != "row space"
    return MOST_MEMBERS if is_plain and n_fits >= LEAST_MEMBERS else 1


def _anchors(n_penalties: int, n_sets: int) -> list[np.ndarray]:
    """Return the positions of the penalties that are fitted roughly, in their batches."""
    positions = np.unique(np.r_[0:n_penalties:ANCHOR_SPACING, n_penalties - 1])
    size = min(max(ANCHOR_MEMBERS // n_sets, 1), MOST_ANCHORS)
    return [positions[first : first + size] for first in range(0, len(positions), size)]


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


class Batches:
    """The fits of some sets of rows at some penalties.

    Args:
        plan: That of one fit of all the rows, like `task`, whose coordinates are not whitened.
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

    def fitted(self, start: Array, size: int) -> list[Fit] | None:
        """Return the fits, or None if any of them needs more care than it can be given here."""
        count, sets, _ = self._l2.shape
        groups, rough = _anchors(count, sets), [np.tile(start, (1, sets, 1))]
        anchors = np.concatenate(groups)
        for some in groups:
            _, end = self._solved(some, rough[-1][[-1] * len(some)], is_rough=True)
            rough.append(self._by_fit(end.point))
        shares = np.array([np.interp(range(count), anchors, unit) for unit in np.eye(len(anchors))])
        starts = np.tensordot(shares.T, np.concatenate(rough[1:]), 1)

        fits = []
        for chosen in np.array_split(np.arange(count), min(-(-count * sets // size), count)):
            plan, end = self._solved(chosen, starts[chosen], is_rough=False)
            if np.any(end.status != Status.CONVERGED):
                return None
            points = self._untied(chosen, self._by_fit(end.point))
            query = _Losses(
                self._task.objective.basis, self._likelihood(len(chosen)), self._flat(points)
            )
            losses = self._scored.sum(query).reshape(-1, sets)
            words = plan.describe(end.preconditioner, int(end.passes))
            fits += [Fit(*own, int(end.n_iter), words) for own in zip(points, losses, strict=True)]
        return fits

    def _solved(
        self, chosen: np.ndarray, points: np.ndarray, is_rough: bool
    ) -> tuple[Plan, Progress]:
        size, task = len(chosen) * self._sets, self._task
        objective = task.objective.replace(
            likelihood=self._likelihood(len(chosen)),
            l2=self._l2[chosen].reshape(size, -1),
            nonsmooth=None if self._l1 is None else Lasso(self._l1[chosen].reshape(size, -1)),
        )
        tol = np.float64(max(ANCHOR_TOL * is_rough, task.tol))
        joint = task._replace(objective=objective, source=self._training, sample=None, tol=tol)
        plan = policy.in_batch(self._plan, size, is_rough)
        return plan, working_set.minimise(plan, joint, Progress.at(self._flat(points)), NO_LIMIT)

    def _untied(self, chosen: np.ndarray, points: np.ndarray) -> np.ndarray:
        if self._l1 is None:
            return points
        for own, penalty in zip(points, chosen, strict=True):
            for k, ties in enumerate(self._ties):
                objective = self._task.objective.replace(
                    nonsmooth=Lasso(self._l1[penalty, k]), l2=self._l2[penalty, k]
                )
                own[k] = ties.shortest(objective, own[k])
        return points

    def _likelihood(self, n_penalties: int) -> BinaryBatch:
        return BinaryBatch(np.arange(n_penalties * self._sets) % self._sets)

    def _by_fit(self, point: Array) -> np.ndarray:
        return np.asarray(point).reshape(self._l2.shape[2], -1, self._sets).transpose(1, 2, 0)

    @staticmethod
    def _flat(points: np.ndarray) -> np.ndarray:
        return points.transpose(2, 0, 1).ravel()
