"""The caller's penalty, as one number or one for each coded column."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg._arrays import Array, has_tracer
from jaxlogreg._input import inputs
from jaxlogreg._input.columns import Columns
from jaxlogreg._input.frames import column_name
from jaxlogreg._status import listed


class Penalties(NamedTuple):
    """The penalties as they were given, which decide how categories are coded."""

    l1: Any = 0.0
    l2: Any = 0.0

    def shrinks(self, term: str) -> bool:
        """Return whether a term is penalised as a whole, and not column by column."""
        strengths = [_of_term(strength, term) for strength in self]
        is_whole = all(strength is not None and np.ndim(strength) == 0 for strength in strengths)
        return is_whole and any(map(_is_positive, strengths))

    def may_reach(self, variable: str) -> bool:
        """Return whether a variable's columns may have a penalty, in either way."""
        for strength in self:
            own = _of_term(strength, variable)
            if own is None and hasattr(strength, "keys"):
                own = [value for _, value in strength.items()]
            if _is_positive(own):
                return True
        return False


def _of_term(strength: Any, term: str) -> Any:
    """Return what a mapping gives for a term, or None; and any other penalty as it is."""
    if not hasattr(strength, "keys"):
        return strength
    return next((value for label, value in strength.items() if column_name(label) == term), None)


def _is_positive(strength: Any) -> bool:
    """A traced penalty is taken to be. One that is no number is left for `penalty` to refuse."""
    if has_tracer(strength):
        return True
    try:
        return bool((np.asarray(strength, float) > 0).any())
    except (TypeError, ValueError):
        return False


def penalty(name: str, strength: Any, columns: Columns) -> Array:
    """Return a penalty as a scalar or as one number per column."""
    names = columns.names
    if hasattr(strength, "keys"):
        strength = _by_name(name, strength, columns)
    strength = inputs.as_numbers(name, inputs.as_array(name, strength))
    if strength.shape not in ((), (len(names),)):
        raise ValueError(
            f"{name} has shape {strength.shape}, but X has {len(names)} columns. Pass one number, "
            "or one per column; the intercept is never penalised."
        )
    if not has_tracer(strength) and not (good := (strength >= 0) & (strength < np.inf)).all():
        where = f" for column {names[int(np.argmin(good))]!r}" if strength.ndim else ""
        raise ValueError(
            f"{name} is {strength.flat[np.argmin(good)]}{where}. Pass a finite number, 0 or more."
        )
    return strength


def _by_name(name: str, strength: Any, columns: Columns) -> Any:
    """Return a dict or a series in the columns' order. A term's name covers its columns."""
    covers = {column: [column] for column in columns.names}
    covers |= columns.by_term
    given = [(column_name(label), value) for label, value in strength.items()]
    unknown = [key for key, _ in given if key not in covers]
    has_text = any(isinstance(label, str) for label, _ in strength.items())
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
