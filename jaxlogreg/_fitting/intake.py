"""From the caller's data, in whatever form and place, to a source and its classes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogreg._data import device, hosts
from jaxlogreg._data.host import Host
from jaxlogreg._data.source import Source
from jaxlogreg._fitting import batches, inputs, labels
from jaxlogreg._objective.objective import Rows


class Columns(NamedTuple):
    """What all parts of the data must agree on."""

    count: int  # type: ignore[assignment]
    given_names: tuple[str, ...] | None
    has_offset: bool

    @property
    def names(self) -> tuple[str, ...]:
        return self.given_names or tuple(f"x{j}" for j in range(self.count))


class Data(NamedTuple):
    """The data of an ordinary call, with every value but those of X checked."""

    source: Source
    columns: Columns
    classes: np.ndarray
    y_dtype: np.dtype


def read(
    X: Any, y: Any, sample_weight: Any, offset: Any, has_classes: bool, across_hosts: bool
) -> Data:
    """Return the data as a source.

    Args:
        has_classes: False if y goes to the caller's own loss as it is.
        across_hosts: Whether the other processes hold more rows.
    """
    if isinstance(X, np.memmap) and X.ndim == 2 and y is not None:
        X = batches.of_arrays(X, y, sample_weight, offset)
    elif isinstance(X, batches.Stream) and any(v is not None for v in (y, sample_weight, offset)):
        raise ValueError("With a Stream, y, sample_weight and offset go in its batches.")

    make_source: Callable[[Callable[[np.ndarray], np.ndarray], int], Source]
    if isinstance(X, batches.Stream):
        census = batches.Census(X, has_classes)
        columns = (
            [Columns(census.n_columns or 0, census.given_names, census.has_offset)]
            if census.n_rows
            else []
        )
        summaries, make_source = census.labels, census.source
    else:
        rows, names = inputs.rows(X, y, sample_weight, offset)
        inputs.require_vectors(rows)
        columns = [Columns(rows.X.shape[1], names, offset is not None)] if len(rows.y) else []
        summaries = [labels.summarise(rows.y, rows.weight, has_classes)] if len(rows.y) else []
        make_source = functools.partial(_resident, rows, names)

    if across_hosts:
        everyone = hosts.exchange("data", (columns, summaries))
        columns, summaries = ([item for part in everyone for item in part[k]] for k in (0, 1))
    if not columns:
        raise ValueError("X has no rows. A fit needs rows of at least two classes.")
    if len(set(columns)) > 1:
        raise ValueError(f"The processes' data differ: {columns}. Give each the same columns.")
    summary = labels.merged(summaries, has_classes)
    classes = labels.classes_of(summary, has_classes)
    source = make_source(lambda y: labels.outcomes(y, classes, has_classes), columns[0].count)
    return Data(
        hosts.AcrossHosts(source) if across_hosts else source,
        columns[0],
        classes,
        summary.values.dtype,
    )


def _resident(
    rows: Rows,
    names: tuple[str, ...] | None,
    encode: Callable[[np.ndarray], np.ndarray],
    n_columns: int,
) -> Source:
    X = rows.X if len(rows.y) else np.zeros((0, n_columns))
    if isinstance(X, np.ndarray) and X.nbytes >= device.LEAST_BYTES:
        target = jax.config.jax_default_device  # type: ignore[attr-defined]
        target = target if isinstance(target, jax.Device) else jax.local_devices(backend=target)[0]
        X = jax.device_put(X.view(), target) if device.worth_moving(X.nbytes, target) else X
    kind = Host if isinstance(X, np.ndarray) else device.Device
    return kind(rows._replace(X=X, y=encode(rows.y)), names)
