"""An optimizer in `fit` against the loop that one would write."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import classes_sample

import jaxlogreg as jlr

pytestmark = [
    pytest.mark.usefixtures("x64"),
    pytest.mark.filterwarnings("ignore::jaxlogreg.ConvergenceWarning"),
]

X, y = classes_sample()
X = np.c_[X + 1, X[:, 0] + 1]  # The last column is aliased, and a loop would move it all the same.
STEPS = 6


def objective(parameters):
    intercept, coef = parameters
    return optax.softmax_cross_entropy_with_integer_labels(X @ coef + intercept, y).mean()


def by_hand(optimizer):
    iterates = [(jnp.zeros(3), jnp.zeros((4, 3)))]
    state, update = optimizer.init(iterates[0]), jax.jit(optimizer.update)
    for _ in range(STEPS):
        step, state = update(jax.grad(objective)(iterates[-1]), state, iterates[-1])
        iterates.append(optax.apply_updates(iterates[-1], step))
    return iterates


def monitor(intercept, coef):
    return {"loss": objective((intercept, coef)), "coef": coef}


@pytest.mark.parametrize(
    ("optimizer", "route"),
    [
        (optax.adam(0.1), "host"),
        (optax.adam(0.1), "jit"),
        (optax.adam(0.1), "stream"),
        (optax.contrib.muon(0.1), "host"),
        (optax.chain(optax.sgd(0.1), optax.masked(optax.set_to_zero(), (True, False))), "host"),
    ],
)
def test_a_raw_mean_fit_is_the_loop(optimizer, route):
    def fit(*data):
        solver = jlr.Optax(optimizer, raw=True, mean=True, monitor=monitor)
        return jlr.fit(*data, solver=solver, max_iter=STEPS)

    model = {
        "host": lambda: fit(X, y),
        "jit": lambda: jax.jit(lambda X: fit(X, y))(X),
        "stream": lambda: fit(jlr.Stream(lambda: [(X, y)])),
    }[route]()
    iterates = by_hand(optimizer)
    np.testing.assert_allclose(model.intercept, iterates[-1][0], atol=1e-7)
    np.testing.assert_allclose(model.coef, iterates[-1][1], atol=1e-7)
    np.testing.assert_allclose(model.monitored["coef"], [c for _, c in iterates], atol=1e-7)
    np.testing.assert_allclose(model.monitored["loss"], [objective(p) for p in iterates])
    assert model.nll == pytest.approx(len(y) * objective(iterates[-1]))


def test_a_monitor_sees_the_caller_s_units_and_current_variables():
    factor = 1

    def scaled(intercept, coef):
        return factor * coef

    solver = jlr.Optax(optax.sgd(0.01), monitor=scaled)
    for factor in (1, 2):
        model = jlr.fit(100 * X[:, :3], y, solver=solver, max_iter=200)
        assert model.monitored.shape == (201, 3, 3)
        np.testing.assert_allclose(model.monitored[-1], factor * model.coef)
    ax = jlr.plot.history(model)
    assert len(ax.figure.axes[1].lines) == 9


def test_a_derivative_in_the_learning_rate_is_refused():
    with pytest.raises(ValueError, match="no derivative in an optimizer's settings"):
        jax.grad(lambda rate: jlr.fit(X, y, solver=optax.sgd(rate), max_iter=2).coef[0, 0])(0.1)


def test_a_run_that_blows_up_says_so():
    with pytest.warns(jlr.ConvergenceWarning, match="diverged"):
        model = jlr.fit(X[:, :3], y, solver=optax.sgd(1e4), max_iter=STEPS)
    assert model.status == jlr.Status.DIVERGED
    assert np.isfinite(model.history).all()


@pytest.mark.parametrize(
    ("solver", "message"),
    [
        (optax.lookahead(optax.sgd(0.1), 5, 0.5), "optax.lookahead"),
        (jlr.Optax(optax.sgd(0.1), monitor=lambda b, w: np.asarray(w)), "trace the monitor"),
        (jlr.Optax(optax.sgd(0.1), monitor=lambda b, w: jnp.zeros(10**6)), "limit is"),
    ],
)
def test_refusals(solver, message):
    with pytest.raises(ValueError, match=message):
        jlr.fit(X[:, :3], y, solver=solver)
