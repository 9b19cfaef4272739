"""Which layouts the code may be meant for, and whether it is meant for three classes too."""

import math
import re
from typing import NamedTuple

from jaxlogreg.checking._calling import forms
from jaxlogreg.checking._calling.attempts import Attempt, Soundness
from jaxlogreg.checking._calling.forms import COLUMN, ROW, VECTOR

# What NumPy, JAX and torch say when `axis=1`, `shape[1]` or `d, K = W.shape` meets a vector.
MISSING_AXIS = re.compile("out of (bounds|range)|values to unpack")


class Layouts(NamedTuple):
    """The layouts of one model.

    Attributes:
        likely: Those in which the code may be right, the likeliest first.
        rivals: Those in which a wrong gradient casts doubt on a right one.
    """

    likely: list[Attempt]
    rivals: list[Attempt]

    @classmethod
    def of(cls, best: Attempt) -> "Layouts":
        codings = [best.refined()]
        if best.soundness >= Soundness.PARTLY and best.form.classes > 1:
            codings += [] if best.form.is_one_hot else [codings[0]._replace(container="arrays")]
        layouts = [Attempt(best.given, f) for coding in codings for f in forms.layouts(coding)]
        first = max(layouts, key=lambda attempt: (attempt.merit, attempt.closeness))
        rivals = [a for a in layouts if _is_rival(a, first, layouts)]
        others = [a for a in layouts if a.form.is_flat or a in rivals]
        return cls([first, *(a for a in others if a.merit == first.merit and a != first)], rivals)

    def rivals_of(self, right: Attempt) -> list[Attempt]:
        # In a row of labels len(y) is 1, so a sum passes for a mean there.
        flat = [a for a in self.likely if a.form.is_flat and a.closeness == 2]
        return self.rivals + (flat if right.form.y_shape == ROW else [])


def with_three_classes(binary: Attempt) -> Attempt | None:
    """Return the best reading of the same arguments with three classes, if the loss takes any."""
    form, attempts = binary.form, []
    for wider in forms.candidates(form.names, form.roles):
        is_alike = (wider.bias is None, wider.transposed) == (form.bias is None, form.transposed)
        if wider.classes > 1 and is_alike:
            signed = form.signed and wider.is_one_hot and wider.link != "reference"
            attempts.append(Attempt(binary.given, wider._replace(signed=signed)))
    sound = [attempt for attempt in attempts if attempt.soundness >= Soundness.PARTLY]
    return max(sound, key=lambda attempt: attempt.merit, default=None)


def shows_classes(binary: Attempt, three: Attempt) -> bool:
    """Return whether the code has an axis of classes, and does not just broadcast over it."""
    form, fits = three.form, three.binding.fits
    if binary.form.is_flat and not fits and not names_classes(three):
        return False  # Only the loss has one, as when it is a softmax of 0 and the logit.
    if not form.is_one_hot or form.raveled or form.link == "reference" or "classes" in form.roles:
        return True
    if three.couples_classes() or (fits and not binary.binding.fits):
        return True
    if binary.form.is_flat:
        return False
    flat = Attempt(binary.given, binary.form._replace(theta_shape=VECTOR, y_shape=VECTOR))
    if flat.soundness == Soundness.SOUND and not math.isclose(flat.value, binary.value):
        return fits
    if flat.soundness == Soundness.SOUND and flat.closeness == 2:
        return not flat.is_like(binary)
    # With labels in rows, the axis that a vector lacks is that of the examples.
    if binary.form.y_shape != COLUMN or not MISSING_AXIS.search(str(flat.binding.error)):
        return False
    # A gradient may name the axis only to squeeze it out.
    return flat.soundness == Soundness.FAILS or (fits and binary.closeness == 2)


def names_classes(three: Attempt) -> bool:
    """Return whether the coefficients or the labels are named as matrices are: W or Y."""
    pairs = zip(three.form.names, three.form.roles, strict=True)
    return any(role in ("theta", "y") and name.startswith(("W", "Y")) for name, role in pairs)


def takes_two_classes(binary: Attempt, three: Attempt) -> bool:
    """Return whether the reading with one logit can be meant, beside that with three classes."""
    needs_two_columns = three.form.link == "reference" and three.form.is_one_hot
    needs_two_logits = three.form.link != "reference" and "classes" in three.form.roles
    needs_more = needs_two_columns or needs_two_logits or three.needs_every_class()
    return binary.binding.fits and not needs_more


def _is_rival(attempt: Attempt, first: Attempt, layouts: list[Attempt]) -> bool:
    form = attempt.form
    best = max(other.soundness for other in layouts if other.form.theta_shape == form.theta_shape)
    # A loss that broadcasts any labels against such parameters may be at fault itself.
    is_at_fault = best == Soundness.BROADCASTS and "y" in form.roles
    is_meant = attempt.soundness == best and (best == first.soundness or is_at_fault)
    # Integer classes stand for a matrix, and no code takes them by accident.
    has_two_axes = form.classes > 1 or VECTOR not in (form.theta_shape, form.y_shape)
    return is_meant and has_two_axes and not form.raveled and attempt.closeness == 2
