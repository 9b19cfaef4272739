"""Data frames and missing values."""

import datetime

import jax
import numpy as np
import optax
import pandas as pd
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from scipy import sparse
from support import sample, sharded, trial, trial_by_hand

import jaxlogreg as jlr
from jaxlogreg._data import tables
from jaxlogreg._data.formulas import formula as coding
from jaxlogreg._data.inputs import PerRow
from jaxlogreg.errors import DataError

pl = pytest.importorskip("polars")

each_library = pytest.mark.parametrize("Frame", [pd.DataFrame, pl.DataFrame, pa.table])


def with_value(column, row, value):
    columns = trial()
    columns[column][row] = value
    return columns


@each_library
def test_a_prediction_may_name_its_offset(Frame):
    offset = np.linspace(-1, 1, len(trial()["cured"]))
    table = Frame({**trial(), "exposure": offset})
    model = jlr.fit(table, "cured", offset="exposure")
    np.testing.assert_array_equal(
        model.predict_proba(table, offset="exposure"), model.predict_proba(table, offset=offset)
    )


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


def test_numbers_in_odd_containers_stay_numbers():
    visits = np.array(trial()["visits"])
    for column in (pd.Series(list(visits), dtype=object), pd.arrays.SparseArray(visits / 3)):
        assert jlr.fit(pd.DataFrame({"v": column}), trial()["cured"]).feature_names == ("v",)
    declared = pd.DataFrame({"v": pd.Categorical(np.where(visits > 3, 10.0, 2.0))})
    assert jlr.fit(declared, trial()["cured"]).reference == {"v": "2"}


def test_outcomes_that_differ_only_in_case_are_refused():
    with pytest.raises(ValueError, match="'cured' has the levels 'Yes' and 'yes'"):
        jlr.fit(pl.DataFrame(with_value("cured", 0, "Yes")), "cured")


X, Y = sample()
CODES = Y.astype(int)
WORDS = np.array(["control", "case"])[CODES]


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (pd.Categorical(WORDS, ["control", "unused", "case"]), ["control", "case"]),
        (pd.CategoricalIndex(WORDS, ["control", "case"]), ["control", "case"]),
        (pl.Series(WORDS, dtype=pl.Enum(["control", "case", "unused"])), ["control", "case"]),
        (pa.DictionaryArray.from_arrays(CODES, ["control", "case"]), ["control", "case"]),
        (pd.Series(pd.Categorical.from_codes(CODES, [1, 0])), [1, 0]),
        (pd.Categorical.from_codes(CODES, [True, False]), [True, False]),
        (pd.Categorical.from_codes(CODES, [0.75, 0.25]), [0.75, 0.25]),
        (pd.cut(6 + 9 * CODES, [5, 10, 20]), ["(5, 10]", "(10, 20]"]),
    ],
)
def test_an_outcome_keeps_its_declared_order(y, classes, tmp_path):
    model, plain = jlr.fit(X, y), jlr.fit(X, Y)
    np.testing.assert_allclose(model.coef, plain.coef)
    np.testing.assert_allclose(jlr.summarize(model, X, y).z, jlr.summarize(plain, X, Y).z)
    model.save(tmp_path / "model.json")
    loaded = jlr.load(tmp_path / "model.json")
    assert loaded.classes.tolist() == model.classes.tolist() == classes
    np.testing.assert_array_equal(loaded.predict(X), model.classes[plain.predict(X).astype(int)])


def test_a_declared_order_holds_in_paths_plots_and_transforms():
    frame = pd.DataFrame(X).assign(y=pd.Categorical.from_codes(CODES, [1, 0]))
    path, plain = jlr.fit_path(frame, "y", cv=2), jlr.fit_path(X, Y, cv=2)
    np.testing.assert_allclose(path.l1.value, plain.l1.value)
    np.testing.assert_allclose(path.cv_loss, plain.cv_loss)
    curves = [
        jlr.plot.roc(*arguments, ax=Figure().subplots()).lines[1].get_xydata()
        for arguments in ((path.best, frame, "y"), (plain.best, X, Y))
    ]
    np.testing.assert_allclose(*curves)
    traced = jax.jit(lambda X: jlr.fit(X, frame["y"]))(X)
    assert traced.classes.tolist() == [1, 0]
    np.testing.assert_allclose(traced.coef, jlr.fit(X, Y).coef, rtol=1e-3)  # It may be float32.


@pytest.mark.parametrize("order", [["low", "mid", "high"], [2, 0, 1]])
def test_many_classes_keep_their_order_when_rows_are_dropped(order):
    codes = np.r_[-1, np.arange(119) % 3]
    y = pd.Categorical.from_codes(codes, order)
    model = jlr.fit(X, y, missing="drop")
    assert (model.classes.tolist(), model.n_dropped) == (order, 1)
    np.testing.assert_allclose(model.coef, jlr.fit(X[1:], codes[1:]).coef)
    with pytest.raises(ValueError, match="missing value in row 0"):
        jlr.fit(X, y)


def test_a_plain_polars_categorical_is_sorted():
    y = pl.Series(np.sort(WORDS)[::-1], dtype=pl.Categorical)
    assert jlr.fit(X, y).classes.tolist() == ["case", "control"]


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (np.arange(120)[::-1], "same index in different orders"),
        (np.arange(120) % 60, "different indexes"),
        (np.arange(1, 121), "different indexes"),
    ],
)
def test_indexes_must_agree(index, message):
    frame, y, odd = pd.DataFrame(X), pd.Series(Y), pd.Series(Y + 1, index)
    model = jlr.fit(frame, y, offset=np.zeros(120))
    calls = [
        lambda: jlr.fit(frame, odd),
        lambda: jlr.fit(frame, Y, offset=odd),
        lambda: jlr.fit(X, y, sample_weight=odd),
        lambda: jlr.fit(jlr.Stream(lambda: [(frame, odd)])),
        lambda: model.predict(frame, offset=odd),
        lambda: jlr.summarize(model, frame, y, offset=np.zeros(120), cluster=odd),
        lambda: jlr.plot.roc(model, frame, odd, ax=Figure().subplots()),
        lambda: jlr.fit_path(frame, y, cv=odd),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=f"{message}.*to_numpy"):
            call()


def test_an_index_may_repeat_if_all_share_it():
    index = np.arange(120) % 60
    model = jlr.fit(pd.DataFrame(X, index), pd.Series(Y, index))
    np.testing.assert_allclose(model.coef, jlr.fit(X, Y).coef)


def test_row_labels_are_not_features():
    frame = pd.DataFrame(X, columns=list("abc"))
    frames = (
        frame.reset_index(names="Unnamed: 0"),
        pl.from_pandas(frame).with_row_index(""),
        pa.table(frame.set_axis(pd.Index(np.arange(120) ** 2, name="patient"))),
    )
    for labelled in frames:
        assert jlr.fit(labelled, Y).feature_names == ("a", "b", "c")


def test_an_integer_names_a_column():
    frame = pd.DataFrame(np.c_[Y, X])
    model = jlr.fit(frame, 0, l2={3: 9, 1: 0, 2: 1})
    np.testing.assert_allclose(model.coef, jlr.fit(X, Y, l2=[0, 1, 9]).coef)
    assert jlr.fit(frame.rename(columns=str), 0).feature_names == ("1", "2", "3")
    with pytest.raises(ValueError, match="no column '7'"):
        jlr.fit(frame, 7)


@each_library
@pytest.mark.parametrize("blank", ["", " "])
@pytest.mark.parametrize("column", ["arm", "cured"])
def test_blank_text_is_missing(Frame, column, blank):
    frame, (X, y) = Frame(with_value(column, 0, blank)), trial_by_hand()
    with pytest.raises(ValueError, match=r'missing value in row 0.*missing="drop"'):
        jlr.fit(frame, "cured")
    model = jlr.fit(frame, "cured", missing="drop")
    np.testing.assert_allclose(model.coef, jlr.fit(X[1:], y[1:]).coef)


@each_library
def test_a_cell_of_spaces_does_not_turn_numbers_into_levels(Frame):
    columns, (X, y) = trial(), trial_by_hand()
    columns["visits"] = [" ", *map(str, columns["visits"][1:])]
    model = jlr.fit(Frame(columns), "cured", missing="drop")
    np.testing.assert_allclose(model.coef, jlr.fit(X[1:], y[1:]).coef)


@each_library
@pytest.mark.parametrize("missing", ["error", "drop"])
def test_every_unusable_column_is_named_at_once(Frame, missing):
    columns = with_value("age", 5, None) | {
        "person": [f"P{k}" for k in range(120)],
        "nothing": [None] * 120,
        "day": [datetime.date(2020, 1, 1 + k % 3) for k in range(120)],
        "ratio": [1.0] * 119 + [np.inf],
        "list": [[k] for k in range(120)],
    }
    columns["cured"][7] = None
    with pytest.raises(DataError, match="'nothing' is empty") as caught:
        jlr.fit(Frame(columns), "cured", missing=missing)
    named = [fault.column or fault.argument for fault in caught.value.faults]
    incomplete = ["y", "age"] if missing == "error" else []
    assert named == [*incomplete, "person", "nothing", "day", "ratio", "list"]


def test_when_every_row_would_be_dropped_the_columns_are_named():
    frame = pl.DataFrame({"a": [None, 1.0] * 60, "b": [1.0, None] * 60})
    with pytest.raises(ValueError, match=r"(?s)Every row.*'a'.*'b'") as caught:
        jlr.fit(frame, Y, missing="drop")
    assert "drop" not in str(caught.value)


def test_prediction_does_not_offer_to_drop_rows():
    model = jlr.fit(pl.DataFrame(trial()), "cured")
    with pytest.raises(ValueError, match=r"row 3, column 'age'\. Drop or impute those rows\.$"):
        model.predict(pl.DataFrame(with_value("age", 3, None)))


@each_library
def test_rounding_is_kept_for_each_column(Frame):
    a, b = X[:, :2].T.astype(np.float32)
    frame = Frame({"a": a, "b": b, "sum": a + b, "x": X[:, 2], "arm": trial()["arm"]})
    assert (
        tables.read(frame, PerRow(Y), tables.Reading()).narrow.tolist() == [True] * 3 + [False] * 3
    )
    with pytest.warns(jlr.AliasWarning):
        assert jlr.fit(frame, Y).aliased == ("sum",)


@each_library
@pytest.mark.parametrize("level", ["high", "low"])
def test_a_level_without_weight_is_not_in_the_fit(Frame, level):
    frame, kept = Frame(trial()), np.array(trial()["arm"]) != level
    model = jlr.fit(frame, "cured", sample_weight=1.0 * kept)
    without = jlr.fit(pd.DataFrame(trial())[kept], "cured")
    assert (model.reference, model.feature_names) == (without.reference, without.feature_names)
    np.testing.assert_allclose(model.coef, without.coef)
    assert jlr.summarize(model, frame, "cured", sample_weight=1.0 * kept).n == kept.sum()


def test_text_matches_a_level_only_as_spelt():
    def fitted(levels):
        return jlr.fit(pd.DataFrame({"v": pd.Categorical(levels * 40)}), Y)

    model = fitted(["1.1", "1.2", "2"])
    for unseen in ("1.10", "02"):
        with pytest.raises(ValueError, match=f"level '{unseen}' in row 0"):
            model.predict(pd.DataFrame({"v": [unseen]}))
    as_numbers, as_text = (pd.DataFrame({"v": v}) for v in ([1.2, 2.0], ["1.2", "2"]))
    np.testing.assert_array_equal(model.predict_proba(as_numbers), model.predict_proba(as_text))
    with pytest.raises(ValueError, match=r"level '1\.1' in row 0"):
        fitted(["1.1", "1.10", "2"]).predict(pd.DataFrame({"v": [1.1]}))


def test_a_penalty_may_name_a_categorical_column_once():
    frame, rest = pl.DataFrame(trial()), {"age": 0, "smoker": 2, "visits": 3}
    want = jlr.fit(*trial_by_hand(), l2=[0, 5, 5, 2, 3]).coef
    each = {"arm[low]": 5, "arm[placebo]": 5}
    np.testing.assert_allclose(jlr.fit(frame, "cured", l2=rest | each).coef, want)
    (X, y), is_high = trial_by_hand(), frame["arm"] == "high"
    want = jlr.fit(np.insert(X, 1, is_high, axis=1), y, l2=[0, 5, 5, 5, 2, 3]).coef
    np.testing.assert_allclose(jlr.fit(frame, "cured", l2=rest | {"arm": 5}).coef, want)
    with pytest.raises(ValueError, match=r"differ in 'arm\[low\]'"):
        jlr.fit(frame, "cured", l2=rest | {"arm": 5, "arm[low]": 1})


def test_many_levels_are_fitted_without_a_dense_copy(monkeypatch):
    site = [f"s{k % 12}" for k in range(120)]
    frame = pl.DataFrame({"x": [None, *X[1:, 0]], "site": site, "y": np.arange(120) % 5 < 2})
    dense = jlr.fit(frame, "y", missing="drop")
    want = dense.predict_proba(frame[1:])
    monkeypatch.setattr(coding, "SPARSE_FROM_BYTES", 1000)
    monkeypatch.setattr(coding, "MOST_DENSE_BYTES", 1000)
    assert sparse.issparse(tables.read(frame[1:], PerRow(Y[1:]), dense.schema.reading()).rows.X)
    model = jlr.fit(frame, "y", missing="drop")
    np.testing.assert_allclose(model.predict_proba(frame[1:]), want)
    with pytest.raises(ValueError, match=r"'site' has 12 levels.*limit"):
        jlr.fit(frame, "y", missing="drop", solver=optax.sgd(1.0))


def test_rows_are_dropped_from_a_sharded_array():
    X, y = sample()
    X[5, 1] = np.nan
    model = jlr.fit(sharded(X), y, missing="drop")
    assert model.n_dropped == 1
    np.testing.assert_allclose(model.coef, jlr.fit(X, y, missing="drop").coef)
