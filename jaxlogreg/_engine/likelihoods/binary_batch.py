"""A batch of binary fits of one X, as the logits of one likelihood: one product serves them all."""

import numpy as np

from jaxlogreg._common.arrays import Array, weighted
from jaxlogreg._engine.likelihoods.binary import Binary
from jaxlogreg._engine.likelihoods.likelihood import Terms


class BinaryBatch(Binary):
    """A row's y is its outcome, followed by how often it counts in each of some sets of rows.

    Attributes:
        sets: For each member, the number of its set of rows, from 0.
    """

    sets: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.sets),)

    def of_members(self, kept: np.ndarray) -> "BinaryBatch":
        return BinaryBatch(self.sets[kept])

    def terms(self, logits: Array, y: Array, weight: Array) -> Terms:
        if y.shape[1] == 1:  # There is one set, of all the rows.
            return Binary().terms(logits, y, weight)
        weights = weighted(weight, y[:, 1:]).T[self.sets].T
        return Binary().terms(logits, y[:, :1], weights)
