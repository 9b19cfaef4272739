"""Logistic regression on JAX whose derivatives are verified."""

from jaxlogreg import core, testing
from jaxlogreg._checking.check import check_gradient
from jaxlogreg._checking.report import Report
from jaxlogreg._fitting.batches import Stream
from jaxlogreg._fitting.fit import fit
from jaxlogreg._fitting.model import Model
from jaxlogreg._fitting.path import Path, fit_path
from jaxlogreg._solvers.first_order import GradientAscent, Optax
from jaxlogreg._status import (
    AliasWarning,
    ConvergenceError,
    ConvergenceWarning,
    SeparationError,
    Status,
)

__all__ = [
    "AliasWarning",
    "ConvergenceError",
    "ConvergenceWarning",
    "GradientAscent",
    "Model",
    "Optax",
    "Path",
    "Report",
    "SeparationError",
    "Status",
    "Stream",
    "check_gradient",
    "core",
    "fit",
    "fit_path",
    "testing",
]
