"""A reward model has every label 1: each row is the chosen answer less the rejected one."""

import jax
import numpy as np
import pytest
from scipy import sparse
from support import sample

import jaxlogreg as jlr
from jaxlogreg.sklearn import LogisticRegression

X, Y = sample()
SIGNED = X * (2 * Y - 1)[:, None]


@pytest.mark.parametrize("penalty", [{"l2": 1}, {"l1": 2}, {"l1": [1, 0, 1], "l2": [0, 1, 0]}])
@pytest.mark.parametrize("label", [1, 0, True, 1.0])
def test_it_is_the_fit_of_the_unsigned_rows(label, penalty):
    rows, y, options = SIGNED * (2 * label - 1), np.full(120, label), {"fit_intercept": False}
    want = jlr.fit(X, Y, **penalty, **options)
    for data in ((rows, y), (sparse.csr_array(rows), y), [jlr.Stream(lambda: [(rows, y)])]):
        model = jlr.fit(*data, **penalty, **options)
        np.testing.assert_allclose(model.coef, want.coef, rtol=1e-6)
        assert model.classes.tolist() == [0, 1]


def test_under_jit():
    model = jax.jit(lambda X: jlr.fit(X, np.ones(120), l2=1, fit_intercept=False))(SIGNED)
    np.testing.assert_allclose(model.coef, jlr.fit(X, Y, l2=1, fit_intercept=False).coef, 1e-4)


@pytest.mark.parametrize("options", [{}, {"l2": "auto"}, {"cv": "loo"}])
def test_in_a_path(options):
    options = {"cv": np.arange(120) % 3, "fit_intercept": False, "standardize": False} | options
    got, want = jlr.fit_path(SIGNED, np.ones(120), **options), jlr.fit_path(X, Y, **options)
    np.testing.assert_allclose(got.cv_loss, want.cv_loss, rtol=1e-6)
    np.testing.assert_allclose(got.best.coef, want.best.coef, rtol=1e-6)
    assert jlr.fit_path(SIGNED, np.ones(120), cv=5, fit_intercept=False).cv_loss.min() < 0.65


@pytest.mark.parametrize(
    "options",
    [
        {"fit_intercept": True},
        {"l2": [1, 0, 1]},
        {"y": ["chosen"] * 120},
        {"y": np.full(120, 2)},
        {"y": Y + 1, "sample_weight": 1 - Y},
    ],
)
def test_otherwise_one_class_is_refused(options):
    with pytest.raises(jlr.DataError, match="only one class"):
        jlr.fit(SIGNED, **{"y": np.ones(120), "l2": 1, "fit_intercept": False} | options)


def test_the_estimator_refuses_it_as_scikit_learn_does():
    with pytest.raises(ValueError, match="only one class"):
        LogisticRegression(fit_intercept=False).fit(SIGNED, np.ones(120))
