"""How a fit can end: its statuses, and the errors and warnings that report them."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from jaxlogreg._errors import Fault, in_row


class Status(IntEnum):
    """Why a fit stopped. `message` says it in words, with the remedy."""

    CONVERGED = 0
    MAX_ITER = 1
    SEPARATED = 2
    SINGULAR = 3
    STALLED = 4
    DIVERGED = 5
    NEEDS_X64 = 6
    NOT_FINITE = 7
    BAD_LABEL = 8
    BAD_WEIGHT = 9
    BAD_PENALTY = 10
    ABSENT_CLASS = 11
    BAD_LOSS = 12

    @property
    def message(self) -> str:
        return _MESSAGES[self]

    def __str__(self) -> str:
        return self.name.lower()


_MESSAGES = {
    Status.CONVERGED: "The fit converged.",
    Status.MAX_ITER: "The iterations ran out before the optimum was reached. Raise max_iter.",
    Status.SEPARATED: (
        "The classes are separated, so no finite optimum exists. Pass l2= to penalise the "
        "coefficients or, in an ordinary call, firth=True."
    ),
    Status.SINGULAR: (
        "The objective is flat in some direction, to within rounding, so the data do not "
        "determine the coefficients. Drop redundant columns, pass a larger l2, or, under a "
        "transform, turn 64-bit mode on."
    ),
    Status.STALLED: (
        "The steps make no progress, yet this is not an optimum. Look for extreme values in X, "
        "the weights and the offset."
    ),
    Status.DIVERGED: "The run diverged: its objective blew up. Lower the learning rate.",
    Status.NEEDS_X64: (
        "float32 cannot hold these data well enough to determine the coefficients. Turn 64-bit "
        "mode on, with jax.config.update('jax_enable_x64', True). If some columns lie far from 0, "
        "centring them may be enough."
    ),
    Status.NOT_FINITE: "An input has a NaN or an infinity. An ordinary call says where.",
    Status.BAD_LABEL: (
        "Under a transform, y must lie between 0 and 1; or number the classes from 0, with "
        "n_classes; or have a column for each class, and rows that add up to 1. Recode it."
    ),
    Status.BAD_WEIGHT: "A weight is negative, or all are 0. Weights must be 0 or more.",
    Status.BAD_PENALTY: "A penalty is negative. It must be 0 or more.",
    Status.ABSENT_CLASS: (
        "Fewer than two classes have a row of positive weight, so the intercept is infinite, "
        "whatever the penalty. Give two a row, as a stratified resample does, or smooth the labels."
    ),
    Status.BAD_LOSS: (
        "A traced value decides whether your loss ignores a shift of all the logits. Fit this lane "
        "apart, with that value as a constant."
    ),
}


def listed(names: Sequence[Any], most: int = 8) -> str:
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


def shown_classes(classes: Any) -> list[Any]:
    """Return an array of classes for a message. Whole numbers read better as 1 than as 1.0."""
    return [int(k) if isinstance(k, float) and k.is_integer() else k for k in classes.tolist()]


def printable(text: str) -> str:
    """Return text that cannot move a terminal's cursor."""
    return text if text.isprintable() else repr(text)


class SeparationError(ValueError):
    """No finite optimum exists.

    Attributes:
        columns: Names of the columns whose estimate is infinite; "intercept" may be among them.
    """

    def __init__(self, columns: Sequence[str], fault: Fault) -> None:
        self.columns, self.fault = tuple(columns), fault
        super().__init__(self.columns, fault)

    def advise(self, remedy: str) -> None:
        """Replace the remedy, for a caller that takes other options than `fit` does."""
        self.fault = self.fault._replace(remedy=remedy)
        self.args = self.columns, self.fault

    def text(self, shell: bool) -> str:
        return self.fault.text({}, in_row, shell)

    def __str__(self) -> str:
        return self.text(shell=False)


class ConvergenceError(RuntimeError):
    """The fit failed to reach an optimum, and the caller had not limited it."""


class ConvergenceWarning(UserWarning):
    """The caller's own `max_iter` or optimizer stopped short of the optimum."""


class UnseenLevelWarning(UserWarning):
    """Some levels that the model has not seen were scored as the reference, as was asked.

    Attributes:
        counts: The number of such rows, by column.
    """

    def __init__(self, counts: Mapping[str, int]) -> None:
        self.counts = dict(counts)
        super().__init__(self.counts)

    def __str__(self) -> str:
        where = ", ".join(f"{count:,} in {name!r}" for name, count in self.counts.items())
        return (
            f"Rows with an unseen level were scored as the reference: {where}. Where a penalty "
            "shrinks every level, the reference is a row with no indicator."
        )


class AliasWarning(UserWarning):
    """Some columns repeat what earlier ones say, and were given the coefficient 0."""
