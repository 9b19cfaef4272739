"""Data frames and missing values."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import trial, trial_by_hand

import jaxlogreg as jlr

each_library = pytest.mark.parametrize("Frame", [pd.DataFrame, pl.DataFrame])


def with_value(column, row, value):
    columns = trial()
    columns[column][row] = value
    return columns


@each_library
def test_columns_are_coded_against_a_stated_reference(Frame):
    model, (X, y) = jlr.fit(Frame(trial()), "cured"), trial_by_hand()
    assert model.feature_names == ("age", "arm[low]", "arm[placebo]", "smoker[True]", "visits")
    assert model.reference == {"arm": "high", "smoker": "False"}
    np.testing.assert_allclose(model.coef, jlr.fit(X, y).coef)
    reordered = Frame({name: column[:1] for name, column in reversed(trial().items())})
    np.testing.assert_allclose(model.predict_proba(reordered), model.predict_proba(X[:1]))


def test_a_declared_order_chooses_the_reference():
    order = ["unused", "placebo", "low", "high"]
    frames = (
        pd.DataFrame(trial()).astype({"arm": pd.CategoricalDtype(order)}),
        pl.DataFrame(trial()).cast({"arm": pl.Enum(order)}),
    )
    for frame in frames:
        assert jlr.fit(frame, "cured").feature_names[1:3] == ("arm[low]", "arm[high]")


def test_without_an_intercept_one_column_keeps_all_its_levels():
    frame = pl.DataFrame(trial())
    assert jlr.fit(frame, "cured", fit_intercept=False).nll == pytest.approx(
        jlr.fit(frame, "cured").nll
    )


@each_library
def test_prediction_names_what_it_does_not_know(Frame):
    model = jlr.fit(Frame(trial()), "cured")
    with pytest.raises(ValueError, match="'arm' has the level 'medium' in row 4"):
        model.predict(Frame(with_value("arm", 4, "medium")))
    with pytest.raises(ValueError, match="no column 'arm'"):
        model.predict(Frame({"age": [1.0]}))


@each_library
@pytest.mark.parametrize("column", ["age", "arm", "smoker", "visits", "cured"])
def test_a_missing_value_is_an_error_unless_dropped(Frame, column):
    frame, (X, y) = Frame(with_value(column, 0, None)), trial_by_hand()
    with pytest.raises(
        ValueError, match="row 0" + ("" if column == "cured" else f", column '{column}")
    ):
        jlr.fit(frame, "cured")
    weight, offset = np.r_[np.ones(119), np.nan], np.linspace(0, 1, 120)
    model = jlr.fit(frame, "cured", sample_weight=weight, offset=offset, missing="drop")
    np.testing.assert_allclose(model.coef, jlr.fit(X[1:-1], y[1:-1], offset=offset[1:-1]).coef)
    assert model.n_dropped == 2


def test_pandas_nullable_types():
    frame = pd.DataFrame(with_value("visits", 3, None)).convert_dtypes()
    assert jlr.fit(frame, "cured", missing="drop").n_dropped == 1


@each_library
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([*map(str, range(119)), "unknown"], "holds numbers, but has 'unknown' in row 119"),
        ([f"{k / 7:.2f}" for k in range(120)], "stored as text"),
        ([f"{k % 5}%" for k in range(120)], "with units"),
        ([f"P{k}" for k in range(120)], "identifier"),
        ([datetime.date(2020, 1, 1 + k % 3) for k in range(120)], "dates"),
        ([datetime.datetime(2020, 1, 1 + k % 3) for k in range(120)], "dates"),
        ([f"1/{1 + k % 3}/2020" for k in range(120)], "dates"),
        (["Male", "male", "female"] * 40, "'Male' and 'male'"),
    ],
)
def test_columns_in_disguise_are_refused(Frame, values, message):
    with pytest.raises(ValueError, match=f"'odd'.*{message}"):
        jlr.fit(Frame(trial() | {"odd": values}), "cured")


def test_a_shuffled_index_is_not_paired_by_position():
    frame = pd.DataFrame(trial())
    with pytest.raises(ValueError, match="different orders"):
        jlr.fit(frame[["age"]], frame["cured"].sort_values())


def test_numbers_in_odd_containers_stay_numbers():
    visits = np.array(trial()["visits"])
    for column in (pd.Series(list(visits), dtype=object), pd.arrays.SparseArray(visits / 3)):
        assert jlr.fit(pd.DataFrame({"v": column}), trial()["cured"]).feature_names == ("v",)
    declared = pd.DataFrame({"v": pd.Categorical(np.where(visits > 3, 10.0, 2.0))})
    assert jlr.fit(declared, trial()["cured"]).reference == {"v": "2"}


def test_outcomes_that_differ_only_in_case_are_refused():
    with pytest.raises(ValueError, match="'cured' has the levels 'Yes' and 'yes'"):
        jlr.fit(pl.DataFrame(with_value("cured", 0, "Yes")), "cured")
