"""Time jaxlogreg at its defaults against each peer at its fastest accurate setting.

    python benchmarks/speed.py [PROBLEM ...] [--peers LIBRARY ...]

Times run from NumPy input to coefficients. A setting counts if it comes within a relative
objective gap of 1e-8. Each library is measured in a process of its own.
"""

import argparse
import copy
import math
import pickle
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import problems
from measure import in_new_process, show, timed, typical, with_peak
from peers import LIBRARIES, Fit
from scipy.special import logsumexp

GAP = 1e-8
TOLERANCES = [10.0**-k for k in range(1, 13)]
FASTEST_ON_TALL = {"scikit-learn newton-cholesky", "glum irls-ls"}
# The methods that take each problem in reasonable time and memory; None stands for all.
PROBLEMS: dict[str, set[str] | None] = {
    "small": None,
    "tall": None,
    **dict.fromkeys(["tall_sorted", "tall_rare", "tall_fortran"], FASTEST_ON_TALL),
    "softmax": {"scikit-learn newton-cg", "scikit-learn lbfgs"},
    "text": {"jaxlogreg tol", "scikit-learn newton-cg", "scikit-learn lbfgs", "glum lbfgs"},
    "wide": {
        "jaxlogreg tol",
        "scikit-learn newton-cg",
        "scikit-learn lbfgs",
        "glum lbfgs",
        "optax lbfgs",
    },
}


class Result(NamedTuple):
    first: float
    later: float
    megabytes: float
    objective: float


def objective(X: Any, y: np.ndarray, intercept: Any, coef: Any) -> float:
    logits = X @ coef + intercept
    if logits.ndim > 1:
        losses = logsumexp(logits, axis=1) - logits[np.arange(len(y)), y]
    else:
        losses = np.logaddexp(0, logits) - y * logits
    return float(losses.sum() + np.sum(coef**2) / 2)


def load(path: Path) -> tuple[Any, np.ndarray]:
    with path.open("rb") as file:
        # Copies get the large pages that NumPy asks for. Unpickled buffers would slow everyone.
        return copy.deepcopy(pickle.load(file))


def fastest_setting(
    path: Path, library: str, methods: list[str], optimum: float
) -> tuple[str, float] | None:
    """Tighten each method's tolerance until it is accurate, or slower than an accurate one."""
    X, y = load(path)

    def attempt(fit: Fit, tol: float) -> tuple[float, bool]:
        call = partial(fit, X, y, tol)
        seconds, answer = timed(call)
        if seconds < 0.3:  # Short times are noisy, and the first includes warming up.
            seconds = min(timed(call)[0] for _ in range(3))
        return seconds, objective(X, y, *answer) <= optimum * (1 + GAP)

    best, best_time = None, math.inf
    for method in methods:
        fit = LIBRARIES[library][method]()
        for tol in TOLERANCES:
            seconds, accurate = attempt(fit, tol)
            if accurate:
                looser, still_accurate = attempt(fit, 3 * tol)
                seconds, tol = (looser, 3 * tol) if still_accurate else (seconds, tol)
                best, best_time = (
                    ((method, tol), seconds) if seconds < best_time else (best, best_time)
                )
            if accurate or seconds > 1.3 * best_time:
                break
    return best


def measure(path: Path, library: str, method: str, tol: float) -> Result:
    (X, y), fit = load(path), LIBRARIES[library][method]()
    megabytes, (first, answer) = with_peak(lambda: timed(lambda: fit(X, y, tol)))
    return Result(first, typical(lambda: fit(X, y, tol)), megabytes, objective(X, y, *answer))


def compare(name: str, peers: list[str], path: Path) -> None:
    X, y = getattr(problems, name)()
    with path.open("wb") as file:
        pickle.dump((X, y), file, protocol=5)
    read = typical(lambda: X @ np.ones(X.shape[1]))
    print(f"\n{name}: {X.shape[0]:,} x {X.shape[1]:,}; one read of X takes {show(read)}\n")
    print("| library | setting | first call | later calls | over ours | peak MB | gap to ours |")
    print("|---|---|---|---|---|---|---|")
    ours = in_new_process(measure, path, "jaxlogreg", "default", 0)

    def report(library: str, setting: str, result: Result) -> None:
        print(
            f"| {library} | {setting} | {show(result.first)} | {show(result.later)} "
            f"| {result.later / ours.later:.1f} | {result.megabytes:.0f} "
            f"| {result.objective / ours.objective - 1:.0e} |",
            flush=True,
        )

    report("jaxlogreg", "default", ours)
    for library in ("jaxlogreg", *peers):
        suited = PROBLEMS[name] or {f"{k} {method}" for k in peers for method in LIBRARIES[k]}
        if not (methods := [m for m in LIBRARIES[library] if f"{library} {m}" in suited]):
            continue
        if setting := in_new_process(fastest_setting, path, library, methods, ours.objective):
            result = in_new_process(measure, path, library, *setting)
            report(library, f"{setting[0]}, tol {setting[1]:.0e}", result)
        else:
            print(f"| {library} | none is accurate | | | | | |")


def growth() -> None:
    print("\ngrowth: tall with 100 columns\n")
    print("| rows | later calls | per million rows |\n|---|---|---|")
    fit = LIBRARIES["jaxlogreg"]["default"]()
    for n in (100_000, 300_000, 1_000_000, 3_000_000, 10_000_000):
        X, y = problems.tall(n)
        fit(X, y, 0)
        seconds = typical(lambda: fit(X, y, 0))  # noqa: B023
        print(f"| {n:,} | {show(seconds)} | {show(seconds / n * 1e6)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=[*PROBLEMS, "growth"])
    parser.add_argument("--peers", nargs="*", choices=LIBRARIES, default=list(LIBRARIES)[1:])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.problems:
            growth() if name == "growth" else compare(name, options.peers, Path(folder, "data"))


if __name__ == "__main__":
    main()
