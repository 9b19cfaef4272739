"""The checker's report, and the pieces of its text."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np

from jaxlogreg._checking.function import Function
from jaxlogreg._checking.probes import Probe
from jaxlogreg._checking.trial import Finding

Verdict = Literal["right", "wrong", "inconclusive"]


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `check_gradient`. Print it to read it. It is true only if "right".

    Attributes:
        verdict: "right", "wrong" or "inconclusive".
        text: The whole report.
        counterexample: The arguments at which the derivative is wrong or the code failed.
        coordinates: The names of the entries that differ there.
        pattern: What the differences have in common, if anything.
    """

    verdict: Verdict
    text: str
    counterexample: tuple[Any, ...] | None = None
    coordinates: tuple[str, ...] = ()
    pattern: str | None = None

    def __repr__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        return self.verdict == "right"


def arguments(function: Function, probe: Probe) -> tuple[Any, ...]:
    return function.layout.unflatten(probe.theta), *probe.rest


def as_code(function: Function, probe: Probe) -> str:
    """Return Python that rebuilds the probe's arguments exactly."""
    theta = repr(jax.tree.map(_Literal, function.layout.unflatten(probe.theta)))
    theta = theta if probe.theta.size <= 500 else "report.counterexample[0]  # Too long to print."
    lines = ["import numpy as np", f"theta = {theta}"]
    if function.fixed is None:
        lines += [f"{name} = {_Literal(a)!r}" for name, a in zip("Xy", probe.rest, strict=True)]
    elif probe.rest:
        lines += ["# The other arguments are those of at=."]
    return "\n".join(f"    {line}" for line in lines)


def comparison(finding: Finding, function: Function) -> tuple[tuple[str, ...], str]:
    """Return the names of the entries that differ, and a table of what the witnesses say."""
    t, name = finding.testimony, function.layout.name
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
    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __repr__(self) -> str:
        return f"np.array({self.array.tolist()})"
