"""The checker's report, and the pieces of its text."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import numpy as np

from jaxlogreg.checking._calling.forms import Dataset
from jaxlogreg.checking._evidence.check import Check
from jaxlogreg.checking._evidence.function import Function
from jaxlogreg.checking._evidence.trial import Finding

Verdict = Literal["right", "wrong", "inconclusive"]
MOST_PRINTED = 500  # Numbers in one argument: about a screenful.


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `check_gradient`. Print it to read it. It is true only if "right".

    Attributes:
        verdict: "right", "wrong" or "inconclusive".
        text: The whole report.
        counterexample: The arguments at which the derivative is wrong or the code failed.
        coordinates: The names of the entries that differ there.
        pattern: What the differences have in common, if anything.
        right_up_to: Infinity if right. If only a clip or an epsilon is at fault, the size of logit
            up to which the two agree to 1e-3. Otherwise 0.
    """

    __module__ = "jaxlogreg.checking"

    verdict: Verdict
    text: str
    counterexample: tuple[Any, ...] | None = None
    coordinates: tuple[str, ...] = ()
    pattern: str | None = None
    right_up_to: float = 0.0

    def __repr__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        return self.verdict == "right"


def with_pattern(report: Report, pattern: str) -> Report:
    """Return the report with this account of its mistake in place of any other."""
    verdict, _, details = report.text.replace(f"{report.pattern}\n", "", 1).partition("\n")
    return replace(report, text=f"{verdict}\n{pattern}\n{details}", pattern=pattern)


def as_code(check: Check, arguments: tuple[Any, ...]) -> str:
    """Return Python that rebuilds the arguments exactly."""
    lines = ["import numpy as np"]
    for place, (name, value) in enumerate(zip(check.names, arguments, strict=True)):
        if place not in check.argnums and not check.is_synthetic:
            continue
        if sum(map(np.size, jax.tree.leaves(value))) > MOST_PRINTED:
            lines += [f"{name} = report.counterexample[{place}]  # Too long to print."]
        elif isinstance(value, Dataset):
            lines += [f"{name} = report.counterexample[{place}]  # Labels: {value.label.tolist()}"]
        else:
            lines += [f"{name} = {jax.tree.map(_Literal, value)!r}"]
    if len(lines) <= len(arguments):
        lines += ["# The other arguments are in report.counterexample."]
    return "\n".join(f"    {line}" for line in lines)


def largest_gap(findings: list[Finding]) -> str:
    """Return a sentence on the entry that is furthest off, as a share of its usual size."""
    entries = [(f, tuple(at)) for f in findings for at in np.argwhere(f.differs)]

    def rank(entry: tuple[Finding, tuple[int, ...]]) -> tuple[float, float]:
        f, at = entry
        size = max(f.estimates.size[at], abs(f.estimates.claimed[at]))
        gap = abs(f.estimates.claimed[at] - f.truth[at])
        # Of shares that are alike, the larger gap is the one on data of ordinary size.
        return np.nan_to_num(np.log2(gap / size).round(), nan=np.inf), gap

    f, at = max(entries, key=rank)
    claimed, truth = f.estimates.claimed[at], f.truth[at]
    return f"The largest gap seen is {abs(claimed - truth):.3g}: {claimed:.9g} for {truth:.9g}."


def comparison(finding: Finding, function: Function) -> tuple[tuple[str, ...], str]:
    """Return the names of the entries that differ, and a table of their estimates."""
    t, name = finding.estimates, function.layout.name
    names, rows = [], [("", "yours", "differences", "autodiff")]
    for output, direction in np.argwhere(finding.differs):
        group, at = np.flatnonzero(t.directions[direction]), (output, direction)
        label = name(group[0]) + (f" to {name(group[-1])}" if len(group) > 1 else "")
        names.append(f"{name(output)}, {label}" if function.order else label)
        differences = f"{t.slope[at]:.12g} +- {t.error[at]:.0e}"
        autodiff = "cannot trace" if t.autodiff is None else f"{t.autodiff[0][at]:.12g}"
        rows.append((names[-1], f"{t.claimed[at]:.12g}", differences, autodiff))
    rows, widths = rows[:9], [max(map(len, column)) for column in zip(*rows[:9], strict=True)]
    lines = ["    " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    more = [f"    and {len(names) - 8} more"] if len(names) > 8 else []
    return tuple(names), "\n".join(lines + more)


class _Literal:
    def __init__(self, array: Any) -> None:
        self.array = array

    def __repr__(self) -> str:
        if not isinstance(self.array, np.ndarray):
            return str(self.array)
        kind = "matrix" if isinstance(self.array, np.matrix) else "array"
        return f"np.{kind}({self.array.tolist()})"
