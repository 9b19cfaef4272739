"""Rows shared out among the processes of `jax.distributed`.

Every message between processes goes through `exchange`. A process that fails sends its error as
its next message, so the others raise too instead of waiting for it.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jaxlogreg._common.arrays import Tree
from jaxlogreg._engine.objective.basis import Basis
from jaxlogreg._engine.objective.derivatives import Derivatives, SecondOrder
from jaxlogreg._engine.objective.query import Answer, Query
from jaxlogreg._engine.objective.rows import Rows, joined
from jaxlogreg._engine.sources import messages
from jaxlogreg._engine.sources.sample import Sample
from jaxlogreg._engine.sources.source import Source, Traits

LEAST_SHARE = 256  # Rows that each process adds to a sample, however few it has.


class SharedError(ValueError):
    """An error that every process already knows of."""


def exchange(subject: str, value: Tree, *, types: Iterable[type] = ()) -> list[Tree]:
    """Return every process's value, in the order of their indices.

    Args:
        subject: One line of text, the same in every process.
        value: objectthing that `messages.encode` takes.
        types: The named tuples that another process may send although `value` holds none.
    """
    if jax.process_count() == 1:
        return [value]
    received = _all_gather(subject, value)
    for process, (their_subject, message) in enumerate(received):
        if their_subject == "error":
            raise SharedError(f"Process {process} failed with {messages.decode(message)}")
    if any(their_subject != subject for their_subject, _ in received):
        raise SharedError("The processes are out of step. Give them the same options and versions.")
    expected = {*types, *messages.named_tuples(value)}
    return [messages.decode(message, expected) for _, message in received]


@contextmanager
def failing_together() -> Iterator[None]:
    try:
        yield
    except SharedError:
        raise
    except Exception as error:
        if jax.process_count() > 1:
            _all_gather("error", f"{type(error).__name__}: {error}")
        raise


class AcrossHosts(Source):
    """The rows of every process, given this one's."""

    traits = Traits(resident=False, divided=True)

    def __init__(self, local: Source) -> None:
        self._local, counts = local, exchange("size", local.shape[0])
        self._n_rows = sum(counts)
        self.place = f"{local.place}, in each of {len(counts)} processes"

    @property
    def shape(self) -> tuple[int, int]:
        return self._n_rows, self._local.shape[1]

    def sum(self, query: Query[Answer]) -> Answer:
        answer = self._local.sum(query) if self._local.shape[0] else None
        answers = exchange(type(query).__name__, answer, types=[Derivatives, SecondOrder])
        return functools.reduce(query.merge, [part for part in answers if part is not None])

    def mapped(self, change: Callable[[Rows], Rows]) -> "AcrossHosts":
        return AcrossHosts(self._local.mapped(change) if self._local.shape[0] else self._local)

    def pilot(self) -> Rows:
        return _joined("pilot", self._local.pilot() if self._local.shape[0] else None)

    def sample(self, size: int, yardstick: Basis) -> Sample:
        n = self._local.shape[0]
        share = size * n // self._n_rows + LEAST_SHARE
        return _joined("sample", self._local.sample(share, yardstick) if n else None)

    def chunks(self) -> Iterator[Rows]:
        return self._local.chunks()

    def gather(self, part: np.ndarray) -> np.ndarray:
        return np.concatenate(exchange("gather", part))


def _joined(subject: str, part: Tree | None) -> Tree:
    """Return the rows that the processes offer. One that has none offers None."""
    parts = exchange(subject, part, types=[Rows, Sample])
    return joined(part for part in parts if part is not None)


def _all_gather(subject: str, value: object) -> list[tuple[str, bytes]]:
    """Return every process's subject, and its value still encoded."""
    payload = f"{subject}\n".encode() + messages.encode(value)
    longest = int(process_allgather(np.array([len(payload)], np.uint32), tiled=True).max())
    # Each length compiles anew, so only powers of two are used.
    padded = np.frombuffer(payload.ljust(1 << longest.bit_length(), b"\0"), np.uint8)
    parts = [row.tobytes().partition(b"\n") for row in process_allgather(padded[None], tiled=True)]
    return [(their_subject.decode(), message) for their_subject, _, message in parts]
