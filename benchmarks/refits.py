"""Time unpenalised refits of 2,000 x 20 under Poisson(1) weights: `vmap` against a loop.

python benchmarks/refits.py [MEMBERS]
"""

import sys
import warnings
from functools import partial

import jax
import numpy as np
import problems
from measure import show, timed, typical
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import jaxlogreg as jlr


def main(members: int = 1000) -> None:
    jax.config.update("jax_enable_x64", True)
    X, y = problems.tall(2000, 20)
    weights = np.random.default_rng(0).poisson(1.0, (members, len(y))).astype(float)

    def objectives(theta: np.ndarray) -> np.ndarray:
        logits = theta[:, :1] + theta[:, 1:] @ X.T
        return np.sum(weights[: len(theta)] * (np.logaddexp(0, logits) - y * logits), axis=1)

    def ours() -> np.ndarray:
        models = jax.vmap(lambda w: jlr.fit(X, y, sample_weight=w))(weights)
        return np.c_[models.intercept, models.coef]

    def loop(count: int, solver: str, tol: float, threads: int, warm: bool) -> np.ndarray:
        model = LogisticRegression(C=np.inf, solver=solver, tol=tol, max_iter=2000, warm_start=warm)
        with threadpool_limits(threads), warnings.catch_warnings(action="ignore"):
            fits = (model.fit(X, y, sample_weight=w) for w in weights[:count])
            return np.array([np.r_[fit.intercept_, fit.coef_[0]] for fit in fits])

    first, theta = timed(ours)
    later, optimum = typical(ours), objectives(theta)
    device = jax.devices()[0].device_kind
    print(f"jax.vmap(jlr.fit) on {device}: first call {show(first)}, later {show(later)}")

    # Rank scikit-learn's settings on 20 members, then time the fastest that is accurate on all.
    settings = [
        (solver, 10.0**-k, threads, warm)
        for solver in ("newton-cholesky", "newton-cg", "lbfgs")
        for k in range(2, 7)
        for threads in (1, 2)
        for warm in (False, True)
    ]
    trials = {setting: timed(partial(loop, 20, *setting)) for setting in settings}
    for setting, (_, found) in sorted(trials.items(), key=lambda item: item[1][0]):
        if np.all(objectives(found) <= optimum[:20] * (1 + 1e-8)):
            seconds, found = timed(partial(loop, members, *setting))
            if np.all(objectives(found) <= optimum * (1 + 1e-8)):
                print(
                    f"scikit-learn (solver, tol, threads, warm start) = {setting}: {show(seconds)}"
                )
                print(f"ratio {seconds / later:.1f}")
                return


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
