"""Several binary fits of one X, as the logits of one likelihood: one product serves them all."""

from jaxlogreg._common.arrays import Array, weighted
from jaxlogreg._engine.likelihoods.binary import Binary
from jaxlogreg._engine.likelihoods.likelihood import Terms


class SideBySide(Binary):
    """A row's y is its outcome, followed by how often it counts in each of some sets of rows.

    The loss is the sum of the fits' losses, so its minimum is theirs.

    Attributes:
        sets: For each fit, the number of its set of rows, from 0.
    """

    sets: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.sets),)

    def terms(self, logits: Array, y: Array, weight: Array) -> Terms:
        if y.shape[1] == 1:  # There is one set, of all the rows.
            return Binary().terms(logits, y, weight)
        weights = weighted(weight, y[:, 1:]).T[self.sets].T
        return Binary().terms(logits, y[:, :1], weights)
