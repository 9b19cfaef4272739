"""Plots of how well a model's probabilities match some outcomes."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import special

from jaxlogreg._data.frames.cells import spelt
from jaxlogreg._data.inputs import PerRow, VectorLike
from jaxlogreg._data.reading import DataLike
from jaxlogreg.errors import DataError
from jaxlogreg.inference._evaluation.scored import scored
from jaxlogreg.model._model import Model, require_model
from jaxlogreg.plot._axes import axes, legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Z = 1.959964  # For 95% intervals.


def calibration(
    model: Model,
    X: DataLike,
    y: VectorLike | None = None,
    *,
    sample_weight: VectorLike | None = None,
    offset: VectorLike | None = None,
    bins: int = 10,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the observed share against the predicted, in bins of equal weight, for each class.

    The bars are Wilson's 95% intervals, and the axes reach only as far as they do.
    """
    require_model(model, "plot.calibration")
    ax = _unit_square(ax, "predicted probability", "observed share, with 95% CI")
    given, lines, reach = PerRow(y, sample_weight, offset), {}, 0.0
    for label, p, positive, negative, squares in _by_class(model, X, given):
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
    X: DataLike,
    y: VectorLike | None = None,
    *,
    sample_weight: VectorLike | None = None,
    offset: VectorLike | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the ROC curve of each class against the rest, with the area under it."""
    require_model(model, "plot.roc")
    ax, lines = _unit_square(ax, "false positive rate", "true positive rate"), {}
    given = PerRow(y, sample_weight, offset)
    for label, _, positive, negative, _ in _by_class(model, X, given):
        true, false = (np.r_[0, w[::-1].cumsum()] / w.sum() for w in (positive, negative))
        area = np.trapezoid(true, false)
        (lines[f"{label}, area {area:.3f}"],) = ax.plot(false, true, clip_on=False)
    legend(ax, lines, loc="lower right")
    return ax


class _Counts(NamedTuple):
    """A class's distinct probabilities, and three sums over the rows at each.

    Attributes:
        positive: The weight for the class, as `negative` is that against it.
        squares: Those of the units' weights.
    """

    label: str
    probability: np.ndarray
    positive: np.ndarray
    negative: np.ndarray
    squares: np.ndarray


def _by_class(model: Model, X: DataLike, given: PerRow) -> list[_Counts]:
    try:
        logits, shares, weight, _ = scored(model, X, given)
    except DataError as error:
        raise error.without_drop() from None
    if logits.ndim == 1:
        logits, shares = np.c_[0 * logits, logits], np.c_[1 - shares, shares]
    proba, result = special.softmax(logits, axis=1), []
    # As in a summary, whole weights count units of weight 1, and any others are sampling weights.
    squares = weight if (weight % 1 == 0).all() else weight**2
    classes, is_counts = model.schema.classes, model.schema.columns.coding.is_counts
    for k in range(len(classes) == 2, len(classes)):
        if len(classes) > 2 and not (proba[:, k].any() or shares[:, k].any()):
            continue  # The class is absent from the fit, and from these rows.
        p, which = np.unique(proba[:, k], return_inverse=True)
        parts = weight * shares[:, k], weight * (1 - shares[:, k]), squares
        name = model.schema.class_names[k] if is_counts else f"class {spelt(classes[k])}"
        result.append(_Counts(name, p, *(np.bincount(which, part) for part in parts)))
    return result


def _wilson(share: np.ndarray, n: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centre = (share + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half = Z * np.sqrt(share * (1 - share) / n + (Z / (2 * n)) ** 2) / (1 + Z**2 / n)
    return centre - half, centre + half


def _unit_square(ax: "Axes | None", xlabel: str, ylabel: str) -> "Axes":
    ax = axes(ax, 4, 4)
    ax.plot([0, 1], [0, 1], color="silver", linewidth=1)
    ax.set(xlabel=xlabel, ylabel=ylabel, xlim=(0, 1), ylim=(0, 1), aspect="equal")
    return ax
