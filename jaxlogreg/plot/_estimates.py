"""Plots of a summary."""

import functools
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg._common.wording import require_kind
from jaxlogreg.inference._coefficients import TableRow
from jaxlogreg.inference._effects.effects import Effects
from jaxlogreg.inference._effects.odds_ratios import SCALE
from jaxlogreg.inference._summary import Summary
from jaxlogreg.plot._axes import axes, legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SUMMARIZE = "Pass jlr.summarize(model, table)."
WIDEST_RATIO = 1e12  # An interval beyond this is as good as infinite, and is cut off.


def coefficients(summary: Summary | Effects, *, ax: "Axes | None" = None) -> "Axes":
    """Draw a forest plot of a summary's odds ratios, or of the result of its `odds_ratios`.

    The columns of splines and polynomials are left out, since each means nothing alone.
    """
    rows = _forest_rows(summary)
    ax, places = axes(ax, 7, 1.1 + 0.28 * len(rows)), -np.arange(len(rows))
    values = np.reshape([(row.odds_ratio, row.lower, row.upper) for row in rows], (-1, 3))
    ratio, lower, upper = values.clip(1 / WIDEST_RATIO, WIDEST_RATIO).T
    is_reference = np.array([row.is_reference for row in rows], bool)
    ax.set_xscale("log")
    ax.axvline(1, color="silver", linewidth=1)
    ax.hlines(places, lower, upper, color="k", linewidth=1.2)
    ax.plot(ratio[~is_reference], places[~is_reference], "ks", markersize=4)
    ax.plot(ratio[is_reference], places[is_reference], "ko", markersize=4, markerfacecolor="w")
    ax.set_yticks(places, [row.label for row in rows], parse_math=False)
    ax.set(ylim=(0.4 - len(rows), 0.6), xlabel="odds ratio (log scale)")
    ax.tick_params(axis="y", length=0)
    ax.spines[["left", "right", "top"]].set_visible(False)
    _plain_ticks(ax)

    beside = functools.partial(
        ax.annotate, xycoords=("axes fraction", "data"), textcoords="offset points", va="center"
    )
    heading = f"OR ({100 * summary.level:g}% CI)"
    beside(heading, (1, 1), (8, 0), weight="bold", annotation_clip=False)
    for row, place in zip(rows, places, strict=True):
        beside(_numbers(row), (1, place), (8, 0))
    return ax


def effect(
    summary: Summary,
    variable: str,
    *,
    by: str | None = None,
    values: ArrayLike | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the average probability, with its band, if every row had each value of `variable`."""
    require_kind("summary", summary, Summary, SUMMARIZE)
    curve, ax, lines = summary.curve(variable, values, by=by), axes(ax), {}
    is_discrete = curve.is_categorical or len(curve.values) <= 2
    for k, group in enumerate(curve.groups):
        band, colour = (curve.lower[k], curve.upper[k]), f"C{k}"
        if is_discrete:
            x = np.arange(len(curve.values)) + 0.4 * ((k + 0.5) / len(curve.groups) - 0.5)
            ax.vlines(x, *band, color=colour)
            (lines[group],) = ax.plot(x, curve.probability[k], "o", color=colour)
        else:
            ax.fill_between(curve.values, *band, color=colour, alpha=0.15, linewidth=0)
            (lines[group],) = ax.plot(curve.values, curve.probability[k], color=colour)
    if is_discrete:
        names = [value if isinstance(value, str) else f"{value:g}" for value in curve.values]
        ax.set_xticks(range(len(names)), names, parse_math=False)
        ax.set_xlim(-0.5, len(names) - 0.5)
    ax.set_xlabel(curve.variable, parse_math=False)
    ax.set_ylabel(f"P({curve.outcome}), with {100 * curve.level:g}% CI", parse_math=False)
    ax.set_ylim(0, min(ax.get_ylim()[1], 1))
    if by is not None:
        legend(ax, lines, title=by)
    return ax


def _forest_rows(result: Summary | Effects) -> list[TableRow]:
    if isinstance(result, Effects) and result.scale == SCALE:
        labels = [f"{result.variable}: {contrast}" for contrast in result.contrast]
        for heading, texts in ((result.by, result.group), ("class", result.outcome)):
            if texts is not None:
                labels = [f"{a}; {heading} = {b}" for a, b in zip(labels, texts, strict=True)]
        entries = zip(labels, result.estimate, result.lower, result.upper, strict=True)
        return [
            TableRow(label, odds_ratio=ratio, lower=lower, upper=upper, is_aliased=np.isnan(ratio))
            for label, ratio, lower, upper in entries
        ]
    if isinstance(result, Effects):
        raise ValueError("A forest plot shows odds ratios. Pass summary.odds_ratios(variable).")
    require_kind("summary", result, Summary, SUMMARIZE)
    assert isinstance(result, Summary)
    rows = [row for row in result.rows if not (row.is_intercept or row.is_basis)]
    if not rows and any(row.is_basis for row in result.rows):
        raise ValueError(
            "Every term is a spline or a polynomial. Plot summary.odds_ratios(name, values=...)."
        )
    return rows


def _numbers(row: TableRow) -> str:
    if row.is_reference or row.is_aliased:
        return "1 (reference)" if row.is_reference else "aliased"
    # Enough decimals to tell the limits apart, as for a variable in small units.
    width = max(row.upper - row.lower, 1e-12)
    decimals = max(2, 1 - int(np.floor(np.log10(width)))) if np.isfinite(width) else 2
    ratio, lower, upper = (
        f"{value:.{decimals}f}" if 0.1 <= value < 1000 else f"{value:.2g}"
        for value in (row.odds_ratio, row.lower, row.upper)
    )
    return f"{ratio} ({lower} to {upper})"


def _plain_ticks(ax: "Axes") -> None:
    from matplotlib import ticker

    decades = np.ptp(np.log10(ax.get_xlim()))
    steps = (1, 2, 5) if decades < 2.5 else (1,)
    locator = ticker.MaxNLocator(5) if decades < 0.9 else ticker.LogLocator(subs=steps)
    ax.xaxis.set_major_locator(locator)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_locator(ticker.NullLocator())
