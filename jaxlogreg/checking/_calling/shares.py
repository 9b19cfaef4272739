"""Targets that are shares of 1, and moves that keep them so.

The usual rule for a cross-entropy, P - Y, is its derivative only while each row of Y adds up to 1.
A sigmoid's targets may add up to 1 by chance, so the loss has to show that they are shares.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogreg._common.arrays import Array
from jaxlogreg.core import SHARES_TOLERANCE

Loss = Callable[[np.ndarray], float]
UNSEEN = 1e-9  # A difference this much smaller than the loss is rounding.


class Shares(NamedTuple):
    """The caller's shares, made to add up to 1 in float64, and the axis along which they do."""

    given: np.ndarray
    axis: int

    @classmethod
    def along(cls, targets: np.ndarray, axis: int | None) -> "Shares":
        """Return the targets as shares along this axis, or else the last that adds up to 1."""
        axis = unit_sum_axes(targets)[0] if axis is None else axis
        return cls(targets / targets.sum(axis, keepdims=True), axis)

    @property
    def start(self) -> np.ndarray:
        return np.sqrt(self.given)

    def at(self, free: Array) -> Array:
        """Return shares, smoothly, for any array. They are the caller's at `start` and at 0."""
        return (free**2 + self.given) / ((free**2).sum(self.axis, keepdims=True) + 1)


def unit_sum_axes(value: Any) -> list[int]:
    """Return the axes along which a value adds up to 1, the last first."""
    if not _is_float_array(value) or not np.all(value >= 0):
        return []
    axes = [axis for axis in reversed(range(value.ndim)) if value.shape[axis] > 1]
    return [axis for axis in axes if np.all(np.abs(value.sum(axis) - 1) < SHARES_TOLERANCE)]


def class_axes(
    loss: Callable[[tuple[Any, ...]], float], arguments: tuple[Any, ...], place: int
) -> list[int | None]:
    """Return the axes along which the targets at `place` may be shares, the likeliest first.

    None stands for targets that are not shares.
    """
    targets, (leaves, structure) = arguments[place], jax.tree.flatten(arguments)
    axes = unit_sum_axes(targets)
    others = [i for i, leaf in enumerate(leaves) if _is_float_array(leaf) and leaf is not targets]

    def in_leaf(i: int) -> Loss:
        return lambda leaf: loss(
            jax.tree.unflatten(structure, [*leaves[:i], leaf, *leaves[i + 1 :]])
        )

    if len(others) == 1 and leaves[others[0]].ndim == targets.ndim:  # They can only be the logits.
        shape = leaves[others[0]].shape
        shown = [axis for axis in axes if _couples(in_leaf(others[0]), shape, axis)]
        if not shown and shape == targets.shape:
            return [None]
    else:
        shown = []
        for axis, i in itertools.product(axes, others):
            shape = leaves[i].shape
            alike = [k for k, length in enumerate(shape) if length == targets.shape[axis]]
            alike = [axis] if shape == targets.shape else alike
            shown += [axis for k in alike if _ignores_a_shift(in_leaf(i), shape, k)]
    likeliest = shown[0] if shown else None
    return [likeliest, *(axis for axis in axes if axis != likeliest)]


def _is_float_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind == "f" and value.ndim > 0


def _couples(loss: Loss, shape: tuple[int, ...], axis: int) -> bool:
    """Return whether the first logit along an axis changes the effect of the others."""
    point, move = np.random.default_rng(0).uniform(0.1, 1, (2, *shape))
    is_first = np.indices(shape)[axis] == 0
    return _varies(loss, point, [move * is_first, move * ~is_first])


def _ignores_a_shift(loss: Loss, shape: tuple[int, ...], axis: int) -> bool:
    """Return whether the loss bends in an array, but not if all along an axis moves alike.

    A third difference overlooks a quadratic penalty, and positive values avoid the kink of L1.
    """
    point, move = np.random.default_rng(0).uniform(0.1, 1, (2, *shape))
    shift = move.mean(axis, keepdims=True)
    return _varies(loss, point, [move] * 3) and not _varies(loss, point, [shift] * 3)


def _varies(loss: Loss, point: np.ndarray, moves: list[np.ndarray]) -> bool:
    """Return whether the mixed finite difference along these moves is more than rounding."""
    terms = []
    for taken in itertools.product((0, 1), repeat=len(moves)):
        corner = point + sum(itertools.compress(moves, taken))
        terms.append((-1) ** sum(taken) * loss(corner))
    return bool(abs(sum(terms)) > UNSEEN * np.abs(terms).max())
