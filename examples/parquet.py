"""The exact optimum from a Parquet file, read a batch at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.csv
import pyarrow.parquet

import jaxlogreg as jlr

table = pyarrow.csv.read_csv(Path(__file__).with_name("anes96.csv"))
pyarrow.parquet.write_table(table, "anes96.parquet", row_group_size=100)


def batches() -> Iterator[tuple[Any, Any]]:
    for batch in pyarrow.parquet.ParquetFile("anes96.parquet").iter_batches(batch_size=100):
        frame = batch.to_pandas()
        yield frame.drop(columns="vote"), frame["vote"]


print(jlr.fit(jlr.Stream(batches)))
