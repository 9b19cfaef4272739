"""Rows shared out among the processes of `jax.distributed`.

Every message between processes goes through `exchange`. A process that fails sends its error as
its next message, so the others raise too instead of waiting for it.
"""

import functools
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jaxlogreg._arrays import Array
from jaxlogreg._data.sample import Sample, joined
from jaxlogreg._data.source import Sampled
from jaxlogreg._objective.evaluation import Evaluation, Order, Rows, add
from jaxlogreg._objective.objective import Objective


class SharedError(ValueError):
    """An error that every process already knows of."""


def exchange(subject: str, value: Any) -> list[Any]:
    """Return every process's value, in the order of their indices."""
    messages = _all_gather((subject, value))
    for process, (their_subject, their_value) in enumerate(messages):
        if their_subject == "error":
            raise SharedError(f"Process {process} failed with {their_value}")
    if any(their_subject != subject for their_subject, _ in messages):
        raise SharedError("The processes are out of step. Give them the same options and versions.")
    return [value for _, value in messages]


@contextmanager
def failing_together() -> Iterator[None]:
    try:
        yield
    except SharedError:
        raise
    except Exception as error:
        _all_gather(("error", f"{type(error).__name__}: {error}"))
        raise


class AcrossHosts(Sampled):
    """The rows of every process, given this one's."""

    def __init__(self, local: Sampled) -> None:
        self._local = local
        counts, dtypes = zip(*exchange("size", (local.n_rows, local.dtype)), strict=True)
        self.n_rows, self.dtype = (
            sum(counts),
            np.dtype(np.float32 if np.float32 in dtypes else float),
        )
        self.place = f"{local.place}, in each of {len(counts)} processes"

    def total(self, objective: Objective, point: Array, order: Order) -> Evaluation:
        return functools.reduce(
            add, exchange(f"total {order}", self._local.total(objective, point, order))
        )

    def pilot(self) -> Rows:
        return joined(exchange("pilot", self._local.pilot()))

    def draw(self, size: int, centre: Array, scale: Array) -> Sample:
        share = size * self._local.n_rows // self.n_rows + 256
        tables, importances = zip(
            *exchange("sample", self._local.draw(share, centre, scale)), strict=True
        )
        return Sample(joined(tables), np.concatenate(importances))

    def chunks(self) -> Iterator[Rows]:
        return self._local.chunks()

    def gather(self, part: np.ndarray) -> np.ndarray:
        return np.concatenate(exchange("gather", part))


def _all_gather(message: tuple[str, Any]) -> list[tuple[str, Any]]:
    if jax.process_count() == 1:
        return [message]
    payload = pickle.dumps(message)  # Read only by the other processes of the same job.
    longest = int(process_allgather(np.array([len(payload)], np.uint32), tiled=True).max())
    padded = np.frombuffer(payload.ljust(1 << longest.bit_length(), b"\0"), np.uint8)
    return [pickle.loads(row.tobytes()) for row in process_allgather(padded[None], tiled=True)]
