"""The public names."""

import jaxlogreg.core as core
import jaxlogreg.plot as plot
import jaxlogreg.testing as testing
from jaxlogreg._checking.check import check_gradient
from jaxlogreg._checking.report import Report
from jaxlogreg._checking.vjp import check_vjp
from jaxlogreg._engine.solver.choices import GradientAscent, Optax
from jaxlogreg._fitting.fit import fit
from jaxlogreg._inference.compare import compare
from jaxlogreg._inference.evaluate import evaluate
from jaxlogreg._inference.summarize import summarize
from jaxlogreg._inference.summary import Summary
from jaxlogreg._input.batches import Stream
from jaxlogreg._model.model import Model, load
from jaxlogreg._model.path import Path
from jaxlogreg._paths.path import fit_path
from jaxlogreg._status import (
    AliasWarning,
    ConvergenceError,
    ConvergenceWarning,
    SeparationError,
    Status,
    UnseenLevelWarning,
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
    "Summary",
    "UnseenLevelWarning",
    "check_gradient",
    "check_vjp",
    "compare",
    "core",
    "evaluate",
    "fit",
    "fit_path",
    "load",
    "plot",
    "summarize",
    "testing",
]
