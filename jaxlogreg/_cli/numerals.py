"""Read columns of text as numbers, with a decimal point or a decimal comma."""

import re
from collections.abc import Mapping, Sequence

MISSING = {"", "na", "n/a", "nan", "null", "#n/a", "<na>", "."}


def _pattern(decimal: str, groups: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{groups} '\u2019\u00a0\u202f]\d{{3}})+)"
    return re.compile(
        rf"[-+\u2212]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?|[-+]?[Ii]nf(inity)?",
        re.ASCII,
    )


PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
Cells = Sequence[str | None]


def parse(columns: Mapping[str, Cells], delimiter: str) -> dict[str, list[float | None]]:
    """Return those of the columns that hold only numbers.

    1,234 and 1.234 can each be read in two ways. The rest of the column decides, then the other
    columns. Failing that a point is a decimal point, unless semicolons hint otherwise.
    """
    marks = {name: _possible_marks(cells) for name, cells in columns.items()}
    evidence = {mark for possible in marks.values() if len(possible) == 1 for mark in possible}
    result = {}
    for name in columns:
        cells, possible = columns[name], marks[name]
        if not possible and all(any(p.fullmatch(c) for p in PATTERNS.values()) for c in cells if c):
            raise ValueError(
                f"Column {name!r} mixes decimal points and decimal commas. Use one of them."
            )
        doubtful = (
            next((c for c in cells if c and ("." in c or "," in c)), None)
            if len(possible) == 2
            else None
        )
        contradicted = delimiter == "," and evidence == {","} and "." in (doubtful or "")
        if doubtful is not None and len(evidence) == 1 and not contradicted:
            possible = list(evidence)
        elif doubtful is not None and ("," in doubtful or delimiter == ";" or contradicted):
            raise ValueError(
                f"Column {name!r} has {doubtful!r} in row {cells.index(doubtful)}, and nothing in "
                "the file shows whether that is a decimal mark or marks thousands. Save it "
                "without thousands marks, or with another number of decimals."
            )
        if possible:
            spare = re.compile(rf"[^-+\w{possible[0]}]")
            result[name] = [
                None
                if cell is None
                else float(spare.sub("", cell.replace("\u2212", "-")).replace(",", "."))
                for cell in cells
            ]
    return result


def _possible_marks(cells: Cells) -> list[str]:
    distinct = {cell for cell in cells if cell is not None}
    return [mark for mark, pattern in PATTERNS.items() if all(map(pattern.fullmatch, distinct))]
