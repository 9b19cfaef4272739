"""The textbook: logistic regression's likelihood and its hand-derived derivatives.

Pure functions, arrays in and arrays out. There is no intercept: add a column of ones for one.
Everything faster in the package is tested against this module.
"""

import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid

from jaxlogreg._common.arrays import Array, has_tracer, matmul
from jaxlogreg._common.precision import keeps_float64, to_jax

__all__ = ["gradient", "hessian", "nll", "probability"]


@keeps_float64
def probability(coef: Array, X: Array, *, offset: Array | None = None) -> Array:
    """Return yhat, each row's probability that y = 1: sigmoid(x_i . coef + offset_i).

    Args:
        coef: Coefficients, shape (d,).
        X: One row per observation, shape (n, d).
        offset: A known term added to each logit, shape (n,).

    Example:
        >>> import jax.numpy as jnp, jaxlogreg as jlr
        >>> jlr.core.probability(jnp.zeros(1), jnp.array([[4.0]])).tolist()
        [0.5]
    """
    return sigmoid(_logits(coef, to_jax(X), offset))


@keeps_float64
def nll(
    coef: Array,
    X: Array,
    y: Array,
    *,
    sample_weight: Array | None = None,
    offset: Array | None = None,
) -> Array:
    """Return the negative log-likelihood: -sum_i w_i [y_i log yhat_i + (1 - y_i) log(1 - yhat_i)].

    Args:
        coef: Coefficients, shape (d,).
        X: One row per observation, shape (n, d).
        y: Outcomes between 0 and 1, shape (n,).
        sample_weight: How many times each row counts, shape (n,).
        offset: A known term added to each logit, shape (n,).

    Example:
        >>> import jax.numpy as jnp, jaxlogreg as jlr
        >>> float(jlr.core.nll(jnp.array([-800.0]), jnp.ones((1, 1)), jnp.ones(1)))
        800.0
    """
    logits = _logits(coef, to_jax(X), offset)
    y, w = _outcomes(y, sample_weight, logits)
    return jnp.sum(w * (y * _softplus(-logits) + (1 - y) * _softplus(logits)))


@keeps_float64
def gradient(
    coef: Array,
    X: Array,
    y: Array,
    *,
    sample_weight: Array | None = None,
    offset: Array | None = None,
) -> Array:
    """Return the gradient of `nll`, derived by hand: sum_i w_i (yhat_i - y_i) x_i.

    The arguments are those of `nll`.

    Example:
        >>> import jax.numpy as jnp, jaxlogreg as jlr
        >>> jlr.core.gradient(jnp.zeros(1), jnp.array([[4.0]]), jnp.ones(1)).tolist()
        [-2.0]
    """
    X = to_jax(X)
    logits = _logits(coef, X, offset)
    y, w = _outcomes(y, sample_weight, logits)
    # Equal to yhat - y, but keeps its digits when yhat rounds to 1.
    residual = (1 - y) * sigmoid(logits) - y * sigmoid(-logits)
    return matmul(X.T, w * residual)


@keeps_float64
def hessian(
    coef: Array,
    X: Array,
    y: Array,
    *,
    sample_weight: Array | None = None,
    offset: Array | None = None,
) -> Array:
    """Return the Hessian of `nll`, derived by hand: sum_i w_i yhat_i (1 - yhat_i) x_i x_i'.

    The arguments are those of `nll`. The result does not depend on y.

    Example:
        >>> import jax.numpy as jnp, jaxlogreg as jlr
        >>> jlr.core.hessian(jnp.zeros(1), jnp.array([[4.0]]), jnp.ones(1)).tolist()
        [[4.0]]
    """
    X = to_jax(X)
    logits = _logits(coef, X, offset)
    _, w = _outcomes(y, sample_weight, logits)
    return matmul(X.T * (w * sigmoid(logits) * sigmoid(-logits)), X)


def _softplus(z: Array) -> Array:
    """Return log(1 + exp(z)), which is -log sigmoid(-z), with no custom derivative.

    Both branches are exact identities, so autodiff is right at z = 0, unlike with max and abs.
    """
    return jnp.where(z > 0, z, 0) + jnp.log1p(jnp.exp(jnp.where(z > 0, -z, z)))


def _logits(coef: Array, X: Array, offset: Array | None) -> Array:
    coef = to_jax(coef)
    if X.ndim != 2 or coef.shape != X.shape[1:]:
        raise ValueError(
            f"X has shape {X.shape} and coef {coef.shape}. Pass X as (n, d) and coef as (d,)."
        )
    logits = matmul(X, coef.astype(jnp.result_type(coef, X, float)))
    return logits if offset is None else logits + _per_row("offset", offset, logits)


def _outcomes(y: Array, sample_weight: Array | None, logits: Array) -> tuple[Array, Array | int]:
    if not has_tracer(y) and np.any((np.asarray(y) < 0) | (np.asarray(y) > 1)):
        raise ValueError("y has values outside [0, 1]. Code the two classes as 0 and 1.")
    w = 1 if sample_weight is None else _per_row("sample_weight", sample_weight, logits)
    return _per_row("y", y, logits), w


def _per_row(name: str, values: Array, logits: Array) -> Array:
    values = to_jax(values, logits.dtype)
    if values.shape != logits.shape:
        raise ValueError(
            f"{name} has shape {values.shape}, but X has {len(logits)} rows. "
            f"Pass one value per row, with shape {logits.shape}."
        )
    return values
