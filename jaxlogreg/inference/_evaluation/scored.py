"""Any rows' log-odds under a model, beside their outcomes and weights."""

import functools
import warnings
from typing import NamedTuple

import numpy as np

from jaxlogreg._data import inputs, labels, streams, tables
from jaxlogreg._data.inputs import PerRow
from jaxlogreg._data.reading import DataLike
from jaxlogreg._data.streams import Stream
from jaxlogreg._data.tables import Table
from jaxlogreg._engine.objective.rows import joined
from jaxlogreg._engine.sources.source import Source
from jaxlogreg.errors import UnseenLevelWarning
from jaxlogreg.model._model import Model, logits_of


class Scored(NamedTuple):
    """The rows of positive weight.

    Attributes:
        logits: The log-odds of the second class, shape (n,); or of each of K > 2, shape (n, K).
        y: Each row's share in those classes, of the same shape.
        n_dropped: As in `Table`.
    """

    logits: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    n_dropped: int | None = None


def scored(
    model: Model, X: DataLike, given: PerRow, unseen: str = "error", missing: str | None = None
) -> Scored:
    """Return the rows, read as the model's own were. The vectors default to its columns."""
    if not np.isfinite(model.coef).all():
        raise ValueError(f"Only a fit with finite coefficients can be evaluated. {model.message}")
    if len(model.classes) < 2:
        raise ValueError("This model's y did not hold classes, so it gives no probabilities.")
    if isinstance(X, Stream | Source):
        how = model.schema.reading(missing or "error", unseen)
        streams.require_alone(given, how)
        stream = X if isinstance(X, Stream) else streams.of_source(X)
        parts = list(streams.each(stream, how, functools.partial(_of_table, model)))
        rows = joined(parts) if parts else Scored(*np.zeros((3, 0)))
    else:
        table = tables.read(X, given, model.schema.reading(missing, unseen))
        if table.unseen:
            warnings.warn(UnseenLevelWarning(table.unseen), stacklevel=3)
        rows = _of_table(model, table)._replace(n_dropped=table.n_dropped)
    if not len(rows.weight):
        raise ValueError("There are no rows of positive weight to evaluate the model on.")
    return rows


def _of_table(model: Model, table: Table) -> Scored:
    inputs.require_vectors(table.rows)
    y, weight = np.asarray(table.rows.y), np.asarray(table.rows.weight)
    logits, kept = np.asarray(logits_of(model, table)), weight > 0
    if not model.schema.link.is_logistic:
        # Another link may give 0 or 1, whose log-odds no fit can take.
        log_p = np.maximum(model.schema.link.log_proba(logits), np.log(np.finfo(float).tiny))
        logits = log_p[:, 1] - log_p[:, 0] if log_p.shape[1] == 2 else log_p
    shares = labels.shares(y, weight, model.classes)
    if y.ndim == 2 and not labels.are_shares(y[kept]).all():
        raise ValueError("y has a column for each class, so each of its rows must add up to 1.")
    return Scored(logits[kept], (shares[:, 1] if logits.ndim == 1 else shares)[kept], weight[kept])
