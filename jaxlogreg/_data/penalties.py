"""The caller's penalty, as one number or one for each coded column."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg._common.arrays import Array, has_tracer
from jaxlogreg._common.wording import listed
from jaxlogreg._data import inputs
from jaxlogreg._data.columns import Columns
from jaxlogreg._data.frames.frame import column_name
from jaxlogreg._engine.penalties.penalty import Penalty

PenaltyLike: TypeAlias = ArrayLike | Mapping[Any, ArrayLike]
"""One number, or one for each column, in order or by name."""


class Penalties(NamedTuple):
    """The penalties as they were given, which decide how categories are coded."""

    l1: PenaltyLike | Penalty = 0.0
    l2: PenaltyLike = 0.0

    def shrinks(self, term: str) -> bool:
        """Return whether a term is penalised as a whole, and not column by column."""
        strengths = [_of_term(strength, term) for strength in self]
        is_whole = all(map(_is_one_number, strengths))
        return is_whole and any(map(_is_positive, strengths))

    def may_reach(self, variable: str) -> bool:
        """Return whether a variable's columns may have a penalty, in either way."""
        for strength in self:
            own = _of_term(strength, variable)
            if own is None:
                own = [value for _, value in _named(strength) or ()]
            if _is_positive(own):
                return True
        return False


def _named(strength: object) -> list[tuple[object, ArrayLike]] | None:
    """Return the entries of a mapping or a pandas series, and None for any other penalty."""
    return list(strength.items()) if hasattr(strength, "items") else None


def _of_term(strength: object, term: str) -> object:
    """Return what a mapping gives for a term, or None; and any other penalty as it is."""
    if (named := _named(strength)) is None:
        return strength
    return next((value for label, value in named if column_name(label) == term), None)


def _is_one_number(strength: object) -> bool:
    return not isinstance(strength, Sequence | None) and not getattr(strength, "ndim", 0)


def _is_positive(strength: object) -> bool:
    """A traced penalty is taken to be. One that is no number is left for `penalty` to refuse."""
    if has_tracer(strength):
        return True
    try:
        return bool((np.asarray(strength, float) > 0).any())
    except (TypeError, ValueError):
        return False


def penalty(name: str, given: object, columns: Columns) -> Array:
    """Return a penalty as a scalar or as one number per column."""
    names = columns.names
    strength = inputs.as_numbers(name, inputs.as_array(name, _in_order(name, given, columns)))
    if strength.shape not in ((), (len(names),)):
        raise ValueError(
            f"{name} has shape {strength.shape}, but X has {len(names)} columns. Pass one number, "
            "or one per column; the intercept is never penalised."
        )
    if not has_tracer(strength) and not (good := (strength >= 0) & (strength < np.inf)).all():
        where = f" for column {names[int(np.argmin(good))]!r}" if strength.ndim else ""
        bad = strength.ravel()[np.argmin(good)]
        raise ValueError(f"{name} is {bad}{where}. Pass a finite number, 0 or more.")
    return strength


def _in_order(name: str, strength: object, columns: Columns) -> object:
    """Return a dict or a series in the columns' order. A term's name covers its columns."""
    if (named := _named(strength)) is None:
        return strength
    covers = {column: [column] for column in columns.names}
    covers |= columns.by_term
    given = [(column_name(label), value) for label, value in named]
    unknown = [key for key, _ in given if key not in covers]
    has_text = any(isinstance(label, str) for label, _ in named)
    if unknown and not has_text and not isinstance(strength, Mapping):
        return strength  # A series with a plain index is a list.
    values = [(column, value) for key, value in given for column in covers.get(key, ())]
    counts = Counter(column for column, _ in values)
    if odd := unknown + [column for column in columns.names if counts[column] != 1]:
        raise ValueError(
            f"{name} and X differ in {listed(odd)}. Name each column of X once; a categorical "
            "column, or else each of its indicators."
        )
    by_column = dict(values)
    return [by_column[column] for column in columns.names]
