"""A table in a Parquet file, read by pyarrow since polars would lose its categories' order."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from jaxlogreg._cli.reading import contents as contents_of
from jaxlogreg._cli.reading.contents import Contents
from jaxlogreg.errors import Fault


class Parquet:
    """A Parquet file.

    Attributes:
        index: The columns that hold a pandas index.
        coded: The columns that pandas had as categories. Those of numbers come back as numbers.
    """

    def __init__(self, path: str, contents: Contents) -> None:
        self._path, self._contents = path, contents
        with self._opened() as file:
            self.names: list[str] = file.schema_arrow.names
            pandas = file.schema_arrow.pandas_metadata or {}
        if len(set(self.names)) < len(self.names):
            raise ValueError(f"{path} has several columns of one name. Rename them.")
        # A range is described there, and has no column.
        self.index = tuple(n for n in pandas.get("index_columns", ()) if isinstance(n, str))
        self.coded = tuple(
            column.get("field_name")
            for column in pandas.get("columns", ())
            if column.get("pandas_type") == "categorical"
        )

    def locate(self, row: int) -> str:
        return f"in row {row + 1}"

    def cells(self, names: Sequence[str]) -> pl.DataFrame:
        """Return some columns as text."""
        frame, _, _ = self.frame(names, ())
        frame = frame.cast({pl.Float32: pl.String})  # Python would widen 0.1 to 0.10000000149.
        return pl.DataFrame(
            {
                column.name: [None if cell is None else str(cell) for cell in column.to_list()]
                for column in frame
            },
            dict.fromkeys(names, pl.String),
        )

    def frame(
        self, names: Sequence[str], as_text: Collection[str]
    ) -> tuple[pl.DataFrame, dict[str, str], list[Fault]]:
        """Return some columns in the file's own types, which leave nothing unclear."""
        with self._opened() as file:
            table = file.read(list(names)).unify_dictionaries()
            return pl.DataFrame([_series(table.select([name])) for name in names]), {}, []

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with contents_of.binary(self._contents) as file:
                yield pq.ParquetFile(file)
        except (pa.ArrowException, pl.exceptions.PolarsError, OSError) as error:
            raise ValueError(f"{self._path} is not a readable Parquet file: {error}") from None


def _series(table: Any) -> pl.Series:
    """Return a table's one column, as an enum if it has categories in an order."""
    field, series = table.field(0), pl.DataFrame(table).to_series()
    # Polars' own categoricals have no order.
    is_unordered = any(key.startswith(b"_PL_CATEGORICAL") for key in field.metadata or {})
    if series.dtype != pl.Categorical or is_unordered or not len(series):
        return series
    levels = table.column(0).chunk(0).dictionary.to_pylist()
    return series.cast(pl.String).cast(pl.Enum(levels))
