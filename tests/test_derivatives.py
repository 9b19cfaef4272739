"""Derivatives of the solution, against finite differences of refits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import QUASI_X, QUASI_Y, sample

import jaxlogreg as jlr

pytestmark = pytest.mark.usefixtures("x64")


def logits_after_refit(data, probe, solver="auto"):
    model = jlr.fit(**data, solver=solver)
    return jnp.tanh(model.decision_function(probe, offset=jnp.zeros(2))).sum() + model.nll / 100


def along(t, data, direction, probe):
    return logits_after_refit(jax.tree.map(lambda a, b: a + t * b, data, direction), probe)


@jax.jit
def derivatives(data, direction, probe):
    reverse = jax.grad(logits_after_refit)(data, probe)
    forward, second = jax.jvp(
        lambda t: jax.value_and_grad(along)(t, data, direction, probe), [0.0], [1.0]
    )[1]
    return forward, sum(jnp.vdot(reverse[key], direction[key]) for key in data), second


@settings(max_examples=30)
@given(
    seed=st.integers(0, 1000),
    moved=st.sampled_from(["X", "y", "l2", "sample_weight", "offset"]),
    units=st.sampled_from([(1, 1, 1), (1e-7, 1, 1e7), (1e5, 1e5, 1e-3)]),
)
def test_derivatives_equal_differences_of_refits(seed, moved, units):
    (X, y), rng, units = sample(seed=seed), np.random.default_rng(seed), np.array(units)
    sizes = {"X": units, "y": 0.5, "l2": units**2, "sample_weight": 1, "offset": 1}
    data = {
        "X": (X + np.array([100, 0, 0])) * units,
        "y": 0.1 + 0.8 * y,
        "l2": units**2 * 2.0,
        "sample_weight": rng.uniform(0.5, 2, 120),
        "offset": rng.normal(size=120),
    }
    direction = {k: (k == moved) * sizes[k] * rng.uniform(-1, 1, v.shape) for k, v in data.items()}
    rest, h = (data, direction, data["X"][:2]), 0.01
    # Ordinary calls, so the differences share no derivative code with the left-hand sides.
    f = np.array([along(k * h, *rest) for k in range(-2, 3)])
    forward, reverse, second = derivatives(*rest)
    # Five-point formulas leave h^4 = 1e-8, and the second divides the fits' error by h^2.
    np.testing.assert_allclose([forward, reverse], f @ [1, -8, 0, 8, -1] / (12 * h), atol=1e-7)
    np.testing.assert_allclose(second, f @ [-1, 16, -30, 16, -1] / (12 * h**2), atol=1e-5)


@pytest.mark.parametrize("solver", ["lbfgs", jlr.GradientAscent(0.02), optax.lbfgs()])
def test_every_solver_has_the_same_derivative(solver):
    X, y = sample()
    want = (jlr.fit(X, y, l2=2.001).coef[0] - jlr.fit(X, y, l2=1.999).coef[0]) / 0.002
    got = jax.grad(lambda l2: jlr.fit(X, y, l2=l2, solver=solver).coef[0])(2.0)
    assert got == pytest.approx(want, rel=1e-6)


def test_a_row_of_weight_zero_still_has_an_influence():
    (X, y), weight = sample(), (np.arange(120) > 0) * 1.0

    def slope(w):
        return jlr.fit(X, y, sample_weight=w).coef[0]

    want = (slope(weight + 1e-6 * (1 - weight)) - slope(weight)) / 1e-6
    assert jax.grad(slope)(weight)[0] == pytest.approx(want, rel=1e-4)


def test_a_fit_that_did_not_converge_has_nan_derivatives():
    def slope(l2, limit):
        return jlr.fit(QUASI_X, QUASI_Y, l2=l2, max_iter=limit).coef[0]

    l2s, limits = jnp.array([1.0, 0, 1]), jnp.array([50, 50, 1])
    for transform in (jax.grad, jax.jacfwd):
        assert np.isnan(jax.vmap(transform(slope))(l2s, limits)).tolist() == [False, True, True]


def test_memory_does_not_grow_with_the_iteration_count():
    X, y = sample()

    def memory(limit):
        slope = jax.grad(
            lambda X: jlr.fit(X, y, solver=jlr.GradientAscent(0.01), max_iter=limit).nll
        )
        return jax.jit(slope).lower(X).compile().memory_analysis().temp_size_in_bytes

    assert memory(100_000) == memory(10)
