"""What `fit` hands to the code that solves, and what it gets back."""

from typing import NamedTuple

from jaxlogreg._arrays import Array, namespace
from jaxlogreg._objective.basis import Basis
from jaxlogreg._objective.likelihood import Likelihood
from jaxlogreg._objective.objective import Objective, Rows
from jaxlogreg._solvers.drivers import Run
from jaxlogreg._solvers.first_order import GradientAscent, Optax
from jaxlogreg._solvers.newton import Newton

# Newton needs about 30 steps to recognise separation, and 2.3 more for each power of ten in an
# outlier. An ordinary fit takes fewer than 10.
MOST_STEPS = 200


class Problem(NamedTuple):
    """A validated call of `fit`, apart from its rows.

    Attributes:
        l2: One strength per column, after a 0 for the intercept.
        init: The intercept and coefficients to start from, if the caller gave them.
    """

    names: tuple[str, ...]
    likelihood: Likelihood
    l2: Array
    fit_intercept: bool
    init: tuple[Array, Array] | None
    solver: str | GradientAscent | Optax
    tol: Array
    max_iter: int | None

    def start(self, basis: Basis, rows: Rows) -> Array:
        """Return the caller's start, or else the intercept that fits `rows` on average."""
        if self.init is not None:
            return basis.from_raw(*self.init)
        xp, share = namespace(rows), rows.weight / rows.weight.sum()
        intercept = self.likelihood.null_intercept(rows.y, share) - (share * rows.offset).sum()
        return basis.from_raw(intercept, xp.zeros_like(basis.centre))

    def newton(self, rows: Rows) -> Newton:
        # With every column penalised an optimum exists, however small the objective gets.
        size = self.likelihood.size(rows.y, rows.weight) * (self.l2[1:] == 0).any()
        return Newton(self.tol, namespace(size).asarray(size) / 1000)


class Solution(NamedTuple):
    """Where a solver ended, in the caller's own units.

    Attributes:
        free: False for the aliased columns, and for an intercept that was not asked for.
    """

    intercept: Array
    coef: Array
    free: Array
    status: Array
    nll: Array
    n_iter: Array
    history: Array

    @classmethod
    def of(cls, objective: Objective, run: Run) -> "Solution":
        state, basis = run.state, objective.basis
        intercept, coef = basis.to_raw(namespace(state).where(basis.free, state.point, 0))
        nll = state.value - objective.penalty(state.point)
        return cls(intercept, coef, basis.free, state.status, nll, state.n_iter, run.history)
