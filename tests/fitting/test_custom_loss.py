"""The caller's own loss."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from jax.scipy.special import log_ndtr, ndtr
from support import QUASI_X, QUASI_Y, estimates, hard_case, sample, slow, slow_except

import jaxlogreg as jlr


def probit(logit, y):
    return -log_ndtr((2 * y - 1) * logit)


def focal(logit, y, power=2.0):
    margin = (2 * y - 1) * logit
    return -(jax.nn.sigmoid(-margin) ** power) * jax.nn.log_sigmoid(margin)


@pytest.mark.parametrize(
    ("n", "solver"),
    [
        (120, "auto"),
        (120, "lbfgs"),
        (120, optax.adam(0.1)),
        (120, jlr.GradientAscent(0.005)),
        (30_000, "auto"),
    ],
)
def test_probit_matches_statsmodels(n, solver):
    X, y = sample(n)
    model = jlr.fit(X, y, loss=probit, inverse_link=ndtr, solver=solver)
    peer = sm.Probit(y, sm.add_constant(X)).fit(disp=False, tol=1e-12)
    np.testing.assert_allclose(estimates(model), peer.params, rtol=1e-6)
    np.testing.assert_allclose(model.predict_proba(X)[:, 1], peer.predict(), atol=1e-6)


@pytest.mark.parametrize("name", ["timestamp", "junk of weight zero", "separated but penalised"])
@pytest.mark.parametrize("factor", [1, 1e-12])
def test_the_logistic_loss_written_out_gives_the_built_in_answer(name, factor):
    X, y, options = hard_case(name)
    want = jlr.fit(X, y, **options)
    options["l2"] = factor * options.get("l2", 0)
    model = jlr.fit(X, 2 * y - 1, loss=lambda z, y: factor * jax.nn.softplus(-y * z), **options)
    np.testing.assert_allclose(estimates(model), estimates(want), rtol=1e-7)
    assert model.classes.tolist() == [-1, 1]


def test_counts_arrive_unchanged_and_junk_may_overflow():
    X, _, options = hard_case("junk of weight zero")
    y, kept = np.arange(120) % 7, options["sample_weight"] > 0
    model = jlr.fit(X, y, loss=lambda z, y: jnp.exp(z) - jnp.arange(7.0)[y] * z, **options)
    peer = sm.Poisson(y[kept], sm.add_constant(X[kept])).fit(disp=False, tol=1e-12)
    np.testing.assert_allclose(estimates(model), peer.params, rtol=1e-6)
    with pytest.raises(ValueError, match="did not hold classes"):
        model.predict(X[kept])


@pytest.mark.parametrize("loss", [focal, lambda z, y: (jax.nn.sigmoid(z) - y) ** 2])
def test_negative_curvature_still_descends_to_a_local_minimum(x64, loss):
    X, y = sample()
    model = jlr.fit(X, y, loss=loss, l2=0.01, init=[-4.0, 4, -4])

    def objective(theta):
        return loss(theta[0] + X @ theta[1:], y).sum() + 0.005 * theta[1:] @ theta[1:]

    assert np.abs(jax.jit(jax.grad(objective))(estimates(model))).max() < 1e-7
    assert np.linalg.eigvalsh(jax.jit(jax.hessian(objective))(estimates(model)))[0] > 0
    assert np.all(np.diff(model.history) < 1e-12)


@slow
def test_derivatives_reach_values_that_the_loss_closes_over(x64):
    X, y = sample()

    def slope(power):
        return jlr.fit(X, y, loss=lambda z, y: focal(z, y, power)).coef[0]

    want = (slope(2.0001) - slope(1.9999)) / 0.0002
    assert jax.grad(slope)(2.0) == pytest.approx(want, rel=1e-6)
    assert jax.jit(jax.vmap(jax.grad(slope)))(jnp.array([1.0, 2]))[1] == pytest.approx(
        want, rel=1e-6
    )


def test_a_loss_that_reads_a_variable_sees_its_new_value():
    (X, y), settings = sample(), {"scale": 1.0}

    def loss(logit, y):
        return probit(settings["scale"] * logit, y)

    before = jlr.fit(X, y, loss=loss)
    settings["scale"] = 2.0
    np.testing.assert_allclose(jlr.fit(X, y, loss=loss).coef, before.coef / 2, rtol=1e-7)


def test_no_sigmoid_is_assumed():
    X, y = sample()
    with pytest.raises(ValueError, match="Pass inverse_link="):
        jlr.fit(X, y, loss=probit).predict_proba(X)


@pytest.mark.parametrize("loss", slow_except(0, of=[lambda z, y: jnp.exp((1 - 2 * y) * z), probit]))
def test_no_finite_minimum_is_an_error(loss):
    with pytest.raises(jlr.ConvergenceError, match="no finite minimum"):
        jlr.fit(QUASI_X, QUASI_Y, loss=loss)


@pytest.mark.parametrize(
    ("loss", "message"),
    [(lambda z, y: np.exp(z), "cannot trace"), (lambda z, y: jnp.array([z, y]), "one number")],
)
def test_unusable_losses_are_explained(loss, message):
    with pytest.raises(ValueError, match=message):
        jlr.fit(*sample(), loss=loss)
