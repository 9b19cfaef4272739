"""`fit_path`: fits along a sequence of penalties, with their held-out losses."""

from typing import Never

import numpy as np

from jaxlogreg._common.precision import float64, is_traced, usual_promotion
from jaxlogreg._data import standardized, tables
from jaxlogreg._data.frames.indexes import require_aligned
from jaxlogreg._data.inputs import PerRow, TableLike, VectorLike
from jaxlogreg._data.labels.target import ClassWeight
from jaxlogreg._data.penalties import BoundsLike, PenaltyLike
from jaxlogreg._data.standardized import Standardized
from jaxlogreg._data.streams import Stream
from jaxlogreg._data.tables import Reading
from jaxlogreg._engine.sources.placement import with_room
from jaxlogreg._engine.sources.source import Source
from jaxlogreg.errors import SeparationError
from jaxlogreg.fitting._fit import warn_of
from jaxlogreg.fitting._options import Options, refuse_unknown
from jaxlogreg.paths import _counts, _folds, _grids
from jaxlogreg.paths._cross_validation import CrossValidation
from jaxlogreg.paths._folds import FoldsLike
from jaxlogreg.paths._grids import GridLike
from jaxlogreg.paths._path import Path

MOST_DECADES = 4  # Added to an automatic grid,
LEAST_GAIN = 1e-3  # for as long as each takes this share off the held-out loss.


def fit_path(
    X: TableLike,
    y: VectorLike,
    *,
    l1: GridLike | Standardized | None = None,
    l2: GridLike | Standardized | None = None,
    penalty_factor: PenaltyLike | None = None,
    bounds: BoundsLike | None = None,
    standardize: bool | None = None,
    cv: FoldsLike | None = None,
    groups: VectorLike | None = None,
    seed: int = 0,
    sample_weight: VectorLike | None = None,
    weights: str | None = None,
    class_weight: ClassWeight | None = None,
    offset: VectorLike | None = None,
    fit_intercept: bool = True,
    missing: str = "error",
    tol: float | None = None,
    **unknown: Never,
) -> Path:
    """Return fits along a sequence of penalties, each started from the one before.

    Args:
        X: As for `fit`, but in memory.
        y: As for `fit`.
        l1: A number; a sequence of numbers, or of one number per column; or "auto", for 100
            values from the least that zeroes every coefficient down to a hundredth of it. The
            default is "auto" if `l2` is one number, and otherwise 0.
        l2: Likewise. Its "auto" runs from a penalty that dwarfs the data to one they dwarf. The
            default is 0, or "auto" with cv="loo".
        penalty_factor: Multiplies each column's penalties, in order or by name with 1 for the
            rest. A factor of 0 forces a column in.
        standardize: As for `fit`. It is the default if either penalty is "auto", so that the
            result does not depend on the columns' units, or comes from a standardised path.
        cv: A number of stratified folds; each row's fold; (train, test) pairs of row numbers; or
            an object with a `split` method. A fold's penalty is scaled by its share of the weight.
            Or "loo", to leave each row out of a ridge fit by one Newton step, as `laplace` does.
            An automatic grid is extended while the held-out loss still falls at its end.
        groups: Each row's group, or the name of that column. A group is never split between
            training and testing rows. It is passed on to the `split` method of a `cv`.
        seed: Seeds the folds.
        weights: What kind `sample_weight` is. The observations behind "counts" are held out one by
            one, and a row with a "sampling" weight whole. By default they are counts for cbind,
            for proportions of so many trials, and in a table that is plainly aggregated.
        sample_weight: As for `fit`, like `bounds`, `class_weight`, `offset`, `fit_intercept`,
            `missing` and `tol`. The held-out loss has the same weights.

    Example:
        >>> import numpy as np, jaxlogreg as jlr
        >>> X, y = np.arange(1.0, 9.0).reshape(-1, 1), [0, 0, 1, 0, 1, 0, 1, 1]
        >>> jlr.fit_path(X, y, l2=[10, 1]).coef.round(3).tolist()
        [[0.25], [0.507]]
    """
    refuse_unknown("fit_path", unknown)
    standardize, l1, l2 = standardized.resolved(standardize, l1, l2)
    _counts.require_known(weights)
    if is_traced(X, y, l1, l2, sample_weight, offset) or isinstance(X, Stream | Source):
        raise ValueError(
            "fit_path needs data in memory, outside jit, vmap and grad. Loop over fit instead."
        )
    if groups is not None and cv is None:
        raise ValueError("groups is for the folds of cross-validation. Pass cv=5 as well.")
    _grids.require_usable("l1", l1)
    if _folds.is_loo(cv):
        _require_ridge(l1, bounds, groups)
        l1, l2 = 0.0, "auto" if l2 is None else l2
    l2, factor = 0.0 if l2 is None else l2, 1.0 if penalty_factor is None else penalty_factor
    _grids.require_usable("l2", l2)
    standardize = bool(_grids.automatic(l1, l2)) if standardize is None else standardize
    options = Options(
        l2=1.0,
        fit_intercept=fit_intercept,
        tol=tol,
        standardize=standardize,
        class_weight=class_weight,
        bounds=bounds,
    )
    options.require_readable()
    with float64(), usual_promotion():
        require_aligned(X=X, y=y, cv=cv)
        penalties = _grids.strongest(l1, l2, factor, bounds)
        how = Reading(fit_intercept=fit_intercept, penalties=penalties, missing=missing)
        table = tables.read(X, PerRow(y, sample_weight, offset, groups=groups), how)
        options = options.following(table.columns)
        try:
            path = with_room(
                table.rows.X,
                lambda: _path(
                    CrossValidation(table, options, cv, seed, factor, weights=weights), l1, l2
                ),
            )
        except SeparationError as error:
            error.advise("For finite estimates, keep the penalties above 0.")
            raise
    warn_of(next((model for model in path.models if model.aliased), path.models[0]), "")
    return path


def _require_ridge(l1: GridLike | None, bounds: BoundsLike | None, groups: object) -> None:
    if groups is not None:
        raise ValueError("cv='loo' leaves out one row at a time, and not groups. Pass cv=5.")
    if bounds is not None or isinstance(l1, str) or np.any(l1):
        raise ValueError(
            "cv='loo' takes a Newton step, which needs a smooth penalty. Use l2 alone, or for l1 "
            "and bounds pass cv=5."
        )


def _path(fits: CrossValidation, l1: GridLike | None, l2: GridLike) -> Path:
    path = fits.along(grid := _grids.resolve(l1, l2, fits.ends))
    for _ in range(MOST_DECADES):
        losses = path.cv_loss
        if not grid.automatic or losses is None or losses[-1] >= losses[-2]:
            break
        path = fits.along(grid := grid.next_decade())
        if path.cv_loss is not None and path.cv_loss[-1] > (1 - LEAST_GAIN) * losses[-1]:
            break
    return path
