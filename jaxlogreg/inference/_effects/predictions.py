"""Probabilities for new rows, with Wald intervals taken on the logit scale."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse, special

from jaxlogreg._data.frames.indexes import index_of
from jaxlogreg._data.inputs import TableLike, VectorLike
from jaxlogreg._engine.sources.host import BLOCK_BYTES
from jaxlogreg.inference._information.aliases import NOT_ESTIMABLE
from jaxlogreg.inference._information.inference import Inference
from jaxlogreg.inference._information.whitened import against_first
from jaxlogreg.inference._report import MOST_ROWS, Column, PrintedTable, Result, first_rows
from jaxlogreg.model._model import logits_of, new_rows

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False, eq=False)
class Predictions(Result):
    """Each row's probability of the second class, shape (n,); or of each of K > 2, shape (n, K).

    Attributes:
        outcome: What the probability is of, in words.
        se: That of the probability.
        index: That of the rows, if they came in a pandas frame.
    """

    __module__ = "jaxlogreg.inference"

    classes: tuple[str | float, ...]
    outcome: str
    level: float
    probability: np.ndarray
    se: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    notes: tuple[str, ...]
    index: "pd.Index | None"

    def _index(self) -> "pd.Index | None":
        if self.index is None or len(self.classes) == 2:
            return self.index
        return self.index.repeat(len(self.classes))

    def _columns(self) -> Mapping[str, Column]:
        numbers = {n: getattr(self, n).ravel() for n in ("probability", "se", "lower", "upper")}
        if len(self.classes) == 2:
            return numbers
        n, K = self.probability.shape
        return {"row": np.arange(n).repeat(K), "class": list(map(str, self.classes)) * n, **numbers}

    def _table(self) -> PrintedTable:
        columns, index = dict(self._columns()), self._index()
        numbers = columns.pop("row", np.arange(len(self.probability)))
        rows = (numbers if index is None else index)[:MOST_ROWS]
        title = f"Probability of {self.outcome}, with {100 * self.level:g}% intervals"
        return first_rows(title, {"row": list(map(str, rows)), **columns}, self.notes)


def for_rows(
    inference: Inference, new: TableLike, offset: VectorLike | None, unseen: str, missing: str
) -> Predictions:
    model = inference.model
    table = new_rows(model, new, offset, unseen, missing)
    X, logits = table.rows.X, np.asarray(logits_of(model, table))
    logits = against_first(logits[:, None] if logits.ndim == 1 else logits)
    K = logits.shape[1]
    log_odds, se = np.empty((2, *logits.shape))
    size = BLOCK_BYTES // (8 * K * (X.shape[1] + 1)) + 1
    for first in range(0, len(logits), size):
        own = slice(first, first + size)
        dense = X[own].toarray() if isinstance(X, sparse.csr_array) else np.asarray(X[own])
        rows = np.c_[np.ones(len(dense)), dense]
        for k in range(1 if K == 2 else 0, K):
            log_odds[own, k], se[own, k] = _against_rest(inference, rows, logits[own], k)
        log_odds[own][~inference.aliases.are_estimable(rows)] = np.nan
    if K == 2:
        log_odds, se = log_odds[:, 1], se[:, 1]

    notes = [f"Standard errors: {inference.errors}. Intervals: Wald, on the logit scale."]
    if np.isnan(log_odds[table.kept]).any():
        notes.append(NOT_ESTIMABLE)
    if table.n_dropped:
        notes.append("Blank (NaN): the row has a missing value.")
    log_odds, se = table.blanked(log_odds), table.blanked(se)
    probability, reach = special.expit(log_odds), inference.critical * se
    return Predictions(
        classes=model.schema.classes,
        outcome=model.schema.class_names[1] if K == 2 else "each class",
        level=inference.level,
        probability=probability,
        se=probability * special.expit(-log_odds) * se,
        lower=special.expit(log_odds - reach),
        upper=special.expit(log_odds + reach),
        notes=tuple(notes),
        index=index_of(new),
    )


def _against_rest(
    inference: Inference, rows: np.ndarray, logits: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log-odds of class k against all the others, and its standard error."""
    estimated = rows[:, inference.fit.free]
    if logits.shape[1] == 2:
        return logits[:, 1], inference.se(estimated)
    others = np.where(np.arange(logits.shape[1]) == k, -np.inf, logits)
    in_logits = -special.softmax(others, axis=1)
    in_logits[:, k] = 1
    gradients = (in_logits[:, 1:, None] * estimated[:, None]).reshape(len(rows), -1)
    return logits[:, k] - special.logsumexp(others, axis=1), inference.se(gradients)
