"""Labels and classes that have no weight."""

import numpy as np
import optax
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import softmax
from support import classes_sample, estimates, on_second_device

import jaxlogreg as jlr
from jaxlogreg.sklearn import LogisticRegression

X, Y = classes_sample()
WAYS = {
    "host": lambda X, y, w, **options: jlr.fit(X, y, sample_weight=w, **options),
    "sparse": lambda X, y, w, **options: jlr.fit(
        sparse.csr_array(X), y, sample_weight=w, **options
    ),
    "stream": lambda *rows, **options: jlr.fit(jlr.Stream(lambda: [rows]), **options),
    "device": lambda *rows, **options: WAYS["host"](*on_second_device(*rows), **options),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("classes", [2, 3])
def test_a_label_of_no_weight_is_no_class(way, classes):
    y = np.where(np.arange(120) < 9, -100, Y % classes)
    model, want = WAYS[way](X, y, 1.0 * (y >= 0)), jlr.fit(X[9:], y[9:])
    assert model.classes.tolist() == list(range(classes))
    np.testing.assert_allclose(estimates(model), estimates(want), atol=1e-7)
    got = jlr.summarize(model, X, y, sample_weight=y >= 0), jlr.summarize(want, X[9:], y[9:])
    np.testing.assert_allclose(got[0].se, got[1].se, rtol=1e-6)
    assert jlr.evaluate(model, X, y, sample_weight=y >= 0).n == 111


@pytest.mark.parametrize("way", WAYS)
def test_a_fixed_class_of_no_weight_has_probability_zero(way):
    options = {"l2": 1, "class_weight": "balanced"}
    model = WAYS[way](X, Y + (Y == 2), np.ones(120), n_classes=4, **options)
    want = np.insert(jlr.fit(X, Y, **options).predict_proba(X), 2, 0, axis=1)
    np.testing.assert_allclose(model.predict_proba(X), want, rtol=1e-6, atol=0)


def test_two_classes_that_remain_have_the_softmax_s_penalty():
    y, offset = np.eye(3)[2 * (Y > 0)], np.cos(np.arange(360.0)).reshape(120, 3)
    model = jlr.fit(X, y, l2=4, offset=offset)
    two = jlr.fit(X, Y > 0, l2=2, offset=offset[:, 2] - offset[:, 0])
    np.testing.assert_allclose(model.coef, np.outer(two.coef, [-0.5, 0, 0.5]), atol=1e-8)
    assert model.intercept[1] == -np.inf


def test_such_a_model_saves_scores_and_starts_another(tmp_path):
    jlr.fit(X, Y, n_classes=4).save(tmp_path / "model.json")
    model = jlr.load(tmp_path / "model.json")
    assert not model.predict_proba(X)[:, 3].any()
    assert jlr.evaluate(model, X, Y).log_loss == pytest.approx(model.nll / 120)
    y = np.r_[3, 3, Y[2:]]
    np.testing.assert_allclose(
        jlr.fit(X, y, l2=1, init=model).coef, jlr.fit(X, y, l2=1).coef, atol=1e-7
    )
    with pytest.raises(ValueError, match="No row has the class 3"):
        jlr.summarize(model, X, Y)


def test_a_monitor_sees_every_class():
    solver = jlr.Optax(optax.sgd(1.0), monitor=lambda intercept, coef: intercept)
    with pytest.warns(jlr.ConvergenceWarning):
        model = jlr.fit(X, Y + 1, n_classes=4, solver=solver, max_iter=2)
    np.testing.assert_allclose(model.monitored[-1], model.intercept)


def test_with_a_penalty_and_no_intercept_it_is_fitted_like_any_other():
    model = jlr.fit(X, Y, l2=1, n_classes=4, fit_intercept=False)
    residual = softmax(X @ model.coef, axis=1) - np.eye(4)[Y]
    np.testing.assert_allclose(X.T @ residual, -model.coef, atol=1e-7)


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (Y + 1, [1, 2, 3]),
        (np.where(Y == 2, -100, Y), [0, 1, 2]),
        (np.array(list("abc"))[Y], list("abc")),
        (pd.Categorical(np.array(list("caa"))[Y], list("cba")), list("cba")),
    ],
)
def test_which_classes_n_classes_fixes(y, classes):
    assert jlr.fit(X, y, sample_weight=Y < 2, n_classes=3).classes.tolist() == classes


@pytest.mark.parametrize("y", [0 * Y, np.eye(3)[0 * Y]])
def test_one_class_is_still_an_error(y):
    with pytest.raises(ValueError, match="only one class"):
        jlr.fit(X, y, l2=1, n_classes=3, fit_intercept=False)


@pytest.mark.parametrize(
    ("class_weight", "weight"), [({1: 0}, None), (None, Y != 1), ("balanced", Y != 1)]
)
def test_the_estimator_keeps_a_class_of_no_weight(class_weight, weight):
    estimator = LogisticRegression(class_weight=class_weight, warm_start=True)
    proba = estimator.fit(X, Y, weight).fit(X, Y, weight).predict_proba(X)
    balanced = class_weight if class_weight == "balanced" else None
    want = jlr.fit(X[Y != 1], Y[Y != 1], l2=0.5, class_weight=balanced).predict_proba(X)
    np.testing.assert_allclose(proba, np.insert(want, 1, 0, axis=1), rtol=1e-6, atol=0)
    assert np.isfinite(estimator.decision_function(X)).all()


@pytest.mark.parametrize("labels", [np.asarray, lambda y: np.eye(3)[y]])
def test_a_held_out_row_of_a_class_that_its_fold_lacks_is_left_out(labels):
    y, fold = np.r_[2, Y[1:] % 2], np.arange(120) % 3
    path = jlr.fit_path(X, labels(y), l2=[6.0], cv=fold)
    log_p = [
        jlr.fit(X[fold != k], y[fold != k], l2=4, n_classes=3).predict_log_proba(X)
        for k in range(3)
    ]
    held_out = -np.array(log_p)[fold, range(120), y]
    assert (path.n_left_out, path.cv_loss[0]) == (1, pytest.approx(held_out[1:].mean()))


def test_an_automatic_path_allows_for_an_absent_class():
    path, want = jlr.fit_path(X, np.eye(4)[Y + 1]), jlr.fit_path(X, Y)
    np.testing.assert_allclose(path.l1.value, want.l1.value)
    np.testing.assert_allclose(path.coef[:, :, 1:], want.coef, atol=1e-7)
