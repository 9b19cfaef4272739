"""Every choice that changes a fit's speed and not its answer.

Before the loop, `choose` picks the coordinates, the samples and the precisions. Within it, a rung
of curvature is bought once the steps since the last purchase have cost as much as it does, if the
steps to come would too. A compiled loop cannot change its rung, so there the shapes pick one.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import numpy as np

from jaxlogreg._common.arrays import Array, Flag, Scalar, namespace
from jaxlogreg._engine import costs
from jaxlogreg._engine.costs import Shape
from jaxlogreg._engine.sources.source import ALWAYS_COPIED, Traits

# Limits of memory.
MOST_PARAMETERS = 10_000  # A Hessian of this size takes 800 MB, and minutes to form.
MOST_RUNG_ENTRIES = 2**27  # In the matrices of any rung below Newton's method: 512 MiB.
MOST_KEPT_LOGITS = 2**24  # The rows' Hessians are kept if they are so few, or far fewer than X.
MOST_DRAWN = 2**22  # Entries of X that are copied for a Gram matrix, unless it needs more.
MOST_UNPENALISED = 2500  # Columns of a wide fit that are searched for aliases: a few seconds.

# What each thing is worth, in steps of conjugate gradients.
FIRST_BUDGET = 4  # For the first rung.
MOST_BURDEN = 4  # That applying a rung may add to each step.
EXACT_STEP_WORTH = 8  # An inexact step makes about so many, with its share of the set-up.
GAIN = 1.5  # A rung is taken to spare one in so many of the steps to come.
FIRST_PRODUCTS = 10
SPAN_WORTH = 30
WIDE = 10  # With fewer columns to a row, a path gains as much by fits that go side by side.
COMPILED_WORTH = 50  # Of a Gram matrix, or a twentieth of a span, where no rung can follow it.
SAMPLE_COST = 8 * costs.CALLS  # Drawing and fitting samples repays only a dearer pass than this.

LEAST_ROWS, ENOUGH_ROWS = 4, 100  # For each column of a Gram matrix.
FEW_PARAMETERS = 256  # A compiled fit of so few forms their Hessian, and so finds every alias.

ALWAYS_WHITENED = 100  # Columns of a compiled fit: that is quicker than compiling a test of need.
ROWS_PER_PARAMETER = 40  # A Hessian of so many is within about a third of the table's.
LEAST_SAMPLE = 2048

NEWTON_STEPS = 10  # About as many as Newton's method would take.
RIGOUR, MOST_RIGOUR = 0.7, 30  # A factor for each step beyond those, and the most such factors.
STALE = 1e-3  # Curvature that was bought at a larger relative gap has changed since.
SAMPLE_TOL = 1e-5  # The optimum of a sample, or of too few columns, is further off than this.
LARGE_FACTOR = 2000  # Factoring a Hessian of more parameters than this needs BLAS's own threads.
MOSTLY_FULL = 0.25  # Then a dense copy takes about as much room as a sparse fit's own copies.

# Working sets of columns.
FEW_COLUMNS = 200  # A working set would soon hold them all.
LEAST_ADDED = 100  # So few cost less than the pass over all that another round needs.
RUNNER_UP = 0.9  # A column pulled by this share of its l1 may well be wanted once others move.
MOST_COPIED = 1 / 3  # Of the columns of a large X: with their float32 copy, half its size.

# The fits of a path. Some are anchors, which are fitted roughly so that the others start between.
LANES = 32  # More gain nothing in a matrix product, and differ more in their working sets.
LEAST_LANES = 8  # Fewer are as quick one at a time.
ANCHOR_SPACING = 8  # The penalty of an automatic grid falls by a third.
ANCHOR_LANES = 12  # So few cost a pass little more than one does.
MOST_ANCHORS = 4  # Fitted at once. A further one would start too far from its optimum.
ANCHOR_TOL = 1e-4  # Less than what interpolating between them loses.
# Newton needs about 30 steps to recognise separation, and 2.3 more for each power of ten in an
# outlier. An ordinary fit takes fewer than 10.
MOST_STEPS = 200

RungName = Literal["diagonal", "shared", "each", "whole"]
RUNG_WORDS = {
    "diagonal": "the Hessian's diagonal",
    "shared": "one Gram matrix for all logits",
    "each": "a Gram matrix for each logit",
    "whole": "the whole Hessian",
}
Precision = Literal["search", "mixed", "full", "exact"]
"""All in float32; only the products in float32; all in the point's own type; Newton's method."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Offer:
    """A rung of curvature, and its price in steps of conjugate gradients.

    Attributes:
        rows: How many to draw.
        burden: What applying it adds to each of those steps.
        missed: The share of rows in which a column may well not be 0, and yet be 0 in all drawn.
        is_trusted: Whether it is so near the Hessian that its own step needs no correction.
    """

    rung: RungName
    rows: int
    cost: float
    burden: float = 0
    missed: float = 0
    is_trusted: bool = False


class Request(NamedTuple):
    """What the options say about the plan.

    Attributes:
        solver: "auto", "newton" or "lbfgs"; or "optimizer" for the caller's own.
        has_l1: Whether the kinks are known to be more than bounds, so that most may be held at 0.
        one_l2: Whether every column has the same l2, which may be 0.
        n_unpenalised: Columns that nothing keeps finite; None if that is traced, and taken as few.
        has_limit: Whether the caller may stop at any step, so that each must be judged in float64.
        can_keep: Whether the likelihood's Hessians can be kept for each row.
        transformed: Whether the call is under jit, vmap or grad, so that the plan is one program.
        n_fits: How many will follow one another in the same coordinates, as on a path.
    """

    solver: str = "auto"
    has_kinks: bool = False
    has_l1: bool = False
    one_l2: bool = False
    n_unpenalised: int | None = 0
    firth: bool = False
    has_limit: bool = False
    can_keep: bool = True
    transformed: bool = False
    n_fits: int = 1


class Plan(NamedTuple):
    """How to fit.

    Attributes:
        coordinates: "conditioned" decorrelates the columns if need be, and "scaled" never does.
            "reconditioned" whitens the Hessian where the last run ended, and "kept" takes that
            run's. In the rows' "span" or, with no penalty, their "rank", `shape` is that there.
        precisions: The loop runs in each in turn, until one has proved the optimum.
        needs_hessian: Whether only the whole Hessian may prove that the optimum is finite.
        samples: The rows in the coarse and in the fine sample, if any are drawn.
        offer: The one rung of a compiled loop; None where it climbs.
        in_lanes: Whether the logits are separate fits.
        by_own_curvature: See `Exact`.
    """

    shape: Shape
    traits: Traits
    request: Request
    coordinates: Literal["conditioned", "scaled", "reconditioned", "kept", "span", "rank"]
    precisions: tuple[Precision, ...]
    needs_hessian: bool = False
    samples: tuple[int, int] | None = None
    offer: Offer | None = None
    working_sets: bool = False
    in_lanes: bool = False
    by_own_curvature: bool = False
    steps: int = MOST_STEPS

    @property
    def is_exact(self) -> bool:
        return self.precisions == ("exact",)

    @property
    def forms_hessian(self) -> bool:
        return (
            self.is_exact
            or self.needs_hessian
            or (self.offer is not None and self.offer.rung == "whole")
        )

    @property
    def hands_on_curvature(self) -> bool:
        """Whether the one run ends with curvature that can serve the derivatives."""
        request = self.request
        return request.transformed and not request.has_limit and request.solver != "optimizer"

    @property
    def keeps_hessians(self) -> bool:
        """Whether to keep the rows' Hessians, so that a product need not work them out again."""
        n, d, K, stored = self.shape
        if not (self.traits.resident and self.request.can_keep):
            return False
        if self.samples is not None and (self.forms_hessian or self.precisions[0] == "full"):
            return self.precisions[0] == "search" and self.offer is None
        return n * K <= MOST_KEPT_LOGITS or (d >= 16 * K and stored is None)

    def continued(self) -> "Plan":
        """Return the plan for going on from where a run of this one ended."""
        return self._replace(coordinates="kept")

    def describe(self, offer: Offer | None, passes: int | None) -> str:
        """Return in a line what was bought, given the last rung below Newton's method."""
        words = ["Newton's method, with the whole Hessian at every step"]
        if offer is not None:
            rows = f" from {offer.rows:,} rows" if offer.missed else ""
            words = [f"Newton steps by conjugate gradients, around {RUNG_WORDS[offer.rung]}{rows}"]
        features = {
            "with samples": self.samples is not None,
            "on working sets of columns": self.working_sets,
            "in the span of the rows": self.coordinates in ("span", "rank"),
            "beside other penalties": self.in_lanes,
        }
        words += [feature for feature, applies in features.items() if applies]
        return ", ".join(words) + ("" if passes is None else f"; {passes:,} passes")


def choose(shape: Shape, traits: Traits, request: Request) -> Plan:
    """Return the plan for a fit.

    Raises:
        ValueError: Only the Hessian could show that an optimum exists, and it is too large.
    """
    n, d, K, _ = shape
    unpenalised, inner = request.n_unpenalised or 0, shape._replace(n_columns=n)
    if _has_span(shape, traits, request):
        worth = 20 * COMPILED_WORTH if request.transformed else SPAN_WORTH
        worth *= request.n_fits if d >= WIDE * n else 1
        if not unpenalised and shape.span() <= worth * shape.product():
            return within(Plan(inner, traits, request, "span", ()), inner)
        if unpenalised and n * K <= MOST_PARAMETERS and not request.transformed:
            # A few steps give the search for a separating direction its first guess.
            return Plan(inner, traits, request, "rank", ("exact",), True, steps=12)
    most = MOST_UNPENALISED if request.has_kinks else min(d // 4, MOST_UNPENALISED)
    is_only_watched = request.solver == "optimizer" and shape.size > MOST_UNPENALISED
    needs_hessian = request.firth or (unpenalised > most and not is_only_watched)
    if needs_hessian and shape.size > MOST_PARAMETERS:
        raise ValueError(
            f"This fit needs the Hessian of {shape.size:,} coefficients, and the limit is "
            f"{MOST_PARAMETERS:,}. There is no such limit if all but a few columns have a "
            "penalty: pass l2 or l1."
        )
    plan = Plan(shape, traits, request, "scaled", (), needs_hessian)
    plan = plan._replace(samples=_samples(plan))
    in_memory = traits.resident and not traits.traceable
    if request.has_l1 and in_memory and d > FEW_COLUMNS and not needs_hessian:
        return plan._replace(
            precisions=("full",), working_sets=True, samples=None, steps=10 * MOST_STEPS
        )
    plan = _with_loop(plan)
    is_small = plan.samples is not None and shape.size <= FEW_PARAMETERS
    if (plan.forms_hessian or is_small) and not traits.sparse:
        return _with_loop(plan._replace(coordinates="conditioned"))
    return plan


def within(plan: Plan, shape: Shape, is_rough: bool = False) -> Plan:
    """Return the plan for some rows or columns. If it `is_rough`, it only finds a start."""
    part = _with_loop(
        plan._replace(shape=shape, samples=None, working_sets=False, steps=MOST_STEPS), True
    )
    if is_rough and "mixed" in part.precisions:
        return part._replace(precisions=("search",))
    return part._replace(precisions=part.precisions[:1]) if is_rough else part


def on_sample(plan: Plan, n_rows: int) -> Plan:
    """Return the plan that finds a start from a sample, which is in this process's memory."""
    own = plan._replace(
        traits=Traits(), request=plan.request._replace(solver="auto", has_limit=False)
    )
    # A sample can be separated when the table is not, and then the steps must be cut short.
    return within(own, plan.shape._replace(n_rows=n_rows), is_rough=True)._replace(steps=12)


def precisions(plan: Plan, is_mixed: bool) -> tuple[Precision, ...]:
    """Mixed columns are too hard for float32, and on the host make a pass as dear as a Hessian."""
    if is_mixed and plan.traits.traceable and plan.samples is None:
        return tuple(each for each in plan.precisions if each in ("full", "exact"))
    return ("exact",) if is_mixed else plan.precisions


def fallbacks(plan: Plan) -> Iterator[Plan]:
    """Yield what an ordinary call tries in turn while it fails, and the classes are not separated.

    All are Newton's method. Better coordinates resolve an optimum that rests on a few rows, on a
    very weak penalty, or on a class with almost no curvature in some column.
    """
    if plan.shape.size > MOST_PARAMETERS:
        return
    exact = plan._replace(precisions=("exact",), working_sets=False, offer=None, steps=MOST_STEPS)
    if plan.coordinates in ("scaled", "kept") and plan.precisions[-1] != "exact":
        yield exact._replace(coordinates="scaled" if plan.traits.sparse else "conditioned")
    if plan.shape.n_logits > 1 and not (plan.request.has_kinks or plan.traits.traceable):
        yield exact._replace(coordinates="kept", by_own_curvature=True)
    for _ in range(3):
        yield exact._replace(coordinates="reconditioned", steps=2 * MOST_STEPS)


def lanes(plan: Plan, n_fits: int) -> int:
    """Return how many of a path's fits to make side by side, so that they share each read of X."""
    is_plain = plan.shape.n_logits == 1 and plan.request.n_unpenalised == 0
    is_plain &= not plan.traits.traceable and plan.samples is None and plan.coordinates != "span"
    return LANES if is_plain and n_fits >= LEAST_LANES else 1


def anchors(n_penalties: int, n_sets: int) -> list[np.ndarray]:
    """Return the positions of a path's anchors, in the groups that are fitted side by side."""
    positions = np.unique(np.r_[0:n_penalties:ANCHOR_SPACING, n_penalties - 1])
    size = min(max(ANCHOR_LANES // n_sets, 1), MOST_ANCHORS)
    return [positions[first : first + size] for first in range(0, len(positions), size)]


def working_set(plan: Plan, pull: np.ndarray) -> np.ndarray:
    """Return the next one, given each column's slope over its l1, or infinity if it must stay."""
    n, d, _, _ = plan.shape
    kept = int(np.count_nonzero(pull == np.inf))
    # At most double the set, so that it stays near the size that is needed.
    count = min(int(np.count_nonzero(pull > RUNNER_UP)), kept + max(kept, LEAST_ADDED))
    most = MOST_COPIED if 8 * n * d > ALWAYS_COPIED else 2 * MOST_COPIED
    chosen = np.full(d + 1, count > most * (d + 1) and not plan.traits.sparse)
    chosen[np.argsort(-pull)[:count]] = True
    return chosen


def in_lanes(plan: Plan, n_lanes: int, is_rough: bool) -> Plan:
    """Return the plan of binary fits that are the logits of one likelihood."""
    shape = plan.shape._replace(n_logits=n_lanes)
    joint = within(plan._replace(in_lanes=True), shape, is_rough)
    return joint._replace(working_sets=plan.working_sets, steps=plan.steps)


def _has_span(shape: Shape, traits: Traits, request: Request) -> bool:
    in_one_array = traits.resident and not (traits.sparse or traits.divided)
    in_one_array &= request.transformed or not traits.traceable  # The span copies X.
    is_ridge = request.one_l2 and not (request.has_kinks or request.firth)
    is_wide = shape.n_rows < shape.n_columns and (request.transformed or not _is_tiny(shape))
    return is_ridge and is_wide and in_one_array and request.solver != "optimizer"


def _is_tiny(shape: Shape) -> bool:
    """Return whether Newton's method is the quickest, as calls are then most of the cost."""
    return shape.exact_step() <= EXACT_STEP_WORTH * shape.product()


def _samples(plan: Plan) -> tuple[int, int] | None:
    (n, d, K, _), traits = plan.shape, plan.traits
    if traits.sparse:
        return None
    coarse = max(ROWS_PER_PARAMETER * plan.shape.size, LEAST_SAMPLE)
    fine = min(max(n // 20, coarse), 16 * coarse)
    is_tall = n >= 6 * coarse and (traits.traceable or plan.shape.product() > SAMPLE_COST)
    is_apart = traits.divided or not traits.resident
    if is_tall or (is_apart and _affords_whole(plan)):
        # Every sample adds to the time of compiling.
        return fine if plan.request.transformed else coarse, fine
    # Rows that cannot be drawn afresh for each rung are drawn once: 20 a column or a class.
    rows = max(20 * d * ((d + 1) ** 2 <= MOST_RUNG_ENTRIES // 8), 20 * K, LEAST_SAMPLE)
    return (rows, rows) if not traits.resident or (traits.traceable and n >= 2 * rows) else None


def _affords_whole(plan: Plan) -> bool:
    """Return whether the whole Hessian is the one rung to choose beforehand."""
    shape = plan.shape
    rows = min(shape.n_rows, ROWS_PER_PARAMETER * shape.size)
    cost = shape.gram(rows, shape.n_logits) + costs.factor(shape.size)
    return (
        plan.needs_hessian or shape.size <= FEW_PARAMETERS or cost <= FIRST_BUDGET * shape.product()
    )


def _with_loop(plan: Plan, is_part: bool = False) -> Plan:
    """Return the plan with its precisions and, if it is compiled, its rung."""
    shape, traits, request = plan.shape, plan.traits, plan.request
    may_be_exact = shape.size <= MOST_PARAMETERS and not plan.in_lanes
    if traits.traceable:
        is_quickest = _affords_whole(plan) and plan.samples is None
    else:
        is_quickest = traits.resident and _is_tiny(shape)
    must_be_exact = (
        request.solver == "newton" or request.firth or (plan.needs_hessian and request.has_kinks)
    )
    if may_be_exact and (must_be_exact or (is_quickest and request.solver != "lbfgs")):
        return plan._replace(precisions=("exact",))

    precisions: list[Precision] = []
    if _repays_float32(plan):
        if not request.has_limit:
            precisions.append("search")
        # Only exact products, or a whole Hessian, can show that an unpenalised column is finite.
        can_prove = plan.needs_hessian or not request.n_unpenalised
        if can_prove and not (traits.traceable and _affords_whole(plan)):
            precisions.append("mixed")
    is_soon_exact = may_be_exact and shape.exact_step() <= COMPILED_WORTH * shape.product()
    if "mixed" not in precisions or not is_soon_exact:
        precisions.append("full")
    # Newton's method can follow at once where the coordinates are already its own.
    has_coordinates = is_part or plan.needs_hessian or plan.coordinates == "conditioned"
    if may_be_exact and has_coordinates and not request.transformed:
        precisions.append("exact")
    return plan._replace(
        precisions=tuple(precisions), offer=_compiled_offer(plan) if traits.traceable else None
    )


def _repays_float32(plan: Plan) -> bool:
    (n, d, _, _), traits = plan.shape, plan.traits
    if plan.request.transformed or not traits.resident:
        return False
    if traits.traceable:
        return traits.narrow
    return traits.narrow or plan.samples is None or 8 * n * d <= ALWAYS_COPIED


def _compiled_offer(plan: Plan) -> Offer:
    shape, rows = plan.shape, _available_rows(plan)
    if _affords_whole(plan):
        return _priced(plan, "whole", rows, shape.n_columns + 1)
    shared = _priced(plan, "shared", rows, shape.n_columns + 1)
    # Real features are correlated, and repay so much.
    if shared.cost <= COMPILED_WORTH and (shape.n_columns + 1) ** 2 <= MOST_RUNG_ENTRIES // 8:
        return shared
    return _priced(plan, "diagonal", rows, shape.n_columns + 1)


class Ledger(NamedTuple):
    """What has been spent and gained, in steps of conjugate gradients.

    Attributes:
        offer: The last one bought.
        since: Spent since then; infinite if a purchase is due whatever it costs.
        rate: What one step has lately multiplied the gap by.
        gap: The relative gap that is expected now, and `gap_then` at that purchase.
        before: What of `spent` went on earlier fits of a path.
    """

    offer: Offer
    spent: Array
    since: Array
    rate: Array
    gap: Array
    gap_then: Array
    before: Array

    @classmethod
    def first(cls, plan: Plan, dtype: np.dtype) -> "Ledger":
        return cls(
            plan.offer or Offer("diagonal", 0, 0), *np.array([0, np.inf, 0.5, 1, 1, 0], dtype)
        )

    def to_come(self, tol: Scalar) -> Array:
        """Return what the steps still needed would cost at the present rate."""
        xp, tiny = namespace(self.gap, tol), np.finfo(self.gap.dtype).tiny
        steps = xp.log((tol + tiny) / (self.gap + tiny)) / xp.log(self.rate + tiny)
        return steps * (1 + self.offer.burden)

    def is_new(self) -> Array:
        return self.since == 0

    def outdated(self) -> "Ledger":
        return self._replace(since=self.since + np.inf)

    def for_another_fit(self) -> "Ledger":
        return self._replace(gap=self.gap * 0 + STALE, gap_then=self.gap * 0 + 1, before=self.spent)

    def after_buying(self, offer: Offer) -> "Ledger":
        return self._replace(offer=offer, since=0 * self.spent, gap_then=self.gap)

    def after_step(self, products: Scalar, contraction: Array, gap: Array) -> "Ledger":
        xp, count = namespace(products, contraction), (products + 1).astype(self.spent.dtype)
        cost = count * (1 + self.offer.burden)
        rate = xp.minimum(contraction ** (1 / xp.maximum(count - 1, 1)), 0.97).astype(count.dtype)
        return self._replace(
            spent=self.spent + cost, since=self.since + cost, rate=rate, gap=gap.astype(count.dtype)
        )


def may_buy(plan: Plan, ledger: Ledger, tol: Scalar) -> bool:
    """Return whether any offer could be due, which spares pricing them at most steps."""
    if plan.needs_hessian or ledger.since == math.inf:
        return True
    return bool(min(ledger.since, ledger.to_come(tol) / GAIN) >= ledger.offer.cost / 2)


def best_offer(plan: Plan, ledger: Ledger, face: Array) -> Offer:
    """Return the best rung that what has been spent would buy."""
    if plan.offer is not None:
        return plan.offer
    shape, available = plan.shape, _available_rows(plan)
    p, K = shape.n_columns + 1, shape.n_logits
    budget = (FIRST_BUDGET + float(ledger.spent)) * shape.product()
    width = min(p, 1.3 * np.count_nonzero(face) / K) if plan.request.has_kinks else p

    def afforded(rung: RungName, least: int, seconds: float = budget) -> Offer:
        """Return the rung from as many rows as so long pays for, but no fewer than `least`."""
        if shape.n_stored is not None or not (plan.keeps_hessians or plan.samples):
            return _priced(plan, rung, available, width)
        fixed, with_one = (_priced(plan, rung, rows, width).cost for rows in (0, 1))
        rows = (seconds / shape.product() - fixed) / (with_one - fixed)
        enough = max(ENOUGH_ROWS * p + 2000, 1 / (with_one - fixed))
        rows = min(rows, enough)
        if plan.samples is None and rows < available:  # Some are copied, and all are read in place.
            rows = min(rows, MOST_DRAWN / p / (4 if rung == "diagonal" else 1))
        return _priced(plan, rung, min(max(int(rows) - 1, least), available), width)

    if plan.needs_hessian and (ledger.gap < STALE or ledger.offer.rung == "whole"):
        return afforded("whole", ROWS_PER_PARAMETER * p)
    least = LEAST_ROWS * p + 200
    rungs: dict[RungName, int] = {}
    if not plan.in_lanes and shape.size <= MOST_PARAMETERS:
        rungs["whole"] = least + 2 * p * (K - 1)
    can_split = plan.keeps_hessians or (plan.samples is not None and plan.request.can_keep)
    if K > 1 and can_split and K * width**2 <= MOST_RUNG_ENTRIES:
        rungs["each"] = least
    if K > 1 and max(p**2, K * width**2 * plan.request.has_kinks) <= MOST_RUNG_ENTRIES // 2:
        rungs["shared"] = least
    for rung, rows in rungs.items():
        offer = afforded(rung, rows)
        if offer.cost * shape.product() <= budget and offer.burden <= MOST_BURDEN:
            return offer
    return afforded("diagonal", max(250, 20 * K), budget / 4)


def is_due(plan: Plan, ledger: Ledger, offer: Offer, tol: Scalar) -> Flag:
    """Return whether to buy an offer now."""
    last = ledger.offer
    if plan.needs_hessian and offer.rung == "whole" != last.rung and ledger.gap < STALE**2:
        return np.True_
    is_better = offer.rung != last.rung or offer.rows > 3 * last.rows or plan.request.has_kinks
    repays = (ledger.since >= offer.cost) & (ledger.to_come(tol) > GAIN * offer.cost)
    return (ledger.since == np.inf) | (repays & (is_better | (ledger.gap_then > STALE)))


def most_products(ledger: Ledger) -> Array:
    """Return after how many a step is taken as it is, so that better curvature can be bought."""
    return FIRST_PRODUCTS + ledger.spent / 4


def rigour(plan: Plan, n_iter: Scalar) -> Array | float:
    """Return what multiplies a step's damping, and what it may leave of the residual.

    A compiled loop cannot buy a better rung, so one that drags on solves its steps better instead.
    """
    if plan.offer is None:
        return 1.0
    return RIGOUR ** namespace(n_iter).clip(n_iter - NEWTON_STEPS, 0, MOST_RIGOUR)


def gives_up(plan: Plan, ledger: Ledger) -> Array:
    """Return whether the steps so far have cost more than all of Newton's method would."""
    if plan.request.transformed or plan.in_lanes or plan.shape.size > MOST_PARAMETERS:
        return ledger.spent > 100 * MOST_STEPS
    if plan.offer is not None:
        return ledger.spent > 10 * MOST_STEPS
    return (
        ledger.spent - ledger.before
    ) * plan.shape.product() > NEWTON_STEPS * plan.shape.exact_step()


def _available_rows(plan: Plan) -> int:
    return plan.shape.n_rows if plan.samples is None else min(plan.samples[1], plan.shape.n_rows)


def _priced(plan: Plan, rung: RungName, rows: int, width: float) -> Offer:
    """Return an offer, given about how many columns each logit has on its face."""
    shape, K = plan.shape, plan.shape.n_logits
    by_logit = K * costs.inverse(width), K * costs.application(width)
    if rung == "whole":
        cost = 2 * costs.CALLS + shape.gram(rows, K) + costs.factor(shape.size)
        burden = costs.application(shape.size)
    elif rung == "each":
        cost, burden = shape.diagonal(rows) + K * shape.gram(rows) + by_logit[0], by_logit[1]
    elif rung == "shared":
        inverses, burden = (
            by_logit
            if plan.request.has_kinks
            else (costs.inverse(width), costs.application(width, K))
        )
        cost = shape.diagonal(rows) + shape.gram(rows) + inverses
    else:
        cost, burden = shape.diagonal(rows), 0
    missed = 0 if rows >= shape.n_rows else 1 / max(rows, 1)
    is_trusted = rung == "whole" and rows >= min(
        shape.n_rows, 5 * ROWS_PER_PARAMETER * shape.n_columns
    )
    return Offer(rung, rows, cost / shape.product(), burden / shape.product(), missed, is_trusted)
