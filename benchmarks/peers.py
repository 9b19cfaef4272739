"""The contestants. Each takes X, y and a tolerance, and returns the intercept and coefficients.

All minimise sum(NLL) + |coef|^2 / 2. A library is imported by its outer function, outside the time.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

Fit = Callable[[Any, np.ndarray, float], tuple[Any, Any]]


def jaxlogreg(method: str) -> Fit:
    import jaxlogreg as jlr

    def fit(X: Any, y: np.ndarray, tol: float) -> tuple[Any, Any]:
        model = jlr.fit(X, y, l2=1.0, tol=None if method == "default" else tol)
        return model.intercept, model.coef

    return fit


def scikit_learn(method: str) -> Fit:
    from sklearn.linear_model import LogisticRegression

    def fit(X: Any, y: np.ndarray, tol: float) -> tuple[Any, Any]:
        model = LogisticRegression(solver=method, tol=tol, max_iter=2000).fit(X, y)
        return model.intercept_.squeeze(), model.coef_.T.squeeze()

    return fit


def statsmodels(method: str) -> Fit:
    from statsmodels.base._penalized import PenalizedMixin
    from statsmodels.base._penalties import L2
    from statsmodels.discrete.discrete_model import Logit

    class Ridge(PenalizedMixin, Logit):
        pass

    def fit(X: Any, y: np.ndarray, tol: float) -> tuple[Any, Any]:
        penalty = L2(weights=np.r_[0, np.ones(X.shape[1])])
        design = np.column_stack([np.ones(len(y)), X])
        model = Ridge(y, design, penal=penalty, pen_weight=0.5, check_rank=False, hasconst=True)
        stop = {"tol": 100 * tol} if method == "newton" else {"pgtol": tol, "factr": 1}
        params = model.fit(
            method=method, disp=False, maxiter=2000, skip_hessian=True, **stop
        ).params
        return params[0], params[1:]

    return fit


def glum(method: str) -> Fit:
    from glum import GeneralizedLinearRegressor

    def fit(X: Any, y: np.ndarray, tol: float) -> tuple[Any, Any]:
        model = GeneralizedLinearRegressor(
            family="binomial", alpha=1 / len(y), l1_ratio=0, solver=method, gradient_tol=tol
        ).fit(X, y)
        return model.intercept_, model.coef_

    return fit


def optax_lbfgs(method: str) -> Fit:
    """`optax.lbfgs` in one compiled loop, given standardised coordinates and a long memory."""
    import jax
    import jax.numpy as jnp
    import optax

    jax.config.update("jax_enable_x64", True)

    @jax.jit
    def fit(X: Any, y: Any, tol: float) -> tuple[Any, Any]:
        mean, sd = X.mean(axis=0), X.std(axis=0)

        def raw(theta: Any) -> tuple[Any, Any]:
            return theta[0] - mean @ (theta[1:] / sd), theta[1:] / sd

        def loss(theta: Any) -> Any:
            intercept, coef = raw(theta)
            nll = optax.sigmoid_binary_cross_entropy(X @ coef + intercept, y).sum()
            return (nll + coef @ coef / 2) / len(y)

        def step(carry: tuple[Any, Any]) -> tuple[Any, Any]:
            theta, state = carry
            value, grad = optax.value_and_grad_from_state(loss)(theta, state=state)
            update, state = lbfgs.update(grad, state, theta, value=value, grad=grad, value_fn=loss)
            return theta + update, state

        def goes_on(carry: tuple[Any, Any]) -> Any:
            count, grad = (optax.tree.get(carry[1], key) for key in ("count", "grad"))
            return (count == 0) | ((jnp.abs(grad).max() > tol) & (count < 2000))

        lbfgs, start = optax.lbfgs(memory_size=30), jnp.zeros(X.shape[1] + 1)
        return raw(jax.lax.while_loop(goes_on, step, (start, lbfgs.init(start)))[0])

    return lambda X, y, tol: jax.device_get(fit(X, y, tol))


def methods(library: Callable[[str], Fit], *names: str) -> dict[str, Callable[[], Fit]]:
    return {name: functools.partial(library, name) for name in names}


LIBRARIES = {
    "jaxlogreg": methods(jaxlogreg, "default", "tol"),
    "scikit-learn": methods(scikit_learn, "newton-cholesky", "newton-cg", "lbfgs"),
    "statsmodels": methods(statsmodels, "newton", "lbfgs"),
    "glum": methods(glum, "irls-ls", "lbfgs"),
    "optax": methods(optax_lbfgs, "lbfgs"),
}
