"""The penalties of a standardised path, which remember that they are in standard deviations."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np


def _applied(function: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    return marked(function(*_bare(args), **{key: _bare(value) for key, value in options.items()}))


def _operator(function: Callable[..., Any]) -> Any:
    return lambda *operands: _applied(function, operands, {})


def _bare(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_bare, value))
    return np.asarray(value)[()] if isinstance(value, _Contagious) else value


class _Contagious:
    """Whatever NumPy computes from a standardised penalty is one too."""

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return _applied(getattr(ufunc, method), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _applied(function, args, kwargs)


class Standardized(np.float64, _Contagious):  # type: ignore[misc]
    """One such penalty."""

    __add__ = __radd__ = _operator(operator.add)
    __mul__ = __rmul__ = _operator(operator.mul)
    __sub__, __truediv__ = _operator(operator.sub), _operator(operator.truediv)
    __pow__, __round__ = _operator(operator.pow), _operator(round)
    __rtruediv__ = _operator(lambda penalty, other: other / penalty)

    def __reduce__(self) -> tuple[Any, ...]:
        return Standardized, (float(self),)

    def __deepcopy__(self, memo: dict[int, Any] | None) -> "Standardized":
        return self


class StandardizedArray(_Contagious, np.ndarray):
    """Several, whose entries and slices are such penalties too."""

    def __getitem__(self, index: Any) -> Any:
        return marked(super().__getitem__(index))


def marked(value: Any) -> Any:
    """Return float64 numbers as standardised penalties, and anything else as it is."""
    if isinstance(value, np.ndarray):
        return value.view(StandardizedArray if value.dtype == np.float64 else np.ndarray)
    return Standardized(value) if isinstance(value, np.float64) else value


def is_marked(penalty: Any) -> bool:
    """Return whether any part of a penalty, other than a 0, comes from a standardised path."""
    if isinstance(penalty, _Contagious):
        return bool(np.any(_bare(penalty)))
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
