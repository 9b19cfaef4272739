"""Time the first and later fits of rows that are sharded over two CPU devices.

python benchmarks/devices.py
"""

import jax
import numpy as np
import problems
from measure import in_new_process, show, timed, typical

import jaxlogreg as jlr

PROBLEMS = {
    "400,000 x 64": (lambda: problems.tall(400_000, 64), {"l2": 1}),
    "The same, unpenalised": (lambda: problems.tall(400_000, 64), {}),
    "100,000 x 256, 10 classes": (problems.softmax, {"l2": 1}),
    "A lasso of 100,000 x 200": (lambda: problems.tall(100_000, 200), {"l1": 100}),
}


def row(name: str) -> str:
    jax.config.update("jax_num_cpu_devices", 2)
    make, options = PROBLEMS[name]
    X, y = make()
    by_rows = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
    X, y = jax.block_until_ready(jax.device_put((X.astype(np.float32), y), by_rows))
    first, _ = timed(lambda: jlr.fit(X, y, **options))
    return f"| {name} | {show(first)} | {show(typical(lambda: jlr.fit(X, y, **options)))} |"


if __name__ == "__main__":
    print("| Problem | First call | Later calls |\n|---|---|---|")
    for problem in PROBLEMS:
        print(in_new_process(row, problem))
