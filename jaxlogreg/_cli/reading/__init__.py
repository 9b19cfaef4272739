"""From a CSV or Parquet file, as people save them, to a data frame."""
