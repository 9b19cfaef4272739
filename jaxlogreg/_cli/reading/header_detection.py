"""Tell a row of data from a header or a title, by what it shares with the rows below it."""

from jaxlogreg._cli.reading import numerals

FEWEST_IN_SERIES = 3  # Two numbers are in order half of the time.


class TypicalRow:
    """What some rows of equal width have in common."""

    def __init__(self, rows: list[list[str]]) -> None:
        columns = [
            [cell for cell in column if cell.lower() not in numerals.MISSING]
            for column in zip(*rows, strict=True)
        ]
        self._values = [set(column) for column in columns]
        self._numeric, self._categorical = [], []
        for j, column in enumerate(columns):
            if 2 * sum(map(numerals.is_numeral, column)) > len(column):
                self._numeric.append(j)
            elif len(self._values[j]) < len(column):
                self._categorical.append(j)

    def is_no_title(self, row: list[str]) -> bool:
        """Return whether a row above the header is data. One number, a year say, proves little."""
        if len(row) != len(self._values) or self._names_a_number(row):
            return False
        numbers = sum(numerals.is_numeral(row[j]) for j in self._numeric)
        return numbers > 1 or any(row[j] in self._values[j] for j in self._categorical)

    def is_no_header(self, row: list[str], wanted: list[int]) -> bool:
        """Return whether a row is data, though its cells at `wanted` are the names asked for."""
        if not self._values:
            return False
        recurs = [cell in values for cell, values in zip(row, self._values, strict=True)]
        is_wanted_a_value = any(recurs[j] for j in wanted)
        if not self._numeric:  # Most cells of a row of data recur. The wanted one breaks a tie.
            votes = sum(1 if recurs[j] else -1 for j in self._categorical)
            return votes > 0 or (votes == 0 and is_wanted_a_value)
        numeral_at = [j for j in self._numeric if numerals.is_numeral(row[j])]
        # The word may stand for a missing value, if the rest of the row looks like data.
        has_other_numbers = any(j not in wanted for j in numeral_at)
        if self._names_a_number(row) and not (is_wanted_a_value and has_other_numbers):
            return False
        if all(recurs):
            return True
        # Numbers can be names: pandas counts columns from 0, and years or wavelengths rise.
        numbers = [row[j] for j in numeral_at]
        is_series = len(numbers) >= FEWEST_IN_SERIES
        if is_series and numbers == [str(j) for j in range(len(numbers))]:
            return False
        if is_wanted_a_value:
            return True
        if is_series and numbers == sorted(set(numbers), key=lambda text: (len(text), text)):
            return False
        return any(recurs[j] or not row[j].isdigit() for j in numeral_at)

    def names_every_number(self, row: list[str]) -> bool:
        """Return whether there are columns of numbers, and a row has a word in each."""
        return bool(self._numeric) and all(_is_word(row[j]) for j in self._numeric)

    def _names_a_number(self, row: list[str]) -> bool:
        """Return whether a row has a word where the others have numbers."""
        return any(_is_word(row[j]) and row[j] not in self._values[j] for j in self._numeric)


def _is_word(cell: str) -> bool:
    is_value = numerals.is_numeral(cell) or cell.lower() in numerals.MISSING
    return any(map(str.isalpha, cell)) and not is_value
