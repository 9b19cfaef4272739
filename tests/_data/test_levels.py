"""Categories under a penalty, and text with padding."""

import jax
import numpy as np
import pandas as pd
import pytest
from support import estimates

import jaxlogreg as jlr

pl = pytest.importorskip("polars")

pytestmark = pytest.mark.filterwarnings("ignore::jaxlogreg.UnseenLevelWarning")


def sites(classes=2, n=240):
    random = np.random.default_rng(1)
    site, arm, x = np.arange(n) % 4, np.arange(n) // 4 % 2, random.normal(size=n)
    logits = random.normal(size=(4, 2, classes))[site, arm] + np.outer(x, range(classes)) / 2
    y = np.argmax(logits + random.gumbel(size=logits.shape), axis=1)
    names = np.array(list("abcd"))[site], np.array(["u", "v"])[arm]
    return pd.DataFrame({"site": names[0], "arm": names[1], "x": x, "y": y})


def with_new_site(table):
    return pd.concat([table, table[:8].assign(site="new")])


def streamed(table, y, **options):
    return jlr.fit(jlr.Stream(lambda: [(table[:100], y), (table[100:], y)]), **options)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("y", ["y", "y ~ site * arm + x", "y ~ site * x + I(site == 'b')"])
@pytest.mark.parametrize("penalty", [{"l2": 3}, {"l1": 0.7}, {"l1": 2, "standardize": True}])
def test_no_prediction_depends_on_how_levels_are_spelt(y, penalty, classes):
    table = sites(classes)
    respelt = table.replace({"a": "z", "u": "w"})
    want, got = (
        jlr.fit(t, y, **penalty).predict_proba(with_new_site(t), unseen="reference")
        for t in (table, respelt)
    )
    np.testing.assert_allclose(got, want, atol=1e-6)


@pytest.mark.parametrize("classes", [2, 3, 4])
@pytest.mark.parametrize("y", ["y", "y ~ site * arm", "y ~ site * x"])
def test_a_lasso_s_tie_goes_to_the_shortest_coefficients(y, classes):
    table = sites(classes)
    lasso, nearly = jlr.fit(table, y, l1=0.5), jlr.fit(table, y, l1=0.5, l2=1e-6)
    np.testing.assert_allclose(estimates(lasso), estimates(nearly), atol=2e-4)
    assert np.array_equal(lasso.coef == 0, abs(nearly.coef) < 1e-5)


@pytest.mark.parametrize("classes", [3, 4, 7])
def test_breaking_ties_changes_no_probability(classes):
    table = pd.read_csv("examples/anes96.csv")
    frame, y = table[["educ"]].astype("category"), table.PID % classes
    indicators = pd.get_dummies(table.educ).to_numpy(float)
    for l1 in np.geomspace(20, 0.5, 8):
        want = jlr.fit(indicators, y, l1=l1).predict_proba(indicators)
        np.testing.assert_allclose(jlr.fit(frame, y, l1=l1).predict_proba(frame), want, atol=1e-7)


def test_a_model_of_another_coding_can_be_a_start():
    table = sites()
    got = jlr.fit(table, "y", l2=2, init=jlr.fit(table, "y"))
    np.testing.assert_allclose(got.coef, jlr.fit(table, "y", l2=2).coef, atol=1e-7)


def test_padding_decides_neither_the_positive_class_nor_the_clusters():
    clean = sites().replace({"y": {0: "no", 1: "yes"}})
    padded = clean.assign(y=clean.y.mask(clean.y == "yes", np.where(clean.x > 0, " yes", "  yes")))
    np.testing.assert_allclose(jlr.fit(padded, "y").coef, (model := jlr.fit(clean, "y")).coef)
    cluster = [f"g{k % 10}{' ' * (k % 3)}" for k in range(240)]
    assert jlr.summarize(model, clean, cluster=cluster).df == 9


def test_of_a_binary_lasso_s_tied_solutions_the_shortest_is_given():
    coef = jlr.fit(sites(), "y", l1=0.1).coef[:4]
    assert np.sign(coef).sum() == 0  # So any small shift of the four levels is as good.
    assert coef.sum() == pytest.approx(0, abs=1e-8) or abs(coef).min() < 1e-8


def test_a_path_and_its_folds_do_not_depend_on_spelling():
    table = sites()
    table.loc[0, "site"] = "rare"  # Its fold does not train on it.
    options = {"l1": np.geomspace(9, 0.1, 9), "cv": 3}
    a, b = (jlr.fit_path(t, "y", **options) for t in (table, table.replace({"a": "z"})))
    np.testing.assert_allclose(a.cv_loss, b.cv_loss, rtol=1e-7)
    np.testing.assert_allclose(a.intercept, b.intercept, atol=1e-6)
    np.testing.assert_allclose(a.coef[-1], jlr.fit(table, "y", l1=0.1).coef, atol=1e-6)


ALL, BUT_FIRST = [f"site[{level}]" for level in "abcd"], [f"site[{level}]" for level in "bcd"]


@pytest.mark.parametrize("fit", [jlr.fit, streamed])
@pytest.mark.parametrize(
    ("l2", "names"),
    [
        (1, ALL),
        ({"site": 5, "arm": 1, "x": 0}, ALL),
        (0, BUT_FIRST),
        ({"site": 0, "arm": 1, "x": 1}, BUT_FIRST),
        ([1, 1, 1, 1, 1], BUT_FIRST),
        (dict.fromkeys([*BUT_FIRST, "arm", "x"], 1), BUT_FIRST),
    ],
)
def test_which_penalties_keep_every_level(fit, l2, names):
    assert list(fit(sites(), "y", l2=l2).feature_names) == [*names, "arm[v]", "x"]


def test_which_terms_of_a_formula_keep_every_level():
    def names(formula, l2=1):
        return list(jlr.fit(sites(), formula, l2=l2).feature_names)

    assert names("y ~ C(site, ref='a') + arm") == [*BUT_FIRST, "arm[v]"]
    assert names("y ~ arm * x") == ["arm[u]", "arm[v]", "x", "arm[u]:x", "arm[v]:x"]
    slopes = [f"{name}:x" for name in ALL]
    assert names("y ~ site * x", {"site": 0, "x": 0, "site:x": 1}) == [*BUT_FIRST, "x", *slopes]


def test_a_traced_penalty_keeps_every_level():
    table = sites()
    coef = jax.jit(lambda l2: jlr.fit(table, "y", l2=l2).coef)(2.0)
    np.testing.assert_allclose(coef, jlr.fit(table, "y", l2=2).coef, atol=1e-4)


@pytest.mark.parametrize("y", ["y", "y ~ site + x"])
def test_an_unseen_level_gets_no_indicator_after_saving_too(tmp_path, y):
    model = jlr.fit(sites().drop(columns="arm"), y, l2=1)
    model.save(tmp_path / "model.json")
    new = pd.DataFrame({"site": ["new"], "x": [0.0]})
    for own in (model, jlr.load(tmp_path / "model.json")):
        assert own.decision_function(new, unseen="reference") == model.intercept


@pytest.mark.parametrize("y", ["y", "y ~ C(site)"])
def test_thousands_of_levels_need_a_penalty(y):
    site = np.arange(12_000) % 1200
    table = pd.DataFrame({"site": pd.Categorical(site), "y": np.arange(12_000) % 7 < 3})
    model = jlr.fit(table, y, l2=4)
    residual = model.predict_proba(table)[:, 1] - table.y
    np.testing.assert_allclose(np.bincount(site, residual), -4 * model.coef, atol=1e-6)
    with pytest.raises(ValueError, match="Without a penalty the limit is 1,000"):
        jlr.fit(table, y)


@pytest.mark.parametrize(
    "library", [pd.DataFrame, lambda table: pl.DataFrame(table.to_dict("list"))]
)
def test_padding_is_ignored_in_levels_names_and_labels(library):
    clean = sites().replace({"y": {0: "no", 1: "yes"}})
    padded = clean.assign(site=clean.site.where(clean.x > 0, " " + clean.site), y=" " + clean.y)
    padded, clean = library(padded.add_prefix(" ")), library(clean)
    models = jlr.fit(clean, "y"), jlr.fit(padded, " y")
    np.testing.assert_allclose(*map(estimates, models))
    for model in models:
        np.testing.assert_allclose(model.predict_proba(padded), model.predict_proba(clean))
        assert jlr.evaluate(model, padded).auc == jlr.evaluate(model, clean).auc
    assert set(models[1].predict(padded)) == {" no", " yes"}
