"""Plots of how a fit went, step by step or along a path of penalties."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxlogreg._common.wording import require_kind
from jaxlogreg._data.standardized import bare
from jaxlogreg.model._model import Model, require_model
from jaxlogreg.paths._path import Path
from jaxlogreg.plot._axes import axes, legend, new_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_LABELS = 8
LABEL_GAP = 0.07  # Of the axes' height: a line of small text.
LABEL_POINTS = 8
LETTER_WIDTH = 0.6  # Of the font's size: a little over the average letter's.
LEADER_POINTS = 14  # From a label to the end of its line.
MOST_LABEL_ROOM = 0.6  # Of the axes' width, so that the path itself stays legible.


def history(model: Model, *, ax: "Axes | None" = None) -> "Axes":
    """Draw how far the objective was, at each step, above the least that it reached.

    What an `Optax` monitored is drawn on a second axis.
    """
    require_model(model, "plot.history")
    n_values = int(model.n_iter) + 1  # A traced fit's records are padded.
    ax, values = axes(ax), np.asarray(model.history)[:n_values]
    above = values - np.nanmin(values)
    ax.plot(np.where(above > 0, above, np.nan), marker="o" if model.n_iter < 40 else "")
    ax.set(
        xlabel="step",
        ylabel="objective above its least value",
        yscale="log" if (above > 0).any() else "linear",
    )
    ax.locator_params(axis="x", integer=True)
    if model.monitored is not None:
        right, lines = ax.twinx(), {"objective": ax.lines[-1]}
        for k, (key, rows) in enumerate(jax.tree.leaves_with_path(model.monitored), 1):
            rows = np.asarray(rows)[:n_values]
            label = jax.tree_util.keystr(key, simple=True, separator=".") or "monitored"
            lines[label] = right.plot(np.reshape(rows, (len(rows), -1)), f"C{k}--")[0]
        right.set_ylabel("monitored")
        legend(right, lines, loc="center right")
    return ax


def path(result: Path, *, ax: "Axes | Iterable[Axes] | None" = None) -> "Axes":
    """Draw the coefficients along a path and, in a second panel, any held-out loss.

    `ax` may be a pair. Given one, the loss goes on a second axis. Returns the coefficients' axes.
    """
    require_kind("result", result, Path, "Pass the result of jlr.fit_path.")
    name = "l1" if np.ptp(bare(result.l1), axis=0).any() else "l2"
    penalty = bare(getattr(result, name)).reshape(len(result.models), -1).mean(axis=1)
    if ax is None and result.cv_loss is not None:
        ax = new_figure(6, 5.6).subplots(2, sharex=True, height_ratios=[3, 2])
    top, *others = ax if isinstance(ax, Iterable) else [axes(ax)]
    _coefficients(top, result, penalty)
    top.set(xlabel="" if others and result.cv_loss is not None else name, ylabel="coefficient")
    if result.cv_loss is not None and result.cv_se is not None:
        bottom, loss = others[0] if others else top.twinx(), result.cv_loss
        lines = {"held-out loss": bottom.plot(penalty, loss, "k")[0]}
        band = loss - result.cv_se, loss + result.cv_se
        bottom.fill_between(penalty, *band, color="k", alpha=0.1, linewidth=0)
        marks = {"best": (result.best_index, "--"), "one s.e.": (result.one_se_index, ":")}
        for label, (index, style) in marks.items():
            for panel in (top, *others[:1]):
                lines[label] = panel.axvline(penalty[index], color="k", linestyle=style, lw=1)
        bottom.set(xlabel=name, ylabel="held-out log loss ± s.e.", xscale="log")
        legend(bottom, lines, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)
    return top


def _coefficients(ax: "Axes", result: Path, penalty: np.ndarray) -> None:
    model, coef = result.models[0], result.coef.reshape(len(penalty), -1)
    names = list(model.feature_names)
    if model.coef.ndim > 1:
        names = [f"{label}: {name}" for name in names for label in model.classes]
    shown = penalty > 0
    if not shown.any():
        raise ValueError("Every penalty of this path is 0, which a log axis cannot show.")
    weakest = penalty[shown].min()
    last = coef[np.flatnonzero(penalty == weakest)[0]]
    labelled = np.argsort(-np.abs(last))[: min(MOST_LABELS, np.count_nonzero(last))]
    labelled = labelled[np.argsort(last[labelled])]
    ax.set_xscale("log", nonpositive="mask")
    ax.plot(penalty, coef[:, coef.any(axis=0)], color="silver", linewidth=0.8)
    lines = [ax.plot(penalty, coef[:, j], f"C{k}", lw=1.3)[0] for k, j in enumerate(labelled)]
    room = _label_room(ax, [names[j] for j in labelled])
    ax.set_xlim(left=weakest / max(ax.get_xlim()[1] / weakest, 2) ** (room / (1 - room)))
    low, high = ax.get_ylim()
    heights = low + (high - low) * _spread((last[labelled] - low) / (high - low))
    for j, line, height in zip(labelled, lines, heights, strict=True):
        ax.annotate(
            names[j],
            (weakest, last[j]),
            (-LEADER_POINTS, height),
            textcoords=("offset points", "data"),
            arrowprops={
                "arrowstyle": "-",
                "color": line.get_color(),
                "lw": 0.5,
                "relpos": (1, 0.5),
            },
            color=line.get_color(),
            ha="right",
            va="center",
            size=LABEL_POINTS,
            parse_math=False,
        )


def _label_room(ax: "Axes", labels: list[str]) -> float:
    """Return the share of the axes' width that the longest label needs."""
    needed = LEADER_POINTS + LETTER_WIDTH * LABEL_POINTS * max(map(len, labels), default=0)
    width = ax.bbox.width / ax.figure.dpi * 72  # In points.
    return min(needed / width, MOST_LABEL_ROOM)


def _spread(heights: np.ndarray) -> np.ndarray:
    """Return ascending heights in [0, 1], moved just enough to be `LABEL_GAP` apart."""
    from scipy.optimize import isotonic_regression

    if not len(heights):
        return heights
    steps = LABEL_GAP * np.arange(len(heights))
    bases = isotonic_regression(heights - steps).x
    return bases.clip(LABEL_GAP / 2, 1 - LABEL_GAP / 2 - steps[-1]) + steps
