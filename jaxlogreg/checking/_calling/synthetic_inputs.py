"""Work out how to call the caller's functions on made-up inputs."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.checking._calling import forms, roles
from jaxlogreg.checking._calling.binding import Binding, GivenFunctions, bind
from jaxlogreg.checking._calling.forms import Form
from jaxlogreg.checking._evidence import probes
from jaxlogreg.checking._evidence.check import Case, Check, DoubtError
from jaxlogreg.checking._evidence.function import call_on_copies

N, D = 5, 8  # One of the probes' shapes, in which n, d and d + 1 all differ.
FULL_MERIT = 4
LABELS = np.array([1.0, 0, 0, 1, 0])


class Attempt(NamedTuple):
    """A form, tried at one point.

    Attributes:
        merit: 0 if the loss fails, 1 if it runs but broadcasts the labels against the rows, 2 if
            it is sound, 3 if the gradient also has a part of the right shape, and 4 if that
            leaves nothing unexplained.
    """

    form: Form
    binding: Binding
    merit: int


def understand(given: GivenFunctions, argnums: tuple[int, ...] | None) -> Check:
    """Return the check, under the likeliest reading that the functions accept."""
    form, binding, merit = _best(given, argnums)
    if "X" not in form.roles and _takes_probabilities(binding):
        raise DoubtError(
            "the loss seems to take probabilities, and only logits are made up. Pass your own: "
            f"check_gradient(loss, gradient, at=({', '.join(form.names)}))."
        )
    if not binding.fits and (name := _predictions_taken(given, form)):
        raise DoubtError(
            f"the gradient seems to take predictions, {name}, in place of the parameters. Pass a "
            f"function of ({', '.join(form.names)}) that computes {name} and then calls it."
        )
    if merit:
        form = _refined(form, binding)
        binding = _attempt(given, form).binding
    if "X" in form.roles:
        shapes = [(d, probes.synthetic(n, d, form.bias)) for n, d in probes.SHAPES]
    else:
        shapes = [(n, probes.synthetic_logits(n)) for n in probes.ROWS]
    cases = [Case.of(binding.codes, form.layout(d), None, families) for d, families in shapes]
    varied = " and ".join(form.names[i] for i in form.argnums)
    reading = f"{form.describe()}{binding.note}; derivative in {varied}"
    return Check(cases, form.names, form.argnums, form.arguments, reading, binding.may_hide_slopes)


def _best(given: GivenFunctions, argnums: tuple[int, ...] | None) -> Attempt:
    names, extras = _arguments(given)
    attempts = []
    for rivals in _readings(names, extras, argnums):
        tried = [_attempt(given, f) for f in rivals if set(argnums or f.argnums) == set(f.argnums)]
        attempts += tried
        sound = [attempt for attempt in tried if attempt.merit == FULL_MERIT]
        choices = sorted({attempt.form.argnums for attempt in sound})
        if len(choices) > 1:
            calls = [f"argnums={c[0] if len(c) == 1 else c}" for c in choices]
            raise DoubtError(
                f"the names and shapes do not tell which of ({', '.join(names)}) the derivative is "
                f"in. Call check_gradient(loss, gradient, {calls[0]}), or the same with "
                f"{' or '.join(calls[1:])}."
            )
        if sound:
            return sound[0]
    if not attempts:
        raise DoubtError(
            f"inputs cannot be made up for a loss of ({', '.join(names)}). Pass your own: "
            f"check_gradient(loss, gradient, at=({', '.join(names)},), argnums=0)."
        )
    return max(attempts, key=lambda attempt: attempt.merit)


def _readings(
    names: list[str], extras: dict[str, str], argnums: tuple[int, ...] | None
) -> Iterator[list[Form]]:
    """Yield forms in groups that are equally likely, by their names and then their plainness."""
    every_name, extra_roles = (*names, *extras), tuple(extras.values())
    groups = roles.assignments(names)
    if argnums is not None:  # It overrules the names of the parameters.
        groups += roles.assignments(["?" if i in argnums else n for i, n in enumerate(names)])
    if len(names) == len(roles.USUAL) and not any(map(roles.meanings, names)):
        yield [Form(every_name, roles.USUAL + extra_roles)]
    for group in groups:
        ranked = [forms.candidates(every_name, assignment + extra_roles) for assignment in group]
        for rivals in itertools.zip_longest(*ranked):
            yield [form for form in rivals if form is not None]


def _arguments(given: GivenFunctions) -> tuple[list[str], dict[str, str]]:
    """Return the names of the arguments that need a value, and the roles of optional ones.

    A penalty of 0 or 1 by default would hide a mistake, so one that both functions take is set.
    """
    arguments = roles.signature(given.loss) or roles.signature(given.gradient or given.loss)
    names = [a.name for a in arguments if a.is_required]
    if len(names) < 3 <= len(arguments) and not roles.assignments(names):
        names = [a.name for a in arguments[:3]]
    shared = {a.name for a in roles.signature(given.gradient or given.loss)} - set(names)
    extras = {}
    for name, default, _ in arguments:
        is_number = type(default) in (int, float) or default is None
        if name in shared and is_number and roles.is_called(name, "penalty"):
            extras[name] = "penalty"
        elif name in shared and default is None and roles.is_called(name, "weights"):
            extras[name] = "weights"
    return names or list(roles.USUAL), extras


def _point(form: Form) -> tuple[Any, np.ndarray]:
    if "X" not in form.roles:
        return np.array([0.3, -1.2, 0.8, 1.5, -0.4]), np.eye(N)
    probe = probes.synthetic(N, D, form.bias)[0][0]
    return form.layout(D).unflatten(probe.theta), probe.rest[0]


def _attempt(given: GivenFunctions, form: Form) -> Attempt:
    parameters, X = _point(form)
    layout = form.layout(D if "X" in form.roles else N)
    binding = bind(given, form.names, form.arguments, layout, (parameters, X, LABELS))
    if binding.loss_size not in (1, N):
        return Attempt(form, binding, 0)
    labels = LABELS, np.roll(LABELS, 1), np.ones(N)
    here, moved, changed = (_loss(binding, parameters, X, y) for y in labels)
    if not np.isfinite(here):
        return Attempt(form, binding, 0)
    is_broadcast = abs(moved - here) < 1e-9 * abs(changed - here)
    return Attempt(form, binding, 1 if is_broadcast else 2 + binding.fits + binding.is_complete)


def _refined(form: Form, binding: Binding) -> Form:
    """Return the form with what only the loss's values show: the labels, and the bias's place."""
    parameters, X = _point(form)

    def moves(y: np.ndarray) -> bool:
        # Changing X, and not the parameters, leaves a penalty as it is.
        other = (parameters, 2 * X) if "X" in form.roles else (-2 * parameters, X)
        return _loss(binding, parameters, X, y) != _loss(binding, *other, y)

    if form.bias is not None and "bias" not in form.roles:
        first = np.eye(D + 1)[0]
        if _loss(binding, first, 0 * X, np.ones(N)) == _loss(binding, -first, 0 * X, np.ones(N)):
            form = form._replace(bias=-1)
    # Some losses of labels -1 and 1 skip the rows of any other label.
    return form._replace(signed=moves(np.ones(N)) and not moves(np.zeros(N)))


def _predictions_taken(given: GivenFunctions, form: Form) -> str | None:
    """Return the name under which a backward pass takes what the forward pass computed."""
    names = [argument.name for argument in roles.signature(given.gradient or given.loss)]
    if "X" not in form.roles or any(roles.is_called(name, "theta") for name in names):
        return None
    own = (name for name in names if name not in form.names)
    return next((name for name in own if name.lower().replace("_", "") in roles.PREDICTIONS), None)


def _takes_probabilities(binding: Binding) -> bool:
    """Return whether a loss of predictions is defined at 0.5, and undefined or flat far from it."""
    inside, *outside = (_loss(binding, np.full(N, z), np.eye(N), LABELS) for z in (0.5, 2, 3))
    return bool(np.isfinite(inside) and (outside[0] == outside[1] or np.isnan(outside).all()))


def _loss(binding: Binding, *point: Any) -> float:
    with contextlib.suppress(Exception):
        return float(call_on_copies(binding.codes[0], *point))
    return np.nan
