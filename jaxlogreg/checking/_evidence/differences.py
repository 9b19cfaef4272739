"""Finite differences that know their own error, and the rounding noise that limits them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

EPS = np.finfo(np.float64).eps
Line = Callable[[np.ndarray], np.ndarray]
"""A function along a line: from distances, shape (k,), to values, shape (k, outputs)."""


class Ladder(NamedTuple):
    """A function's values at steps that double, on both sides of a point.

    Attributes:
        steps: Ascending, shape (levels,).
        centre: Shape (outputs, 1).
        ahead: Shape (levels, outputs, directions), like `behind`.
    """

    steps: np.ndarray
    centre: np.ndarray
    ahead: np.ndarray
    behind: np.ndarray

    def slopes(self, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the best Richardson estimate of each slope, and a bound on its error.

        At a kink the bound covers both one-sided slopes, so any subgradient lies within it.

        Args:
            noise: The rounding error of each output.
        """
        h = self.steps[:, None, None]
        blur = 2 * (noise[:, None] + EPS * (np.abs(self.ahead) + np.abs(self.behind))) / h
        central = (self.ahead - self.behind) / (2 * h)  # The slope, plus even powers of h.
        split = (self.ahead + self.behind - 2 * self.centre) / (2 * h)  # The kink, plus odd ones.
        best, bound = central, np.full_like(central, np.inf)
        for order in range(1, 6):
            change = (central - _shifted(central, -1)) / (4**order - 1)
            split_change = (split - _shifted(split, -1)) / (2 ** (2 * order - 1) - 1)
            central, split = central + change, split + split_change
            truncation = 2 * np.maximum(np.abs(change), np.abs(central - _shifted(central, 1)))
            error = truncation + np.abs(split) + np.abs(split_change) + blur
            best, bound = np.where(error < bound, central, best), np.fmin(error, bound)

        # Once the error has turned upwards, longer steps stride over the features of the function,
        # and their agreement with each other means nothing.
        turned = np.logical_or.accumulate(bound > 8 * np.minimum.accumulate(bound))
        level = np.argmin(np.where(turned, np.inf, bound), axis=0)[None]
        best, bound = (np.take_along_axis(a, level, 0)[0] for a in (best, bound))
        variation = np.fmax.reduce(np.abs(np.r_[self.ahead, self.behind] - self.centre))
        drowned = (variation > 0) & (variation < 100 * noise[:, None])
        return best, np.where(drowned | ~np.isfinite(best), np.inf, bound)


def scatter(values: np.ndarray) -> np.ndarray:
    """Return what is left of evenly spaced values once their smooth part is taken out.

    A jump of size q leaves q, and rounding to multiples of q leaves about as much.
    """
    return np.abs(np.diff(values, 4, axis=0)) / 3


def local_noise(line: Line) -> np.ndarray:
    """Return each output's rounding noise, sampled just beside the point to avoid a kink on it."""
    noise = np.array(np.nan)
    for width in (1e-4, 1e-8, 1e-12):
        if not np.isfinite(noise).all():
            noise = scatter(line(width * np.linspace(0.1, 1, 17))).max(axis=0)
    return np.where(np.isfinite(noise), noise, np.inf)


def largest_jump(line: Line, output: int, width: float) -> float:
    """Return the size of the steps in a function, found by zooming in on its roughest part.

    Curves and kinks fade under magnification, and steps do not. This finds the wide, flat steps
    that rounding makes of log(1 - p) at logit 35, between which `local_noise` sees nothing.
    """
    low, high, sizes = -width, width, [np.inf, np.inf]
    while len(sizes) < 20:
        grid = np.linspace(low, high, 33)
        rough = np.nan_to_num(scatter(line(grid)[:, output]), posinf=0)
        worst = int(np.argmax(rough))
        sizes.append(rough[worst])
        if sizes[-1] == 0 or sizes[-1] > sizes[-3] / 4:
            break
        low, high = grid[worst], grid[worst + 4]
    return max(sizes[2:][-2:])


def _shifted(table: np.ndarray, by: int) -> np.ndarray:
    shifted = np.roll(table, by, axis=0)
    shifted[0 if by > 0 else -1] = np.nan
    return shifted
