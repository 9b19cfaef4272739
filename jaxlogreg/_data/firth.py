"""Any source, with Firth's penalty added to its sums."""

import functools
from collections.abc import Iterator

import numpy as np

from jaxlogreg._arrays import Array
from jaxlogreg._data.source import Source
from jaxlogreg._objective import firth
from jaxlogreg._objective.evaluation import Evaluation, Order, Rows
from jaxlogreg._objective.objective import Objective


class WithFirth(Source):
    def __init__(self, plain: Source) -> None:
        self.plain, self.n_rows, self.dtype = plain, plain.n_rows, plain.dtype

    def total(self, objective: Objective, point: Array, order: Order) -> Evaluation:
        _, scale, free, mix, _ = objective.basis
        value, gradient, *second = firth.penalised(
            functools.partial(self.plain.total, objective), free, point
        )
        # The determinant is that of the caller's own columns.
        value += np.log(np.abs(scale * (1 if mix is None else np.diag(mix)))[free]).sum()
        return Evaluation(value, gradient, *(second if order == 2 else ()))

    def chunks(self) -> Iterator[Rows]:
        return self.plain.chunks()
