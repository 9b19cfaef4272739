"""Labels: from whatever the caller has, to classes and outcomes.

Numbers all within [0, 1] are probabilities. Otherwise whole numbers and text are classes, sorted,
and the later of two is the positive one. The rule looks at all of y, which may come in parts, so
each part is first reduced to a summary.
"""

from decimal import Decimal
from numbers import Real
from typing import NamedTuple

import numpy as np

from jaxlogreg._arrays import Array, has_tracer
from jaxlogreg._data.finite import require_finite
from jaxlogreg._input import inputs
from jaxlogreg._status import listed

MOST_CLASSES = 1000


class Summary(NamedTuple):
    """A few labels that stand for many: all the classes, or else the extremes.

    Attributes:
        counted: Whether each occurs in a row of positive weight.
    """

    values: np.ndarray
    counted: np.ndarray


def summarise(y: np.ndarray, weight: np.ndarray, has_classes: bool) -> Summary:
    """Return the summary of some labels, and raise if any is bad."""
    y = _uniform(y) if has_classes else inputs.as_numbers("y", y)
    if y.dtype.kind == "f":
        require_finite("y", y)
    active = y if weight.min() > 0 else y[weight > 0]
    if _are_probabilities(y) or not has_classes:
        low, high = y.min(), y.max()
        between = y[np.argmax((y != low) & (y != high))]
        counted = np.array([active.min(), active.max()] if len(active) else [], y.dtype)
        values = np.unique(np.append(counted, [low, between, high]).astype(y.dtype))
        return Summary(values, np.isin(values, counted))
    if y.dtype.kind == "f" and (fraction := y != np.round(y)).any():
        row, outside = np.argmax(fraction), np.argmax((y < 0) | (y > 1))
        raise ValueError(
            f"y is {y[row]:g} in row {row}, so it does not hold classes, and {y[outside]:g} in row "
            f"{outside}, so it does not hold probabilities. Pass whole numbers or text as "
            "classes, or proportions between 0 and 1."
        )
    values = np.unique(y)
    if len(values) > MOST_CLASSES:
        raise ValueError(
            f"y has {len(values):,} classes ({listed(values[:20].tolist())}), and the limit is "
            f"{MOST_CLASSES:,}. Check that y is the outcome, or merge classes."
        )
    return Summary(values, np.isin(values, values if active is y else active))


def merged(parts: list[Summary], has_classes: bool) -> Summary:
    if len(parts) == 1:
        return parts[0]
    try:
        values = np.concatenate([part.values.astype(object) for part in parts])
        return summarise(
            _uniform(values), np.concatenate([part.counted for part in parts]), has_classes
        )
    except ValueError:
        found = list(dict.fromkeys(value for part in parts for value in part.values.tolist()))
        raise ValueError(
            f"The parts of y do not go together: they hold {listed(found)}. Pass text, whole "
            f"numbers or proportions throughout, in at most {MOST_CLASSES:,} classes."
        ) from None


def classes_of(summary: Summary, has_classes: bool) -> np.ndarray:
    """Return the classes; for the caller's own loss, none unless y looks like two."""
    values, counted = summary.values, summary.values[summary.counted]
    if not len(counted):
        raise ValueError("sample_weight is 0 in every row. Give some rows a positive weight.")
    classes = np.array([0, 1], values.dtype) if _are_probabilities(values) else values
    if not has_classes:
        return classes if len(classes) == 2 else classes[:0]
    if len(counted) == 1 and counted[0] in classes:
        among = "" if len(values) == 1 else " among the rows of positive weight"
        raise ValueError(
            f"y has only one class{among}, {counted[0].item()!r}. A fit needs rows of at least two."
        )
    if len(counted) < len(classes) > 2:
        raise ValueError(
            f"No row of positive weight has the class {listed(values[~summary.counted].tolist())}. "
            "Drop its rows, or give one a weight."
        )
    return classes


def outcomes(y: np.ndarray, classes: np.ndarray, has_classes: bool) -> np.ndarray:
    """Return what the likelihood gets: a probability, or the position of each label's class."""
    if not has_classes or not len(y) or _are_probabilities(classes):
        return y.astype(np.float64, copy=False)
    return np.searchsorted(classes, _uniform(y)).astype(np.float64)


def shares(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return each row's share in each class, shape (n, K), for labels that a fit has not seen."""
    if _are_probabilities(classes) and _are_probabilities(y := _uniform(y)):
        return np.c_[1 - y.astype(float), y]
    own = y.astype(object)[:, None] == classes.astype(object)
    if len(unknown := np.flatnonzero(~own.any(axis=1))):
        raise ValueError(
            f"y is {y[unknown[0]]} in row {unknown[0]}, which is not among the model's classes, "
            f"{listed(classes.tolist())}. Recode it."
        )
    return own.astype(float)


def for_transform(y: Array, has_classes: bool, n_classes: int | None) -> tuple[Array, np.ndarray]:
    """Return outcomes and classes. Numbers that are no good pass through, to be given a status."""
    if not has_tracer(y) and not (n_classes and n_classes > 2 and y.dtype.kind in "iuf"):
        try:
            classes = classes_of(summarise(y, np.ones(len(y)), has_classes), has_classes)
            return outcomes(y, classes, has_classes), classes
        except ValueError:
            if y.dtype.kind not in "biuf":
                raise
    return y, np.arange(n_classes or 2).astype(y.dtype)


def _are_probabilities(y: np.ndarray) -> bool:
    return y.dtype.kind in "biuf" and y.min() >= 0 and y.max() <= 1


def _uniform(y: np.ndarray) -> np.ndarray:
    """Return the labels as all text or all numbers."""
    if y.dtype.kind in "biufUST":
        return y
    if y.dtype.kind != "O":
        raise ValueError(f"y has dtype {y.dtype}. Pass numbers, booleans or text.")
    kind = str if any(isinstance(label, str) for label in y) else (Real, Decimal, np.bool_)
    for row, label in enumerate(y):
        if not isinstance(label, kind):
            raise ValueError(
                f"y is {label!r} in row {row}, which is missing or unlike the other labels. "
                "Drop or impute those rows."
            )
    return np.array([float(label) if isinstance(label, Decimal) else label for label in y])
