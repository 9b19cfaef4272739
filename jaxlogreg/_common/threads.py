"""Sharing work among as many threads as the caller allows.

Work is cut by its size alone, and the results are merged in order. So the number of threads changes
neither the arithmetic nor the answer.
"""

import functools
import operator
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import LibController, ThreadpoolController

Part = TypeVar("Part")
Result = TypeVar("Result")

# Work is counted in entries read.
LEAST_SHARED = 2**21  # Below this, a second thread costs more than it saves.
SHARE_WORK = 2**21  # What each further thread needs, since all take turns at the GIL.
# joblib sets these in its worker processes.
LIMIT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def share_count(work: float) -> int:
    """Return how many shares so much work repays: 1, or an even number, which two cores halve."""
    if work < LEAST_SHARED:
        return 1
    return 2 * max(int(work / SHARE_WORK / 2), 1)


def shares(items: range, count: int) -> list[range]:
    """Return `items` cut into `count` consecutive runs, or fewer if there are too few items."""
    size, runs = len(items), max(min(count, len(items)), 1)
    return [items[k * size // runs : (k + 1) * size // runs] for k in range(runs)]


def in_threads(function: Callable[[Part], Result], parts: Sequence[Part]) -> list[Result]:
    """Return the function of each part."""
    return map_reduce(lambda part: [function(part)], operator.iadd, parts)


def map_reduce(
    function: Callable[[Part], Result],
    merge: Callable[[Result, Result], Result],
    parts: Sequence[Part],
) -> Result:
    """Return `reduce(merge, map(function, parts))`, with the parts shared among threads."""
    if len(parts) == 1:
        return function(parts[0])
    lock, indices = threading.Lock(), iter(range(len(parts)))
    early: dict[int, Result] = {}  # Results that wait for those before them.
    total: Any = None
    n_merged, is_over = 0, False

    def work() -> None:
        nonlocal total, n_merged, is_over
        try:
            while not is_over:
                with lock:
                    index = next(indices, None)
                if index is None:
                    return
                early[index] = function(parts[index])
                with lock:
                    while n_merged in early:
                        total = merge(total, early.pop(n_merged)) if n_merged else early.pop(0)
                        n_merged += 1
        finally:
            is_over = True  # After an error or Ctrl-C, no thread begins another part.

    _with_helpers(work, len(parts) - 1)
    return total


def _with_helpers(work: Callable[[], None], most: int) -> None:
    """Call `work` in this thread, and meanwhile in at most so many others."""

    def assist() -> None:
        with quiet_blas, np.errstate(all="ignore"):
            work()

    helpers: list[Future[None]] = []
    with quiet_blas:
        limit = quiet_blas.thread_limit()
        try:
            for _ in range(min(most, limit - quiet_blas.n_threads)):
                helpers.append(_pool(os.getpid(), limit - 1).submit(assist))
            work()
        finally:
            started = [helper for helper in helpers if not helper.cancel()]
            wait(started)  # After Ctrl-C, too, nothing is left running on the caller's data.
    for helper in started:
        helper.result()


@functools.lru_cache(maxsize=1)
def _pool(process: int, size: int) -> ThreadPoolExecutor:
    """Return the pool that all fits share. A forked child needs its own."""
    return ThreadPoolExecutor(size, "jaxlogreg")


def cores() -> int:
    """Return the cores that this process may use, by its CPU affinity and its cgroup's quota."""
    import joblib  # This takes 20 ms, which a small fit never pays.

    return joblib.cpu_count()


def _limits_in_environment() -> list[int]:
    # OpenMP takes a list, whose first number is for the outermost level.
    values = [os.environ.get(name, "").split(",")[0].strip() for name in LIMIT_VARIABLES]
    return [int(value) for value in values if value.isdecimal() and int(value) > 0]


@functools.cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@functools.cache
def _blas() -> list[LibController]:
    """Return the BLAS libraries that have threads."""
    return [
        library
        for library in _controller().lib_controllers
        if getattr(library, "threading_layer", None) not in ("disabled", "sequential")
        and library.num_threads is not None
    ]


def _set_threads(library: LibController, count: int) -> None:
    """Set a library's limit, and leave other threads free to change it.

    In threadpoolctl 3.8, a thread that sets OpenBLAS's limit holds it against all others until it
    leaves its outermost `limit` block. This block selects no library, so it undoes nothing.
    """
    with _controller().select().limit(limits={}):
        library.set_num_threads(count)


def _restore(saved: dict[LibController, int]) -> None:
    """Put back the saved limits, except where someone has set another since."""
    for library, count in saved.items():
        if library.num_threads == 1:
            _set_threads(library, count)
    saved.clear()


def _has_limit_per_thread(library: LibController) -> bool | None:
    """Return whether lowering the limit leaves other threads alone; None if it cannot be set."""

    def elsewhere() -> int:
        counts: list[int] = []
        thread = threading.Thread(target=lambda: counts.append(library.num_threads))
        thread.start()
        thread.join()
        return counts[0]

    count = library.num_threads
    try:
        _set_threads(library, 1)
        if library.num_threads != 1:
            return None
        while_lowered = elsewhere()
    finally:
        _set_threads(library, count)
    return elsewhere() == while_lowered


@dataclass
class _ThreadState:
    """What `quiet_blas` keeps for a thread that is inside it."""

    depth: int = 0
    cores: int = 0  # Not asked until there is work to share.
    saved: dict[LibController, int] = field(default_factory=dict)


class _QuietBlas:
    """A context in which BLAS keeps to one thread, and ours take the place of its others.

    Its idle threads spin for a while after each call, which nearly doubled the time of our own.

    A limit on the whole process, like OpenBLAS's, is restored by the last thread to leave. A limit
    on one thread, like MKL's, is restored by that thread. Which kind a library has depends on its
    build and on threadpoolctl's version, so it is found by trying.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._inside: dict[int, _ThreadState] = {}
        self._saved: dict[LibController, int] = {}  # The limits on the whole process.
        self._is_per_thread: dict[LibController, bool] = {}

    def __enter__(self) -> None:
        with self._lock:
            state = self._inside.setdefault(threading.get_ident(), _ThreadState())
            state.depth += 1
            try:
                for library in _blas():
                    self._lower(library, state)
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *error: object) -> None:
        with self._lock:
            state = self._inside[threading.get_ident()]
            state.depth -= 1
            if not state.depth:
                del self._inside[threading.get_ident()]
                _restore(state.saved)
            if not self._inside:
                _restore(self._saved)

    @property
    def n_threads(self) -> int:
        """How many are inside, for this fit and for others."""
        return len(self._inside)

    def thread_limit(self) -> int:
        """Return the least of the limits on a thread that is inside."""
        state = self._inside[threading.get_ident()]
        state.cores = state.cores or cores()
        with self._lock:
            if any(library.num_threads > 1 for library in _blas()):
                return 1  # Another thread holds the limit, and BLAS's threads use it up.
            saved = self._saved | state.saved
        of_blas = [saved.get(library, 1) for library in _blas()]
        return min([state.cores, *of_blas, *_limits_in_environment()])

    def forget_other_threads(self) -> None:
        """Let a forked child go on without them, as they will never leave."""
        self._lock = threading.RLock()
        for thread in self._inside.keys() - {threading.get_ident()}:
            del self._inside[thread]
        if not self._inside:
            _restore(self._saved)

    def _lower(self, library: LibController, state: _ThreadState) -> None:
        if (count := library.num_threads) == 1:
            return
        if library not in self._is_per_thread:
            if (is_per_thread := _has_limit_per_thread(library)) is None:
                return
            self._is_per_thread[library] = is_per_thread
        saved = state.saved if self._is_per_thread[library] else self._saved
        saved[library] = count
        _set_threads(library, 1)
        if library.num_threads != 1:  # Another thread holds the limit.
            del saved[library]


quiet_blas = _QuietBlas()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=quiet_blas.forget_other_threads)
