"""What the plots share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            "Plots need matplotlib. Install it with: pip install matplotlib"
        ) from error
    return pyplot.figure(figsize=(width, height), layout="constrained")


def axes(ax: "Axes | None", width: float = 6, height: float = 3.6) -> "Axes":
    return new_figure(width, height).subplots() if ax is None else ax


def legend(ax: "Axes", labelled: Mapping[str, "Artist"], **options: Any) -> None:
    """Draw a legend of the caller's own words, which may hold $ or begin with _."""
    box = ax.legend(list(labelled.values()), ["-"] * len(labelled), frameon=False, **options)
    for text, label in zip(box.get_texts(), labelled, strict=True):
        text.set(text=label, parse_math=False)
    box.get_title().set_parse_math(False)
