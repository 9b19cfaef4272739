"""Passes, time and memory of a streamed fit of `tall`, against reading its batches alone.

python benchmarks/streams.py

The rows come from an 800 MB file, 10,000 at a time. Larger tables repeat it with fresh labels.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import problems
from measure import in_new_process, show, timed, with_peak

BATCH, COLUMNS, ROWS_IN_FILE = 10_000, 100, 1_000_000


def measure(path: Path, repeats: int, logits: np.ndarray) -> str:
    import jaxlogreg as jlr

    rng, passes = np.random.default_rng(0), []
    labels = [problems.coin_flips(rng, logits).astype(np.int8) for _ in range(repeats)]

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        passes.append(None)
        buffer = np.empty((BATCH, COLUMNS))
        for y in labels:
            with path.open("rb") as file:
                for first in range(0, ROWS_IN_FILE, BATCH):
                    file.readinto(buffer)
                    yield buffer, y[first : first + BATCH]

    reading = timed(lambda: sum(1 for _ in batches()))[0]
    passes.clear()
    megabytes, (seconds, _) = with_peak(lambda: timed(lambda: jlr.fit(jlr.Stream(batches), l2=1)))
    cells = f"{repeats * ROWS_IN_FILE:,}", len(passes), show(seconds), show(seconds / len(passes))
    return "| " + " | ".join(map(str, (*cells, show(reading), round(megabytes)))) + " |"


def main() -> None:
    import jaxlogreg as jlr

    X, y = problems.tall(ROWS_IN_FILE, COLUMNS)
    logits = jlr.fit(X, y).decision_function(X)
    print("| rows | passes | first call | a pass | reading alone | peak MB |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        X.tofile(path := Path(folder, "X"))
        for repeats in (1, 3, 10):
            print(in_new_process(measure, path, repeats, logits), flush=True)


if __name__ == "__main__":
    main()
