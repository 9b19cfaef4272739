"""The options of `fit`, checked and put in one form."""

from numbers import Integral, Real
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogreg._arrays import Array, has_tracer, namespace
from jaxlogreg._fitting import inputs
from jaxlogreg._fitting.model import Model
from jaxlogreg._fitting.problem import Problem
from jaxlogreg._objective.custom import Custom, closes_over_tracer
from jaxlogreg._objective.likelihood import Binary
from jaxlogreg._solvers.first_order import GradientAscent, Optax

MOST_COLUMNS = 10_000  # A Hessian of this size takes 800 MB, and minutes to form.


class Options(NamedTuple):
    """The keyword arguments of `fit` that do not describe rows, as the caller gave them."""

    l2: Any
    fit_intercept: Any
    loss: Any
    inverse_link: Any
    solver: Any
    tol: Any
    max_iter: Any
    init: Any

    def has_tracer(self) -> bool:
        if self.loss is not None and not callable(self.loss):
            raise ValueError(f"loss is {self.loss!r}. Pass a function, loss(logit, y).")
        return has_tracer(self) or (self.loss is not None and closes_over_tracer(self.loss))

    def problem(self, names: tuple[str, ...], y_dtype: Any, transformed: bool) -> Problem:
        _check_columns(len(names), self.fit_intercept)
        if self.inverse_link is not None and (self.loss is None or not callable(self.inverse_link)):
            raise ValueError("inverse_link is a function of the logit, to be passed with loss=.")
        l2 = inputs.penalty("l2", self.l2, names)
        return Problem(
            names=names,
            likelihood=Binary() if self.loss is None else Custom.of(self.loss, y_dtype),
            l2=namespace(l2).append(0, l2 * np.ones(len(names), np.float32)),
            fit_intercept=bool(self.fit_intercept),
            init=_start(self.init, names, transformed),
            solver=_solver(self.solver),
            tol=_tolerance(self.tol, transformed),
            max_iter=_limit(self.max_iter),
        )


def _check_columns(d: int, fit_intercept: Any) -> None:
    if not isinstance(fit_intercept, bool | np.bool_):
        raise ValueError(f"fit_intercept is {fit_intercept!r}. Pass True or False.")
    if d == 0 and not fit_intercept:
        raise ValueError("X has no columns and fit_intercept is False, so there is nothing to fit.")
    if d > MOST_COLUMNS:
        raise ValueError(f"X has {d:,} columns, and the limit is {MOST_COLUMNS:,}. Select fewer.")


def _solver(choice: Any) -> str | GradientAscent | Optax:
    if isinstance(choice, GradientAscent | Optax) or choice in ("auto", "newton", "lbfgs"):
        return choice
    return Optax(choice)


def _tolerance(tol: Any, transformed: bool) -> Array:
    if has_tracer(tol):
        return tol
    if tol is not None and not (isinstance(tol, Real) and 0 <= float(tol) < 1):
        raise ValueError(f"tol is {tol!r}. Pass a relative gap between 0 and 1, or None.")
    narrow = transformed and jax.dtypes.canonicalize_dtype(float) == np.float32
    return np.float64(tol if tol is not None else 1e-9 if narrow else 1e-16)


def _limit(max_iter: Any) -> Any:
    if has_tracer(max_iter):
        return max_iter
    if max_iter is not None and not (isinstance(max_iter, Integral) and int(max_iter) >= 0):
        raise ValueError(f"max_iter is {max_iter!r}. Pass a whole number, 0 or more, or None.")
    return None if max_iter is None else min(int(max_iter), 2**30)


def _start(init: Any, names: tuple[str, ...], transformed: bool) -> tuple[Array, Array] | None:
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
    if not transformed and not np.isfinite(np.append(intercept, coef)).all():
        raise ValueError("init has a value that is NaN or infinite. Pass finite numbers, or None.")
    return intercept, coef
