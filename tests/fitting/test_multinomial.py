"""More than two classes."""

import jax
import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from support import classes_sample

import jaxlogreg as jlr


@pytest.mark.filterwarnings("ignore:'C' was deprecated")  # Its successor is new in 1.10.
@pytest.mark.parametrize("l2", [0, 2])
def test_coefficients_agree_with_scikit_learn_and_sum_to_zero(l2):
    X, y = classes_sample()
    labels = np.array(["a", "b", "c"])[y]
    model = jlr.fit(X, labels, l2=l2)
    peer = LogisticRegression(C=1 / l2 if l2 else np.inf, solver="newton-cg", tol=1e-12).fit(
        X, labels
    )
    np.testing.assert_allclose(model.coef, peer.coef_.T, atol=1e-7)
    np.testing.assert_allclose(model.predict_proba(X), peer.predict_proba(X), atol=1e-7)
    np.testing.assert_allclose(np.r_[[model.intercept], model.coef].sum(axis=1), 0, atol=1e-14)
    assert model.predict(X).tolist() == peer.predict(X).tolist()
    assert "'c'" in repr(model)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_many_coefficients_reach_the_optimum_in_few_steps(fit_intercept):
    random = np.random.default_rng(0)
    X = random.normal(size=(8000, 80))
    y = np.argmax(X @ random.normal(size=(80, 8)) / 4 + random.gumbel(size=(8000, 8)), axis=1)
    model = jlr.fit(X, y, l2=1, fit_intercept=fit_intercept)
    gradient = X.T @ (model.predict_proba(X) - np.eye(8)[y]) + model.coef
    np.testing.assert_allclose(gradient, 0, atol=1e-4)  # It starts in the hundreds.
    assert model.n_iter < 25  # One Gram matrix for all classes, uncorrected, needs about 40.


@pytest.mark.parametrize("init", [None, 1e3])
def test_classes_of_very_unequal_weight_reach_the_optimum(init):
    for seed in range(4):
        random = np.random.default_rng(seed)
        X, y = random.normal(size=(100, 24)), np.arange(100) % 20
        weight = 10 ** random.uniform(-4, 4, 100)
        start = init and init * random.normal(size=(24, 20))
        model = jlr.fit(X, y, l2=10, sample_weight=weight, init=start)
        residual = weight[:, None] * (model.predict_proba(X) - np.eye(20)[y])
        np.testing.assert_allclose(X.T @ residual + 10 * model.coef, 0, atol=1e-4)
        np.testing.assert_allclose(residual.sum(axis=0), 0, atol=1e-4)


def test_raw_polynomials_give_the_probabilities_of_centred_ones():
    X, y = classes_sample()
    t = np.round(8 * X[:, :1])
    raw, centred = (2000 + t) ** [1, 2, 3], t ** [1, 2, 3]
    np.testing.assert_allclose(
        jlr.fit(raw, y).predict_proba(raw), jlr.fit(centred, y).predict_proba(centred), atol=1e-7
    )


def test_a_level_that_lacks_a_class_is_separation(x64):
    X, y = classes_sample()
    X[:, 2], y[:4] = np.arange(len(y)) < 4, [0, 1, 0, 1]
    with pytest.raises(jlr.SeparationError) as caught:
        jlr.fit(X, y)
    assert caught.value.columns == ("x2",)
    models = jax.vmap(lambda y: jlr.fit(X, y, n_classes=3))(
        np.array([y, y + 1, y % 2, np.r_[2, y[1:]]])
    )
    names = "separated bad_label converged converged"
    assert [str(jlr.Status(int(status))) for status in models.status] == names.split()


def test_ties_under_l1_go_to_the_shortest_coefficients():
    X, y = classes_sample(classes=4)
    lasso, nearly = jlr.fit(X, y, l1=0.5), jlr.fit(X, y, l1=0.5, l2=1e-6)
    np.testing.assert_allclose(lasso.coef, nearly.coef, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offset": np.ones(120)}, "there are 3 classes"),
        ({"n_classes": 2}, "y has 3"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        jlr.fit(*classes_sample(), **options)


def test_sparse_counts_with_a_long_tail_reach_the_optimum():
    random = np.random.default_rng(0)
    X = sparse.random_array((6000, 4000), density=0.003, rng=random, format="csr")
    X.data = np.ceil(np.exp(1.5 * random.normal(size=X.nnz)))
    y = np.argmax(X.log1p() @ random.normal(size=(4000, 3)) + random.gumbel(size=(6000, 3)), axis=1)
    model = jlr.fit(X, y, l2=1)
    gradient = X.T @ (model.predict_proba(X) - np.eye(3)[y]) + model.coef
    np.testing.assert_allclose(gradient, 0, atol=1e-5)


def test_a_very_light_class_gets_its_share_of_probability():
    random = np.random.default_rng(0)
    X = random.normal(size=(1500, 110))
    y = np.argmax(X[:, :4] + random.gumbel(size=(1500, 4)), axis=1)
    y[:20] = 4
    weight = np.where(y == 4, 1e-12, 1)
    model = jlr.fit(X, y, l2=10, sample_weight=weight)
    assert weight @ model.predict_proba(X)[:, 4] / 20e-12 == pytest.approx(1, rel=1e-3)
