"""Labels: from whatever the caller has, to outcomes between 0 and 1."""

from numbers import Real

import numpy as np

from jaxlogreg._arrays import Array, has_tracer
from jaxlogreg._fitting.inputs import require_finite
from jaxlogreg._status import listed


def encode(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's outcome, and the classes.

    Numbers all within [0, 1] are probabilities. Otherwise whole numbers and text are classes,
    sorted, and the later of two is the positive one.
    """
    y = _uniform(y) if y.dtype.kind == "O" else y
    if y.dtype.kind not in "biufUST":
        raise ValueError(f"y has dtype {y.dtype}. Pass numbers, booleans or text.")
    if y.dtype.kind == "f":
        require_finite("y", y)
    if y.dtype.kind in "biuf" and y.min() >= 0 and y.max() <= 1:
        outcome, classes = y.astype(np.float64, copy=False), np.array([0, 1], y.dtype)
    else:
        classes = _classes(y)
        outcome = (y == classes[-1]).astype(np.float64)
    return outcome, classes


def encode_for_transform(y: Array) -> tuple[Array, np.ndarray]:
    """As `encode`, but numbers that it would refuse pass through, to be given a status."""
    if not has_tracer(y):
        try:
            return encode(y)
        except ValueError:
            if y.dtype.kind not in "iuf":
                raise
    return y, np.array([0, 1], y.dtype)


def classes_if_any(y: Array) -> np.ndarray:
    """Return the two classes of a y that goes to the caller's loss as it is, or else none."""
    if has_tracer(y) or (y.min() >= 0 and y.max() <= 1):
        return np.array([0, 1], y.dtype)
    ends = np.array([y.min(), y.max()])
    return ends if np.isin(y, ends).all() else ends[:0]


def require_both(outcome: np.ndarray, classes: np.ndarray, weight: np.ndarray) -> None:
    counted = outcome if weight.min() > 0 else outcome[weight > 0]
    if counted.max() == 0 or counted.min() == 1:
        only = classes[-1 if counted.max() else 0].item()
        among = "" if len(counted) == len(outcome) else " among the rows of positive weight"
        raise ValueError(
            f"y has only one class{among}, {only!r}. A fit needs rows of both classes."
        )


def _classes(y: np.ndarray) -> np.ndarray:
    if y.dtype.kind == "f" and (fraction := y != np.round(y)).any():
        row, outside = np.argmax(fraction), np.argmax((y < 0) | (y > 1))
        raise ValueError(
            f"y is {y[row]:g} in row {row}, so it does not hold classes, and {y[outside]:g} in row "
            f"{outside}, so it does not hold probabilities. Pass whole numbers or text as "
            "classes, or proportions between 0 and 1."
        )
    classes = np.unique(y)
    if len(classes) > 2:
        rarest = min(classes[:100], key=lambda label: np.count_nonzero(y == label))
        raise ValueError(
            f"y has {len(classes)} classes ({listed(classes.tolist())}), but a fit takes two. "
            f"{rarest.item()!r} first appears in row {np.argmax(y == rarest)}. Recode y."
        )
    return classes


def _uniform(y: np.ndarray) -> np.ndarray:
    """Return an array of Python objects as all text or all numbers."""
    kind = str if any(isinstance(label, str) for label in y) else (Real, np.bool_)
    for row, label in enumerate(y):
        if not isinstance(label, kind):
            raise ValueError(
                f"y is {label!r} in row {row}, which is missing or unlike the other labels. "
                "Drop or correct that row."
            )
    return np.array(y.tolist())
