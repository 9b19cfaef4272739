"""The penalties of a standardised path, which remember that they are in standard deviations."""

from typing import Any

import numpy as np


class Standardized(np.float64):
    """One such penalty. A multiple or the reciprocal of it is one too."""

    def __mul__(self, other: Any) -> Any:
        return marked(np.float64(self) * other)

    def __truediv__(self, other: Any) -> Any:
        return marked(np.float64(self) / other)

    def __rtruediv__(self, other: Any) -> Any:
        return marked(other / np.float64(self))

    def __add__(self, other: Any) -> Any:
        return marked(np.float64(self) + other)

    __rmul__, __radd__ = __mul__, __add__

    def __reduce__(self) -> tuple[Any, ...]:
        return Standardized, (float(self),)

    def __deepcopy__(self, memo: dict[int, Any] | None) -> "Standardized":
        return self


class StandardizedArray(np.ndarray):
    """Several, whose entries and slices are such penalties too."""

    def __getitem__(self, index: Any) -> Any:
        return marked(super().__getitem__(index))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        plain = np.asarray(array)
        return marked(plain[()] if return_scalar else plain)


def marked(value: Any) -> Any:
    """Return float64 numbers as standardised penalties, and anything else as it is."""
    if isinstance(value, np.ndarray):
        return value.view(StandardizedArray if value.dtype == np.float64 else np.ndarray)
    return Standardized(value) if isinstance(value, np.float64) else value


def is_marked(penalty: Any) -> bool:
    """Return whether any part of a penalty, other than a 0, comes from a standardised path."""
    if isinstance(penalty, Standardized | StandardizedArray):
        return bool(np.any(penalty))
    if isinstance(penalty, dict):
        penalty = list(penalty.values())
    return isinstance(penalty, list | tuple) and any(map(is_marked, penalty))


def resolved(standardize: Any, l1: Any, l2: Any) -> Any:
    """Return `standardize`, which is True by default for the penalties of a standardised path."""
    if not (is_marked(l1) or is_marked(l2)):
        return standardize
    if standardize is not None and not standardize:
        raise ValueError(
            "The penalty comes from a standardised path, so standardize=False would give another "
            "model. Leave that out or, to use the bare number, pass it through float() or "
            "np.asarray()."
        )
    return True if standardize is None else standardize
