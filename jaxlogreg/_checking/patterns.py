"""Name the mistake that a set of findings points to."""

import contextlib
from collections.abc import Iterator

import numpy as np

from jaxlogreg._checking.function import Function
from jaxlogreg._checking.trial import Finding


def describe(findings: list[Finding], derivative: Function) -> str | None:
    """Return the first pattern that fits every finding."""
    made_up = derivative.fixed is None
    patterns = [
        *(_conditions(findings) if made_up else ()),
        *_factors(findings),
        *(_labels(findings, derivative) if made_up and derivative.order == 1 else ()),
        *_coordinates(findings, derivative),
    ]
    return patterns[0] if patterns else None


def is_slight(findings: list[Finding]) -> bool:
    """Return whether every gap is small enough to be float32's rounding."""
    gaps = [(np.abs(f.testimony.claimed - f.truth) / f.testimony.size)[f.differs] for f in findings]
    return bool(np.concatenate(gaps).max() < 1e-5)


def largest_logit(finding: Finding) -> float:
    theta, (X, _), *_ = finding.testimony.probe
    return float(np.abs(X @ theta).max())


def _conditions(findings: list[Finding]) -> Iterator[str]:
    if not any(f.testimony.probe.ordinary for f in findings):
        finite = all(np.isfinite(f.testimony.claimed).all() for f in findings)
        cause = (
            "a clip, an epsilon or a cut-off that only one of them has" if finite else "an overflow"
        )
        yield (
            "Only in the tails: the two agree at ordinary logits, and are first seen to part at a "
            f"logit of size {min(map(largest_logit, findings)):.3g}. Look for {cause}."
        )
    elif not any(map(largest_logit, findings)):
        yield "Only at zero coefficients. Look for a sign, a step, abs or max at exactly 0."
    shapes = {f.testimony.probe.rest[0].shape for f in findings}
    if all(n == d for n, d in shapes):
        yield "Only when n = d, where a transposed X has the right shape."
    if all(np.ptp(f.testimony.probe.rest[1]) == 0 for f in findings) and max(shapes)[0] > 1:
        yield "Only when the labels are all the same. Look for what assumes both classes."


def _factors(findings: list[Finding]) -> Iterator[str]:
    def times(factors: list[float]) -> bool:
        return all(
            (np.abs(f.testimony.claimed / k - f.truth) <= f.error + 1e-9 * f.testimony.size).all()
            for f, k in zip(findings, factors, strict=True)
        )

    first = findings[0]
    sharpest = np.argmax(np.where(first.differs, np.abs(first.truth) / first.error, -1))
    ratio = first.testimony.claimed.flat[sharpest] / first.truth.flat[sharpest]
    if times([-1.0] * len(findings)):
        yield "Wrong sign: it is the negative of the true derivative."
    # The rows are those of the first array among the other arguments.
    rows = [next((len(a) for a in f.testimony.probe.rest if np.ndim(a)), 1) for f in findings]
    for sign, also in ((1, ""), (-1, " The sign is wrong too.")):
        if min(rows) > 1 and times([sign * n for n in rows]):
            yield f"A factor of n too large: the loss is a mean, and this is a sum.{also}"
        if min(rows) > 1 and times([sign / n for n in rows]):
            yield f"A factor of n too small: the loss is a sum, and this is a mean.{also}"
    if np.isfinite(ratio) and times([ratio] * len(findings)):
        yield f"A constant factor: it is {ratio:.9g} times the true derivative."


def _labels(findings: list[Finding], derivative: Function) -> Iterator[str]:
    last = max(
        (f.testimony for f in findings), key=lambda t: t.probe.rest[1].var() * len(t.probe.rest[1])
    )
    theta, (X, y), *_ = last.probe

    def ignores(other: np.ndarray) -> bool:
        with contextlib.suppress(Exception):
            before, after = (last.function(theta, (X, labels)) for labels in (y, other))
            unmoved = np.allclose(derivative(theta, (X, other)), last.claim, rtol=1e-12, atol=0)
            return unmoved and not np.allclose(before, after, rtol=1e-12, atol=0)
        return False

    if ignores(1 - y):  # Then it tells nothing about rows: it may just be clipped here.
        return
    if ignores(np.roll(y, 1)):
        yield (
            "A broadcast shape: it ignores which label belongs to which row, as when (n, 1) minus "
            "(n,) makes (n, n)."
        )
    for row, which in ((len(y) - 1, "last"), (0, "first")):
        if ignores(np.where(np.arange(len(y)) == row, 1 - y, y)):
            yield f"It ignores the {which} row. Look for a slice or a batch that is left out."
    if all(len(f.testimony.probe.rest[1]) > 60 for f in findings):
        yield "Only with many rows. Look at how they are split into batches."


def _coordinates(findings: list[Finding], derivative: Function) -> Iterator[str]:
    several = [f for f in findings if f.testimony.probe.theta.size > 1]
    wrong = [
        np.flatnonzero(f.differs.any(axis=0) @ np.abs(f.testimony.directions)) for f in several
    ]
    if several and all(len(where) == 1 for where in wrong):
        places = {int(where[0]) for where in wrong}
        if len(places) == 1:
            name = derivative.layout.name(places.pop())
            yield f"Only one coordinate, {name}. Look for a term that treats it apart."
        elif all(
            where[0] == f.testimony.probe.theta.size - 1
            for where, f in zip(wrong, several, strict=True)
        ):
            yield "Only one coordinate, the last. Look for a term that treats it apart."
    if is_slight(findings):
        yield "Only in the last digits. Look for a float32 cast, an epsilon or a rounded constant."
    if derivative.order == 1 and len(several) > 1:
        per_theta = np.concatenate(
            [
                (
                    (f.testimony.claimed - f.truth)
                    / (f.testimony.directions @ f.testimony.probe.theta)
                )[f.differs]
                for f in several
            ]
        )
        if np.ptp(per_theta) < 1e-5 * np.abs(per_theta[0]):
            yield f"It is off by {per_theta[0]:.6g} * theta. Look at the penalty."
