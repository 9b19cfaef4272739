"""From the caller's data, in whatever form and place, to a source and its classes."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxlogreg._arrays import Array
from jaxlogreg._engine.likelihoods.terms import Likelihood
from jaxlogreg._engine.policy import MOSTLY_FULL
from jaxlogreg._engine.solver.choices import GradientAscent
from jaxlogreg._engine.sources import hosts, placement
from jaxlogreg._engine.sources.finite import require_finite
from jaxlogreg._engine.sources.host import Host
from jaxlogreg._engine.sources.source import Source
from jaxlogreg._engine.sources.sparse import Sparse
from jaxlogreg._fitting import by_class
from jaxlogreg._fitting.options import Options
from jaxlogreg._input import batches, inputs, labels, on_device, tables
from jaxlogreg._input.batches import Stream
from jaxlogreg._input.tables import Arrays, Columns
from jaxlogreg._precision import cpu


class Data(NamedTuple):
    """The data of an ordinary call, with every value but those of X checked.

    Attributes:
        narrow: For each coded column, whether the caller's was float32 or narrower.
        has_weight: For each class, whether any row of positive weight has a share in it.
    """

    source: Source
    columns: Columns
    classes: np.ndarray
    likelihood: Likelihood
    n_dropped: int | None
    narrow: np.ndarray
    has_weight: np.ndarray


def gathered(X: Any, y: Any, sample_weight: Any, offset: Any, options: Options) -> Arrays | Stream:
    """Return the data as arrays if they are in memory, and otherwise as a stream."""
    X = inputs.opened(X)
    if isinstance(X, np.memmap) and X.ndim == 2 and y is not None and options.missing == "error":
        return batches.of_arrays(X, y, sample_weight, offset)
    if not isinstance(X, Stream):
        return tables.arrays(
            X,
            y,
            sample_weight,
            offset,
            missing=options.missing,
            fit_intercept=options.fit_intercept,
            penalties=options.penalties,
            may_be_sparse=not _needs_tracing(options),
            may_stay=True,
        )
    if isinstance(y, str) and "~" in y:
        raise ValueError(tables.NO_STREAM)
    require_no_vectors(y, sample_weight, offset)
    return X


def require_no_vectors(y: Any, sample_weight: Any, offset: Any) -> None:
    if any(vector is not None for vector in (y, sample_weight, offset)):
        raise ValueError("With a Stream, y, sample_weight and offset go in its batches.")


def read(given: Arrays | Stream, options: Options, across_hosts: bool = False) -> Data:
    """Return the data as a source, having agreed with any other processes on what they are."""
    if options.missing != "error" and (across_hosts or isinstance(given, Stream)):
        raise ValueError(
            "missing='drop' is for one table in memory. Drop the rows from each part yourself."
        )
    has_classes, parts = options.loss is None, []
    make_source: Callable[..., Any]
    if isinstance(given, Stream):
        census = batches.Census(
            given, has_classes, options.fit_intercept, penalties=options.penalties
        )
        parts = [(census.columns, summary, census.narrow) for summary in census.labels]
        make_source = census.source
    else:
        rows, make_source = given.rows, functools.partial(in_memory, given, options)
        if across_hosts and sparse.issparse(rows.X):
            raise ValueError(
                "A sparse matrix, or a large frame with many levels, is fitted in one process. "
                "Leave out across_hosts."
            )
        if len(rows.y):
            summary = on_device.summarise(rows, has_classes)
            parts = [(given.columns, summary, np.full(given.columns.width, given.narrow))]

    if across_hosts:
        if not isinstance(given, Stream) and given.columns.formula is not None:
            raise ValueError(
                "A formula learns its knots and levels from the whole table, so it does not work "
                "with across_hosts. Make the columns beforehand, and name the outcome."
            )
        everyone = hosts.exchange("data", parts, types=(Columns, tables.Term, labels.Summary))
        parts = [part for theirs in everyone for part in theirs]
    if not parts:
        raise ValueError("X has no rows. A fit needs rows of at least two classes.")
    columns, summaries, narrows = zip(*parts, strict=True)
    if len({part.layout for part in columns}) > 1:
        raise ValueError(f"The processes' data differ: {columns}. Give each the same columns.")
    summary = labels.merged(list(summaries), has_classes)
    classes = labels.classes_of(summary, has_classes, options.n_classes)
    encode = functools.partial(_outcomes, classes=classes, has_classes=has_classes)
    n_rows = census.n_rows if isinstance(given, Stream) else len(rows.y)
    n_rows = _over_hosts(n_rows) if across_hosts else n_rows
    y_shape = (n_rows, len(summary.values)) if summary.is_soft else (n_rows,)
    likelihood, classes = options.likelihood(classes, summary.values.dtype, y_shape)
    source: Any = make_source(encode, columns[0].width, math.prod(likelihood.shape))
    source = by_class.shaped(source, likelihood, columns[0].has_offset)
    pooled = _over_hosts if across_hosts else np.asarray
    source = by_class.weighted(source, likelihood, classes, options.class_weight, pooled)
    source = hosts.AcrossHosts(source) if across_hosts else source
    n_dropped, narrow = getattr(given, "n_dropped", None), np.any(narrows, axis=0)
    has_weight = labels.have_weight(summary, classes)
    return Data(source, columns[0], classes, likelihood, n_dropped, narrow, has_weight)


def _over_hosts(counts: Any) -> Any:
    return sum(hosts.exchange("counts", counts))


def _outcomes(y: Array, weight: Array, classes: np.ndarray, has_classes: bool) -> Array:
    coder = labels if isinstance(y, np.ndarray) else on_device
    weight = np.asarray(weight) if coder is labels else weight
    return coder.outcomes(y, weight, classes, has_classes)


def _needs_tracing(options: Options) -> bool:
    """Return whether the solver is optax's, whose minibatches and line searches are compiled."""
    return not isinstance(options.solver, str | GradientAscent)


def in_memory(
    given: Arrays, options: Options, encode: labels.Encode, n_columns: int, n_logits: int
) -> Source:
    rows, names = (
        given.rows._replace(y=encode(given.rows.y, given.rows.weight)),
        given.columns.names,
    )
    X: Any = rows.X if len(rows.y) else np.zeros((0, n_columns))
    if sparse.issparse(X):
        require_finite("X", X, names)
        if X.nnz >= MOSTLY_FULL * math.prod(X.shape):
            return Host(rows._replace(X=X.toarray()), names)
        # Firth's leverages take as many numbers a row as there are columns.
        return Sparse.of(
            rows, bool(options.fit_intercept), n_columns if options.firth else n_logits
        )
    X = placement.moved_if_worth_it(X) if isinstance(X, np.ndarray) else X
    if isinstance(X, np.ndarray) and len(X) and _needs_tracing(options):
        X = jax.device_put(X.view(), cpu())
    rows = rows._replace(X=X)
    return Host(rows, names) if isinstance(X, np.ndarray) else placement.on_device(rows)
