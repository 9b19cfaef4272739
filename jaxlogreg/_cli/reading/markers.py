"""The cells that stand for a missing value."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from jaxlogreg._cli.reading import numerals


class Markers(NamedTuple):
    """The usual markers, in any letter case, or else exactly those `given`. A blank is one too."""

    given: Sequence[str]

    @property
    def spellings(self) -> list[str]:
        """The likely spellings, for a parser that matches them exactly."""
        return [marker for marker in self.given or (*numerals.USUAL_MARKERS, "NULL") if marker]

    def blanked(self, column: pl.Series) -> pl.Series:
        """Return a column with null for each marker. Numbers match by value: -9.0 is -9."""
        values = pl.Series(self.given, dtype=pl.String).cast(pl.Float64, strict=False).drop_nulls()
        if column.dtype.is_numeric():
            if values.is_empty():
                return column
            # A marker such as -9.9 was rounded along with a float32 column.
            dtype = column.dtype if column.dtype.is_float() else pl.Float64
            is_marker = column.cast(dtype).is_in(values.cast(dtype).implode())
        elif column.dtype not in (pl.String, pl.Categorical, pl.Enum):
            return column
        elif self.given:
            text = column.cast(pl.String)
            is_marker, numbers = text.is_in(["", *self.given]), text.cast(pl.Float64, strict=False)
            if (is_marker | numbers.is_not_null()).all():  # Codes, read as categories.
                is_marker |= numbers.is_in(values.implode())
        else:
            is_marker = column.str.to_lowercase().is_in(list(numerals.MISSING))
        return pl.select(pl.when(~is_marker).then(column)).to_series().alias(column.name)
