"""Probabilities for new rows, with Wald intervals taken on the logit scale."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse, special

from jaxlogreg._engine.sources.host import BLOCK_BYTES
from jaxlogreg._inference.aliases import NOT_ESTIMABLE
from jaxlogreg._inference.inference import Inference
from jaxlogreg._inference.report import MOST_ROWS, Result, Table, first_rows
from jaxlogreg._inference.whitened import against_first
from jaxlogreg._input.indexes import index_of
from jaxlogreg._model import structure


@dataclass(frozen=True, repr=False, eq=False)
class Predictions(Result):
    """Each row's probability of the second class, shape (n,); or of each of K > 2, shape (n, K).

    Attributes:
        outcome: What the probability is of, in words.
        se: That of the probability.
        index: That of the rows, if they came in a pandas frame.
    """

    classes: tuple[Any, ...]
    outcome: str
    level: float
    probability: np.ndarray
    se: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    notes: tuple[str, ...]
    index: Any

    def _index(self) -> Any:
        is_long = self.index is not None and len(self.classes) > 2
        return self.index.repeat(len(self.classes)) if is_long else self.index

    def _columns(self) -> dict[str, Any]:
        numbers = {n: getattr(self, n).ravel() for n in ("probability", "se", "lower", "upper")}
        if len(self.classes) == 2:
            return numbers
        n, K = self.probability.shape
        return {"row": np.arange(n).repeat(K), "class": list(map(str, self.classes)) * n, **numbers}

    def _table(self) -> Table:
        columns = self._columns()
        rows = columns.pop("row", range(len(self.probability)))
        rows = (rows if self.index is None else self._index())[:MOST_ROWS]
        title = f"Probability of {self.outcome}, with {100 * self.level:g}% intervals"
        return first_rows(title, {"row": list(map(str, rows)), **columns}, self.notes)


def for_rows(inference: Inference, new: Any, offset: Any, unseen: str, missing: str) -> Predictions:
    model = inference.model
    given, logits = model.scored(new, offset, unseen, missing)
    X, logits = given.X, np.asarray(logits)
    logits = against_first(logits[:, None] if logits.ndim == 1 else logits)
    K = logits.shape[1]
    log_odds, se = np.empty((2, *logits.shape))
    size = BLOCK_BYTES // (8 * K * (X.shape[1] + 1)) + 1
    for first in range(0, len(logits), size):
        own = slice(first, first + size)
        dense = X[own].toarray() if sparse.issparse(X) else np.asarray(X[own])
        rows = np.c_[np.ones(len(dense)), dense]
        for k in range(1 if K == 2 else 0, K):
            log_odds[own, k], se[own, k] = _against_rest(inference, rows, logits[own], k)
        log_odds[own][~inference.aliases.are_estimable(rows)] = np.nan
    if K == 2:
        log_odds, se = log_odds[:, 1], se[:, 1]

    notes = [f"Standard errors: {inference.errors}. Intervals: Wald, on the logit scale."]
    notes += [NOT_ESTIMABLE] * bool(np.isnan(log_odds).any())
    notes += ["Blank (NaN): the row has a missing value."] * (not given.kept.all())
    log_odds, se = given.in_place(log_odds), given.in_place(se)
    probability, reach = special.expit(log_odds), inference.critical * se
    return Predictions(
        classes=model.schema.classes,
        outcome=structure.class_names(model)[1] if K == 2 else "each class",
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
