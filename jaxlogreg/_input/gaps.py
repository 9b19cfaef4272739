"""Missing values: which rows have none, and the error for those that remain."""

import numpy as np
from scipy import sparse

from jaxlogreg._arrays import Array, has_tracer
from jaxlogreg._errors import DROP, DataError, Fault, missing_values
from jaxlogreg._input.cells import blanks
from jaxlogreg._input.frames import Frame
from jaxlogreg._input.terms import Term

FITTED = ("y", "sample_weight", "offset")
"""The per-row arguments in which a missing value spoils a row."""

NOTHING_LEFT = Fault(
    "Every row has a missing value",
    "Leave out the columns that have the most.",
    shell_remedy="Leave out the columns that have the most, with --exclude.",
)


def in_matrix(X: Array) -> np.ndarray:
    """Return which rows hold a NaN."""
    return np.asarray(
        np.isnan(abs(X).sum(axis=1)) if sparse.issparse(X) else np.isnan(X).any(axis=1)
    )


def in_frame(frame: Frame, terms: tuple[Term, ...] | None) -> np.ndarray:
    """Return which rows lack a feature. An empty column is left for `Frame.terms` to name."""
    if terms is not None:
        return frame.is_missing([term.name for term in terms])
    incomplete = np.zeros(len(frame), bool)
    for name in frame.names:
        if not (missing := frame.is_missing([name])).all():
            incomplete |= missing
    return incomplete


def in_vectors(vectors: dict[str, Array], n_rows: int) -> np.ndarray:
    """Return which rows lack an outcome, a weight or an offset."""
    incomplete = np.zeros(n_rows, bool)
    for name in FITTED:
        if vectors[name] is not None:
            incomplete |= blank_rows(vectors[name])
    return incomplete


def faults_of_vectors(vectors: dict[str, Array], kept: np.ndarray) -> list[Fault]:
    """Return a fault for each vector that lacks a value in the rows kept."""
    faults = []
    for name in FITTED:
        if vectors[name] is not None and not has_tracer(vectors[name]):
            rows = np.flatnonzero(blank_rows(vectors[name]) & kept)
            if 0 < len(rows) == len(kept):
                faults.append(Fault("is empty", "Fill it in, or use another column.", name))
            elif len(rows):
                faults.append(missing_values(name, len(rows), int(rows[0])))
    return faults


def after_dropping(faults: list[Fault]) -> DataError:
    """Return the error for faults that missing="drop" did not mend, and so is no remedy for."""
    remedy = "Fill it in, or leave it out."
    return DataError(
        *(f._replace(remedy=remedy, shell_remedy=None) if f.remedy == DROP else f for f in faults)
    )


def blank_rows(values: np.ndarray) -> Array:
    return blanks(values.ravel()).reshape(values.shape).any(axis=tuple(range(1, values.ndim)))
