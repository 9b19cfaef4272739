"""The scikit-learn estimator."""

import pickle

import numpy as np
import pytest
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


def test_pipelines_searches_and_pickles():
    pipeline = make_pipeline(StandardScaler(), LogisticRegression())
    search = GridSearchCV(pipeline, {"logisticregression__C": [1e-4, 1]}, cv=3).fit(*sample())
    assert pickle.loads(pickle.dumps(search)).best_params_ == {"logisticregression__C": 1}
