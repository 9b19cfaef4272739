"""A CSV or Parquet file as a data frame, and errors that point back into the file."""

import difflib
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from jaxlogreg._cli import numerals, sheet
from jaxlogreg._status import listed

INDEX_NAMES = re.compile(r"|Unnamed: 0(\.\d+)?|__index_level_\d+__")


class File:
    """A table on disk.

    Attributes:
        names: Its columns, without any index that pandas or R wrote.
        cells: Its values as they stand: text, unless the file is Parquet.
    """

    def __init__(self, path: str, encoding: str, wanted: Collection[str]) -> None:
        self.path, self._sheet = path, None
        if Path(path).suffix.lower() in (".parquet", ".pq"):
            try:
                with Path(path).open("rb") as file:
                    self.cells = pl.read_parquet(file)
            except pl.exceptions.PolarsError as error:
                raise ValueError(f"{path} is not a readable Parquet file: {error}") from None
        else:
            self._sheet = sheet.read(path, encoding, wanted)
            self.cells = _as_frame(path, self._sheet)
        self.names = [name for name in self.cells.columns if not INDEX_NAMES.fullmatch(name)]

    def require(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self.names:
                by_case = {other.casefold(): other for other in self.names}
                near = difflib.get_close_matches(name.casefold(), by_case, n=1, cutoff=0.5)
                hint = (
                    f"Did you mean {by_case[near[0]]!r}?"
                    if near
                    else f"It has {listed(self.names)}."
                )
                raise ValueError(f"{self.path} has no column {name!r}. {hint}")

    def frame(self, names: Sequence[str], as_text: Collection[str]) -> pl.DataFrame:
        """Return some columns, those that hold numbers as numbers unless they are `as_text`."""
        if self._sheet is None:
            return self.cells[list(names)]
        text = {
            name: [
                None if cell.casefold() in numerals.MISSING else cell for cell in self.cells[name]
            ]
            for name in names
        }
        numeric = {name: text[name] for name in names if name not in as_text}
        numbers = numerals.parse(numeric, self._sheet.delimiter)
        return pl.DataFrame(
            [
                pl.Series(name, numbers[name], pl.Float64)
                if name in numbers
                else pl.Series(name, text[name], pl.String)
                for name in names
            ]
        )

    @contextmanager
    def located(self, **roles: str | None) -> Iterator[None]:
        """Reword errors in terms of the file: lines for rows, and columns for `roles` such as y."""

        def place(match: re.Match[str]) -> str:
            row = int(match[1])
            return (
                f"in row {row + 1}" if self._sheet is None else f"on line {self._sheet.lines[row]}"
            )

        try:
            yield
        except ValueError as error:
            first, space, rest = re.sub(
                r"(?<= )in row (\d+)(?=[,. ])", place, str(error)
            ).partition(" ")
            first = (
                f"Column {roles[first]!r}"
                if roles.get(first)
                else self.path
                if first == "X"
                else first
            )
            raise ValueError(first + space + rest) from None


def _as_frame(path: str, table: sheet.Sheet) -> pl.DataFrame:
    columns = {}
    for j, name in enumerate(table.header):
        cells = [row[j] for row in table.rows]
        if name in columns and name:
            raise ValueError(f"{path} has two columns named {name!r}. Rename one.")
        if not name and any(cells) and any(table.header[:j]):
            raise ValueError(
                f"Column {j + 1} of {path} has values but no name. Give it one in the header."
            )
        columns[name] = pl.Series(name, cells, pl.String)
    return pl.DataFrame([column for name, column in columns.items() if name])
