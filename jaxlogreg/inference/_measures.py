"""Measures of the whole fit, and average marginal effects."""

from collections import Counter

import numpy as np
from scipy import special

from jaxlogreg._common.arrays import Array
from jaxlogreg._common.linalg import triangle
from jaxlogreg._data.formulas.syntax import parse
from jaxlogreg._data.streams import Stream
from jaxlogreg._engine.objective.rows import Rows
from jaxlogreg._engine.sources.source import Resident
from jaxlogreg.fitting._fit import fit
from jaxlogreg.inference._information.inference import Inference
from jaxlogreg.inference._information.whitened import FittedRows, Whitened, against_first
from jaxlogreg.model._model import Model

CONSTANT = 1e-6  # Shares that were stored in float32 add up to 1 to about 7 digits.


def of_fit(model: Model, inference: Inference) -> dict[str, float]:
    """Return the log-likelihood and what follows from it, as R's glm defines them.

    Sampling weights give no likelihood, and so no AIC or BIC.
    """
    whitened, n = inference.fit, inference.n
    tally, unit = whitened.data.tally, whitened.unit
    nll, null_nll = float(model.nll), _null_nll(model, whitened)
    log_likelihood = np.nan if inference.method.sampling else tally.log_binomial - nll
    counts = tally.class_rows if inference.method.sampling else tally.class_weights
    return {
        "n": n,
        "trials": n if inference.method.sampling else float(tally.weight),
        "events": float(counts[1]) if len(counts) == 2 else np.nan,
        "log_likelihood": log_likelihood,
        "deviance": 2 * (nll - tally.saturated_nll) / unit,
        "null_deviance": 2 * (null_nll - tally.saturated_nll) / unit,
        "aic": -2 * log_likelihood + 2 * whitened.size,
        "bic": -2 * log_likelihood + np.log(n) * whitened.size,
        "pseudo_r2": 1 - nll / null_nll,
    }


def marginal_effects(model: Model, whitened: Whitened) -> np.ndarray:
    """Return each column's average effect on each class's probability, shape (d, K).

    For a number that is the slope. For a column of 0 and 1 it is the change from 0 to 1, and for
    a level, the change from the reference level. A constant column has none, and nor has one that
    cannot change by itself, such as an interaction's or one that is also the offset.
    """
    tally, coef = whitened.data.tally, whitened.theta[1:]
    zero, has_effect = np.zeros(coef.shape[1]), np.zeros(len(coef), bool)
    terms, formula = model.schema.columns.model_terms, model.schema.columns.coding
    uses = Counter(variable for term in terms for variable in term.variables)
    uses.update(variable for text in formula.offsets for variable in parse(text).variables())
    if whitened.data.offset_column is not None:
        uses[whitened.data.offset_column] += 1
    contrasts = []
    for term, (factor, *others) in zip(terms, formula.products, strict=True):
        if others or factor.variable is None or uses[factor.variable] > 1:
            continue
        own = term.columns
        has_effect[own] = True
        if factor.levels:
            contrasts.append((own, coef[own][0] if factor.reference is None else zero))
        elif tally.is_indicator[own].all():
            contrasts.append((own, zero))
    total = sum(_summed_effects(block, coef, contrasts) for block in whitened.blocks())
    effects = total / (tally.weight / whitened.unit)
    return np.where((has_effect & (tally.low < tally.high))[:, None], effects, np.nan)


def _summed_effects(
    block: FittedRows, coef: np.ndarray, contrasts: list[tuple[slice, np.ndarray]]
) -> np.ndarray:
    """Return the weighted sum of some rows' effects.

    Args:
        block: The rows.
        coef: Against the first class, shape (d, K).
        contrasts: Each set of indicators, and what its reference level adds to the logits.
    """
    X, _, weight, _ = block.rows
    logits = against_first(block.logits.reshape(len(X), -1))
    p = special.softmax(logits, axis=1)
    effects = coef * (weight @ p) - coef @ (p.T * weight @ p)
    for own, reference in contrasts:
        without = logits - X[:, own] @ coef[own]
        # The classes go first, since NumPy is slow to sum along a short last axis.
        added = np.ascontiguousarray(np.vstack([reference, coef[own]]).T)
        by_level = np.ascontiguousarray(without.T)[:, None] + added[:, :, None]
        sums = (special.softmax(by_level, axis=0) @ weight).T
        effects[own] = sums[1:] - sums[0]
    return effects


def _null_nll(model: Model, whitened: Whitened) -> float:
    """Return the nll of the model with no columns, for the caller's own weights."""
    source, tally = whitened.data.source, whitened.data.tally
    has_constant = model.schema.fit_intercept or _spans_a_constant(whitened)
    if not model.schema.columns.has_offset:
        if has_constant:
            return tally.weight * special.entr(tally.class_weights / tally.weight).sum()
        return tally.weight * np.log(len(tally.class_weights))

    def without_columns(rows: Rows) -> tuple[np.ndarray, ...]:
        return np.zeros((len(rows.y), 1)), *map(np.asarray, rows[1:])

    if isinstance(source, Resident):
        X, y, weight, offset = without_columns(source.rows)
        null = fit(X, y, l2=1, sample_weight=weight, offset=offset, fit_intercept=has_constant)
    else:
        stream = Stream(lambda: map(without_columns, source.chunks()))
        null = fit(stream, l2=1, fit_intercept=has_constant)
    return float(null.nll)


def _spans_a_constant(whitened: Whitened) -> bool:
    """Return whether the columns hold an intercept: a constant, or every level's indicator."""
    R: Array = np.zeros((whitened.free.sum() + 1,) * 2)
    for block in whitened.blocks():
        Z = whitened.design(block.rows.X)
        R = triangle(np.vstack([R, np.c_[Z, np.ones(len(Z))]]))
    # The last entry is the length of what the columns leave of a column of ones.
    return bool(abs(R[-1, -1]) < CONSTANT * np.sqrt(whitened.data.tally.n_rows))
