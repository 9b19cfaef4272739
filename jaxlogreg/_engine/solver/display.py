"""A progress line for long fits, shown only on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from jaxlogreg._common.arrays import Array, Scalar

if TYPE_CHECKING:
    from tqdm import tqdm

_line: ContextVar["tqdm | None"] = ContextVar("line", default=None)


@contextmanager
def progress_line() -> Iterator[None]:
    """Let `show` write to standard error, once the fit has lasted two seconds."""
    if not (sys.stderr and sys.stderr.isatty()) or _line.get() is not None:
        yield
        return
    from tqdm import tqdm

    with tqdm(bar_format="fitting [{elapsed}] {desc}", delay=2, leave=False, miniters=1) as line:
        token = _line.set(line)
        try:
            yield
        finally:
            _line.reset(token)


def show(step: Scalar, value: Array) -> None:
    if (line := _line.get()) is not None:
        line.set_description_str(f"step {step}, objective {value:.10g}", refresh=False)
        line.update()
