"""Keeping the host's cores busy."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import numpy as np
from threadpoolctl import LibController, ThreadpoolController

Part = TypeVar("Part")
Result = TypeVar("Result")


@functools.cache
def cores() -> int:
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    return len(usable) if usable else os.cpu_count() or 1


def shares(items: range, count: int | None = None) -> list[range]:
    """Return `items` cut into `count` consecutive runs; by default, one for each core."""
    size, runs = len(items), max(min(count or cores(), len(items)), 1)
    return [items[k * size // runs : (k + 1) * size // runs] for k in range(runs)]


def _started(function: Callable[[Part], Result], part: Part) -> Future[Result]:
    """Return the function of `part`, to be worked out in another thread."""
    return _pool(os.getpid()).submit(np.errstate(all="ignore")(function), part)


def in_threads(function: Callable[[Part], Result], parts: Sequence[Part]) -> list[Result]:
    """Return the function of each part. This thread takes the first."""
    if len(parts) == 1:
        return [function(parts[0])]
    others = [_started(function, part) for part in parts[1:]]
    try:
        return [function(parts[0]), *(future.result() for future in others)]
    finally:
        if not all(future.done() for future in others):
            wait(others)  # After Ctrl-C, too, nothing is left running on the caller's data.


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return the pool of one process: a forked child needs its own."""
    return ThreadPoolExecutor(cores(), "jaxlogreg")


class _QuietBlas:
    """While any fit is inside, BLAS keeps to one thread.

    Its idle threads spin for a while after each call, which nearly doubled the time of our own.
    """

    def __init__(self) -> None:
        self._lock, self._inside = threading.Lock(), 0
        self._libraries: list[LibController] = []
        self._threads: list[int] = []

    def __enter__(self) -> None:
        with self._lock:
            self._inside += 1
            if self._inside == 1:
                if not self._libraries:
                    self._libraries = ThreadpoolController().select(user_api="blas").lib_controllers
                self._threads = [library.get_num_threads() for library in self._libraries]
                for library in self._libraries:
                    library.set_num_threads(1)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                for library, threads in zip(self._libraries, self._threads, strict=True):
                    library.set_num_threads(threads)


quiet_blas = _QuietBlas()
