"""`fit_path`: fits along a sequence of penalties, with their held-out losses."""

from typing import Any

from jaxlogreg._engine.sources.placement import with_room
from jaxlogreg._fitting.fit import warn_of
from jaxlogreg._fitting.options import Options
from jaxlogreg._input import tables
from jaxlogreg._input.batches import Stream
from jaxlogreg._model import standardized
from jaxlogreg._model.path import Path
from jaxlogreg._paths import grids
from jaxlogreg._paths.study import Study
from jaxlogreg._precision import float64, is_traced, usual_promotion
from jaxlogreg._status import SeparationError

MOST_DECADES = 4  # Added to an automatic grid,
LEAST_GAIN = 1e-3  # for as long as each takes this share off the held-out loss.


def fit_path(
    X: Any,
    y: Any,
    *,
    l1: Any = None,
    l2: Any = 0.0,
    standardize: bool | None = None,
    cv: Any = None,
    groups: Any = None,
    seed: int = 0,
    sample_weight: Any = None,
    class_weight: Any = None,
    offset: Any = None,
    fit_intercept: bool = True,
    missing: str = "error",
    tol: float | None = None,
) -> Path:
    """Return fits along a sequence of penalties, each started from the one before.

    Args:
        X: As for `fit`, but in memory.
        y: As for `fit`.
        l1: A number; a sequence of numbers, or of one number per column; or "auto", for 100
            values from the least that zeroes every coefficient down to a hundredth of it. The
            default is "auto" if `l2` is one number, and otherwise 0.
        l2: Likewise. Its "auto" runs from a penalty that dwarfs the data to one they dwarf.
        standardize: As for `fit`. It is the default if either penalty is "auto", so that the
            result does not depend on the columns' units, or comes from a standardised path.
        cv: A number of stratified folds; each row's fold; (train, test) pairs of row numbers; or
            an object with a `split` method. A fold's penalty is scaled by its share of the weight.
            An automatic grid is extended while the held-out loss still falls at its end.
        groups: Each row's group, or the name of that column. A group is never split between
            training and testing rows. It is passed on to the `split` method of a `cv`.
        seed: Seeds the folds.
        sample_weight: As for `fit`, like `class_weight`, `offset`, `fit_intercept`, `missing` and
            `tol`. The held-out loss has the same weights.
    """
    if is_traced(X, y, l1, l2, sample_weight, offset) or isinstance(X, Stream):
        raise ValueError(
            "fit_path needs data in memory, outside jit, vmap and grad. Loop over fit instead."
        )
    if groups is not None and cv is None:
        raise ValueError("groups is for the folds of cross-validation. Pass cv=5 as well.")
    grids.require_usable("l1", l1)
    grids.require_usable("l2", l2)
    standardize = standardized.resolved(standardize, l1, l2)
    standardize = bool(grids.automatic(l1, l2)) if standardize is None else standardize
    options = Options(
        l2=1.0,
        fit_intercept=fit_intercept,
        tol=tol,
        standardize=standardize,
        class_weight=class_weight,
    )
    options.require_readable()
    with float64(), usual_promotion():
        table = tables.arrays(
            X,
            y,
            sample_weight,
            offset,
            groups=groups,
            folds=cv,
            missing=missing,
            fit_intercept=fit_intercept,
            penalties=grids.strongest(l1, l2),
            may_be_sparse=True,
        )
        options = options.following(table.columns)
        try:
            path = with_room(table.rows.X, lambda: _path(Study(table, options, cv, seed), l1, l2))
        except SeparationError as error:
            error.advise("For finite estimates, keep the penalties above 0.")
            raise
    warn_of(next((model for model in path.models if model.aliased), path.models[0]), "")
    return path


def _path(study: Study, l1: Any, l2: Any) -> Path:
    path = study.along(grid := grids.resolve(l1, l2, study.scale))
    for _ in range(MOST_DECADES if grid.automatic and path.cv_loss is not None else 0):
        before = study.cv_loss[-1]
        if before >= study.cv_loss[-2]:
            break
        path = study.along(grid := grid.next_decade())
        if study.cv_loss[-1] > (1 - LEAST_GAIN) * before:
            break
    return path
