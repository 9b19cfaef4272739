"""Measures of the whole fit, and average marginal effects."""

import numpy as np
from scipy import special

from jaxlogreg._fitting.fit import fit
from jaxlogreg._model.model import Model
from jaxlogreg._objective.evaluation import Rows


def of_fit(model: Model, rows: Rows, n_estimates: int, n: float) -> dict[str, float]:
    """Return the log-likelihood and what follows from it, as R's glm defines them."""
    _, y, w, offset = rows
    nll, least, constant = float(model.nll), 0.0, 0.0
    if len(model.classes) == 2:
        least = w @ (special.entr(y) + special.entr(1 - y))
        # Grouped data have a binomial coefficient. It is 1 wherever y is 0 or 1.
        constant = np.sum(
            special.gammaln(w + 1) - special.gammaln(w * y + 1) - special.gammaln(w * (1 - y) + 1)
        )
    nothing, given = np.zeros((len(y), 1)), offset if model.schema.columns.has_offset else None
    null = fit(
        nothing, y, l2=1, sample_weight=w, offset=given, fit_intercept=model.schema.fit_intercept
    )
    return {
        "n": n,
        "log_likelihood": constant - nll,
        "deviance": 2 * (nll - least),
        "null_deviance": 2 * (null.nll - least),
        "aic": 2 * (nll - constant) + 2 * n_estimates,
        "bic": 2 * (nll - constant) + np.log(n) * n_estimates,
        "pseudo_r2": 1 - nll / null.nll,
    }


def marginal_effects(model: Model, rows: Rows, coef: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Return each column's average effect on each class's probability, shape (d, K).

    For a number that is the slope. For a level, it is the change from the reference level.

    Args:
        model: The fit.
        rows: Its data.
        coef: Against the first class, shape (d, K), as are the `logits`, shape (n, K).
        logits: See `coef`.
    """
    share = rows.weight / rows.weight.sum()
    p = special.softmax(logits, axis=1)
    effects, first = coef * (share @ p) - coef @ (p.T * share @ p), 0
    for term in model.schema.columns.terms or ():
        own = slice(first, first := first + len(term.names))
        if term.levels is not None:
            without = logits - rows.X[:, own] @ coef[own]
            base = 0 * coef[0] if term.reference is not None else coef[own][0]
            means = [share @ special.softmax(without + row, axis=1) for row in (base, *coef[own])]
            effects[own] = np.reshape(means[1:], (-1, p.shape[1])) - means[0]
    return effects
