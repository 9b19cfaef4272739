"""What `fit` asks the engine to solve, and what it gets back."""

from typing import Any, NamedTuple

from jaxlogreg._arrays import Array, namespace
from jaxlogreg._engine.likelihoods.terms import Likelihood
from jaxlogreg._engine.objective.objective import Objective
from jaxlogreg._engine.solver.loop import Progress
from jaxlogreg._engine.solver.state import RUNNING


class Problem(NamedTuple):
    """The numbers of a validated call of `fit`, apart from its rows. It is a pytree.

    Attributes:
        l2: One strength per column, after a 0 for the intercept.
        l1: Likewise, or None if there is no L1 term.
        unpenalised: The numbers of the columns that have neither; None if a penalty is traced.
        rounding: The relative error to expect in each column of X.
        init: The intercept and coefficients to start from, if the caller gave them.
        optimizer: The caller's own `GradientAscent` or `Optax`, if any.
        fault: The status that bad values have earned already, or `RUNNING`.
        is_present: Which of the caller's classes the likelihood has; None if it has all.
    """

    likelihood: Likelihood
    l2: Array
    l1: Array
    unpenalised: Array
    rounding: Array
    fit_intercept: Array
    init: tuple[Array, Array] | None
    optimizer: Any
    tol: Array
    max_iter: Array
    fault: Array = RUNNING.value
    is_present: Array = None

    @property
    def penalised(self) -> Array:
        return (self.l2 > 0) | (False if self.l1 is None else self.l1 > 0)

    def scaled(self, share: float) -> "Problem":
        """Return the problem whose penalties mean the same per row for a share of the rows."""
        return self._replace(l2=share * self.l2, l1=None if self.l1 is None else share * self.l1)

    def in_units(self, deviations: Array) -> "Problem":
        """Return the problem that penalises each coefficient times its column's deviation."""
        units = namespace(deviations).append(1, deviations)
        return self._replace(l2=self.l2 * units**2, l1=None if self.l1 is None else self.l1 * units)


class Task(NamedTuple):
    """A problem whose rows have been surveyed: all that a stage needs.

    Attributes:
        coarse: A sample of about 40 rows a parameter, enough to find a start; or None.
        fine: A sample whose Hessian costs about as much as one pass over all the rows; or None.
        totals: The `Totals` of the rows.
        floor: See `Exact`.
    """

    objective: Objective
    source: Any
    coarse: Any
    fine: Any
    totals: Any
    tol: Array
    floor: Array

    def rows(self, name: str) -> Any:
        """Return the source of "all" the rows, or of a sample. A small table is its own sample."""
        sample = {"coarse": self.coarse, "fine": self.fine, "all": None}[name]
        return self.source if sample is None else sample


class Outcome(NamedTuple):
    """Where a run ended, in the coordinates of `task`.

    Attributes:
        span: The `Span` of the rows, if the run was really that of `inner`.
        inner: Also, for a caller's optimizer, an outcome in the plan's own coordinates.
        is_fallback: Whether the plan that ended the run was not the first.
        infinite: Which of the intercept and the columns have infinite estimates, if known.
    """

    task: Task
    progress: Progress
    span: Any = None
    inner: Any = None
    infinite: Array = None
    is_fallback: Any = None
    monitored: Any = None

    def with_status(self, status: Array) -> "Outcome":
        return self._replace(
            progress=self.progress._replace(status=namespace(status).int32(status))
        )


class Solution(NamedTuple):
    """An outcome in the caller's own units.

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
    monitored: Any = None
