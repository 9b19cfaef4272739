"""Any rows' logits under a model, beside their outcomes and weights."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg._engine.objective.rows import joined
from jaxlogreg._inference import observations
from jaxlogreg._inference.observations import OtherDataError
from jaxlogreg._input import inputs, labels
from jaxlogreg._input.batches import Stream
from jaxlogreg._model import reading
from jaxlogreg._model.model import Model
from jaxlogreg._status import UnseenLevelWarning


class Scored(NamedTuple):
    """The rows of positive weight.

    Attributes:
        logits: The log-odds of the second class, shape (n,); or of each of K > 2, shape (n, K).
        y: Each row's share in those classes, of the same shape.
    """

    logits: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    n_dropped: int


def scored(
    model: Model, X: Any, y: Any, sample_weight: Any, offset: Any, unseen: str, missing: str | None
) -> Scored:
    """Return the rows, read as the model's own were. The vectors default to its columns."""
    if not np.isfinite(model.coef).all():
        raise ValueError(f"Only a fit with finite coefficients can be evaluated. {model.message}")
    if len(model.classes) < 2:
        raise ValueError("This model's y did not hold classes, so it gives no probabilities.")
    if isinstance(X, Stream):
        if unseen != "error" or missing not in (None, "error"):
            raise ValueError("unseen and missing are for one table in memory. Mend each batch.")
        return _streamed(model, X, y, sample_weight, offset)
    given = reading.arrays(model, X, y, sample_weight, offset, missing=missing, unseen=unseen)
    if given.unseen:
        warnings.warn(UnseenLevelWarning(given.unseen), stacklevel=3)
    rows = given.rows
    inputs.require_vectors(rows)
    kept = rows.weight > 0
    if not kept.any():
        raise ValueError("There are no rows of positive weight to evaluate the model on.")
    logits = _log_odds(model, rows.X, rows.offset if given.columns.has_offset else None)
    shares = labels.shares(rows.y, rows.weight, model.classes)
    if rows.y.ndim == 2 and not labels.are_shares(rows.y[kept]).all():
        raise ValueError("y has a column for each class, so each of its rows must add up to 1.")
    y = shares[:, 1] if logits.ndim == 1 else shares
    return Scored(logits[kept], y[kept], rows.weight[kept], given.n_dropped or 0)


def _streamed(model: Model, stream: Stream, *vectors: Any) -> Scored:
    try:
        source = observations.streamed(model, stream, *vectors)
    except OtherDataError as error:
        raise ValueError(f"The model cannot score these rows: {error.args[0]}.") from None
    has_offset = model.schema.columns.has_offset
    logits, y, weight = joined(
        (_log_odds(model, rows.X, rows.offset if has_offset else None), rows.y, rows.weight)
        for rows in observations.weighted_rows(source)
    )
    y = np.eye(logits.shape[1])[y.astype(int)] if y.ndim < logits.ndim else y
    return Scored(logits, y, weight, 0)


def _log_odds(model: Model, X: Any, offset: Any) -> np.ndarray:
    if not model.schema.custom_loss:
        return np.asarray(model.coded_logits(X, offset))
    # The caller's own link may give 0 or 1, whose log-odds no fit can take.
    least = np.log(np.finfo(float).tiny)
    log_p = np.maximum(model.predict_log_proba(X, offset=offset), least)
    return log_p[:, 1] - log_p[:, 0] if log_p.shape[1] == 2 else log_p
