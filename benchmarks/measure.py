"""Timing, peak memory, and fresh processes to measure them in."""

import multiprocessing
import re
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def typical(function: Callable[[], Any]) -> float:
    """Return the median time of three calls or more, enough to fill two seconds."""
    times: list[float] = []
    while sum(times) < 2 or len(times) < 3:
        times.append(timed(function)[0])
    return statistics.median(times)


def with_peak(function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the megabytes by which resident memory peaked above its start. Linux only."""

    def peak() -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 976.6

    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    result = function()
    return peak() - before, result


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, warnings.simplefilter, ("ignore",)) as pool:
        return pool.submit(function, *args).result()


def show(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"
