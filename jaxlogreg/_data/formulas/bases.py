"""The functions that learn from the data: R's scale, poly and ns.

Each has one function that learns a few numbers, and one that applies them. The second also takes
a complex x, for derivatives by the complex step.
"""

from collections.abc import Sequence

import numpy as np

Learned = tuple[float, ...]
CUBIC = 3


def learn_scale(x: np.ndarray) -> Learned:
    """Return the mean and the standard deviation."""
    _require_distinct(x, 2)
    return float(x.mean()), float(x.std(ddof=1))


def scale(x: np.ndarray, learned: Learned) -> np.ndarray:
    mean, deviation = learned
    return (x - mean) / deviation


def learn_poly(x: np.ndarray, degree: int) -> Learned:
    """Return a_0, b_0, a_1, b_1, ... of the polynomials that are orthonormal over x.

    They obey b_k p_(k+1) = (x - a_k) p_k - b_(k-1) p_(k-1). The number of rows comes first.
    """
    _require_distinct(x, degree + 1)
    learned, b = [float(len(x))], 0.0
    before, p = np.zeros(len(x)), np.full(len(x), len(x) ** -0.5)
    for _ in range(degree):
        a = float(x @ p**2)
        after = (x - a) * p - b * before
        b = float(np.linalg.norm(after))
        before, p = p, after / b
        learned += [a, b]
    return tuple(learned)


def poly(x: np.ndarray, learned: Learned) -> np.ndarray:
    columns, b_before = [np.zeros(len(x)), np.full(len(x), learned[0] ** -0.5)], 0.0
    for a, b in zip(learned[1::2], learned[2::2], strict=True):
        columns.append(((x - a) * columns[-1] - b_before * columns[-2]) / b)
        b_before = b
    return np.stack(columns[2:], axis=1)


def learn_ns(
    x: np.ndarray, df: int, knots: Sequence[float] | None, boundary: Sequence[float] | None
) -> Learned:
    """Return all the knots in order. By default they are the ends and the quantiles of x."""
    _require_distinct(x, df + 1 if knots is None else 2)
    low, high = (x.min(), x.max()) if boundary is None else sorted(boundary)
    inner = np.sort(knots or [])
    if knots is None and len(inside := x[(low <= x) & (x <= high)]):
        inner = np.quantile(inside, np.arange(1, df) / df)
        # R moves a knot that ties with an end an eighth of the way to the next knot.
        if len(above := inner[inner > low]):
            inner[inner == low] = low + (above.min() - low) / 8
        if len(below := inner[inner < high]):
            inner[inner == high] = high - (high - below.max()) / 8
    if low == high or not ((low < inner) & (inner < high)).all():
        raise ValueError(f"needs its knots strictly between {low:g} and {high:g}")
    return float(low), *inner.tolist(), float(high)


def ns(x: np.ndarray, knots: Learned) -> np.ndarray:
    """Return the cubic B-splines but the first, combined to have no curvature at the ends.

    Beyond the ends they go on as straight lines.
    """
    from scipy.interpolate import BSpline

    low, high = knots[0], knots[-1]
    padded = np.r_[[low] * CUBIC, knots, [high] * CUBIC]
    all_but_first = np.eye(len(padded) - CUBIC - 1)[:, 1:]
    curvature = BSpline(padded, all_but_first, CUBIC)([low, high], nu=2)
    null_space = np.linalg.qr(curvature.T, mode="complete").Q[:, 2:]
    spline = BSpline(padded, all_but_first @ null_space, CUBIC)
    inside = np.clip(x.real, low, high)
    if not (beyond := x - inside).any():
        return spline(inside)
    return spline(inside) + beyond[:, None] * spline(inside, nu=1)


def _require_distinct(x: np.ndarray, least: int) -> None:
    if (count := len(np.unique(x))) < least:
        raise ValueError(f"needs {least} distinct values, but has {count}")
