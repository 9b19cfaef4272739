"""Odds ratios between values, held to the coefficients of models that are coded to show them."""

import numpy as np
import pytest

import jaxlogreg as jlr

pl = pytest.importorskip("polars")
TABLE = pl.read_csv("examples/anes96.csv").with_columns(
    degree=pl.when(pl.col("educ") > 5).then(pl.lit("yes")).otherwise(pl.lit("no")),
    side=pl.col("PID") // 3,
)


def summary_of(formula, table=TABLE, **options):
    return jlr.summarize(jlr.fit(table, formula), table, **options)


def assert_is_row(found, k, summary, name):
    j = summary.names.index(name)
    want = summary.odds_ratio[j], *summary.odds_ratio_interval[j], summary.p_value[j]
    got = found.estimate[k], found.lower[k], found.upper[k], found.p_value[k]
    np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.parametrize("covariance", ["model", "hc3"])
def test_any_two_levels_and_any_step(covariance):
    summary = summary_of("vote ~ C(PID) + age", covariance=covariance)
    other = summary_of("vote ~ C(PID, ref=3) + I(age / 10)", covariance=covariance)
    assert_is_row(summary.odds_ratios("PID"), 1, summary, summary.names[2])
    assert_is_row(summary.odds_ratios("PID", values=[3, 1, 6]), 1, other, other.names[6])
    assert_is_row(summary.odds_ratios("age"), 0, summary, "age")
    assert_is_row(summary.odds_ratios("age", values=[40, 50]), 0, other, other.names[7])


def test_an_interaction_needs_by():
    summary = summary_of("vote ~ degree * selfLR")
    with pytest.raises(ValueError, match=r"interacts with 'degree'.*by='degree'"):
        summary.odds_ratios("selfLR")
    found, within = summary.odds_ratios("selfLR", by="degree"), TABLE.filter(degree="yes")
    assert found.group == ("no", "yes")
    assert_is_row(found, 1, summary_of("vote ~ selfLR", within), "selfLR")
    centred = summary_of("vote ~ degree * I(selfLR - 4.5)")
    assert_is_row(summary.odds_ratios("degree", by={"selfLR": [4.5]}), 0, centred, "degree[yes]")


def test_points_along_a_spline_and_each_class():
    summary = summary_of("side ~ ns(age, 3) + educ")
    with pytest.raises(ValueError, match="Pass the values to compare"):
        summary.odds_ratios("age")
    found = summary.odds_ratios("age", values=[30, 50, 70])
    logits = summary.model.decision_function(pl.DataFrame({"age": [30, 50, 70], "educ": 1}))
    odds = logits[:, 1:] - logits[:, :1]
    np.testing.assert_allclose(np.log(found.estimate), (odds[1:] - odds[0]).ravel())
    assert found.outcome == ("1", "2", "1", "2")
    assert_is_row(summary.odds_ratios("educ"), 1, summary, "2: educ")


def test_a_cell_with_no_rows_has_none():
    table = TABLE.filter((pl.col("side") < 2) | (pl.col("degree") == "no"))
    with pytest.warns(jlr.AliasWarning):
        summary = summary_of("vote ~ C(side) * degree", table)
    found = summary.odds_ratios("degree", by="side")
    assert np.isnan(found.estimate).tolist() == [False, False, True]


def test_the_forest_plot_takes_them_and_leaves_out_a_spline_s_columns():
    figure = pytest.importorskip("matplotlib.figure")
    summary = summary_of("vote ~ ns(age, 3) + poly(educ, 2) + selfLR")

    def labels(result):
        ax = jlr.plot.coefficients(result, ax=figure.Figure().subplots())
        return [label.get_text() for label in ax.get_yticklabels()]

    assert labels(summary) == ["selfLR"]
    assert labels(summary.odds_ratios("age", values=[30, 50])) == ["age: 50 vs 30"]


def test_a_variable_can_interact_inside_an_offset():
    summary = jlr.summarize(jlr.fit(TABLE, "vote ~ age + educ + offset(age * educ / 500)"), TABLE)
    with pytest.raises(ValueError, match="interacts with 'educ'"):
        summary.odds_ratios("age", values=[30, 60])
    ratios = summary.odds_ratios("age", by={"educ": [5]}, values=[30, 60])
    np.testing.assert_allclose(np.log(ratios.estimate), 30 * (summary.model.coef[0] + 0.01))


def test_a_value_outside_a_function_s_domain_is_not_blamed_on_the_table():
    with pytest.raises(ValueError, match="not finite where age is 0"):
        summary_of("vote ~ log(age)").odds_ratios("age", values=[0, 30])


@pytest.mark.parametrize("term", ["educ", "C(educ)"])
def test_a_variable_that_is_also_the_offset_moves_it(term):
    # The term absorbs the offset, so this is the model without one.
    summary = jlr.summarize(jlr.fit(TABLE, f"vote ~ {term}", offset="educ"), TABLE)
    plain = summary_of(f"vote ~ {term}")
    assert_is_row(summary.odds_ratios("educ"), 0, plain, plain.names[1])
