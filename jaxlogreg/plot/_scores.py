"""Plots of how well a model's probabilities match some outcomes."""

from typing import Any

import numpy as np

from jaxlogreg._errors import DataError
from jaxlogreg._input import labels
from jaxlogreg._input.cells import spelt
from jaxlogreg._model import reading, structure
from jaxlogreg._model.model import Model, require_model
from jaxlogreg.plot._axes import axes, legend

Z = 1.959964  # For 95% intervals.


def calibration(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    offset: Any = None,
    bins: int = 10,
    ax: Any = None,
) -> Any:
    """Draw the observed share against the predicted, in bins of equal weight, for each class.

    The bars are Wilson's 95% intervals, and the axes reach only as far as they do.
    """
    require_model(model, "plot.calibration")
    ax = _unit_square(ax, "predicted probability", "observed share, with 95% CI")
    lines, reach = {}, 0.0
    for label, p, positive, negative, squares in _by_class(model, X, y, sample_weight, offset):
        weight = positive + negative
        rank = ((weight.cumsum() - weight / 2) / weight.sum() * bins).astype(int)
        which = np.unique(rank, return_inverse=True)[1]
        total = np.bincount(which, weight)
        predicted, observed = (np.bincount(which, part) / total for part in (weight * p, positive))
        lower, upper = _wilson(observed, total**2 / np.bincount(which, squares))
        (lines[label],) = ax.plot(predicted, observed, "o-", markersize=4, lw=1, clip_on=False)
        ax.vlines(predicted, lower, upper, color=lines[label].get_color(), linewidth=1)
        reach = max(reach, upper.max(), predicted.max())
    limits = 0, min(1.05 * reach, 1)
    ax.set(xlim=limits, ylim=limits)
    legend(ax, lines, loc="lower right")
    return ax


def roc(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    offset: Any = None,
    ax: Any = None,
) -> Any:
    """Draw the ROC curve of each class against the rest, with the area under it."""
    require_model(model, "plot.roc")
    ax, lines = _unit_square(ax, "false positive rate", "true positive rate"), {}
    for label, _, positive, negative, _ in _by_class(model, X, y, sample_weight, offset):
        true, false = (np.r_[0, w[::-1].cumsum()] / w.sum() for w in (positive, negative))
        area = np.trapezoid(true, false)
        (lines[f"{label}, area {area:.3f}"],) = ax.plot(false, true, clip_on=False)
    legend(ax, lines, loc="lower right")
    return ax


def _by_class(
    model: Model, X: Any, y: Any, sample_weight: Any, offset: Any
) -> list[tuple[Any, ...]]:
    """Return each class, its distinct probabilities, and three sums over the rows at each.

    They are the weight for the class, that against it, and the sum of the units' squared weights.
    """
    try:
        given = reading.arrays(model, X, y, sample_weight, offset)
    except DataError as error:
        raise error.without_drop() from None
    rows = given.rows
    proba = model.predict_proba(rows.X, offset=rows.offset if given.columns.has_offset else None)
    shares, kept, result = labels.shares(rows.y, rows.weight, model.classes), rows.weight > 0, []
    # As in a summary, whole weights count units of weight 1, and any others are sampling weights.
    squares = rows.weight if (rows.weight % 1 == 0).all() else rows.weight**2
    classes, is_counts = model.schema.classes, model.schema.columns.coding.is_counts
    for k in range(len(classes) == 2, len(classes)):
        if len(classes) > 2 and not (proba[:, k].any() or shares[kept, k].any()):
            continue  # The class is absent from the fit, and from these rows.
        p, which = np.unique(proba[kept, k], return_inverse=True)
        parts = rows.weight * shares[:, k], rows.weight * (1 - shares[:, k]), squares
        sums = (np.bincount(which, part[kept]) for part in parts)
        name = structure.class_names(model)[k] if is_counts else f"class {spelt(classes[k])}"
        result.append((name, p, *sums))
    return result


def _wilson(share: np.ndarray, n: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centre = (share + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half = Z * np.sqrt(share * (1 - share) / n + (Z / (2 * n)) ** 2) / (1 + Z**2 / n)
    return centre - half, centre + half


def _unit_square(ax: Any, xlabel: str, ylabel: str) -> Any:
    ax = axes(ax, 4, 4)
    ax.plot([0, 1], [0, 1], color="silver", linewidth=1)
    ax.set(xlabel=xlabel, ylabel=ylabel, xlim=(0, 1), ylim=(0, 1), aspect="equal")
    return ax
