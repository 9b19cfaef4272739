"""Standardised penalties, and the grids and folds of cross-validation."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from support import classes_sample, estimates, hard_case, sample, sharded

import jaxlogreg as jlr
from jaxlogreg.sklearn import LogisticRegression

UNITS = np.array([1e-4, 1, 1e5])


def under_jit(X, y, **options):
    with jax.enable_x64(True):
        return jax.device_get(jax.jit(lambda X: jlr.fit(X, y, **options))(X))


@pytest.mark.parametrize(
    "fit",
    [
        jlr.fit,
        under_jit,
        lambda X, y, **options: jlr.fit(sparse.csr_array(X), y, **options),
        lambda X, y, **options: jlr.fit(sharded(X), y, **options),
        lambda X, y, sample_weight, **options: jlr.fit(
            jlr.Stream(lambda: [(X, y, sample_weight)]), **options
        ),
    ],
    ids=["array", "jit", "sparse", "sharded", "stream"],
)
def test_standardize_equals_a_fit_of_scaled_columns(fit):
    (X, y), weight = sample(), np.arange(120) % 4 * 1.0
    X = (X + np.array([0, 1e6, 0])) * UNITS
    X[weight == 0] *= 1e9
    sd = np.sqrt(np.diag(np.cov(X.T, aweights=weight, bias=True)))
    options = {"l1": 2, "l2": 5, "sample_weight": weight}
    want = jlr.fit(X / sd, y, **options)
    got = fit(X, y, standardize=True, **options)
    np.testing.assert_allclose(estimates(got), estimates(want) / np.r_[1, sd], rtol=1e-7)


def test_a_constant_column_keeps_its_own_units():
    X, y = sample()
    X[:, 2] = 0.1 * 3
    X[::2, 2] = 0.3
    want = jlr.fit(X, y, l2=5 * np.r_[X.var(axis=0)[:2], 1], fit_intercept=False)
    got = jlr.fit(X, y, l2=5, fit_intercept=False, standardize=True)
    np.testing.assert_allclose(got.coef, want.coef)


@pytest.mark.parametrize("grid", [{}, {"l2": "auto"}, {"l2": 3}])
def test_an_automatic_path_ignores_units_and_can_be_refitted(grid):
    X, y = sample()
    plain, scaled = (jlr.fit_path(X * unit, y, cv=2, **grid) for unit in (1, UNITS))
    np.testing.assert_allclose(scaled.cv_loss, plain.cv_loss)
    best = scaled.best_index
    refit = jlr.fit(X * UNITS, y, l1=scaled.l1[best], l2=scaled.l2[best], standardize=True)
    np.testing.assert_allclose(refit.coef * UNITS, plain.best.coef, rtol=1e-7)


@pytest.mark.parametrize(("name", "grid"), [("l1", {}), ("l2", {"l2": "auto"})])
def test_a_penalty_from_a_standardised_path_gives_that_path_s_model(name, grid):
    X, y = sample()
    path = pickle.loads(pickle.dumps(jlr.fit_path(X * UNITS, y, **grid)))
    values = getattr(path, name)
    one = values[50]
    for penalty in (
        one,
        list(values)[50],
        values[50:][0],
        np.float64(2) * one / 2,
        np.ones(3) * one,
        one * [2, 2, 2] * np.full(3, 0.5),
        (values * np.ones(3))[50],
        pd.Series(1.0, ["x2", "x0", "x1"]) * one,
        jax.numpy.ones(3) * one,
    ):
        np.testing.assert_allclose(
            jlr.fit(X * UNITS, y, **{name: penalty}).coef, path.coef[50], 1e-6
        )
    for penalties in (values[::40], [values[0], values[40], values[80]]):
        again = jlr.fit_path(X * UNITS, y, **{name: penalties})
        np.testing.assert_allclose(again.coef, path.coef[::40], rtol=1e-6)
    with pytest.raises(ValueError, match="standardised path"):
        jlr.fit(X, y, standardize=False, **{name: values[50]})
    with pytest.raises(ValueError, match="standardised path"):
        clone(LogisticRegression(alpha=values[50])).fit(X, y)


@pytest.mark.parametrize(
    "convert",
    [
        *(float, int, bool, round, np.array, np.mean, np.log, jax.numpy.asarray),
        *(lambda s: np.mean([s, s]), lambda s: s + 1, lambda s: 1 / s, lambda s: s < 1),
        *(lambda s: s.item(), lambda s: s * s, lambda s: np.ones(2) + s),
    ],
)
def test_a_standardised_penalty_is_no_number(convert):
    path = jlr.fit_path(*sample(), l2=[4.0, 2.0], standardize=True)
    for penalty in (path.l2, path.l2[0]):
        with pytest.raises((TypeError, AttributeError), match=r"standardised path.*\.value"):
            convert(penalty)


def test_a_standardised_penalty_shows_its_numbers():
    l2 = jlr.fit_path(*sample(), l2=[4.0, 2.0], standardize=True).l2
    assert (len(l2), l2.value.tolist(), l2[1].value) == (2, [4, 2], 2)
    assert (f"{l2[0]:.2f}", f"{l2:.1f}", str(l2[0])) == ("4.00", "[4.0 2.0]", "Standardized(4.0)")
    assert l2[0] == 2 * l2[1]
    assert l2[0] != 4.0
    assert l2[0].value != l2[0]
    assert type(jlr.fit_path(*sample(), l2=[4.0, 2.0]).l2) is np.ndarray


@pytest.mark.parametrize(
    ("shift", "options"),
    [
        (0, {}),
        (0, {"penalty_factor": np.full(2000, 1e-4)}),
        (0, {"standardize": False, "cv": "loo"}),
        (30, {"fit_intercept": False}),
    ],
)
def test_an_automatic_ridge_begins_at_the_null_model(shift, options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 3)) @ rng.normal(size=(3, 2000)) + rng.normal(size=(40, 2000))
    path = jlr.fit_path(X + shift, np.arange(40) % 2, l2="auto", **{"cv": 2} | options)
    assert path.models[0].nll / 40 == pytest.approx(np.log(2), abs=2.5e-3)
    # Leaving a row out takes it from its own class's share.
    null = np.log(39 / 19) if options.get("cv") == "loo" else np.log(2)
    assert path.cv_loss[0] == pytest.approx(null, abs=2.5e-3)


def test_explicit_penalties_are_in_the_caller_s_units():
    X, y = sample()
    path = jlr.fit_path(X * UNITS, y, l1=[3.0])
    np.testing.assert_allclose(path.coef[0], jlr.fit(X * UNITS, y, l1=3).coef)


def test_a_grid_goes_on_while_a_decade_gains():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 3))
    y = 30 * X[:, 0] + rng.logistic(size=400) > 0  # Only a weak penalty lets so steep a slope in.
    path = jlr.fit_path(X, y, cv=2)
    assert len(path.l1) in (150, 200, 250, 300)
    assert path.cv_loss.min() < 0.9 * path.cv_loss[:100].min()
    assert path.cv_loss[-1] > 0.999 * path.cv_loss[-51]


def test_a_fold_of_one_class_is_named():
    X, y = classes_sample(classes=2)
    with pytest.raises(ValueError, match="fold 'a' have no row of class 1"):
        jlr.fit_path(X, np.r_[1, 0 * y[1:]], l2=[1.0], cv=list("abc") * 40)


def test_folds_in_another_order_than_the_frame_are_refused():
    X, y = sample()
    with pytest.raises(ValueError, match="cv"):
        jlr.fit_path(pd.DataFrame(X), y, l2=[1.0], cv=pd.Series(np.arange(120) % 3)[::-1])


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("d", "name"), [(3, "l1"), (3, "l2"), (270, "l1")])
def test_penalties_and_folds_side_by_side_equal_separate_fits(kind, d, name):
    (X, y), strengths = sample(280, d), np.geomspace(20, 2, 10)
    weight, offset, fold = np.arange(280) % 5 * 1.0, np.cos(np.arange(280)), np.arange(280) % 2
    path = jlr.fit_path(
        kind(X), y, sample_weight=weight, offset=offset, cv=fold, **{name: strengths}
    )
    assert "in a batch" in path.models[0].plan

    def fit(own, strength):
        penalty = {name: strength * own.sum() / weight.sum()}
        return jlr.fit(X, y, sample_weight=own, offset=offset, **penalty)

    for k in (0, 5, 9):
        alone = fit(weight, strengths[k])
        np.testing.assert_allclose(path.coef[k], alone.coef, atol=1e-7)
        assert np.array_equal(path.coef[k] == 0, alone.coef == 0)
        assert path.models[k].nll == pytest.approx(alone.nll, rel=1e-7)
        losses = [
            fit(weight * (fold != f), strengths[k]).predict_log_proba(X, offset=offset)
            for f in (0, 1)
        ]
        held_out = -np.array(losses)[fold, range(280), y]
        assert path.cv_loss[k] == pytest.approx(np.average(held_out, weights=weight), rel=1e-7)


def test_a_path_on_raw_polynomials_reaches_each_optimum():
    X, y, _ = hard_case("year cubic")
    path = jlr.fit_path(X, y, l1=np.geomspace(1e-2, 1e-8, 8), standardize=True)
    alone = jlr.fit(X, y, l1=1e-8, standardize=True)
    assert path.models[-1].history[-1] == pytest.approx(alone.history[-1], rel=1e-10)
    np.testing.assert_allclose(path.coef[-1], alone.coef, rtol=1e-4)


@pytest.mark.parametrize("largest_unit", [1, 1e6])
def test_a_very_wide_ridge_path_keeps_to_the_span_of_its_rows(largest_unit):
    X, y = sample(100, 4000)
    X[:, 0] *= largest_unit
    options = {"l2": np.geomspace(1000, 10, 8), "cv": 2}
    got, want = (jlr.fit_path(table, y, **options) for table in (X, sparse.csr_array(X)))
    assert "row space" not in jlr.fit(X, y, l2=10).plan
    assert "row space" in got.models[-1].plan
    np.testing.assert_allclose(got.cv_loss, want.cv_loss, rtol=1e-6)
    np.testing.assert_allclose(got.models[-1].coef, want.models[-1].coef, atol=1e-8)
