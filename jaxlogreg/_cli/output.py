"""Write a CSV whose text stays text, in a spreadsheet and on a terminal."""

from collections.abc import Sequence
from typing import TextIO

import polars as pl

from jaxlogreg._cli.reading import numerals
from jaxlogreg._common.wording import printable

FORMULA = r"^(\s*[=+\-@]|[\t\r])"
BATCH_ROWS = 50_000  # A few megabytes of text.


def write_csv(out: TextIO, header: Sequence[str], columns: Sequence[pl.Series]) -> None:
    """Write columns under a header, in which a name may repeat."""
    for table in ([pl.Series([name]) for name in header], columns):
        frame = pl.DataFrame({str(j): _inert(c, out.isatty()) for j, c in enumerate(table)})
        for batch in frame.iter_slices(BATCH_ROWS):
            out.write(batch.write_csv(include_header=False))


def _inert(column: pl.Series, for_terminal: bool) -> pl.Series:
    if column.dtype != pl.String:
        return column
    if for_terminal:
        column = pl.Series([cell and printable(cell) for cell in column], dtype=pl.String)
    is_number = column.str.strip_chars(" ").str.contains(numerals.NUMERAL.pattern)
    is_formula = column.str.contains(FORMULA) & ~is_number
    guarded = pl.when(is_formula).then("'" + column).when(column != "").then(column)
    return pl.select(guarded).to_series()  # An empty cell is null, or polars would quote it.
