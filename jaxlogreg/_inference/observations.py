"""The data that a model was fitted on, read again with its terms and classes."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg._engine.likelihoods.binary import Binary
from jaxlogreg._engine.likelihoods.multinomial import Multinomial
from jaxlogreg._engine.objective.rows import Rows
from jaxlogreg._engine.sources.source import Source
from jaxlogreg._fitting import by_class, intake
from jaxlogreg._fitting.options import Options
from jaxlogreg._inference import clusters
from jaxlogreg._inference.tally import Tally
from jaxlogreg._input import inputs, labels, tables
from jaxlogreg._input.batches import Census, Stream
from jaxlogreg._model import reading
from jaxlogreg._model.model import Model


class OtherDataError(ValueError):
    """The data are not the model's own. Its one argument says how they differ."""

    def __str__(self) -> str:
        return (
            f"These are not the data that the model was fitted on: {self.args[0]}. Pass the same "
            "X, y, sample_weight and offset as to fit. To judge the model on other rows, use "
            "jlr.evaluate."
        )


class Given(NamedTuple):
    """The caller's own X and offset, not copied, and each row's weight: 0 if it was dropped."""

    X: Any
    offset: Any
    weight: np.ndarray


class Observations(NamedTuple):
    """A model's rows.

    Attributes:
        likelihood: The model's, without any Firth's penalty.
        cluster: The cluster of each row of positive weight, numbered from 0; or None.
        given: None for a stream.
    """

    source: Source
    likelihood: Binary | Multinomial
    tally: Tally
    cluster: np.ndarray | None
    given: Given | None


def read(
    model: Model, X: Any, y: Any, sample_weight: Any, offset: Any, cluster: Any
) -> Observations:
    """Return the caller's data, checked. X stays where it is."""
    groups, given, arrays = None, None, None
    if isinstance(X, Stream):
        if cluster is not None:
            raise ValueError(
                "cluster does not work with a Stream, whose rows may come in any order. Pass X as "
                "an array, a sparse matrix or the path of a .npy file, or leave out cluster."
            )
        source = streamed(model, X, y, sample_weight, offset)
    else:
        arrays = reading.arrays(model, X, y, sample_weight, offset, cluster)
        source, given = _in_place(model, arrays), Given(X, offset, arrays.rows.weight)
        if cluster is not None:
            kept = arrays.rows.weight > 0
            groups = clusters.numbered(arrays.cluster, kept)
            name = cluster if isinstance(cluster, str) else getattr(cluster, "name", None)
            features = (rows.X for rows in weighted_rows(source))
            clusters.require_no_feature(
                name, arrays.cluster[kept], groups, features, model.feature_names
            )
    K = len(model.classes)
    likelihood = Binary() if K == 2 else Multinomial(K)
    source = by_class.shaped(source, likelihood, model.schema.columns.has_offset)
    tallies = (Tally.of(likelihood, rows) for rows in weighted_rows(source))
    tally = functools.reduce(Tally.merge, tallies)
    if arrays is not None and arrays.trials is not None:
        tally = tally.with_trials(arrays.rows.y, arrays.rows.weight, arrays.trials)
    return Observations(source, likelihood, tally, groups, given)


def weighted_rows(source: Source) -> Iterator[Rows]:
    """Yield the rows of positive weight, a block at a time, with X dense and in float64."""
    for chunk in source.chunks():
        kept = chunk.weight > 0
        if kept.any():
            rows = chunk if kept.all() else chunk.take(kept)
            yield rows._replace(X=np.asarray(rows.X, np.float64))


def streamed(model: Model, stream: Stream, y: Any, sample_weight: Any, offset: Any) -> Source:
    """Return a stream as a source, coded with the model's terms and classes."""
    intake.require_no_vectors(y, sample_weight, offset)
    reading.require_streamable(model)
    census = Census(stream, True, model.schema.fit_intercept, model.schema.columns.terms)
    _require_weight(any(summary.counted.any() for summary in census.labels))
    _require_same_columns(model, census.columns)
    _outcomes(model, census.labels[0].values, census.labels[0].counted)
    return census.source(functools.partial(_outcomes, model), *_shape(model))


def _in_place(model: Model, given: tables.Arrays) -> Source:
    inputs.require_vectors(given.rows)
    _require_weight(given.rows.weight.any())
    _require_same_columns(model, given.columns)
    options = Options(fit_intercept=model.schema.fit_intercept)
    source = intake.in_memory(given, options, functools.partial(_outcomes, model), *_shape(model))
    source.require_finite()
    return source


def _shape(model: Model) -> tuple[int, int]:
    """Return the numbers of columns and of logits."""
    return model.schema.columns.width, np.size(model.intercept)


def _outcomes(model: Model, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    try:
        return labels.outcomes(y, weight, model.classes, has_classes=True)
    except ValueError as error:
        raise OtherDataError("y has other classes") from error


def _require_weight(has_weight: bool) -> None:
    if not has_weight:
        raise OtherDataError("they have no rows of positive weight")


def _require_same_columns(model: Model, columns: tables.Columns) -> None:
    fitted = model.schema.columns
    if columns.has_offset != fitted.has_offset:
        raise OtherDataError("one has an offset and the other has none")
    tables.require_width(np.empty((0, columns.width)), fitted)
