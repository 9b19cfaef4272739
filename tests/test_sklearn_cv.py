"""`LogisticRegressionCV` against scikit-learn's own."""

import pickle
import warnings
from importlib.metadata import version

import numpy as np
import pytest
from support import classes_sample, slow

pytest.importorskip("sklearn")
from sklearn import config_context, linear_model, metrics
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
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


@pytest.mark.parametrize("scoring", ["f1", "recall", "neg_brier_score", "average_precision"])
@pytest.mark.parametrize("labels", [[1, 2], ["no", "yes"]])
def test_the_second_class_is_the_positive_one_for_a_score(scoring, labels):
    X, y = classes_sample(90, 5, 2)
    options = {"Cs": 3, "cv": 3, "scoring": scoring, "use_legacy_attributes": False}
    got, want = (LogisticRegressionCV(**options).fit(X, own) for own in (np.take(labels, y), y))
    np.testing.assert_array_equal(got.scores_, want.scores_)


def test_score_takes_text_labels_with_a_named_score():
    X, y = classes_sample(90, 5, 2)
    text = np.take(["no", "yes"], y)
    model = LogisticRegressionCV(Cs=3, cv=3, scoring="f1")
    assert model.fit(X, text).score(X, text) == model.fit(X, y).score(X, y)


def assert_as_in_scikit_learn(result, **options):
    """Compare the result, a function of an estimator, for ours and for theirs."""
    options |= {"Cs": [0.1, 3], "solver": "newton-cg", "tol": 1e-10, "use_legacy_attributes": False}
    with warnings.catch_warnings(action="ignore"):
        got = result(LogisticRegressionCV(**options))
        want = result(linear_model.LogisticRegressionCV(**options))
    np.testing.assert_allclose(got, want, atol=1e-7)  # Their gradients end near 1e-10.


def with_a_rare_class(labels):
    """Return rows whose last class has two, so that one of three test folds lacks it."""
    X, y = classes_sample(60, 3, 2)
    y = y * (len(labels) - 2)
    y[:2] = len(labels) - 1
    return X, np.take(labels, y)


def accuracy_less_c(estimator, X, y, sample_weight=None):
    return estimator.score(X, y, sample_weight) - estimator.C


SCORES = [
    *(
        (labels, scoring)
        for labels in ([1, 2], ["a", "b", "c"])
        for scoring in (None, "neg_log_loss", "neg_brier_score", "balanced_accuracy")
    ),
    *((["a", "b", "c"], name) for name in ("f1_macro", "recall_macro", "top_k_accuracy")),
    *((["a", "b", "c"], name) for name in ("roc_auc_ovr", "roc_auc_ovo_weighted")),
    (["a", "b"], "roc_auc"),
    ([0, 1, 2], "neg_mean_absolute_error"),
    ([1, 2], metrics.make_scorer(metrics.recall_score)),
    (["a", "b"], metrics.make_scorer(metrics.brier_score_loss, response_method="predict_proba")),
    (["a", "b", "c"], metrics.make_scorer(metrics.fbeta_score, beta=2, average="macro")),
    (["a", "b", "c"], accuracy_less_c),
]


@pytest.mark.parametrize(("labels", "scoring"), SCORES)
def test_a_test_fold_may_lack_a_class(labels, scoring):
    X, y = with_a_rare_class(labels)
    weight = None if "ovo" in str(scoring) else 1 + np.arange(60) % 4
    assert_as_in_scikit_learn(lambda model: model.fit(X, y, weight).scores_, cv=3, scoring=scoring)


def test_a_score_sees_the_labels_themselves():
    """scikit-learn 1.10 gives it their positions."""
    X, y = with_a_rare_class([0, 1, 2])
    options = {
        "Cs": 2,
        "cv": 3,
        "scoring": "neg_mean_absolute_error",
        "use_legacy_attributes": False,
    }
    with warnings.catch_warnings(action="ignore"):  # A class has fewer rows than there are folds.
        once, thrice = (LogisticRegressionCV(**options).fit(X, k * y).scores_ for k in (1, 3))
    np.testing.assert_allclose(thrice, 3 * once)


def test_a_scorer_keeps_its_own_labels_and_is_not_changed():
    X, y = classes_sample(90, 5, 2)
    scorer = metrics.make_scorer(metrics.recall_score, pos_label=0)
    before, options = repr(scorer), {"Cs": 3, "cv": 3, "use_legacy_attributes": False}
    got = LogisticRegressionCV(scoring=scorer, **options).fit(X, y)
    want = LogisticRegressionCV(scoring="recall", **options).fit(X, 1 - y)
    np.testing.assert_array_equal(got.scores_, want.scores_)
    assert repr(scorer) == before


@pytest.mark.parametrize("labels", [[0, 1], [1, 0], [0, 1, 2]])
@pytest.mark.parametrize("has_one_class", [False, True])
def test_a_class_that_a_fold_does_not_train_on_has_probability_zero(labels, has_one_class):
    X, y = with_a_rare_class(labels)
    train = np.flatnonzero(y == labels[0] if has_one_class else y != labels[-1])
    folds = [(train, np.arange(9)), (np.arange(40), np.arange(40, 60))]

    def largest_probability(estimator, X, y):
        return estimator.predict_proba(X)[:, labels[-1]].max()

    model = LogisticRegressionCV(
        Cs=[1], cv=folds, scoring=largest_probability, use_legacy_attributes=False
    )
    without, with_it = model.fit(X, y).scores_.ravel()
    assert without == 0 < with_it


def test_folds_that_all_train_on_one_class_are_refused():
    X, y = with_a_rare_class([0, 1])
    with pytest.raises(ValueError, match="Every fold trains on only one class"):
        LogisticRegressionCV(cv=[(np.arange(2, 60), np.arange(2))]).fit(X, y)


def saving(y, predicted, cost, unit, sample_weight=None):
    return -unit * np.average((y != predicted) * np.array(cost), weights=sample_weight)


def routed_scores(model, X, y, **params):
    return model.fit(X, y, **params).scores_


def routed_through_cross_validate(model, X, y, **params):
    return cross_validate(model, X, y, cv=2, params=params, error_score="raise")["test_score"]


def routed_through_a_search(model, X, y, **params):
    search = GridSearchCV(model, {"fit_intercept": [True]}, cv=2, error_score="raise")
    return search.fit(X, y, **params).best_score_


def routed_through_a_pipeline(model, X, y, **params):
    return make_pipeline(model).fit(X, y, **params)[0].scores_


@pytest.mark.parametrize("request_", [True, False, "test_weight"])
@pytest.mark.parametrize(
    "way",
    [
        routed_scores,
        routed_through_cross_validate,
        routed_through_a_search,
        routed_through_a_pipeline,
    ],
)
def test_metadata_reach_the_splitter_and_the_scorer(way, request_):
    (X, y), index = classes_sample(90, 5, 2), np.arange(90)
    params = {"groups": index % 5, "cost": list(index % 7), "unit": 2}
    params["sample_weight"] = 1 + index % 4
    if request_ == "test_weight":
        params["test_weight"] = 1 + index % 3

    def result(model):
        return way(model.set_fit_request(sample_weight=True), X, y, **params)

    with config_context(enable_metadata_routing=True):
        scorer = metrics.make_scorer(saving)
        scorer.set_score_request(cost=True, unit=True, sample_weight=request_)
        assert_as_in_scikit_learn(result, cv=GroupKFold(2), scoring=scorer)


def test_metadata_that_nothing_asks_for_are_refused():
    (X, y), model = classes_sample(90, 5, 2), LogisticRegressionCV(Cs=2, cv=2)
    with pytest.raises(ValueError, match=r"fit was given cost, .*enable_metadata_routing=True"):
        model.fit(X, y, cost=y)
    with pytest.raises(ValueError, match="score was given groups"):
        model.fit(X, y).score(X, y, groups=y)
    with config_context(enable_metadata_routing=True):
        with pytest.raises(TypeError, match="groups"):
            model.fit(X, y, groups=y)
        if version("scikit-learn").startswith(("1.8.", "1.9.")):  # Later scorers ask by default.
            with pytest.raises(UnsetMetadataPassedError, match="sample_weight"):
                model.fit(X, y, sample_weight=1 + y)


def test_the_estimator_requests_weights_for_a_named_score():
    (X, y), weight = classes_sample(90, 5, 2), 1 + np.arange(90) % 4
    model = LogisticRegressionCV(Cs=2, cv=2, scoring="neg_log_loss")
    want = model.fit(X, y, weight).scores_, model.score(X, y, weight)
    with config_context(enable_metadata_routing=True):
        model.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        pipeline = make_pipeline(model).fit(X, y, sample_weight=weight)
        np.testing.assert_equal((model.scores_, pipeline.score(X, y, sample_weight=weight)), want)


def test_the_estimator_may_itself_request_groups_and_be_pickled():
    (X, y), groups = classes_sample(90, 5, 2), np.arange(90) % 3
    model = LogisticRegressionCV(Cs=2, cv=GroupKFold(3))
    want = model.fit(X, y, groups=groups).scores_
    with config_context(enable_metadata_routing=True):
        model = pickle.loads(pickle.dumps(model.set_fit_request(groups=True)))
        np.testing.assert_equal(make_pipeline(model).fit(X, y, groups=groups)[0].scores_, want)
