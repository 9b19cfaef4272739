"""Steps by conjugate gradients, around whatever curvature has been bought.

They are solved roughly at first, and closely at the end (Dembo, Eisenstat and Steihaug, 1982).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxlogreg._common.arrays import (
    Array,
    Flag,
    PyTree,
    Scalar,
    absolute,
    has_tracer,
    namespace,
    select,
    when,
)
from jaxlogreg._engine import policy
from jaxlogreg._engine.curvature.blocks import Blocks
from jaxlogreg._engine.curvature.conjugate import MOST_PRODUCTS, ConjugateGradients, precondition
from jaxlogreg._engine.curvature.ladder import InexactMemory, Rung
from jaxlogreg._engine.objective.objective import Objective
from jaxlogreg._engine.penalties.bounded import Bounded
from jaxlogreg._engine.penalties.penalty import Penalty
from jaxlogreg._engine.policy import Ledger, Offer, Plan
from jaxlogreg._engine.solver import faces, proof
from jaxlogreg._engine.solver.loop import RUNNING, State
from jaxlogreg._engine.solver.newton import Step
from jaxlogreg._engine.sources.source import Drawable
from jaxlogreg.errors import Status

ROUGHLY, CLOSELY = 0.1, 1e-8  # The most and the least of the residual's energy that a solve leaves.
FORCING = 0.6  # Between those, the relative gap to this power. Convergence is then superlinear.
PATIENCE = 3  # Steps near the optimum after which rounded products give way to exact ones.
SEARCH_TOL = 1e-10  # About as near as float32 can tell that it has come.
TRUSTED = 0.02  # A whole Hessian whose step left under this share of the gap needs no products.
MOST_GAIN = 30  # The most that a last step from such a Hessian is trusted to divide the gap by.
MOST_GUESSES = 50  # At the face, in one step.


class Expansion(NamedTuple):
    """An evaluation, with the rows' Hessians if the source kept them."""

    value: Array
    gradient: Array
    curved: Drawable | None


class Hessians(NamedTuple):
    """All that steps can ask about the Hessian. Vectors are in `dtype`.

    Attributes:
        curved: Takes a point, and returns rows for the next four.
        times: Takes those rows, the point and a vector.
        movement: Takes those rows, the point and a step. Returns the most that any logit moves.
        is_flat: Takes those rows, the point and its face. Returns whether an unpenalised column
            there has lost all its curvature, as after a long step in a separating direction.
        buy: Takes an offer, a function that returns those rows, the point, its face and its size.
        drift: Takes the point where a rung was bought and a step, as `movement` for its rows.
    """

    dtype: np.dtype
    curved: Callable[[Array], Drawable]
    times: Callable[[Drawable, Array, Array], Array]
    movement: Callable[[Drawable, Array, Array], Array]
    is_flat: Callable[[Drawable, Array, Array], Array]
    buy: Callable[[Offer, Callable[[], Drawable], Array, Array, Array], Rung]
    drift: Callable[[Array, Array], Array]


class _Position(NamedTuple):
    """Where a step starts.

    Attributes:
        right: The steepest descent, in the precision of the products. It has been divided by
            `unit`, so that its squares stay in range.
        guess: The rung's step for it, whose product with it is `energy`.
        gap: The rung's estimate of the relative gap.
        excess: How many times too large the energy is to stop at.
    """

    point: Array
    gradient: Array
    face: Array
    size: Array
    unit: Array
    right: Array
    guess: Array
    energy: Array
    gap: Array
    excess: Array


class _Aim(NamedTuple):
    """How well a step is solved: until its residual has the energy `goal`, or `most` products.

    Attributes:
        is_near: Whether the point is as near the optimum as the rung can tell.
        is_close: Whether the step is solved closely enough to end the fit.
        damping: Of the diagonal, in the coordinates that have kinks.
    """

    goal: Array
    most: Scalar | int
    is_near: Flag
    is_close: Flag
    damping: Array


class _Change(NamedTuple):
    """A step, the energy that it leaves, whether that met its aim, and the products made."""

    change: Array
    left: Array
    is_solved: Flag
    products: Scalar


class Inexact(NamedTuple):
    """Steps that form the Hessian seldom or never.

    Attributes:
        tol: As in `Exact`, like `floor`.
        is_search: Whether evaluations are rounded too. Then no proof is made.
        last: The memory of a run that this one goes on from, if any.
        flattest: As a rung of the run before found it. A cheaper rung must not forget that.
    """

    plan: Plan
    objective: Objective
    hessians: Hessians
    tol: Scalar
    floor: Scalar
    kinks: Penalty | None
    free: Array
    may_be_flat: Flag
    is_search: bool
    last: InexactMemory | None
    flattest: float

    def start(self, point: Array) -> InexactMemory:
        unknown, one = point.dtype.type(np.inf), point.dtype.type(1)
        if self.last is not None:
            return self.last._replace(movement=unknown, near_steps=np.int32(0))
        rung: PyTree = None
        if has_tracer(point):  # A compiled loop needs the shapes of its rung from the start.
            assert self.plan.offer is not None
            rounded = point.astype(self.hessians.dtype)
            rows = functools.partial(self.hessians.curved, rounded)
            buy = functools.partial(self.hessians.buy, self.plan.offer, rows)
            shapes = jax.eval_shape(buy, rounded, self.free, rounded[0])
            rung = jax.tree.map(jax.numpy.zeros_like, shapes)
        return InexactMemory(
            rung, Ledger.first(self.plan, point.dtype), one, one, unknown, np.int32(0)
        )

    def step(self, state: State, evaluation: Expansion) -> Step:
        point, size = state.trial, absolute(evaluation.value) + self.floor
        rounded = point.astype(self.hessians.dtype, copy=False)
        slope = faces.steepest_slope(point, evaluation.gradient, self.kinks)

        def curved() -> Drawable:
            return evaluation.curved or self.hessians.curved(rounded)

        if not has_tracer(point):  # Under a trace, one branch cannot use what another has made.
            curved = functools.cache(curved)
        face = faces.face_at(point, slope, self.kinks, self.free)
        memory = self._renewed(state.memory, curved, rounded, face, size)
        at = self._position(memory, point, evaluation.gradient, slope, face, size)
        is_proved, change, memory = self._proved(at, memory)
        last = Step(change, np.int32(Status.CONVERGED), memory, np.int32(0))
        return when(~is_proved, lambda: self._solved(at, memory, curved, state), last)

    def _renewed(
        self,
        memory: InexactMemory,
        curved: Callable[[], Drawable],
        point: Array,
        face: Array,
        size: Array,
    ) -> InexactMemory:
        """Return the memory with a new rung, if that is due."""
        ledger = memory.ledger
        if self.plan.offer is None and not policy.may_buy(self.plan, ledger, self.tol):
            return memory
        offer = policy.best_offer(self.plan, ledger, face)

        def bought() -> tuple[Rung, Ledger]:
            rung = self.hessians.buy(offer, curved, point, face, size.astype(point.dtype))
            if offer.rung == "diagonal" and self.flattest < 1:
                rung = rung._replace(flattest=min(rung.flattest, self.flattest))
            return rung, ledger.after_buying(offer)

        is_due = policy.is_due(self.plan, ledger, offer, self.tol)
        rung, ledger = when(is_due, bought, (memory.rung, ledger))
        stretch = select(is_due, memory.stretch.dtype.type(1), memory.stretch)
        return memory._replace(rung=rung, ledger=ledger, stretch=stretch)

    def _position(
        self,
        memory: InexactMemory,
        point: Array,
        gradient: Array,
        slope: Array,
        face: Array,
        size: Array,
    ) -> _Position:
        xp, rung = namespace(point), memory.rung if self.kinks is None else memory.rung.on(face)
        unit = absolute(slope).max() + np.finfo(point.dtype).tiny
        slope = rung.level(slope)
        right = (slope / -unit).astype(self.hessians.dtype, copy=False)
        guess = precondition(rung.curvature, _unless_all(face), right)
        energy = xp.vdot(right, guess)
        gap = energy * unit / size * unit / 2
        estimate = gap * memory.stretch / self.tol
        if self._proves_by_hessian(memory):
            # The last step is free, and gains what the one before it did.
            excess = estimate / xp.clip(memory.gap / gap / 3, 1, MOST_GAIN)
            excess = select(rung.is_regular | self.may_be_flat, excess, 4 * estimate)
        else:
            excess = 4 * estimate
        needs_certificate = ~self.may_be_flat & ~(rung.is_regular & self._proves_by_hessian(memory))
        needs_certificate &= gap < ROUGHLY**3
        if xp is not np or needs_certificate:
            shortfall = proof.shortfall(self.objective, rung, point, slope, size, self.tol)
            excess = xp.maximum(excess, select(needs_certificate, shortfall, excess))
        return _Position(point, gradient, face, size, unit, right, guess, energy, gap, excess)

    def _proves_by_hessian(self, memory: InexactMemory) -> bool:
        is_whole = memory.ledger.offer.rung == "whole" and self.kinks is None
        is_mixed = self.objective.basis.mix is not None
        return is_whole and (self.plan.needs_hessian or self.plan.samples is not None or is_mixed)

    def _proved(self, at: _Position, memory: InexactMemory) -> tuple[Array, Array, InexactMemory]:
        """Return whether the fit has ended, and its last step."""
        xp, rung, is_small = namespace(at.point), memory.rung, at.excess <= 1
        if self.is_search:
            return is_small | (at.gap <= SEARCH_TOL / 10), 0 * at.point, memory
        if not self._proves_by_hessian(memory):
            return is_small & ~self.may_be_flat, 0 * at.point, memory

        def movements() -> Array:
            drift = self.hessians.drift(rung.point, at.point.astype(rung.point.dtype) - rung.point)
            return xp.stack([drift, self.hessians.drift(rung.point, at.guess)]).astype(at.gap.dtype)

        by_hessian = is_small & rung.is_regular
        drift, movement = when(by_hessian, movements, xp.zeros(2, at.gap.dtype))
        # A logit that has moved by less than 1 has kept its curvature to within a factor of e.
        is_fresh, movement = drift < 1, movement * at.unit
        # This Hessian is not the point's own, so the step leaves a share of its movement.
        is_short = (movement**4 <= self.tol) & (movement**2 <= proof.SLACK * self.tol)
        is_close = is_fresh & is_short & (movement < proof.SAFE_MOVEMENT)
        is_proved = is_small & select(rung.is_regular, is_close, ~self.may_be_flat)
        ledger = select(is_fresh, memory.ledger, memory.ledger.outdated())
        return is_proved, at.guess * (at.unit * by_hessian), memory._replace(ledger=ledger)

    @property
    def _has_exact_products(self) -> bool:
        return self.tol.dtype == self.hessians.dtype and not self.is_search

    def _solved(
        self, at: _Position, memory: InexactMemory, curved: Callable[[], Drawable], state: State
    ) -> Step:
        xp, point, aim = namespace(at.point), at.point, self._aim(at, memory, state.n_iter)
        rounded = point.astype(self.hessians.dtype, copy=False)

        def hessian() -> ConjugateGradients:
            times = functools.partial(self.hessians.times, curved(), rounded)
            return self._on(self.free, memory.rung, times)

        if self.kinks is None:
            solved = self._smooth_change(at, aim, memory, hessian, state)
        else:
            solved = self._change_along_faces(at, aim, self.kinks, memory.rung, hessian())
        change, left, _, products = solved
        rise = faces.rise(self.kinks, point, point + change)
        gap = -(xp.vdot(at.gradient, change) + rise) / at.size / 2
        contraction = (left / at.energy).astype(point.dtype)
        after = gap * xp.maximum(contraction, gap)
        if self.is_search:
            is_over = (at.excess * after <= at.gap / 2) | (after <= SEARCH_TOL)
            # The last step is taken on trust, and rounding may have made it long, or uphill.
            change = select(gap <= 0, 0 * change, change)
            is_short = absolute(change).max() < 1
            status = proof.status(is_over & is_short & (gap < ROUGHLY**3), False)
            movement, is_near = memory.movement, aim.is_near
        else:
            movement = when(
                aim.is_close,
                lambda: self._movement(memory, curved(), at, change),
                point.dtype.type(np.inf),
            )
            status, movement, is_near = self._judged(at, aim, memory, solved, 2 * gap, movement)

        ledger = memory.ledger.after_step(products, contraction, after)
        goes_on = (at.energy >= 0) & (left < np.inf) & ~policy.gives_up(self.plan, ledger)
        goes_on &= self._has_exact_products | (memory.near_steps < PATIENCE)
        status = select(goes_on | (status != RUNNING.value), status, np.int32(Status.STALLED))
        stretch = xp.clip(gap / at.gap, 1, proof.SLACK)
        memory = InexactMemory(
            memory.rung, ledger, at.gap, stretch, movement, memory.near_steps + is_near
        )
        return Step(change, status, memory, products)

    def _aim(self, at: _Position, memory: InexactMemory, n_iter: Scalar) -> _Aim:
        xp, dtype = namespace(at.point), at.point.dtype
        eps, rigour = float(np.finfo(dtype).eps), policy.rigour(self.plan, n_iter)
        is_near = at.gap <= xp.maximum(
            self.tol / 4, SEARCH_TOL * 10 if self.is_search else eps**1.5
        )
        is_close = is_near & self._has_exact_products & (self.may_be_flat | (memory.near_steps > 0))
        forcing = xp.clip(at.gap**FORCING, CLOSELY, ROUGHLY)
        # The next gradient will not be quite what the model says, so aim a little beyond.
        wanted = xp.maximum(0.25 / at.excess, SEARCH_TOL / 4 / at.gap if self.is_search else 0)
        share = xp.maximum(rigour * xp.clip(wanted, forcing, ROUGHLY), CLOSELY)
        share = select(is_close, dtype.type(CLOSELY), share)
        most = select(is_close, MOST_PRODUCTS, policy.most_products(memory.ledger))
        # A face of the penalty may be flat. The damping fades as the optimum nears.
        # In a step that may end the fit it would hide a long way to go, and so is next to none.
        damping = select(is_close, eps**0.8, rigour * xp.clip(at.gap, 1e-24, 1e-4) ** 0.5)
        return _Aim((share * at.energy).astype(at.energy.dtype), most, is_near, is_close, damping)

    def _smooth_change(
        self,
        at: _Position,
        aim: _Aim,
        memory: InexactMemory,
        hessian: Callable[[], ConjugateGradients],
        state: State,
    ) -> _Change:
        def solved() -> _Change:
            end = hessian().approach(at.right, aim.goal, aim.most, at.guess)
            left = end.energy.sum()  # It is negative where the model has no minimum.
            return _Change(end.x * at.unit, absolute(left), left <= aim.goal, end.products)

        ledger = memory.ledger
        if not ledger.offer.is_trusted or at.point.dtype != self.hessians.dtype:
            return solved()
        is_trusted = ~aim.is_close & (ledger.is_new() | (at.gap < TRUSTED * memory.gap))
        change = _corrected(at, memory.rung, state) * at.unit
        return when(
            ~is_trusted, solved, _Change(change, TRUSTED * at.energy, np.False_, np.int32(0))
        )

    def _change_along_faces(
        self, at: _Position, aim: _Aim, kinks: Penalty, rung: Rung, hessian: ConjugateGradients
    ) -> _Change:
        damping = (aim.damping * rung.diagonal * (kinks.strength > 0)).astype(self.hessians.dtype)
        model = _Products(hessian, rung, damping, at.unit, aim.goal, aim.most)
        change, slope, is_final, products = faces.minimum(
            model, at.point, at.gradient, kinks, self.free, MOST_GUESSES
        )
        if isinstance(kinks, Bounded):
            change = self.objective.levelled_to_bounds(at.point + change) - at.point
        return _Change(change, model.energy(slope), is_final & (products < aim.most), products)

    def _judged(
        self,
        at: _Position,
        aim: _Aim,
        memory: InexactMemory,
        solved: _Change,
        decrease: Array,
        movement: Array,
    ) -> tuple[Scalar, Array, Flag]:
        """Return a step's status, how far it moves a logit, and whether it counts as near."""
        xp, point, rung = namespace(at.point), at.point, memory.rung
        eps = float(np.finfo(point.dtype).eps)
        # The solve may have ignored a light class. A step leaves the square of its movement.
        errors, is_light = proof.intercept_errors(
            self.objective, rung, point, rung.level(at.gradient)
        )
        of_light = (10 * errors * is_light).max() ** 0.5
        movement, tol = xp.maximum(movement, of_light), proof.SLACK * self.tol

        is_stale = (memory.ledger.since == np.inf) & self.may_be_flat
        is_optimum = solved.is_solved & proof.is_close(tol, decrease, movement, memory.movement)
        # On separated data each step adds about 1 to some margins, for ever less gain.
        is_flat = aim.is_close & self.may_be_flat & (movement >= proof.SAFE_MOVEMENT)
        is_flat &= decrease <= eps**0.75 * movement**2
        if self.plan.request.transformed and self.plan.forms_hessian:
            is_flat &= ~rung.is_regular  # An outlier looks the same, and no other run will follow.
        status = proof.status(is_optimum & ~is_stale, is_flat)
        return status, movement, aim.is_near & (of_light**4 <= tol)

    def _movement(
        self, memory: InexactMemory, rows: Drawable, at: _Position, change: Array
    ) -> Array:
        """Return the most that a step moves any logit; infinity if a direction may be flat."""
        movement = self.hessians.movement(rows, at.point, change)
        if not self.plan.request.n_unpenalised:
            return movement
        is_flat = self.hessians.is_flat(rows, at.point, at.face)
        if self.plan.needs_hessian and not self.plan.request.transformed:
            is_flat |= ~memory.rung.is_regular  # Newton's method will decide.
        return select(is_flat, at.point.dtype.type(np.inf), movement)

    def _on(self, face: Array, rung: Rung, times: Callable[[Array], Array]) -> ConjugateGradients:

        blocks = Blocks(self.plan.shape.n_logits if self.plan.in_lanes else 1)
        return ConjugateGradients(times, rung.curvature, _unless_all(face), blocks)


def _unless_all(face: Array) -> Array | None:
    return None if isinstance(face, np.ndarray) and face.all() else face


def _corrected(at: _Position, rung: Rung, state: State) -> Array:
    """Return the rung's step, after one BFGS update by how the last step changed the gradient."""
    xp, dtype = namespace(at.point), at.guess.dtype
    step, change = at.point - state.point, rung.level(at.gradient - state.gradient)
    step, change = (step / at.unit).astype(dtype), (change / at.unit).astype(dtype)
    curvature = xp.vdot(step, change)
    along = xp.vdot(step, at.right) / curvature
    rest = at.guess - along * rung.curvature.solve(change)
    corrected = rest + (along - xp.vdot(change, rest) / curvature) * step
    return select((curvature > 0) & (xp.vdot(corrected, at.right) > 0), corrected, at.guess)


class _Products(NamedTuple):
    """A damped Hessian that is solved on a face by conjugate gradients, in its own precision."""

    hessian: ConjugateGradients
    rung: Rung
    damping: Array
    unit: Array
    goal: Array
    most: Scalar | int

    @property
    def blocks(self) -> Blocks:
        return self.hessian.blocks

    def times(self, vector: Array) -> Array:
        size = absolute(vector).max() + np.finfo(vector.dtype).tiny
        return self._damped(self._rounded(vector, size)) * size

    def solve(self, face: Array, right: Array, products: Scalar) -> tuple[Array, Array, Scalar]:
        hessian = ConjugateGradients(self._damped, self.rung.on(face), face, self.blocks)
        right = self._rounded(right, self.unit)
        end = hessian.approach(right, self.goal, self.most - products)
        return end.x * self.unit, (right - end.residual) * self.unit, products + end.products

    def energy(self, slope: Array) -> Array:
        slope = self._rounded(slope, self.unit)
        guess = precondition(self.rung.on(slope != 0), self.hessian.active, slope)
        return namespace(slope).vdot(slope, guess)

    def suffices(self, slope: Array, products: Scalar) -> Flag:
        return (products >= self.most) | ~(self.energy(slope) > self.goal)

    def _damped(self, vector: Array) -> Array:
        return self.hessian.times(vector) + self.damping * vector

    def _rounded(self, vector: Array, unit: Array) -> Array:
        return (vector / unit).astype(self.damping.dtype, copy=False)
