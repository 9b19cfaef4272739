"""The public `fit`: turn the caller's arguments into a problem, and its solution into a model."""

import warnings
from numbers import Integral, Real
from typing import Any

import numpy as np

from jaxlogreg._arrays import Array
from jaxlogreg._fitting import eager, inputs, labels
from jaxlogreg._fitting.model import Model, Schema
from jaxlogreg._fitting.problem import Problem
from jaxlogreg._objective.objective import Rows
from jaxlogreg._precision import is_traced
from jaxlogreg._solvers.first_order import GradientAscent, Optax
from jaxlogreg._status import AliasWarning, ConvergenceWarning, Status, listed

MOST_COLUMNS = 10_000  # A Hessian of this size takes 800 MB, and minutes to form.


def fit(
    X: Any,
    y: Any,
    *,
    l2: Any = 0.0,
    sample_weight: Any = None,
    offset: Any = None,
    fit_intercept: bool = True,
    solver: Any = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    init: Any = None,
) -> Model:
    """Return the logistic regression that minimises

        sum_i w_i NLL(intercept + x_i . coef + offset_i, y_i) + l2 / 2 * |coef|^2.

    Args:
        X: One row per observation, shape (n, d), in any units.
        y: Two classes of any labels, or proportions between 0 and 1, shape (n,).
        l2: The ridge penalty, one number or one per column. It is scikit-learn's 1 / C.
        sample_weight: How many times each row counts, shape (n,).
        offset: A known term added to each logit, shape (n,).
        fit_intercept: Whether to fit an intercept. It is never penalised.
        solver: "auto", "newton", "lbfgs", a `GradientAscent`, an optax optimizer, or an `Optax`.
        tol: The relative objective gap to stop at; by default 1e-16.
        max_iter: Stop after this many steps, with a warning, converged or not.
        init: Where to start: a model, an (intercept, coef) pair, or the coefficients alone.

    Raises:
        ValueError: An argument has the wrong shape or a bad value.
        SeparationError: No finite optimum exists.
        ConvergenceError: The optimum could not be found.

    Example:
        >>> X = np.arange(1.0, 9.0).reshape(-1, 1)
        >>> model = fit(X, [0, 0, 1, 0, 1, 0, 1, 1])
        >>> print(f"{model.intercept:.7f} {model.coef[0]:.7f}")
        -2.6733796 0.5940844
    """
    if is_traced(X, y, l2, sample_weight, offset, init):
        raise NotImplementedError("Call fit outside jit, vmap and grad; it compiles its own loop.")
    given_names = inputs.column_names(X)
    X = inputs.matrix(X, given_names)
    n, d = X.shape
    _check_size(n, d, fit_intercept)
    names = given_names or inputs.default_names(d)
    weight = inputs.weights(sample_weight, n)
    outcome, classes = labels.encode(inputs.per_row("y", y, n), weight)
    problem = Problem(
        rows=Rows(X, outcome, weight, inputs.finite_per_row("offset", offset, n, 0.0)),
        names=names,
        l2=np.append(0, inputs.penalty("l2", l2, names) * np.ones(d)),
        fit_intercept=bool(fit_intercept),
        init=_start(init, names),
        solver=_solver(solver),
        tol=np.float64(_tolerance(tol)),
        max_iter=_limit(max_iter),
    )
    solution, shortfall = eager.solve(problem)
    model = Model(
        coef=solution.coef,
        intercept=solution.intercept,
        status=Status(solution.status),
        nll=solution.nll,
        n_iter=int(solution.n_iter),
        history=solution.history,
        is_aliased=~solution.free[1:],
        schema=Schema(
            names, bool(given_names), tuple(classes.tolist()), classes.dtype.str, offset is not None
        ),
    )
    if model.aliased:
        warnings.warn(
            f"Aliased columns were given the coefficient 0: {listed(model.aliased)}. To within "
            "rounding, each is a combination of the intercept and earlier columns. Drop them, "
            "or pass l2= to share the effect.",
            AliasWarning,
            stacklevel=2,
        )
    if shortfall:
        message = f"Not converged after {model.n_iter} steps. {shortfall}"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return model


def _check_size(n: int, d: int, fit_intercept: Any) -> None:
    if not isinstance(fit_intercept, bool | np.bool_):
        raise ValueError(f"fit_intercept is {fit_intercept!r}. Pass True or False.")
    if n == 0:
        raise ValueError("X has no rows. A fit needs rows of both classes.")
    if d == 0 and not fit_intercept:
        raise ValueError("X has no columns and fit_intercept is False, so there is nothing to fit.")
    if d > MOST_COLUMNS:
        raise ValueError(f"X has {d:,} columns, and the limit is {MOST_COLUMNS:,}. Select fewer.")


def _solver(solver: Any) -> str | GradientAscent | Optax:
    if isinstance(solver, GradientAscent | Optax) or solver in ("auto", "newton", "lbfgs"):
        return solver
    return Optax(solver)


def _tolerance(tol: Any) -> float:
    if tol is not None and not (isinstance(tol, Real) and 0 <= float(tol) < 1):
        raise ValueError(f"tol is {tol!r}. Pass a relative gap between 0 and 1, or None.")
    return 1e-16 if tol is None else float(tol)


def _limit(max_iter: Any) -> int | None:
    if max_iter is not None and not (isinstance(max_iter, Integral) and int(max_iter) >= 0):
        raise ValueError(f"max_iter is {max_iter!r}. Pass a whole number, 0 or more, or None.")
    return None if max_iter is None else min(int(max_iter), 2**30)


def _start(init: Any, names: tuple[str, ...]) -> tuple[Array, Array] | None:
    if init is None:
        return None
    if isinstance(init, Model):
        init = init.intercept, init.coef
    is_pair = isinstance(init, tuple) and len(init) == 2 and np.ndim(init[1]) > 0
    parts = init if is_pair else (0.0, init)
    intercept, coef = (inputs.as_numbers("init", inputs.as_array("init", part)) for part in parts)
    if not is_pair and coef.shape == (len(names) + 1,):
        intercept, coef = coef[0], coef[1:]
    if intercept.shape != () or coef.shape != (len(names),):
        raise ValueError(
            f"init has coefficients of shape {coef.shape}, but X has {len(names)} columns. Pass a "
            "model of the same columns, an (intercept, coef) pair, or the coefficients alone."
        )
    if not np.isfinite(np.append(intercept, coef)).all():
        raise ValueError("init has a value that is NaN or infinite. Pass finite numbers, or None.")
    return intercept, coef
