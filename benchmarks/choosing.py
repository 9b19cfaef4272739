"""Time bounded fits, leave-one-out and `LogisticRegressionCV`, each beside its alternative.

python benchmarks/choosing.py [bounds] [loo] [estimator]
"""

import sys
import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import problems
from measure import show, timed, typical
from sklearn import datasets, linear_model
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

import jaxlogreg as jlr
from jaxlogreg.sklearn import LogisticRegressionCV

SCORE_GAP = 1e-4  # The peer's held-out log losses must come this near those of the optima.


def tables() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for name, load in (("cancer", datasets.load_breast_cancer), ("digits", datasets.load_digits)):
        X, y = load(return_X_y=True)
        yield name, scale(X), y
    for n, d in ((20_000, 100), (300, 3000)):
        yield f"{n:,} x {d:,}", *problems.tall(n, d)


def bounds(X: np.ndarray, y: np.ndarray) -> str:
    free = typical(partial(jlr.fit, X, y, l2=1))
    half = np.abs(jlr.fit(X, y, l2=1).coef).max() / 2
    boxes = {"non-negative": (0, None), "in a box": (-half, half)}
    times = {name: typical(partial(jlr.fit, X, y, l2=1, bounds=box)) for name, box in boxes.items()}
    return f"free {show(free)}, " + ", ".join(f"{k} {t / free:.1f} times" for k, t in times.items())


def loo(X: np.ndarray, y: np.ndarray) -> str:
    runs = {cv: timed(partial(jlr.fit_path, X, y, l2="auto", cv=cv)) for cv in ("loo", 5)}
    return "; ".join(
        f"cv={cv} {show(seconds)}, l2 {path.l2[path.best_index]:.3g}"
        for cv, (seconds, path) in runs.items()
    )


def estimator(X: np.ndarray, y: np.ndarray) -> str:
    options = {"scoring": "neg_log_loss", "use_legacy_attributes": False}
    ours = LogisticRegressionCV(**options).fit(X, y)
    own, best = typical(partial(ours.fit, X, y)), (np.inf, "no solver")
    solvers = ["newton-cg", "lbfgs"] + ["newton-cholesky"] * (ours.coef_.size < 1000)
    for solver in solvers:
        for tol in 10.0 ** np.arange(-4, -13, -1):
            peer = linear_model.LogisticRegressionCV(
                solver=solver, tol=tol, max_iter=10_000, **options
            )
            with threadpool_limits(1):
                seconds, _ = timed(partial(peer.fit, X, y))
            if np.abs(peer.scores_ - ours.scores_).max() < SCORE_GAP:
                for n_jobs in (None, 2, 2):  # The first call starts the workers.
                    seconds = min(
                        seconds, timed(partial(peer.set_params(n_jobs=n_jobs).fit, X, y))[0]
                    )
                best = min(best, (seconds, f"{solver} at tol {tol:g}"))
                break
            if seconds > 2 * best[0]:
                break
    return f"{show(own)}, {best[0] / own:.1f} times as fast as {best[1]}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sections = {section.__name__: section for section in (bounds, loo, estimator)}
    for section in sys.argv[1:] or sections:
        for name, X, y in tables():
            print(f"{section}, {name}: {sections[section](X, y)}", flush=True)
