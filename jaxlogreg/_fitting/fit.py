"""The public `fit`: turn the caller's arguments into a problem, and its solution into a model."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from jaxlogreg._arrays import Array
from jaxlogreg._engine import absent
from jaxlogreg._engine.policy import Offer, Plan
from jaxlogreg._engine.problem import Outcome, Problem, Solution
from jaxlogreg._engine.sources import hosts, placement
from jaxlogreg._engine.standardize import deviations
from jaxlogreg._fitting import by_class, intake, ordinary, transformed
from jaxlogreg._fitting.options import Options
from jaxlogreg._input import labels, tables
from jaxlogreg._input.batches import Stream
from jaxlogreg._model import standardized
from jaxlogreg._model.model import Model
from jaxlogreg._model.schema import Schema
from jaxlogreg._precision import float64, is_traced, usual_promotion
from jaxlogreg._status import AliasWarning, ConvergenceWarning, listed, require_flag


def fit(
    X: Any,
    y: Any = None,
    *,
    l2: Any = 0.0,
    l1: Any = 0.0,
    standardize: bool | None = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    offset: Any = None,
    fit_intercept: bool = True,
    loss: Callable[[Array, Array], Array] | None = None,
    inverse_link: Callable[[Array], Array] | None = None,
    firth: bool = False,
    missing: str = "error",
    n_classes: int | None = None,
    solver: Any = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    init: Any = None,
    across_hosts: bool = False,
) -> Model:
    """Return the logistic regression that minimises

        sum_i w_i NLL(intercept + x_i . coef + offset_i, y_i) + l2 / 2 * |coef|^2 + l1 * |coef|_1.

    Under jit, vmap or grad, nothing is raised for bad values: see the model's `status`.

    Args:
        X: One row per observation, shape (n, d), in any units: an array on any device, a
            data frame, a SciPy sparse matrix, the path of a .npy file, or a `Stream`.
        y: Classes of any labels, or proportions between 0 and 1, shape (n,); or soft labels
            whose rows add up to 1, shape (n, K). With a frame, this, `sample_weight` and `offset`
            may each be the name of a column, which the model remembers; and y may be a formula,
            such as "low ~ race * smoke + ns(age, 3)".
        l2: The ridge penalty, one number or one per column. It is scikit-learn's 1 / C.
        l1: The lasso penalty, likewise. Coefficients that it removes are exactly 0.
        standardize: Penalise each coefficient in units of its column's weighted standard
            deviation. Results are still in your own units. It is the default only for a penalty
            that is taken from a standardised path.
        sample_weight: How many times each row counts, shape (n,).
        class_weight: "balanced", or a mapping from class to weight, as in scikit-learn.
        offset: A known term added to each logit: shape (n,), or (n, K) for K classes.
        fit_intercept: Whether to fit an intercept. It is never penalised.
        loss: Your own loss for one row, `loss(logit, y)`, written in JAX. It gets y unchanged.
            With `n_classes`, it gets a vector of that many logits.
        inverse_link: With `loss`, the function from a logit to a probability.
        firth: Add Firth's penalty, which gives finite estimates under separation.
        missing: "drop" leaves out the rows that have a missing value, and counts them.
        n_classes: Fixes the classes, numbered from 0. One with no weight gets probability 0. It is
            needed for a `loss` of several logits, and for a traced y of more than two classes.
        solver: "auto", "newton", "lbfgs", a `GradientAscent`, an optax optimizer, or an `Optax`.
        tol: The relative objective gap to stop at; by default 1e-16, or 1e-9 in float32.
        max_iter: Stop after this many steps, with a warning, converged or not.
        init: Where to start: a model, an (intercept, coef) pair, or the coefficients alone.
        across_hosts: Fit the rows of all the processes of `jax.distributed` together.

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
    standardize = standardized.resolved(standardize, l1, l2)
    options = Options(
        l2=l2,
        l1=l1,
        fit_intercept=fit_intercept,
        loss=loss,
        inverse_link=inverse_link,
        n_classes=n_classes,
        solver=solver,
        tol=tol,
        max_iter=max_iter,
        init=init,
        firth=firth,
        missing=missing,
        standardize=False if standardize is None else standardize,
        class_weight=class_weight,
    )
    require_flag("across_hosts", across_hosts)
    with hosts.failing_together() if across_hosts else contextlib.nullcontext(), usual_promotion():
        options.require_readable()
        if is_traced():
            untraceable = across_hosts or firth or missing != "error"
            if untraceable or isinstance(X, Stream) or sparse.issparse(X):
                raise ValueError(
                    "Sparse matrices (on the CPU), streams, across_hosts, firth and missing='drop' "
                    "work only outside jit, vmap and grad. Call fit outside the transform."
                )
            arrays = tables.arrays(
                X,
                y,
                sample_weight,
                offset,
                fit_intercept=fit_intercept,
                penalties=options.penalties,
            )
            return _fit_traced(arrays, options.following(arrays.columns))
        model, shortfall = fit_quietly(X, y, sample_weight, offset, options, across_hosts)
    warn_of(model, shortfall)
    return model


def warn_of(model: Model, shortfall: str) -> None:
    if model.is_aliased.any():
        warnings.warn(
            f"Aliased columns were given the coefficient 0: {listed(model.aliased)}. To within "
            "rounding, each is a combination of the intercept and earlier columns. Drop them, "
            "or share the effect by an l2 penalty.",
            AliasWarning,
            stacklevel=3,
        )
    if shortfall:
        message = f"Not converged after {model.n_iter} steps. {shortfall}"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)


@float64()
@usual_promotion()
def fit_quietly(
    X: Any, y: Any, sample_weight: Any, offset: Any, options: Options, across_hosts: bool = False
) -> tuple[Model, str]:
    """Return the model of an ordinary call, and what to warn of if it stopped short."""
    given = intake.gathered(X, y, sample_weight, offset, options)
    options = options if isinstance(given, Stream) else options.following(given.columns)
    # Across hosts, the others would not know to begin again.
    on_host = None if across_hosts or isinstance(given, Stream) else given.rows.X
    return placement.with_room(on_host, lambda: _fit_ordinary(given, options, across_hosts))


def _fit_ordinary(
    given: tables.Arrays | Stream, options: Options, across_hosts: bool
) -> tuple[Model, str]:
    data = intake.read(given, options, across_hosts)
    problem = options.problem(data.columns, data.likelihood, data.narrow)
    if across_hosts:
        _require_same_options(problem, options)
    problem = absent.left_out(problem, data.has_weight)
    data = data._replace(source=absent.renumbered(data.source, problem.is_present))
    if options.standardize:
        with ordinary.solving():
            problem = problem.in_units(deviations(data.source, problem))
    plan = options.plan(problem, data.source)
    outcome, shortfall = ordinary.outcome(plan, problem, data)
    return finished_model(plan, problem, outcome, data, options, across_hosts), shortfall


def finished_model(
    plan: Plan,
    problem: Problem,
    outcome: Outcome,
    data: intake.Data,
    options: Options,
    across_hosts: bool = False,
) -> Model:
    solution = ordinary.solution(problem, outcome)
    if across_hosts:  # Processors of different kinds may differ in the last bits.
        first = hosts.exchange("solution", solution._replace(monitored=None))[0]
        solution = first._replace(status=solution.status, monitored=solution.monitored)
    reason = _reason(plan, problem, outcome.progress.offer, int(outcome.progress.passes))
    schema = options.schema(data.columns, data.classes, data.source.place, reason, data.n_dropped)
    return model_of(solution, problem, schema)


def _require_same_options(problem: Problem, options: Options) -> None:
    settings = problem.l2, problem.l1, problem.tol, problem.max_iter, problem.init is None
    flags = options.firth, options.fit_intercept, options.standardize
    text = repr([np.asarray(setting).tolist() for setting in (*settings, *flags)])
    weights = options.class_weight
    text += repr(sorted(map(repr, weights.items())) if isinstance(weights, Mapping) else weights)
    if len(set(hosts.exchange("options", text))) > 1:
        raise ValueError("The processes were given different options. Pass the same to each.")


def _fit_traced(given: tables.Arrays, options: Options) -> Model:
    rows, columns = given.rows, given.columns
    if not len(rows.y):
        raise ValueError("X has no rows. A fit needs rows of at least two classes.")
    outcome, classes = labels.for_transform(rows.y, options.loss is None, options.n_classes)
    likelihood, classes = options.likelihood(classes, rows.y.dtype, rows.y.shape)
    problem = options.problem(columns, likelihood, given.narrow, transformed=True)
    source = placement.traced(rows._replace(y=outcome))
    source = by_class.shaped(source, likelihood, columns.has_offset)
    source = by_class.weighted(source, likelihood, classes, options.class_weight)
    plan = options.plan(problem, source, transformed=True)
    may_lack = absent.may_lack(likelihood, outcome, rows.weight)
    solution = transformed.solution(plan, problem, source, bool(options.standardize), may_lack)
    schema = options.schema(
        columns, classes, source.place, _reason(plan, problem, plan.offer, None)
    )
    return model_of(solution, problem, schema)


def _reason(plan: Plan, problem: Problem, offer: Offer | None, passes: int | None) -> str:
    return plan.describe(offer, passes) if problem.optimizer is None else "your own optimizer"


def model_of(solution: Solution, problem: Problem, schema: Schema) -> Model:
    intercept, coef, free, status, nll, n_iter, history, monitored = solution
    flags = ~free[1:], problem.penalised.any()
    return Model(coef, intercept, status, nll, n_iter, history, *flags, schema, monitored)
