"""The options of `fit`, checked and put in one form."""

import dataclasses
import math
from numbers import Integral, Real
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogreg._arrays import Array, has_tracer, namespace
from jaxlogreg._engine.conditioning import rounding
from jaxlogreg._engine.costs import Shape
from jaxlogreg._engine.likelihoods.binary import Binary
from jaxlogreg._engine.likelihoods.custom import Custom
from jaxlogreg._engine.likelihoods.firth import Firth
from jaxlogreg._engine.likelihoods.multinomial import Multinomial
from jaxlogreg._engine.likelihoods.terms import Likelihood
from jaxlogreg._engine.policy import Plan, Request, choose
from jaxlogreg._engine.problem import Problem
from jaxlogreg._engine.solver.choices import GradientAscent, Optax
from jaxlogreg._engine.solver.monitor import Monitor
from jaxlogreg._engine.sources.source import Source
from jaxlogreg._errors import DataError, Fault
from jaxlogreg._input import inputs, labels, penalties
from jaxlogreg._input.penalties import Penalties
from jaxlogreg._input.tables import Columns
from jaxlogreg._model.model import Model
from jaxlogreg._model.schema import Schema
from jaxlogreg._status import require_flag


class Options(NamedTuple):
    """The keyword arguments of `fit` that do not describe rows, as the caller gave them."""

    l2: Any = 0.0
    l1: Any = 0.0
    fit_intercept: Any = True
    loss: Any = None
    inverse_link: Any = None
    n_classes: Any = None
    solver: Any = "auto"
    tol: Any = None
    max_iter: Any = None
    init: Any = None
    firth: Any = False
    missing: Any = "error"
    standardize: Any = False
    class_weight: Any = None

    @property
    def penalties(self) -> Penalties:
        return Penalties(self.l1, self.l2)

    def require_readable(self) -> None:
        """Check the options that decide how the data are read."""
        for name in ("fit_intercept", "standardize", "firth"):
            require_flag(name, getattr(self, name))
        if self.loss is not None and not callable(self.loss):
            raise ValueError(f"loss is {self.loss!r}. Pass a function, loss(logit, y).")
        if self.n_classes is not None and not (
            isinstance(self.n_classes, Integral) and int(self.n_classes) > 1
        ):
            raise ValueError(f"n_classes is {self.n_classes!r}. Pass a whole number, 2 or more.")

    def following(self, columns: Columns) -> "Options":
        """Return the options without an intercept, if a formula has none."""
        if columns.formula is None or columns.formula.has_intercept:
            return self
        return self._replace(fit_intercept=False)

    def likelihood(
        self, classes: np.ndarray, y_dtype: Any, y_shape: tuple[int, ...]
    ) -> tuple[Likelihood, np.ndarray]:
        """Return the likelihood and its classes, given those found in y."""
        if self.inverse_link is not None and (self.loss is None or not callable(self.inverse_link)):
            raise ValueError("inverse_link is a function of the logit, to be passed with loss=.")
        if self.loss is not None:
            shape = () if self.n_classes is None else (int(self.n_classes),)
            classes = np.arange(*shape) if shape else classes
            return Custom.of(self.loss, y_dtype, shape, y_shape[1:]), classes
        if self.n_classes not in (None, len(classes)):
            raise ValueError(
                f"n_classes is {self.n_classes}, but y has {len(classes)}. Every class needs a row."
            )
        if self.n_classes is None and len(y_shape) == 1:
            labels.require_plausible(classes, y_shape[0])
        return Binary() if len(classes) == 2 else Multinomial(len(classes)), classes

    def problem(
        self,
        columns: Columns,
        likelihood: Likelihood,
        narrow: np.ndarray,
        transformed: bool = False,
    ) -> Problem:
        if not columns.width and not self.fit_intercept:
            raise ValueError(
                "X has no columns and fit_intercept is False: there is nothing to fit."
            )
        solver, shape = _solver(self.solver), (columns.width, *likelihood.shape)
        l2, l1 = (_penalty(name, getattr(self, name), columns) for name in ("l2", "l1"))
        l1 = l1 if has_tracer(l1) or l1.any() else None
        penalties = l2[1:] if l1 is None else l2[1:] + l1[1:]
        if math.prod(shape[1:]) > labels.FEW_CLASSES and not (has_tracer(l2) or l2.any()):
            problem = (
                f"has {shape[1]:,} classes, and without l2 the limit is {labels.FEW_CLASSES:,}"
            )
            raise DataError(Fault(problem, "Check that it is the outcome, and set l2.", "y"))
        if l1 is not None and not isinstance(solver, str):
            raise ValueError(
                "Your own optimizer cannot reach the exact zeros of l1. Use solver='auto'."
            )
        plain = l1 is None and isinstance(likelihood, Binary) and isinstance(solver, str)
        if self.firth and (not plain or l2.any()):
            raise ValueError(
                "firth=True is for two classes, with no other penalty, loss or optimizer. Leave "
                "out one or the other."
            )
        return Problem(
            likelihood=Firth() if self.firth else likelihood,
            l2=l2,
            l1=l1,
            unpenalised=None if has_tracer(penalties) else np.flatnonzero(penalties == 0),
            rounding=np.where(narrow, rounding(np.float32), rounding(np.float64)),
            fit_intercept=np.bool_(self.fit_intercept),
            init=_start(self.init, columns, shape, transformed),
            optimizer=None if isinstance(solver, str) else _prepared(solver, shape, self.max_iter),
            tol=_tolerance(self.tol, transformed),
            max_iter=_limit(self.max_iter),
        )

    def plan(self, problem: Problem, source: Source, transformed: bool = False) -> Plan:
        l2, unpenalised = problem.l2[1:], problem.unpenalised
        one_l2 = np.ndim(self.l2) == 0 if has_tracer(l2) else bool((l2 == l2[:1]).all())
        request = Request(
            solver=self.solver if problem.optimizer is None else "optimizer",
            has_l1=problem.l1 is not None,
            one_l2=one_l2 and not (transformed and self.standardize),
            n_unpenalised=None if unpenalised is None else len(unpenalised),
            firth=bool(self.firth),
            has_limit=problem.max_iter is not None,
            can_keep=problem.likelihood.has_compact_hessians,
            transformed=transformed,
        )
        shape = Shape(*source.shape, math.prod(problem.likelihood.shape), source.n_stored)
        return choose(shape, source.traits, request)

    def schema(
        self,
        columns: Columns,
        classes: np.ndarray,
        device: str,
        plan: str,
        n_dropped: int | None = None,
    ) -> Schema:
        return Schema(
            columns=columns,
            classes=tuple(classes.tolist()),
            class_dtype="U" if classes.dtype.kind in "UT" else classes.dtype.str,
            device=device,
            fit_intercept=bool(self.fit_intercept),
            firth=bool(self.firth),
            n_dropped=n_dropped,
            custom_loss=self.loss is not None,
            inverse_link=self.inverse_link,
            plan=plan,
            class_weighted=self.class_weight is not None,
        )


def _penalty(name: str, strength: Any, columns: Columns) -> Array:
    strength = penalties.penalty(name, strength, columns)
    return namespace(strength).append(0, strength * np.ones(columns.width, np.float32))


def _solver(choice: Any) -> str | GradientAscent | Optax:
    if isinstance(choice, GradientAscent | Optax) or choice in ("auto", "newton", "lbfgs"):
        return choice
    return Optax(choice)


def _prepared(solver: GradientAscent | Optax, shape: tuple[int, ...], max_iter: Any) -> Any:
    """Return the solver with its monitor, if any, traced for coefficients of this shape."""
    if isinstance(solver, GradientAscent) or solver.monitor is None:
        return solver
    steps = solver.default_steps if max_iter is None or has_tracer(max_iter) else _limit(max_iter)
    return dataclasses.replace(solver, monitor=Monitor.of(solver.monitor, shape, steps + 1))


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


def _start(
    init: Any, columns: Columns, shape: tuple[int, ...], transformed: bool
) -> tuple[Array, Array] | None:
    if init is None:
        return None
    if isinstance(init, Model):
        init = init.intercept, _coef_by_name(init, columns)
    is_pair = isinstance(init, tuple) and len(init) == 2 and np.ndim(init[1]) > 0
    parts = init if is_pair else (np.zeros(shape[1:]), init)
    intercept, coef = (inputs.as_numbers("init", inputs.as_array("init", part)) for part in parts)
    if not is_pair and coef.shape == (shape[0] + 1, *shape[1:]):
        intercept, coef = coef[0], coef[1:]
    if intercept.shape != shape[1:] or coef.shape != shape:
        raise ValueError(
            f"init has coefficients of shape {coef.shape}, but they must be {shape}. Pass a "
            "model of the same columns, an (intercept, coef) pair, or the coefficients alone."
        )
    if intercept.ndim:  # A class that was absent from the last fit starts as the rarest.
        xp, is_absent = namespace(intercept), intercept == -np.inf
        intercept = xp.where(is_absent, xp.where(is_absent, np.inf, intercept).min(), intercept)
    if not transformed and not np.isfinite(np.append(intercept, coef)).all():
        raise ValueError("init has a value that is NaN or infinite. Pass finite numbers, or None.")
    return intercept, coef


def _coef_by_name(model: Model, columns: Columns) -> Array:
    """Return a model's coefficients for a frame in which a penalty keeps other levels."""
    theirs = model.schema.columns
    if theirs.width == columns.width or theirs.terms is None or columns.terms is None:
        return model.coef
    position = {name: j for j, name in enumerate(theirs.names)}
    index = np.array([position.get(name, -1) for name in columns.names], int)
    return (model.coef[index].T * (index >= 0)).T if theirs.width else model.coef
