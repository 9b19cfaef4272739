"""`LogisticRegressionCV` against scikit-learn's own."""

import warnings

import numpy as np
import pytest
from support import classes_sample, slow

pytest.importorskip("sklearn")
from sklearn import linear_model
from sklearn.model_selection import GroupKFold
from sklearn.utils.estimator_checks import check_estimator

from jaxlogreg.sklearn import LogisticRegressionCV

CASES = [
    (2, {}),
    (3, {"scoring": "neg_log_loss", "use_legacy_attributes": False}),
    (2, {"scoring": "roc_auc", "class_weight": "balanced", "refit": False}),
    (3, {"scoring": "neg_log_loss", "fit_intercept": False, "l1_ratios": [0]}),
    (2, {"scoring": "neg_log_loss", "l1_ratios": [0.3, 1], "solver": "saga"}),
    (2, {"scoring": "neg_log_loss", "solver": "liblinear", "l1_ratios": [1]}),
]


@pytest.mark.parametrize(("classes", "options"), CASES)
def test_it_gives_scikit_learn_s_answers(classes, options):
    X, y = classes_sample(90, 5, classes)
    y, weight = np.array(list("abc"))[y], 1 + np.arange(90) % 3
    options = {"Cs": [3, 0.1, 0.5], "cv": 3, "solver": "newton-cg"} | options
    names = "C_", "Cs_", "alpha_", "alphas_", "coef_", "intercept_", "scores_", "coefs_paths_"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs = linear_model.LogisticRegressionCV(tol=1e-10, max_iter=10_000, **options)
        theirs.fit(X, y, sample_weight=weight)
        wanted = {name: getattr(theirs, name) for name in names if hasattr(theirs, name)}
        score = theirs.score(X, y)
    ours = LogisticRegressionCV(**options).fit(X, y, sample_weight=weight)
    assert len(wanted) >= 6
    for name, want in wanted.items():
        got = getattr(ours, name)
        if isinstance(want, dict):
            assert list(got) == list(want)
            got, want = (list(each.values()) for each in (got, want))
        assert np.shape(got) == np.shape(want), name
        np.testing.assert_allclose(got, want, atol=1e-5, err_msg=name)
    assert np.shape(ours.n_iter_) == np.shape(theirs.n_iter_)
    assert ours.score(X, y) == pytest.approx(score, abs=1e-5)


def test_the_penalty_l1_is_a_ratio_of_one():
    X, y = classes_sample(90, 5, 2)
    spellings = {"penalty": "l1"}, {"l1_ratios": [1]}
    first, second = (LogisticRegressionCV(Cs=3, **own).fit(X, y) for own in spellings)
    np.testing.assert_array_equal(first.coef_, second.coef_)


def test_alphas_are_the_reciprocals_of_cs():
    X, y = classes_sample(90, 5, 2)
    grids = {"Cs": [0.5, 4, np.inf]}, {"alphas": [2, 0.25, 0]}
    first, second = (LogisticRegressionCV(**grid).fit(X, y) for grid in grids)
    np.testing.assert_equal(first.coefs_paths_, second.coefs_paths_)
    with pytest.raises(ValueError, match="both set"):
        LogisticRegressionCV(Cs=3, alphas=3).fit(X, y)


def test_groups_reach_the_splitter_and_a_weightless_fold_is_named():
    (X, y), groups = classes_sample(90, 5, 2), np.arange(90) % 3
    folds = list(GroupKFold(3).split(X, y, groups))
    grouped = LogisticRegressionCV(Cs=3, cv=GroupKFold(3)).fit(X, y, groups=groups)
    listed = LogisticRegressionCV(Cs=3, cv=folds)
    np.testing.assert_equal(grouped.scores_, listed.fit(X, y).scores_)
    with pytest.raises(ValueError, match=r"Fold \d has no weight to test on"):
        listed.fit(X, y, sample_weight=groups)


@slow
def test_it_passes_scikit_learn_s_checks():
    results = check_estimator(LogisticRegressionCV(Cs=3, cv=3), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


@pytest.mark.parametrize("scoring", ["f1", "recall", "neg_brier_score"])
@pytest.mark.parametrize("labels", [[1, 2], ["no", "yes"]])
def test_the_second_class_is_the_positive_one_for_a_score(scoring, labels):
    X, y = classes_sample(90, 5, 2)
    options = {"Cs": 3, "cv": 3, "scoring": scoring, "use_legacy_attributes": False}
    got, want = (LogisticRegressionCV(**options).fit(X, own) for own in (np.take(labels, y), y))
    np.testing.assert_array_equal(got.scores_, want.scores_)
