"""The public `fit`: turn the caller's arguments into a problem, and its solution into a model."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxlogreg._arrays import Array, has_tracer, namespace
from jaxlogreg._fitting import eager, inputs, labels, options, traced
from jaxlogreg._fitting.model import Model, Schema
from jaxlogreg._fitting.problem import Problem, Solution
from jaxlogreg._objective.custom import Custom, trace
from jaxlogreg._objective.likelihood import Binary, Likelihood
from jaxlogreg._objective.objective import Rows
from jaxlogreg._precision import float64, is_traced
from jaxlogreg._status import AliasWarning, ConvergenceWarning, Status, listed


def fit(
    X: Any,
    y: Any,
    *,
    l2: Any = 0.0,
    sample_weight: Any = None,
    offset: Any = None,
    fit_intercept: bool = True,
    loss: Callable[[Array, Array], Array] | None = None,
    inverse_link: Callable[[Array], Array] | None = None,
    solver: Any = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    init: Any = None,
) -> Model:
    """Return the logistic regression that minimises

        sum_i w_i NLL(intercept + x_i . coef + offset_i, y_i) + l2 / 2 * |coef|^2.

    Under jit, vmap or grad, nothing is raised for bad values: see the model's `status`.

    Args:
        X: One row per observation, shape (n, d), in any units.
        y: Two classes of any labels, or proportions between 0 and 1, shape (n,).
        l2: The ridge penalty, one number or one per column. It is scikit-learn's 1 / C.
        sample_weight: How many times each row counts, shape (n,).
        offset: A known term added to each logit, shape (n,).
        fit_intercept: Whether to fit an intercept. It is never penalised.
        loss: Your own loss for one row, `loss(logit, y)`, written in JAX. It gets y unchanged.
        inverse_link: With `loss`, the function from a logit to a probability.
        solver: "auto", "newton", "lbfgs", a `GradientAscent`, an optax optimizer, or an `Optax`.
        tol: The relative objective gap to stop at; by default 1e-16, or 1e-9 in float32.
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
    given_names = inputs.column_names(X)
    X = inputs.matrix(X, given_names)
    (n, d), y = X.shape, inputs.per_row("y", y, len(X))
    options.check_size(n, d, fit_intercept)
    names = given_names or inputs.default_names(d)
    weight = inputs.numbers_per_row("sample_weight", sample_weight, n, 1.0)
    rows = Rows(X, y, weight, inputs.numbers_per_row("offset", offset, n, 0.0))
    l2, init = inputs.penalty("l2", l2, names), options.start(init, names)
    solver = options.solver(solver)

    transformed = is_traced(rows, l2, init, solver, tol, max_iter) or _closes_over_tracer(loss, y)
    likelihood, outcome, classes = _outcomes(y, loss, inverse_link, transformed)
    problem = Problem(
        rows=rows._replace(y=outcome),
        names=names,
        likelihood=likelihood,
        l2=namespace(l2).append(0, l2 * np.ones(d, np.float32)),
        fit_intercept=bool(fit_intercept),
        init=init,
        solver=solver,
        tol=options.tolerance(tol, transformed),
        max_iter=options.limit(max_iter),
    )
    solution = traced.solve(problem) if transformed else _solve_or_raise(problem, classes)
    intercept, coef, free, status, nll, n_iter, history = solution
    schema = Schema(
        names=names,
        named=bool(given_names),
        classes=tuple(classes.tolist()),
        class_dtype=classes.dtype.str,
        has_offset=offset is not None,
        custom_loss=loss is not None,
        inverse_link=inverse_link,
    )
    return Model(coef, intercept, status, nll, n_iter, history, ~free[1:], schema)


def _closes_over_tracer(loss: Any, y: Array) -> bool:
    return callable(loss) and y.dtype.kind in "biuf" and has_tracer(trace(loss, y.dtype)[0].consts)


def _outcomes(
    y: Array, loss: Any, inverse_link: Any, transformed: bool
) -> tuple[Likelihood, Array, np.ndarray]:
    if loss is None:
        if inverse_link is not None:
            raise ValueError("inverse_link is for use with loss=. Pass both, or neither.")
        outcome, classes = labels.encode_for_transform(y) if transformed else labels.encode(y)
        return Binary(), outcome, classes
    if not callable(loss) or not (inverse_link is None or callable(inverse_link)):
        raise ValueError("Pass functions: loss(logit, y), and inverse_link(logit).")
    y = inputs.as_numbers("y", y)
    with contextlib.nullcontext() if transformed else float64():
        return (
            Custom.of(loss, y.dtype),
            y.astype(np.float64 if not has_tracer(y) else y.dtype),
            labels.classes_if_any(y),
        )


def _solve_or_raise(problem: Problem, classes: np.ndarray) -> Solution:
    _, y, weight, offset = problem.rows
    inputs.require_weights(weight)
    inputs.require_finite("offset", offset)
    if problem.init is not None and not np.isfinite(np.append(*problem.init)).all():
        raise ValueError("init has a value that is NaN or infinite. Pass finite numbers, or None.")
    if isinstance(problem.likelihood, Binary):
        labels.require_both(y, classes, weight)
    else:
        inputs.require_finite("y", y)

    solution, shortfall = eager.solve(problem)
    if aliased := [problem.names[j] for j in np.flatnonzero(~solution.free[1:])]:
        warnings.warn(
            f"Aliased columns were given the coefficient 0: {listed(aliased)}. To within "
            "rounding, each is a combination of the intercept and earlier columns. Drop them, "
            "or pass l2= to share the effect.",
            AliasWarning,
            stacklevel=3,
        )
    if shortfall:
        message = f"Not converged after {solution.n_iter} steps. {shortfall}"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return solution._replace(status=Status(solution.status), n_iter=int(solution.n_iter))
