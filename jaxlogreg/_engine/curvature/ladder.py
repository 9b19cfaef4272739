"""Buy a rung of curvature: a likeness of the Hessian at a point, from some of the rows."""

import functools
from typing import NamedTuple

import numpy as np

from jaxlogreg._common.arrays import (
    Array,
    Flag,
    Scalar,
    absolute,
    has_tracer,
    namespace,
    plus_diagonal,
    row_sums,
)
from jaxlogreg._engine.curvature import rungs
from jaxlogreg._engine.curvature.cholesky import factorize
from jaxlogreg._engine.curvature.curvature import Curvature
from jaxlogreg._engine.objective.derivatives import HessianDiagonal, SharedHessian, WholeHessian
from jaxlogreg._engine.objective.objective import Objective
from jaxlogreg._engine.policy import Ledger, Offer
from jaxlogreg._engine.sources.memory import Curved
from jaxlogreg._engine.sources.source import Drawable

UNSEEN = 1e-10  # Of the intercept's curvature: what a column gets if the rows show none of its own.
MISSED = 1e-3  # Of the same: a mixture of columns with less differs only in rows not drawn.
FLATTEST = 1e-6  # Of the diagonal: the least curvature assumed where nothing shows more.
ROUNDINGS = 10  # The damping of a whole Hessian whose products were summed in float32.


class Rung(NamedTuple):
    """A likeness of the Hessian.

    Attributes:
        point: Where it was bought.
        flattest: A cautious guess at the least share of its `diagonal` in any direction.
        is_regular: Whether it is a whole Hessian, and safely non-singular.
    """

    curvature: Curvature
    point: Array
    diagonal: Array
    flattest: Array | float
    is_regular: Flag

    def solve(self, vector: Array) -> Array:
        return self.curvature.solve(self.level(vector))

    def on(self, face: Array) -> "Rung":
        """Return it for steps along a face. One with kinks can be used only so."""
        if not isinstance(self.curvature, rungs.Levelled):
            return self
        inner, shares = self.curvature
        return self._replace(curvature=rungs.Levelled(inner, rungs.on_face(shares, face)))

    def level(self, slope: Array) -> Array:
        return self.curvature.level(slope) if isinstance(self.curvature, rungs.Levelled) else slope


class InexactMemory(NamedTuple):
    """A rung, with what steps around it carry over from one to the next.

    Attributes:
        gap: The last step's estimate of the relative gap before it.
        stretch: How many times that exceeded the rung's own estimate.
        near_steps: How many steps have been taken near the optimum.
    """

    rung: Rung
    ledger: Ledger
    gap: Array
    stretch: Array
    movement: Array
    near_steps: Scalar

    def for_another_fit(self) -> "InexactMemory":
        """Return it for other penalties, where its rung still helps but proves nothing."""
        rung = self.rung._replace(is_regular=np.False_)
        return self._replace(rung=rung, ledger=self.ledger.for_another_fit())


def buy(
    offer: Offer, objective: Objective, rows: Drawable, point: Array, face: Array, size: Array
) -> Rung:
    """Return the rung, in the precision of `point`.

    Args:
        rows: A source, or what its `curved` returned at the point.
        face: Which entries of the point are free to move now.
        size: As for `factorize`.
    """
    xp, p, drawn = namespace(point), len(objective.basis.scale), rows.drawn(offer.rows)
    ridge = objective.spread(objective.ridge_diagonal).reshape(p, -1)
    is_regular: Flag = np.False_
    tiny = np.finfo(point.dtype).tiny ** 0.5
    if offer.rung == "whole":
        hessian = objective.ask(drawn, WholeHessian, point).astype(point.dtype, copy=False)
        own = absolute(hessian.diagonal()).reshape(p, -1)
    else:
        sums = objective.ask(drawn, HessianDiagonal, point)
        intercept_row, own = (part.reshape(p, -1).astype(point.dtype, copy=False) for part in sums)
    # A column that the rows drawn have missed is taken to be as common as could escape them.
    missed = ((own == 0) & face.reshape(p, -1)) * (own[0] * offer.missed) if offer.missed else 0
    if offer.missed and objective.basis.mix is not None:  # Every mixture is as long as the first.
        missed = ((own + ridge < MISSED * own[0]) & face.reshape(p, -1)) * own[0]
    diagonal = own + (UNSEEN * own[0] + tiny) + ridge + missed
    shares = _shares(objective, diagonal)

    curvature: Curvature
    if offer.rung == "diagonal":
        curvature = rungs.Diagonal.of(intercept_row * objective.basis.free[0], diagonal)
        flattest = point.dtype.type(FLATTEST)
    elif offer.rung == "whole":
        if objective.basis.mix is None:
            hessian = plus_diagonal(hessian, (ridge + missed).ravel())
        else:
            hessian = plus_diagonal(hessian + objective.penalty_hessian(), xp.ravel(missed))
        if shares is not None:
            own_shares = shares if objective.kinks is None else rungs.on_face(shares, face)
            hessian = rungs.with_gauge(hessian, own_shares)
        if xp is not np or not face.all():
            apart = xp.diag(xp.where(objective.free, diagonal.ravel(), diagonal.max()))
            hessian = xp.where(face & face[:, None], hessian, apart)
        curvature = factor = factorize(hessian, size + tiny, ROUNDINGS)
        is_regular = factor.is_regular() & ~xp.any(missed > ridge)
        flattest = factor.least_eigenvalue() ** 2 / 100
    else:
        curvature, inverse = _correlated(offer, objective, rows, drawn, point, face, diagonal)
        # Squared, since the damping hides how much flatter a nearly flat direction may be.
        flattest = inverse.diagonal(axis1=-2, axis2=-1).max(initial=1) ** -2 / 100
    if shares is not None:
        curvature = rungs.Levelled(curvature, shares)
    return Rung(curvature, point, diagonal.ravel(), flattest, is_regular)


def _correlated(
    offer: Offer,
    objective: Objective,
    rows: Drawable,
    drawn: Drawable,
    point: Array,
    face: Array,
    diagonal: Array,
) -> tuple[Curvature, Array]:
    """Return a rung of Gram matrices, and their inverses."""
    free, face = objective.basis.free, face.reshape(diagonal.shape)
    ridge = objective.spread(objective.ridge).reshape(diagonal.shape)
    gram_of = functools.partial(objective.ask, kind=SharedHessian, point=point)
    if offer.rung == "each":
        assert isinstance(rows, Curved)

        def of_logit(k: int, columns: np.ndarray) -> Array:
            gram = gram_of(rows.of_logit(k, offer.rows))
            gram = gram if len(columns) == len(gram) else gram[columns].take(columns, 1)
            seen = gram.diagonal() + ridge[columns, k]
            diagonal[columns, k] = np.where(gram.diagonal() > 0, seen, diagonal[columns, k])
            return rungs.correlation(plus_diagonal(gram, diagonal[columns, k] - gram.diagonal()))

        each = rungs.Separate.of(diagonal, face, of_logit)
        return each, each.inverses
    gram = gram_of(drawn).astype(point.dtype, copy=False) * (free & free[:, None])
    shared = rungs.correlation(plus_diagonal(gram, ridge.mean(axis=1)))
    if objective.kinks is None or has_tracer(shared):
        if (
            objective.kinks is not None
        ):  # A compiled loop has one matrix, for all the logits' faces.
            is_used = namespace(face).any(face, axis=1)
            shared = shared * (is_used & is_used[:, None])
        inverse = rungs.inverted(shared)
        return rungs.Shared(diagonal**-0.5, inverse), inverse
    on_faces = rungs.Separate.of(diagonal, face, lambda _, face: shared[face].take(face, 1))
    return on_faces, on_faces.inverses


def _shares(objective: Objective, diagonal: Array) -> Array | None:
    """Return the `shares` of `Levelled`, or None if a shift of all the logits matters."""
    if not objective.likelihood.ignores_shift:
        return None
    # Under L2 the optimum's coefficients sum to 0. With no penalty any sum will do, and
    # weighting by curvature keeps rounding error from falling on a light class.
    has_l2 = objective.l2 > 0
    if objective.basis.mix is not None:
        has_l2 = has_l2.any().reshape(1)
    weights = namespace(diagonal).where(has_l2[:, None], 1, diagonal)
    weights = weights if objective.is_present is None else weights * objective.is_present
    shares = weights / row_sums(weights)
    return shares if objective.kinks is None else shares * objective.has_no_l1[:, None]
