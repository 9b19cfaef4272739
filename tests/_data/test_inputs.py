"""Bad input gets an error that says what and where; predictions check theirs too."""

import numpy as np
import pandas as pd
import pytest
from support import X8, Y8, sample

import jaxlogreg as jlr


def changed(values, row, value, dtype=float):
    values = np.array(values, dtype)
    values[row] = value
    return values


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": np.empty((0, 1)), "y": []}, "no rows"),
        ({"X": X8.ravel()}, r"X.reshape\(-1, 1\)"),
        ({"X": changed(X8, 3, np.inf)}, "1 value that is NaN or infinite.*row 3, column 'x0'"),
        ({"X": changed(X8, 2, "n/a", object)}, "'n/a' in row 2, column 'x0'"),
        ({"X": changed(X8, 2, " ", object)}, "missing value in row 2, column 'x0'"),
        ({"X": np.ma.masked_equal(X8, 5)}, "masked value in row 4"),
        ({"X": X8 * 1j}, "complex"),
        ({"y": Y8[:, None]}, r"shape \(8, 1\).*ravel"),
        ({"y": Y8[:7]}, r"shape \(7,\), but X has 8 rows"),
        ({"y": np.ones(8)}, "only one class"),
        ({"y": ["a"] * 8}, "only one class, 'a'"),
        ({"y": changed(Y8, 5, np.nan)}, "NaN.*row 5"),
        ({"y": changed(Y8, 5, 1.5)}, "1.5 in row 5"),
        (
            {"y": changed(np.where(Y8, "yes", "no"), 6, None, object)},
            "y has a missing value in row 6",
        ),
        ({"y": ["a", "a", np.nan, "a"] * 2}, "2 missing values, the first in row 2"),
        ({"y": np.array(["a", "b", " ", "a"] * 2)}, 'first in row 2.*missing="drop"'),
        ({"y": changed(np.where(Y8, "yes", "no"), 6, 1, object)}, "y is 1 in row 6"),
        ({"sample_weight": Y8}, "only one class among the rows of positive weight"),
        ({"sample_weight": np.zeros(8)}, "0 in every row"),
        ({"sample_weight": changed(np.ones(8), 1, -2)}, r"negative \(-2\) in row 1"),
        ({"offset": changed(Y8, 7, np.nan)}, "offset has 1 value.*row 7"),
        ({"l2": -1}, "l2 is -1"),
        ({"l2": [1, 2]}, r"l2 has shape \(2,\)"),
        ({"solver": "sag"}, "'sag' is not a solver"),
        ({"tol": -1}, "tol is -1"),
        ({"max_iter": 2.5}, "max_iter is 2.5"),
        ({"init": np.zeros(5)}, r"init has coefficients of shape \(5,\)"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        jlr.fit(**{"X": X8, "y": Y8} | arguments)


def test_log_probabilities_keep_their_digits():
    model = jlr.fit(X8, Y8)
    x = (-800 - model.intercept) / model.coef
    np.testing.assert_allclose(model.predict_log_proba([x]), [[0, -800]])
    np.testing.assert_allclose(model.predict_proba(X8).sum(axis=1), 1)


def test_a_model_fitted_with_an_offset_requires_one():
    model = jlr.fit(X8, Y8, offset=np.full(8, 2.0))
    with pytest.raises(ValueError, match="fitted with an offset"):
        model.predict(X8)
    want = jlr.fit(X8, Y8).decision_function(X8)
    np.testing.assert_allclose(model.decision_function(X8, offset=np.full(8, 2.0)), want)


@pytest.mark.parametrize(
    ("X", "message"), [(np.ones((2, 2)), "fitted on 1"), ([[1], [np.nan]], "row 1, column 'x0'")]
)
def test_bad_rows_are_not_predicted(X, message):
    with pytest.raises(ValueError, match=message):
        jlr.fit(X8, Y8).predict(X)


def test_frames_are_matched_by_name():
    X, y = sample()
    frame = pd.DataFrame(X, columns=["age", "dose", "mass"])
    model = jlr.fit(frame, y)
    by_name = jlr.fit(frame, y, l2=pd.Series({"mass": 9, "age": 0, "dose": 1}))
    np.testing.assert_allclose(by_name.coef, jlr.fit(X, y, l2=[0, 1, 9]).coef)
    assert "dose" in repr(model)
    np.testing.assert_allclose(model.predict_proba(frame.iloc[:, ::-1]), model.predict_proba(X))
    with pytest.raises(ValueError, match="'dose'"):
        model.predict(frame.drop(columns="dose"))
