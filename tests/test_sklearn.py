"""The scikit-learn estimator."""

import pickle
import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support import QUASI_X, QUASI_Y, classes_sample, sample

import jaxlogreg as jlr
from jaxlogreg.sklearn import LogisticRegression

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:sklearn")


def test_check_estimator():
    check_estimator(LogisticRegression(), on_skip=None)


@pytest.mark.parametrize(
    ("classes", "options"),
    [
        (2, {"class_weight": "balanced", "solver": "newton-cg"}),
        (2, {"solver": "liblinear", "intercept_scaling": 0.3}),
        (3, {"C": 0.1, "fit_intercept": False, "class_weight": {0: 3}, "solver": "newton-cg"}),
        (3, {"C": 0.2, "l1_ratio": 0.5, "solver": "saga"}),
    ],
)
def test_it_gives_what_scikit_learn_converges_to(classes, options):
    X, y = classes_sample(classes=classes)
    weight = 1 + np.arange(120) % 2
    ours = LogisticRegression(**options).fit(X, y, weight)
    theirs = linear_model.LogisticRegression(**options, tol=1e-12, max_iter=10**5).fit(X, y, weight)
    for name in ("coef_", "intercept_", "classes_"):
        np.testing.assert_allclose(
            getattr(ours, name), getattr(theirs, name), atol=1e-6, strict=True
        )
    assert ours.n_iter_.shape == theirs.n_iter_.shape
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "same"),
    [
        ({"penalty": "l1", "C": 0.5}, {"l1": 2}),
        ({"alpha": 4, "l1_ratio": 0.25}, {"l1": 1, "l2": 3}),
        ({"penalty": None}, {}),
    ],
)
def test_every_spelling_of_the_penalty(options, same):
    X, y = sample()
    assert (
        LogisticRegression(**options).fit(X, y).coef_[0].tolist()
        == jlr.fit(X, y, **same).coef.tolist()
    )


@pytest.mark.parametrize(
    "options",
    [{"C": 2, "alpha": 2}, {"penalty": "l2", "l1_ratio": 0.5}, {"C": -1}, {"penalty": "l3"}],
)
def test_contradictions_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LogisticRegression(**options).fit(*sample())


def test_separation_is_raised():
    with pytest.raises(jlr.SeparationError):
        LogisticRegression(C=np.inf).fit(QUASI_X, QUASI_Y)


def test_a_warm_start_goes_on_from_a_short_fit():
    model = LogisticRegression(max_iter=2, warm_start=True)
    with pytest.warns(ConvergenceWarning):
        model.fit(*sample())
    np.testing.assert_allclose(model.fit(*sample()).coef_[0], jlr.fit(*sample(), l2=1).coef)


def test_the_warnings_filters_are_never_touched():
    """Python's filters are global, so even a change that is undone is unsafe under threads."""
    source = Path(jlr.sklearn.__file__).read_text()
    assert not re.search("catch_warnings|simplefilter|filterwarnings", source)
    with warnings.catch_warnings(record=True, action="always") as caught:
        LogisticRegression(max_iter=1).fit(*sample())
    assert [warning.category for warning in caught] == [ConvergenceWarning]


def test_only_public_names_are_imported():
    source = Path(jlr.sklearn.__file__).read_text()
    assert not re.search(r"^from sklearn.*[. ]_", source, re.MULTILINE)


def test_rows_go_by_position_and_classes_are_sorted():
    X, y = sample()
    backwards = np.arange(120)[::-1]
    outcome = pd.Series(pd.Categorical.from_codes(y.astype(int), ["control", "case"]), backwards)
    weight = pd.Series(1.0 + backwards % 3, backwards)
    model = LogisticRegression().fit(pd.DataFrame(X), outcome, weight)
    assert model.classes_.tolist() == ["case", "control"]
    want = jlr.fit(X, 1 - y, l2=1, sample_weight=weight.to_numpy())
    np.testing.assert_allclose(model.coef_[0], want.coef)


@pytest.mark.parametrize("classes", [2, 3])
def test_sparse_coefficients_predict_alike(classes):
    X, y = classes_sample(classes=classes)
    model = LogisticRegression().fit(X, y, sample_weight=2)
    want = model.predict_proba(X)
    assert sparse.issparse(model.sparsify().coef_)
    for rows in (X, sparse.csr_array(X)):
        np.testing.assert_allclose(model.predict_proba(rows), want)
    assert isinstance(model.densify().coef_, np.ndarray)


def test_pipelines_searches_and_pickles():
    pipeline = make_pipeline(StandardScaler(), LogisticRegression())
    search = GridSearchCV(pipeline, {"logisticregression__C": [1e-4, 1]}, cv=3).fit(*sample())
    assert pickle.loads(pickle.dumps(search)).best_params_ == {"logisticregression__C": 1}


def test_a_pickle_names_no_module_that_may_move():
    """Every later release must open it."""
    pickled = pickle.dumps(LogisticRegression().fit(*classes_sample()))
    assert set(re.findall(rb"jaxlogreg[\w.]*", pickled)) == {b"jaxlogreg.sklearn"}
