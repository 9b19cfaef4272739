"""Errors in the caller's data, kept in parts so that a stream or a file can say where they are."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Self

IMPUTE = "Drop or impute those rows."
DROP = 'Impute those rows, or pass missing="drop" to leave them out.'
SHELL_DROP = "Fill those rows in, or pass --drop-missing to leave them out."


class Fault(NamedTuple):
    """One thing wrong with the data.

    It reads "{argument} {problem} in row {row}, column {column}. {remedy}". With no `argument`,
    the column is the subject: "Column {column} {problem} in row {row}. {remedy}". With neither,
    `problem` is a whole sentence.

    Attributes:
        argument: The argument at fault, such as "X", "y" or "sample_weight".
        shell_remedy: The remedy in the command line's flags, where that differs.
    """

    problem: str
    remedy: str
    argument: str | None = None
    row: int | None = None
    column: str | None = None
    shell_remedy: str | None = None

    def text(self, subjects: Mapping[str, str], locate: Callable[[int], str], shell: bool) -> str:
        """Return the fault in words. `subjects` renames arguments, and `locate` finds a row."""
        sentence = self.problem
        if self.row is not None:
            sentence += f" {locate(self.row)}"
        if self.argument is not None:
            sentence = f"{subjects.get(self.argument, self.argument)} {sentence}"
            if self.column is not None:
                sentence += f"{' in' if self.row is None else ','} column {self.column!r}"
        elif self.column is not None:
            sentence = f"Column {self.column!r} {sentence}"
        return f"{sentence}. {(shell and self.shell_remedy) or self.remedy}"


def in_row(row: int) -> str:
    return f"in row {row}"


class DataError(ValueError):
    """The data cannot be used as they are. It holds every fault that was found."""

    def __init__(self, *faults: Fault) -> None:
        super().__init__(*faults)
        self.faults = faults
        self.batch: int | None = None

    def __str__(self) -> str:
        where = "" if self.batch is None else f"In batch {self.batch}: "
        return "\n".join(where + fault.text({}, in_row, shell=False) for fault in self.faults)

    def after(self, rows_before: int) -> Self:
        """Return the same error, for a batch that has so many rows before it."""
        return type(self)(
            *(f if f.row is None else f._replace(row=f.row + rows_before) for f in self.faults)
        )

    def among(self, numbers: Iterable[int]) -> Self:
        """Return the same error, for rows that have these numbers in the caller's table."""
        rows = list(numbers)
        return type(self)(
            *(f if f.row is None else f._replace(row=int(rows[f.row])) for f in self.faults)
        )

    def in_batch(self, number: int) -> Self:
        """Return the same error, saying which batch of a stream it was found in."""
        error = type(self)(*self.faults)
        error.batch = number
        return error

    def without_drop(self) -> Self:
        """Return the same error, for a call that does not take missing="drop"."""
        return type(self)(
            *(f._replace(remedy=IMPUTE) if f.remedy == DROP else f for f in self.faults)
        )


def missing_values(argument: str, count: int, row: int, column: str | None = None) -> Fault:
    """Return the fault of so many missing values, the first of them in `row`."""
    problem = "has a missing value" if count == 1 else f"has {count:,} missing values, the first"
    return Fault(problem, DROP, argument, row, column, SHELL_DROP)
