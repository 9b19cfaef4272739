"""A progress line for long fits, shown only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jaxlogreg._solvers.state import State


@contextmanager
def progress() -> Iterator[Callable[[State], None]]:
    """Yield a function that reports a solver's state, once the fit has lasted two seconds."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda state: None
        return
    from tqdm import tqdm

    with tqdm(bar_format="fitting [{elapsed}] {desc}", delay=2, leave=False, miniters=1) as line:

        def report(state: State) -> None:
            line.set_description_str(f"step {state.n_iter}, objective {state.value:.10g}", False)
            line.update()

        yield report
