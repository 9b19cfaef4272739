"""The public `laplace`: uncertainty, evidence and leave-one-out for a ridge fit."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from jaxlogreg._common.wording import listed
from jaxlogreg._data.inputs import PerRow, TableLike, VectorLike
from jaxlogreg._data.reading import DataLike
from jaxlogreg._data.tables import Table
from jaxlogreg._engine.optimum import gaussian
from jaxlogreg._engine.optimum.gaussian import BLOCK_ENTRIES, Gaussian, Space
from jaxlogreg._engine.sources.finite import require_finite
from jaxlogreg.inference._information import observations
from jaxlogreg.inference._information.inference import computing, require_own_nll
from jaxlogreg.model._model import Model, logits_at, logits_of, new_rows, require_model

# The trapezoidal rule converges geometrically here. At this spacing it is exact to 1e-15.
NODES = np.arange(-40, 40.1, 0.5)
DRAWS = 4096  # Of a Sobol sequence, for more than two classes. They are good to about 1e-3.


@dataclass(frozen=True, repr=False, eq=False)
class Laplace:
    """The result of `laplace`.

    Attributes:
        log_evidence: The logarithm of the likelihood's integral over the prior.
        loo_logits: Each row's logits had it been left out with all its weight, by one Newton step:
            shape (n,), or (n, K) for K > 2. They are NaN for a row that was dropped, or that alone
            determines an unpenalised coefficient.
        loo_loss: The others' log loss per unit of weight.
    """

    __module__ = "jaxlogreg.inference"

    model: Model
    log_evidence: float
    loo_logits: np.ndarray
    loo_loss: float
    _gaussian: Gaussian

    def logit_variance(
        self, new: TableLike, *, unseen: str = "error", missing: str = "error"
    ) -> np.ndarray:
        """Return the variance of new rows' logits: shape (n,), or (n, K, K) for K > 2.

        The options are those of `Model.decision_function`.
        """
        columns = self.model.schema.columns._replace(offset=None)  # It moves no variance.
        model = replace(self.model, schema=replace(self.model.schema, columns=columns))
        table, C = new_rows(model, new, None, unseen, missing), self._gaussian.contrasts
        if table.n_dropped != table.rows.X.shape[0]:
            require_finite("X", table.rows.X, self.model.feature_names)
        variance = self._of_contrasts(table)
        if len(C) == 2:
            return np.asarray(table.blanked(variance[:, 0, 0]))
        shift = self._gaussian.shift_variance(gaussian.in_float64(table.rows.X))
        whole = (C @ variance @ C.T + shift[:, None, None]).reshape(-1, len(C) ** 2)
        return np.asarray(table.blanked(whole)).reshape(-1, len(C), len(C))

    def predict_proba(
        self,
        new: TableLike,
        *,
        offset: VectorLike | None = None,
        unseen: str = "error",
        missing: str = "error",
    ) -> np.ndarray:
        """Return each class's probability averaged over the Gaussian, shape (n, K).

        The options are those of `Model.decision_function`.
        """
        table, C = new_rows(self.model, new, offset, unseen, missing), self._gaussian.contrasts
        logits, variance = np.asarray(logits_of(self.model, table)), self._of_contrasts(table)
        proba, size = np.empty((len(logits), len(C))), BLOCK_ENTRIES // (DRAWS * len(C)) + 1
        draws = _normal_draws(len(C) - 1) if len(C) > 2 else None
        for first in range(0, len(logits), size):
            own = slice(first, first + size)
            if draws is None:
                sd = np.sqrt(variance[own, 0])
                proba[own] = np.transpose([_mean_sigmoid(s * logits[own], sd) for s in (-1, 1)])
            else:
                squares, axes = np.linalg.eigh(variance[own])
                root = C @ (axes * np.sqrt(squares.clip(0))[:, None])[..., ::-1]
                proba[own] = special.softmax(logits[own, :, None] + root @ draws, axis=1).mean(-1)
        return np.asarray(table.blanked(proba))

    def _of_contrasts(self, table: Table) -> np.ndarray:
        with computing(self.model):
            return self._gaussian.variance(gaussian.in_float64(table.rows.X))

    def __repr__(self) -> str:
        return (
            f"Laplace: log evidence {self.log_evidence:.6g}, leave-one-out loss {self.loo_loss:.4g}"
        )


def laplace(
    model: Model,
    X: DataLike,
    y: VectorLike | None = None,
    *,
    sample_weight: VectorLike | None = None,
    offset: VectorLike | None = None,
) -> Laplace:
    """Return the Gaussian at a fit's optimum, with its evidence and its leave-one-out logits.

    The prior has the precision `l2`, and a density of 1 wherever there is no penalty. With more
    than two classes, that flat part lies in the subspace that sums to 0.

    Args:
        model: A ridge fit, or an unpenalised one.
        X: As for `summarize`, like `y`, `sample_weight` and `offset`.

    Example:
        >>> import numpy as np, jaxlogreg as jlr
        >>> X, y = np.arange(1.0, 9.0).reshape(-1, 1), [0, 0, 1, 0, 1, 0, 1, 1]
        >>> posterior = jlr.laplace(jlr.fit(X, y, l2=1), X, y)
        >>> posterior.logit_variance([[4.5], [20]]).round(1).tolist()
        [0.7, 33.7]
    """
    require_model(model, "laplace")
    _require_ridge(model)
    with computing(model):
        data = observations.read(model, X, PerRow(y, sample_weight, offset))
        gaussian.require_room(data.tally.n_rows, len(model.coef), len(model.classes))
        table = None if data.given is None else data.given.table
        rows = gaussian.on_host(data.source, None if table is None else table.rows.X)
        l2 = np.asarray(model.restraints.l2, float)
        counted, logits = rows.weight > 0, np.array(logits_at(model, rows))
        space = Space(rows, l2, ~np.asarray(model.is_aliased), model.schema.fit_intercept)
        posterior = Gaussian(space, 1.0, logits[counted], rows.y[counted], rows.weight[counted])
        require_own_nll(model, nll := posterior.nll())
        left_out = posterior.left_out()
        logits[counted] = left_out.logits
    penalty = (l2 * np.asarray(model.coef, float).T ** 2).sum() / 2
    return Laplace(
        model,
        log_evidence=float(posterior.log_volume - nll - penalty),
        loo_logits=np.asarray(logits if table is None else table.blanked(logits)),
        loo_loss=left_out.mean(rows.weight[counted])[0],
        _gaussian=posterior,
    )


def _require_ridge(model: Model) -> None:
    restraints, is_absent = model.restraints, np.isinf(model.intercept)
    if restraints.has_l1:
        reason = "A lasso has a kink at its optimum, and no Gaussian fits there. Use l2 alone."
    elif restraints.is_bounded.any():
        reason = "The fit has bounds, which a Gaussian would cross. Fit without them."
    elif not model.schema.link.is_logistic:
        reason = "Your own loss need not be a likelihood. Bootstrap the fit with jax.vmap instead."
    elif model.schema.firth:
        reason = "Firth's penalty is no Gaussian prior. Use l2 instead, or jlr.summarize."
    elif not model.converged:
        reason = "The fit has not converged. Fit again with the default solver and limits."
    elif np.isnan(restraints.l2).any():
        reason = "The model's file does not say what its penalty was. Fit it again."
    elif is_absent.any():
        absent = listed(model.classes[is_absent].tolist())
        reason = f"No row has the class {absent}, so its intercept is infinite. Fit without it."
    else:
        return
    raise ValueError(f"laplace cannot take this model. {reason}")


def _mean_sigmoid(mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Return the chance that a normal variable beats a logistic one, summing over the narrower."""
    normal, logistic = np.exp(-(NODES**2) / 2), special.expit(NODES) * special.expit(-NODES)
    over_normal = special.expit(mean[:, None] + sd * NODES) @ normal / normal.sum()
    over_logistic = special.ndtr((mean[:, None] - NODES) / sd.clip(1)) @ logistic / logistic.sum()
    return np.where(sd[:, 0] <= 1, over_normal, over_logistic)


def _normal_draws(dimensions: int) -> np.ndarray:
    from scipy.stats import qmc

    half = special.ndtri(qmc.Sobol(dimensions, seed=0).random(DRAWS // 2) + 2.0**-31)
    return np.r_[half, -half].T
