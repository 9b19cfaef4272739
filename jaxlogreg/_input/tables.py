"""The caller's table, frame or not, as arrays of matching shapes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg._arrays import Array, has_tracer
from jaxlogreg._engine.objective.rows import Rows
from jaxlogreg._engine.sources import placement
from jaxlogreg._errors import DataError, Fault
from jaxlogreg._input import gaps, inputs, per_row
from jaxlogreg._input.columns import Columns
from jaxlogreg._input.features import Features, stand_ins
from jaxlogreg._input.formulas import algebra, outcomes
from jaxlogreg._input.formulas.algebra import Draft
from jaxlogreg._input.formulas.formula import Formula
from jaxlogreg._input.formulas.syntax import Node, parse
from jaxlogreg._input.frames import Frame, collecting, is_frame, is_label, require_distinct
from jaxlogreg._input.indexes import require_aligned
from jaxlogreg._input.penalties import Penalties
from jaxlogreg._input.per_row import Vectors
from jaxlogreg._input.terms import Level, Term, contrasted

NO_PENALTY = Penalties()
NO_STREAM = (
    "A formula learns its knots and levels from the whole table, so it does not work with a "
    "Stream. Pass one data frame, or make the columns in each batch and name the outcome."
)


class Arrays(NamedTuple):
    """The caller's data.

    Attributes:
        n_dropped: None unless rows with missing values were to be dropped. They are kept, with a
            weight of 0, so that every row keeps its number.
        narrow: For each coded column, whether the caller's was float32 or narrower.
        weightless: The levels that occur only in rows of weight 0.
        unseen: By column, how many rows had an unknown level and were given the reference.
        trials: For cbind(successes, failures), their sum. It is a factor of the weight.
    """

    rows: Rows
    columns: Columns
    n_dropped: int | None = None
    cluster: Array = None
    narrow: Array = np.False_
    weightless: frozenset[Level] = frozenset()
    groups: Array = None
    unseen: Mapping[str, int] = {}
    trials: Array = None


class NewRows(NamedTuple):
    """Rows to predict, coded as a model's own were.

    Attributes:
        kept: Which of the caller's rows these are. The others had a missing value.
        unseen: As in `Arrays`.
    """

    X: Array
    offset: Any
    kept: np.ndarray
    unseen: Mapping[str, int]

    def in_place(self, values: Array) -> Array:
        """Return one entry for each of the caller's rows, with NaN for those left out."""
        if self.kept.all():
            return values
        result = np.full((len(self.kept), *values.shape[1:]), np.nan)
        result[self.kept] = values
        return result


class _Request(NamedTuple):
    """How a frame is to be read. The names are those of `arrays`."""

    drops: bool
    fit_intercept: bool
    penalties: Penalties
    terms: tuple[Term, ...] | None
    formula: Formula | None
    unseen: str
    may_be_sparse: bool
    is_batch: bool


def arrays(
    X: Any,
    y: Any,
    sample_weight: Any,
    offset: Any,
    *,
    cluster: Any = None,
    groups: Any = None,
    folds: Any = None,
    missing: str = "error",
    fit_intercept: bool = True,
    penalties: Penalties = NO_PENALTY,
    terms: tuple[Term, ...] | None = None,
    formula: Formula | None = None,
    unseen: str = "error",
    may_be_sparse: bool = False,
    is_batch: bool = False,
    may_stay: bool = False,
) -> Arrays:
    """Return the data with their shapes checked. With a frame, a vector may be a column's name.

    With a frame, y may also be a formula.

    Args:
        folds: The `cv` of a path. Only its index is checked.
        terms: How to code a frame, if a model has settled that. Likewise `formula`.
        unseen: "reference" gives that level to the rows whose own is not among the `terms`.
        may_be_sparse: Whether a frame with many levels and rows may be coded as CSR.
        is_batch: Keep the levels that have no weight here, since another batch may give them some.
        may_stay: Leave the vectors on their device, if X is on one too.
    """
    _require_known(missing, unseen)
    if y is None:
        raise ValueError("y is missing. Pass one outcome for each row of X.")
    given = {"y": y, "sample_weight": sample_weight, "offset": offset}
    given |= {"cluster": cluster, "groups": groups}
    require_aligned(X=X, **given, cv=folds)
    frame, drops = Frame(X) if is_frame(X) else None, missing == "drop"
    if _is_formula(y, frame):
        _require_formula_fits(y, frame, is_batch, terms, formula)
    if frame is None:
        return _of_matrix(inputs.matrix(X), given, drops, may_stay)
    request = _Request(
        drops, fit_intercept, penalties, terms, formula, unseen, may_be_sparse, is_batch
    )
    return _of_frame(frame, given, request)


def new_rows(
    X: Any, offset: Any, columns: Columns, unseen: str = "error", missing: str = "error"
) -> NewRows:
    """Return rows coded as a model's were. A frame's columns are matched by name."""
    _require_known(missing, unseen)
    require_aligned(X=X, offset=offset)
    frame, n_unseen = Frame(X) if is_frame(X) else None, {}
    if frame is None:
        X = inputs.matrix(X)
    else:
        if offset is None and columns.offset is not None and frame.has(columns.offset):
            offset = columns.offset
        offset = frame.pop(offset).to_numpy() if is_label(offset) else offset
        terms = tuple(map(Term, frame.names)) if columns.terms is None else columns.terms
    kept = np.ones(X.shape[0] if frame is None else len(frame), bool)
    if missing == "drop" and not has_tracer(X, offset):  # A traced NaN gives NaN by itself.
        kept = ~(gaps.in_matrix(X) if frame is None else gaps.in_frame(frame, terms))
        if offset is not None:
            offset = inputs.per_row("offset", offset, len(kept))
            kept &= ~gaps.blank_rows(offset)
    if frame is not None:
        n_unseen = frame.recode_unseen(terms, kept) if unseen == "reference" else {}
        features = Features(frame, terms, columns.formula, kept, kept)
        X, offset = inputs.matrix(features.matrix(may_be_sparse=True)), features.offset(offset)
    require_width(X, columns)
    if not kept.all():
        X = placement.on_automatic_axes(X)[np.flatnonzero(kept)]
        offset = None if offset is None else offset[kept]
    return NewRows(X, offset, kept, n_unseen)


def require_width(X: Array, columns: Columns) -> None:
    if X.shape[1] != columns.width:
        raise ValueError(
            f"X has {X.shape[1]} columns, but the model was fitted on {columns.width}. "
            "Pass the same columns, in the same order."
        )


def _of_matrix(X: Array, given: dict[str, Any], drops: bool, may_stay: bool) -> Arrays:
    n_rows, width = X.shape
    may_stay = may_stay and not drops and placement.stays_on_device(X)
    vectors = per_row.read(given, n_rows, may_stay=may_stay)
    kept = np.ones(n_rows, bool)
    if drops:
        kept = ~(gaps.in_matrix(X) | gaps.in_vectors(vectors, n_rows))
    if n_rows and not kept.any():
        raise DataError(gaps.NOTHING_LEFT)
    vectors = per_row.completed(vectors, kept, may_stay=may_stay)
    narrow = np.full(width, inputs.is_narrow(X.dtype))
    if not kept.all():
        X = placement.on_automatic_axes(X)[stand_ins(kept)]
    columns = Columns(width, None, has_offset=given["offset"] is not None)
    return _assembled(X, vectors, columns, kept, drops)._replace(narrow=narrow)


def _of_frame(frame: Frame, given: dict[str, Any], request: _Request) -> Arrays:
    names = {role: frame.name_of(value) for role, value in given.items() if is_label(value)}
    left = draft = None  # `left` is an outcome that has to be computed.
    if _is_formula(given["y"], frame):
        if request.formula is None:
            draft = _draft(given["y"], frame, aside=list(names.values()))
        left = parse(given["y"]).args[0]
        if left.kind == "name":
            names["y"], given, left = left.value, given | {"y": left.value}, None
        else:
            names["y"], given = left.source, given | {"y": None}
    y_name = str(given["y"] if is_label(given["y"]) else getattr(given["y"], "name", None) or "y")
    vectors = per_row.read(given, len(frame), frame)
    if draft is not None:
        frame.names = draft.variables
    kept, vectors, terms, trials = _checked(frame, vectors, y_name, left, draft, request)

    weight, has_offset = vectors["sample_weight"], given["offset"] is not None
    counted = kept if has_tracer(weight) else weight != 0
    weightless: frozenset[Level] = frozenset()
    if request.terms is None:
        weightless = frame.absent_levels(terms, counted)
        terms = terms if request.is_batch else tuple(term.without(weightless) for term in terms)
    if request.terms is None and draft is None:
        terms = contrasted(terms, request.fit_intercept, request.penalties.shrinks)
        require_distinct([name for term in terms for name in term.names])
    n_unseen = frame.recode_unseen(terms, counted) if request.unseen == "reference" else {}

    features = Features(frame, terms, request.formula, kept, counted)
    if draft is not None:
        features.learn(draft, request.fit_intercept, has_offset, request.penalties)
    X = features.matrix(request.may_be_sparse)
    if (offset := features.offset(vectors["offset"] if has_offset else None)) is not None:
        vectors["offset"], has_offset = offset, True
    remembered = (names.get(role) for role in ("y", "sample_weight", "offset"))
    columns = Columns(X.shape[1], features.terms, has_offset, features.formula, *remembered)
    found = _assembled(X, vectors, columns, kept, request.drops)
    return found._replace(
        narrow=features.narrow(), weightless=weightless, unseen=n_unseen, trials=trials
    )


def _checked(
    frame: Frame,
    vectors: Vectors,
    y_name: str,
    left: Node | None,
    draft: Draft | None,
    request: _Request,
) -> tuple[np.ndarray, Vectors, tuple[Term, ...], np.ndarray | None]:
    """Return the rows kept, the completed vectors, the terms and any trials, or every fault."""
    kept = np.ones(len(frame), bool)
    if request.drops:
        kept = ~(gaps.in_frame(frame, request.terms) | gaps.in_vectors(vectors, len(frame)))
        kept &= ~frame.is_missing([] if left is None else left.variables())
    faults: list[Fault] = []
    if len(frame) and not kept.any():
        faults.append(gaps.NOTHING_LEFT)
        kept = ~kept  # So that each column's missing values are counted below.

    trials = None
    if left is not None:
        vectors = vectors | {"y": np.zeros(len(frame))}
        with collecting(faults):
            vectors["y"], trials = outcomes.computed(left, frame, kept, draft is not None)
    faults += gaps.faults_of_vectors(vectors, kept)
    with collecting(faults):
        per_row.require_labels_spelt_alike(y_name, vectors["y"], kept)

    terms = request.terms or ()
    with collecting(faults):
        if request.terms is None:
            categorical = () if draft is None else draft.categorical
            terms = frame.terms(kept, None, categorical, request.penalties.may_reach)
    if faults:
        raise gaps.after_dropping(faults) if request.drops else DataError(*faults)
    return kept, per_row.completed(vectors, kept, trials), terms, trials


def _assembled(
    X: Array, vectors: Vectors, columns: Columns, kept: np.ndarray, drops: bool
) -> Arrays:
    rows = Rows(X, vectors["y"], vectors["sample_weight"], vectors["offset"])
    n_dropped = int((~kept).sum()) if drops else None
    return Arrays(rows, columns, n_dropped, vectors["cluster"], groups=vectors["groups"])


def _is_formula(y: Any, frame: Frame | None) -> bool:
    return isinstance(y, str) and "~" in y and (frame is None or y not in frame.all_names)


def _draft(text: str, frame: Frame, aside: list[str]) -> Draft:
    if not len(frame):
        raise ValueError("X has no rows. A fit needs rows of at least two classes.")
    return algebra.draft(text, frame.all_names, [name for name in frame.names if name not in aside])


def _require_known(missing: str, unseen: str) -> None:
    if missing not in ("error", "drop"):
        raise ValueError(f"missing is {missing!r}. Pass 'error' or 'drop'.")
    if unseen not in ("error", "reference"):
        raise ValueError(f"unseen is {unseen!r}. Pass 'error' or 'reference'.")


def _require_formula_fits(
    text: str, frame: Frame | None, is_batch: bool, terms: Any, formula: Formula | None
) -> None:
    if is_batch:
        raise ValueError(NO_STREAM)
    if frame is None:
        raise ValueError("A formula names columns, but X has no names. Pass a data frame.")
    if terms is not None and (formula is None or formula.text != text):
        raise ValueError("The model was not fitted with this formula. Leave out y.")
