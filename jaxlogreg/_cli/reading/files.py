"""A CSV or Parquet file as a data frame, and errors that point back into the file."""

import argparse
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from jaxlogreg._cli.reading import contents as contents_of
from jaxlogreg._cli.reading.layout import folded
from jaxlogreg._cli.reading.markers import Markers
from jaxlogreg._cli.reading.sheet import Sheet
from jaxlogreg._common.wording import listed, nearest_or_all
from jaxlogreg._data.frames.frame import is_index_name
from jaxlogreg.errors import DataError, Fault

if TYPE_CHECKING:
    from jaxlogreg._cli.reading.parquet import Parquet


class File:
    """The table that a command's options name.

    Args:
        wanted: Names that the header should have.
        keep_empty: Whether an empty row of a text file counts, unless it is at the end.

    Attributes:
        names: Its columns, without any index that pandas or R wrote.
        coded: The columns that it declares to be categories.
    """

    def __init__(
        self, options: argparse.Namespace, wanted: Collection[str], keep_empty: bool = False
    ) -> None:
        self.path, self._encoding = options.file, options.encoding
        self._markers = Markers(options.missing)
        self._table: Sheet | Parquet
        contents = contents_of.read(self.path)
        has_suffix = Path(self.path).suffix.lower() in (".parquet", ".pq")
        if has_suffix or contents_of.starts_with(contents, contents_of.PARQUET):
            from jaxlogreg._cli.reading import parquet

            self._table = parquet.Parquet(self.path, contents)
            index, self.coded = self._table.index, self._table.coded
        else:
            with self._decoding():
                contents = contents_of.in_utf8(contents, self._encoding)
                has_header = not options.no_header
                self._table = Sheet(
                    self.path, contents, self._markers, wanted, has_header, keep_empty
                )
            index, self.coded = (), ()
        self.names = [n for n in self._table.names if n not in index and not is_index_name(n)]

    def spellings(self, names: Collection[str]) -> dict[str, str]:
        """Return the column that each name means, and raise if any means none or several."""
        matches = {name: self._matches(name) for name in names}
        if faults := [self._unknown(n, found) for n, found in matches.items() if len(found) != 1]:
            raise ValueError("\n".join(faults))
        return {name: found[0] for name, found in matches.items()}

    def cells(self, names: Sequence[str]) -> pl.DataFrame:
        """Return some columns as text, as they stand."""
        with self._decoding():
            return self._table.cells(names)

    def frame(
        self, names: Sequence[str], as_text: Collection[str]
    ) -> tuple[pl.DataFrame, dict[str, str], list[Fault]]:
        """Return some columns, numbers as numbers unless `as_text`, their signs, and any faults."""
        with self._decoding():
            frame, signs, faults = self._table.frame(names, as_text)
        if self._markers.given:
            frame = frame.with_columns(map(self._markers.blanked, frame))
        return frame, signs, faults

    @contextmanager
    def located(self, **roles: str | None) -> Iterator[None]:
        """Word errors in terms of the file: lines for rows, and columns for `roles` such as y."""
        subjects = {role: f"Column {name!r}" for role, name in roles.items() if name is not None}
        subjects["X"] = self.path
        try:
            yield
        except DataError as error:
            lines = [fault.text(subjects, self._table.locate, shell=True) for fault in error.faults]
            raise ValueError("\n".join(lines)) from None

    def _matches(self, name: str) -> list[str]:
        columns = self._table.names
        if name in columns:
            return [name]
        # As in the library, the column that an integer names is also called x0, x1 and so on.
        number = name.removeprefix("x")
        by_number = [c for c in columns if number.isdigit() and c.removeprefix("x") == number]
        return [column for column in columns if folded(column) == folded(name)] or by_number

    def _unknown(self, name: str, matches: list[str]) -> str:
        hint = f"Choose one of {listed(matches)}." if matches else nearest_or_all(name, self.names)
        is_lost = hint.startswith("It has")
        if is_lost and isinstance(self._table, Sheet) and self._table.has_header:
            hint += " If that is a row of data and not a header, pass --no-header."
        return f"{self.path} has no column {name!r}. {hint}"

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise ValueError(
                f"{self.path} is not {self._encoding} text. Name its encoding, as in --encoding "
                "cp1252 or utf-16."
            ) from None


def require_other_file(out: str | None, *inputs: str) -> None:
    """Raise if writing to `out` would replace an input, under any of its names or links."""
    if out and os.path.isfile(out) and any(os.path.samefile(out, path) for path in inputs):
        raise ValueError("--out names an input file, which it would replace. Name another.")
