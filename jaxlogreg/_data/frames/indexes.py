"""Rows are paired by position, so pandas objects must have the same index."""

from typing import TYPE_CHECKING

from jaxlogreg.errors import DataError, Fault

if TYPE_CHECKING:
    import pandas as pd


def index_of(table: object) -> "pd.Index | None":
    """Return the index of a pandas object, and None for anything else."""
    index = getattr(table, "index", None)
    return index if hasattr(index, "equals") else None


def require_aligned(**arguments: object) -> None:
    """Raise unless every argument that has a pandas index has the same one, in the same order."""
    indexes = [(name, own) for name, v in arguments.items() if (own := index_of(v)) is not None]
    faults = [
        _fault(*indexes[0], name, index)
        for name, index in indexes[1:]
        if not index.equals(indexes[0][1])
    ]
    if faults:
        raise DataError(*faults)


def _fault(first: str, ours: "pd.Index", name: str, theirs: "pd.Index") -> Fault:
    by_position = f"If the rows do match by position, pass {name}.to_numpy()."
    if len(ours) == len(theirs) and ours.is_unique and set(ours) == set(theirs):
        return Fault(
            f"{first} and {name} have the same index in different orders",
            f"Pass {name}.loc[{first}.index]. {by_position}",
        )
    sizes = "" if len(ours) == len(theirs) else f", of {len(ours):,} and {len(theirs):,} rows"
    return Fault(
        f"{first} and {name} have different indexes{sizes}",
        "Take both from one frame, after any sorting or dropping of rows."
        + ("" if sizes else f" {by_position}"),
    )
