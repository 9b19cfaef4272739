"""Pieces of the messages that users read."""

import difflib
from collections.abc import Collection, Sequence

import numpy as np


def listed(names: Sequence[object], most: int = 8) -> str:
    """Return names for a message, cut short when there are many."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(repr(name) for name in names[:most]) + more


def nearest_or_all(name: str, names: Collection[str]) -> str:
    """Return a sentence that suggests the column that was meant, or else lists those there are."""
    by_case = {other.strip().casefold(): other for other in names}
    near = difflib.get_close_matches(name.strip().casefold(), by_case, n=1, cutoff=0.5)
    return f"Did you mean {by_case[near[0]]!r}?" if near else f"It has {listed(list(names))}."


def require_kind(name: str, value: object, kind: type, remedy: str) -> None:
    if not isinstance(value, kind):
        found = type(value).__name__
        raise TypeError(f"{name} is of type {found}, but must be a {kind.__name__}. {remedy}")


def require_flag(name: str, value: object) -> None:
    """Raise unless this is True or False. Any text, "no" included, would pass for True."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} is {value!r}. Pass True or False.")


def shown_classes(classes: np.ndarray) -> list[object]:
    """Return an array of classes for a message. Whole numbers read better as 1 than as 1.0."""
    return [int(k) if isinstance(k, float) and k.is_integer() else k for k in classes.tolist()]


def printable(text: str) -> str:
    """Return text that cannot move a terminal's cursor."""
    return text if text.isprintable() else repr(text)
