"""Time a lasso path of 100 penalties against adelie's, at its fastest accurate setting.

python benchmarks/path.py

adelie pins NumPy 1 but runs on 2. Install it with `pip install --no-deps adelie`, and ipython.
"""

from functools import partial

import adelie
import numpy as np
import problems
from measure import show, timed, typical

import jaxlogreg as jlr


def main() -> None:
    X, y = problems.lasso()
    first, path = timed(partial(jlr.fit_path, X, y))

    def objectives(intercept: np.ndarray, coef: np.ndarray) -> np.ndarray:
        logits = coef @ X.T + intercept[:, None]
        return (np.logaddexp(0, logits) - y * logits).sum(axis=1) + path.l1 * np.abs(coef).sum(
            axis=1
        )

    def ours(tol: float | None) -> tuple[np.ndarray, np.ndarray]:
        found = jlr.fit_path(X, y, tol=tol)
        return found.intercept, found.coef

    def theirs(threads: int, tol: float) -> tuple[np.ndarray, np.ndarray]:
        found = adelie.grpnet(
            np.asfortranarray(X),
            adelie.glm.binomial(y),
            lmda_path=path.l1 / len(y),
            tol=tol,
            irls_tol=1e-7,
            early_exit=False,
            progress_bar=False,
            n_threads=threads,
        )
        return found.intercepts, found.betas.toarray()

    optimum = objectives(path.intercept, path.coef)
    print(
        f"jaxlogreg, default: first call {show(first)}, later {show(typical(partial(ours, None)))}"
    )
    for name, fit in (
        ("jaxlogreg", ours),
        ("adelie, 1 thread", partial(theirs, 1)),
        ("adelie, 2 threads", partial(theirs, 2)),
    ):
        for tol in 10.0 ** -np.arange(7, 13, 0.5):
            if np.all(objectives(*fit(tol)) <= optimum * (1 + 1e-8)):
                print(f"{name}, tol {tol:.0e}: {show(typical(partial(fit, tol)))}")
                break


if __name__ == "__main__":
    main()
