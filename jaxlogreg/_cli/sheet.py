"""Find the table in a CSV file: its delimiter, its header and its rows."""

import csv
import difflib
import io
import itertools
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

DELIMITERS = "\t;|,"  # The comma is last, since it may also be a decimal mark.


class Sheet(NamedTuple):
    """A table of text, with the line of the file on which each row ends."""

    header: list[str]
    rows: list[list[str]]
    lines: list[int]
    delimiter: str


def read(path: str, encoding: str, wanted: Collection[str]) -> Sheet:
    """Return the table whose header has the `wanted` names, or else the likeliest one."""
    try:
        text = unicodedata.normalize("NFC", Path(path).read_text(encoding).removeprefix("\ufeff"))
    except UnicodeError:
        raise ValueError(
            f"{path} is not {encoding} text. Name its encoding, as in --encoding cp1252 or utf-16."
        ) from None
    except LookupError:
        raise ValueError(
            f"There is no encoding called {encoding!r}. Try utf-8, cp1252 or utf-16."
        ) from None

    delimiter = max(DELIMITERS, key=lambda delimiter: _fitness(text, delimiter, wanted))
    try:
        records = list(_records(text, delimiter))
    except csv.Error as error:
        raise ValueError(
            f"{path} is not valid CSV ({error}). Look for a stray quotation mark."
        ) from None
    if len(records) < 2:
        raise ValueError(f"{path} has no rows under a header.")
    (_, header), *body = records[_header_index([row for _, row in records[:100]], wanted) :]
    width = len(header)
    # In a file of one column, "" is how a missing value is written.
    body = [(line, row) for line, row in body if any(row) or width == 1]
    for (before, _), (line, row) in itertools.pairwise(records):
        if line > before + 1 and any("\n" in cell for cell in row) and text.count('"') % 2:
            raise ValueError(
                f"{path} has a quotation mark that is not closed, after line {before}. Remove it."
            )
    for line, row in body:
        if any(row[width:]) or any(header[len(row) :]):
            raise ValueError(
                f"{path} has {len(row)} cells on line {line}, but {width} in its header. Remove "
                "any note or total, and put quotation marks around a cell that holds "
                f"{delimiter!r}."
            )
    return Sheet(
        header, [(row + [""] * width)[:width] for _, row in body], [n for n, _ in body], delimiter
    )


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not blank, without padding."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]) or row == [""]:
            yield reader.line_num, cells


def _fitness(text: str, delimiter: str, wanted: Collection[str]) -> tuple[int, int]:
    """Return how many wanted names the delimiter finds in one row, and how many rows it evens."""
    rows = [row for _, row in itertools.islice(_records(text[:100_000], delimiter), 100)]
    found, width = max(((len(set(wanted) & set(row)), len(row)) for row in rows), default=(0, 0))
    widths = Counter(len(row) for row in rows if found or len(row) > 1)
    return found, widths[width] if found else max(widths.values(), default=0)


def _header_index(rows: list[list[str]], wanted: Collection[str]) -> int:
    """A title fills fewer cells than the header, in which only an index may go unnamed."""
    filled = [sum(map(bool, row[1:])) for row in rows]
    usual = Counter(filled).most_common(1)[0][0]

    def likeness(k: int) -> tuple[int, bool, bool]:
        nearly = k < 5 and any(difflib.get_close_matches(name, rows[k]) for name in wanted)
        return len(set(wanted) & set(rows[k])), filled[k] >= usual, nearly

    return max(range(len(rows)), key=likeness)
