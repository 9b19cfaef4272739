"""Rows that a model has not seen: their missing values, their levels and their index."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support import classes_sample, trial

import jaxlogreg as jlr

TABLE = pd.DataFrame(trial()).set_axis([f"p{k}" for k in range(120)])
GAPS = TABLE.assign(age=TABLE.age.mask(TABLE.visits == 0), arm=TABLE.arm.mask(TABLE.visits == 1))


@pytest.mark.parametrize("y", ["cured", "cured ~ ns(age, 2) * arm + offset(visits / 9)"])
def test_a_row_with_a_missing_value_gets_nan_in_its_place(y):
    model, is_complete = jlr.fit(TABLE, y), (TABLE.visits > 1).to_numpy()
    summary, want = jlr.summarize(model, TABLE), model.predict_proba(TABLE)
    want[~is_complete] = np.nan
    np.testing.assert_allclose(model.predict_proba(GAPS, missing="drop"), want)
    np.testing.assert_allclose(model.predict_log_proba(GAPS, missing="drop"), np.log(want))
    np.testing.assert_allclose(summary.predict(GAPS, missing="drop").probability, want[:, 1])
    assert np.isnan(model.predict_proba(GAPS[~is_complete], missing="drop")).all()
    dropped = jlr.evaluate(model, GAPS, missing="drop")
    assert dropped.auc == jlr.evaluate(model, TABLE[is_complete]).auc
    with pytest.raises(ValueError, match='missing="drop"'):
        model.predict_proba(GAPS)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_so_it_does_in_a_matrix_where_infinity_is_still_an_error(kind):
    (X, y), offset = classes_sample(), np.zeros((120, 3))
    model = jlr.fit(X, y, offset=offset)
    X[2, 1], offset[4, 0] = np.nan, np.nan
    proba = model.predict_proba(kind(X), offset=offset, missing="drop")
    assert np.flatnonzero(np.isnan(proba).any(axis=1)).tolist() == [2, 4]
    X[7, 0] = np.inf
    with pytest.raises(ValueError, match="row 7"):
        model.predict_proba(kind(X), offset=offset, missing="drop")


def test_evaluate_scores_unseen_levels_on_request():
    model = jlr.fit(TABLE, "cured")
    with pytest.warns(jlr.UnseenLevelWarning):
        got = jlr.evaluate(model, TABLE.replace("high", "new"), unseen="reference")
    assert got.log_loss == pytest.approx(model.nll / 120)


def test_results_for_each_row_keep_the_index():
    summary = jlr.summarize(jlr.fit(GAPS, "cured", missing="drop"), GAPS)
    assert summary.diagnostics().to_frame().index.equals(TABLE.index)
    assert summary.predict(TABLE[5:]).to_frame().index.equals(TABLE.index[5:])
    assert "p5" in repr(summary.predict(TABLE[5:]))
    three = jlr.summarize(jlr.fit(TABLE, "arm"), TABLE).predict(TABLE[:2]).to_frame()
    assert three.index.tolist() == ["p0"] * 3 + ["p1"] * 3


def test_weighted_counts_have_the_likelihood_of_repeated_rows():
    table = pd.DataFrame({"s": [1, 2, 4, 0], "f": [4, 3, 1, 0], "x": range(4), "w": [2, 0, 3, 1]})
    repeated = table.loc[table.index.repeat(table.w)]
    weighted = jlr.summarize(jlr.fit(table, "cbind(s, f) ~ x", sample_weight="w"), table)
    plain = jlr.summarize(jlr.fit(repeated, "cbind(s, f) ~ x"), repeated)
    assert weighted.aic == pytest.approx(plain.aic)
