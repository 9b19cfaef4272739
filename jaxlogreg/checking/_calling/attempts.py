"""Try one reading of the caller's functions, and see from the loss's values whether it is meant."""

import contextlib
import enum
import functools

import numpy as np

from jaxlogreg.checking._calling.binding import GivenFunctions, bind
from jaxlogreg.checking._calling.forms import Form
from jaxlogreg.checking._evidence.function import call_on_copies

N, D = 5, 8  # One of the probes' shapes, in which n, d, d + 1 and K all differ.
# This feature and its neighbours have coefficients of one value, so that a change in it moves all
# of a row's logits alike, wherever the code puts its bias.
LEVER, LEVER_COEF = 3, 0.25
UNSEEN = 1e-4  # A change this much smaller than another is rounding, even in float32.


class Soundness(enum.IntEnum):
    """How much a loss behaves as one of its model should."""

    FAILS = 0  # Or ignores its parameters.
    BROADCASTS = 1  # It ignores which label belongs to which row.
    RUNS = 2
    PARTLY = 3
    SOUND = 4


class Attempt:
    """A form, tried at one point."""

    def __init__(self, given: GivenFunctions, form: Form) -> None:
        self.given, self.form, self.has_data = given, form, "X" in form.roles
        rng, d = np.random.default_rng(0), D if self.has_data else N
        self.coef = rng.uniform(-1.5, 1.5, form.coef_shape(d))
        self.X, self.y = np.eye(N), np.array([1.0, 0, 2, 1, 0]) % max(form.classes, 2)
        if self.has_data:
            self.X = rng.uniform(-2, 2, (N, len(self.coef)))
            self.coef /= 4
            self.coef[LEVER - 1 : LEVER + 2] = LEVER_COEF
        self.layout, self.point = form.layout(d), (form.parameters(self.coef), self.X, self.y)
        self.binding = bind(given, form.names, form.arguments, self.layout, self.point)

    @functools.cached_property
    def value(self) -> float:
        return self._loss(self.coef, self.X, self.y)

    @functools.cached_property
    def soundness(self) -> Soundness:
        if self.binding.loss_size not in (1, N) or not np.isfinite(self.value):
            return Soundness.FAILS
        if self._loss(-2 * self.coef, self.X, self.y) == self.value:
            return Soundness.FAILS
        rolled, same = (self._loss(self.coef, self.X, y) for y in (np.roll(self.y, 1), np.ones(N)))
        if abs(rolled - self.value) < 1e-9 * abs(same - self.value):
            return Soundness.BROADCASTS
        rounding = self._rounding
        # A loss is straight in its labels, so this tells when those were taken for parameters.
        nothing, opposite = (self._loss(k * self.coef, self.X, self.y) for k in (0, -1))
        if not rounding > 0 or abs(self.value + opposite - 2 * nothing) <= rounding:
            return Soundness.RUNS
        if self.has_data and self._ignores_the_order_of_features():
            return Soundness.RUNS
        if self.form.classes == 1:
            # A softmax that is given one logit for each row is level or straight along this line.
            bend = self._shifted(np.ones(N)) + self._shifted(-np.ones(N)) - 2 * self.value
            return Soundness.RUNS if abs(bend) <= rounding else Soundness.SOUND
        if self.form.link == "reference":  # It is the first class or the last.
            swaps = any(self._ignores_renumbering(order) for order in ([0, 2, 1], [1, 0, 2]))
            return Soundness.PARTLY if swaps and not self._ignores_a_shift() else Soundness.FAILS
        # A softmax ignores both. One class against the rest ignores only the second.
        ignored = self._ignores_a_shift() + self._ignores_renumbering([1, 2, 0])
        return Soundness(Soundness.RUNS + ignored)

    @property
    def merit(self) -> tuple[int, ...]:
        """A rank in which the loss settles the model, and the gradient only breaks ties."""
        of_loss = Soundness.RUNS if self.soundness == Soundness.PARTLY else self.soundness
        return of_loss, self.binding.fits + self.binding.is_complete, self.soundness

    @functools.cached_property
    def closeness(self) -> int:
        """2 for a gradient of the parameters' shape, 1 if axes of length 1 differ, or else 0."""
        if not self.binding.fits:
            return 0
        form, slopes = self.form, call_on_copies(self.binding.codes[1], *self.point)
        place = form.roles.index("theta" if self.has_data else "logits")
        if "bias" in form.roles:
            slopes = slopes[form.argnums.index(place)]
        return 1 + (np.shape(slopes) == np.shape(form.arguments(*self.point)[place]))

    @property
    def works(self) -> bool:
        """Whether the loss reads its arguments, and every result is accounted for."""
        return self.binding.is_complete and self.soundness >= Soundness.RUNS

    def is_like(self, other: "Attempt") -> bool:
        """Return whether the loss and the gradient come out the same under both readings."""
        if not (self.binding.fits and other.binding.fits) or self.coef.shape != other.coef.shape:
            return False
        return np.allclose(self._results(), other._results(), rtol=1e-9, atol=0)

    def refined(self) -> Form:
        """Return the form with what else the loss shows: its link, labels and bias."""
        form = self.form
        if form.bias is not None and "bias" not in form.roles:
            first = np.zeros_like(self.coef)
            first.flat[0] = 1
            if self._loss(first, 0 * self.X, self.y) == self._loss(-first, 0 * self.X, self.y):
                form = form._replace(bias=-1)
        if form.link == "softmax" and not self._ignores_a_shift():
            form = form._replace(link="sigmoid")
        if form.classes > 1:
            return form
        # Some losses of labels -1 and 1 skip the rows of any other label.
        ones, zeros = (self._change_with_logits(np.full(N, y), self.coef) for y in (1.0, 0.0))
        return form._replace(signed=ones != 0 and zeros == 0)

    def needs_every_class(self) -> bool:
        """Return whether the code raises on labels that lack one, as when it counts K from them."""
        if self.form.classes == 1 or not self.binding.fits:
            return False
        parameters, X, y = self.point
        try:
            slopes = call_on_copies(self.binding.codes[1], parameters, X, y % 2)
            self.layout.flatten(slopes, 1)
        except Exception:
            return True
        return bool(np.isnan(self._loss(self.coef, X, y % 2)))

    def couples_classes(self) -> bool:
        """Return whether one class's logits change the effect of another's, as in a softmax."""
        corners = [self.coef * [first, second, 1] for first in (1, 2) for second in (1, 2)]
        neither, second, first, both = (self._change_with_logits(self.y, c) for c in corners)
        return bool(abs(both - first - second + neither) > self._rounding)

    def takes_probabilities(self) -> bool:
        """Return whether the loss is defined at 0.5, and undefined or flat far from it."""
        level = [np.full_like(self.coef, z) for z in (0.3, 0.5, 2, 3)]
        low, middle, *outside = (self._loss(coef, self.X, self.y) for coef in level)
        moves = np.isfinite(middle) and not np.isclose(low, middle)
        return bool(moves and (outside[0] == outside[1] or np.isnan(outside).all()))

    def takes_one_example(self) -> bool:
        """Return whether the loss takes a vector of logits as the classes of one softmax."""
        # A loss on pairs of rows has no such change.
        change = abs(self._change_with_logits(np.ones(N), self.coef))
        is_level = abs(self._shifted(np.ones(N)) - self.value) < UNSEEN * change
        is_unlike_rows = self.soundness == Soundness.RUNS or is_level
        return self.form.classes == 1 and change > 0 and is_unlike_rows

    def _results(self) -> np.ndarray:
        slopes = self.layout.flatten(call_on_copies(self.binding.codes[1], *self.point), 1)
        order = self.form.flat(np.arange(self.coef.size).reshape(self.coef.shape))
        return np.append(self.value, np.asarray(slopes)[np.argsort(order)])

    @functools.cached_property
    def _rounding(self) -> float:
        return UNSEEN * abs(self._change_with_logits(self.y, self.coef))

    def _is_unchanged(self, loss: float) -> bool:
        return bool(abs(loss - self.value) <= self._rounding)

    def _ignores_the_order_of_features(self) -> bool:
        """It does when a column of coefficients is broadcast against a row of X."""
        X = self.X.copy()
        X[:, 1:-1] = self.X[:, -2:0:-1]  # A bias is at one end or the other.
        return self._is_unchanged(self._loss(self.coef, X, self.y))

    def _ignores_a_shift(self) -> bool:
        return self._is_unchanged(self._shifted(np.linspace(-1, 2, N)))

    def _ignores_renumbering(self, order: list[int]) -> bool:
        """Return whether the loss notices new numbers for the labels, unless the logits follow."""
        labels = np.array(order, float)[self.y.astype(int)]
        following = np.roll(self.coef, 1, axis=1)
        alone, both = (self._loss(coef, self.X, labels) for coef in (self.coef, following))
        return self._is_unchanged(both) and not self._is_unchanged(alone)

    def _change_with_logits(self, y: np.ndarray, coef: np.ndarray) -> float:
        # Changing X, and not the parameters, leaves a penalty as it is.
        other, X = (coef, 2 * self.X) if self.has_data else (-2 * coef, self.X)
        return self._loss(other, X, y) - self._loss(coef, self.X, y)

    def _shifted(self, shift: np.ndarray) -> float:
        """Return the loss with a number added to each row's logits."""
        if not self.has_data:
            return self._loss((self.coef.T + shift).T, self.X, self.y)
        X = self.X.copy()
        X[:, LEVER] += shift / LEVER_COEF
        return self._loss(self.coef, X, self.y)

    def _loss(self, coef: np.ndarray, X: np.ndarray, y: np.ndarray) -> float:
        with contextlib.suppress(Exception):
            return float(call_on_copies(self.binding.codes[0], self.form.parameters(coef), X, y))
        return np.nan
