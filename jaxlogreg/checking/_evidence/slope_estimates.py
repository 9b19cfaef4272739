"""What the caller's derivative, finite differences and autodiff each say at one probe."""

import functools

import numpy as np

from jaxlogreg.checking._evidence.differences import (
    Ladder,
    Line,
    largest_jump,
    local_noise,
    scatter,
)
from jaxlogreg.checking._evidence.function import Function
from jaxlogreg.checking._evidence.probes import Probe

SAFETY = 3  # An error bound from differences is itself an estimate.
TOLERANCE = 1e-10  # Of the terms' sizes: room for a sum of 1e4 terms to lose two digits more.
# Far out, special functions switch to series that are good to about 1e-9, log_ndtr among them.
# A real mistake in the tails keeps growing, and is caught a little further out.
TAIL_TOLERANCE = 1e-8
ZERO_TOLERANCE = 1e-12  # Rounding leaves an exact 0 only for less than this. A cut-off does more.
AUTODIFF_TOLERANCE = 1e-6  # Their derivative rules are a digit or two worse again.


class SlopeEstimates:
    """Three accounts of the slopes at a probe. Each array has shape (outputs, directions).

    Attributes:
        claimed: What the caller's derivative says.
        slope: What finite differences say, to within `error`.
        typical: The size of the slopes at ordinary probes nearby. Terms can cancel, so it is
            this, and not the slope here, that their rounding follows.
    """

    def __init__(
        self,
        function: Function,
        probe: Probe,
        claim: np.ndarray,
        directions: np.ndarray,
        steps: np.ndarray,
    ) -> None:
        self.function, self.probe, self.claim, self.directions = function, probe, claim, directions
        self.claimed = self._along(claim)
        self.typical = np.zeros_like(self.claimed)
        # Steps are powers of two, so that adding one to a parameter rounds as little as can be.
        self._unit = 2.0 ** np.round(-np.log2(np.max(np.abs(directions) / probe.unit, axis=1)))
        self._aside = probe.unit * np.random.default_rng(0).uniform(0.5, 1, len(probe.unit))
        self._noise = local_noise(self._line(self._aside))
        self.measure(steps)

    def measure(self, steps: np.ndarray) -> None:
        """Take differences at these multiples of each direction's unit."""
        both_sides = np.r_[steps, -steps]
        pairs = zip(self._unit, self.directions, strict=True)
        values = np.stack([self._line(unit * d)(both_sides) for unit, d in pairs], axis=2)
        centre = self.function.values(self.probe.theta[None], self.probe).T
        self._ladder = Ladder(steps, centre, values[: len(steps)], values[len(steps) :])
        self._estimate()

    @property
    def size(self) -> np.ndarray:
        return np.fmax(self.typical, np.abs(self.slope) - self.error)

    def disputes(self, claimed: np.ndarray, tolerance: float | None = None) -> np.ndarray:
        """Return where the differences rule out these slopes. They rule out NaN wherever finite."""
        tolerance = tolerance or (TOLERANCE if self.probe.ordinary else TAIL_TOLERANCE)
        share = np.where(claimed == 0, ZERO_TOLERANCE, tolerance).clip(min=self.probe.allowance)
        agrees = np.abs(claimed - self.slope) <= SAFETY * self.error + share * self.size
        return np.isfinite(self.error) & ~agrees

    def is_level(self) -> np.ndarray:
        """Return where the claim is 0 but for rounding, and the differences see no slope either."""
        return (np.abs(self.claimed) * self._unit < 1e-14) & ~(np.abs(self.slope) > self.error)

    def refuted(self) -> np.ndarray:
        """Return where the claim is still disputed after a closer look at the function's noise."""
        disputed = self.disputes(self.claimed)
        slight = disputed.any() and not self.disputes(self.claimed, TAIL_TOLERANCE).any()
        if slight and self.autodiff is not None and self.disputes(self.autodiff[0]).any():
            return np.zeros_like(disputed)  # The function itself is only an approximation here.
        for output in np.flatnonzero(disputed.any(axis=1)).tolist():
            self._noise[output] = max(self._noise[output], self._hidden_noise(output))
            self._estimate()
            if self.disputes(self.claimed)[output].any():
                return self.disputes(self.claimed) & (np.arange(len(disputed)) == output)[:, None]
        return np.zeros_like(disputed)

    @functools.cached_property
    def autodiff(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Autodiff's slopes and their noise, which is large at a kink and where digits cancel."""
        t = np.linspace(-1, 1, 17)[:, None]
        points = np.r_[self.probe.theta + 1e-4 * t * self._aside, self.probe.theta * (1 + t / 30)]
        slopes = self.function.autodiff(points, self.probe)
        if slopes is None:
            return None
        slopes = self._along(slopes)
        noise = np.maximum(scatter(slopes[:17]).max(axis=0), scatter(slopes[17:]).max(axis=0))
        return slopes[8], np.where(np.isfinite(noise), 10 * noise, np.inf)

    def autodiff_disputes(self) -> np.ndarray:
        """Return where autodiff rules out the claim, and the differences allow it."""
        if self.autodiff is None:
            return np.zeros(self.slope.shape, bool)
        slope, noise = self.autodiff
        margin = noise + max(AUTODIFF_TOLERANCE, self.probe.allowance) * np.fmax(
            self.size, np.abs(slope)
        )
        return (np.abs(self.claimed - slope) > margin) & ~self.disputes(slope)

    def _along(self, slopes: np.ndarray) -> np.ndarray:
        # A product of matrices would spread one NaN over every direction.
        return np.stack([slopes[..., d != 0] @ d[d != 0] for d in self.directions], axis=-1)

    def _estimate(self) -> None:
        self.slope, self.error = (a / self._unit for a in self._ladder.slopes(self._noise))

    def _line(self, direction: np.ndarray) -> Line:
        return lambda t: self.function.values(self.probe.theta + t[:, None] * direction, self.probe)

    def _hidden_noise(self, output: int) -> float:
        # Scaling the parameters moves each logit in proportion, the largest the most.
        radial, aside = self._line(self.probe.theta), self._line(self._aside)
        if (
            self.probe.theta.any()
            and not np.isfinite(radial(np.array([-0.03, 0.03]))[:, output]).all()
        ):
            return np.inf  # On the edge of overflow, the last digits are all that is left.
        searches = (radial, 0.03), (radial, 0.4), (aside, 1.0)
        jump = max(largest_jump(line, output, width) for line, width in searches)
        # A function that is flat here is evidence only if it can be seen to move somewhere.
        for line, width in ((radial, 2.0), (aside, 1e3), (aside, 1e9)):
            jump = jump or largest_jump(line, output, width)
        return jump or np.inf
