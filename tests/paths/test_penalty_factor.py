"""Factors on each column's penalty, along a path."""

import numpy as np
import pytest
from support import classes_sample, sample

import jaxlogreg as jlr


@pytest.mark.parametrize("classes", [2, 3])
def test_a_path_begins_with_the_forced_columns_alone(classes):
    (X, y), factor = classes_sample(d=4, classes=classes), np.array([0, 1, 3, 0.5])
    path = jlr.fit_path(X * [1, 10, 1, 0.1], y, penalty_factor=factor, cv=3)
    np.testing.assert_allclose(path.coef[0, 0], jlr.fit(X[:, :1], y).coef[0], rtol=1e-6)
    assert (path.coef[0, 1:].any(), path.coef[1, 1:].any()) == (False, True)
    want = jlr.fit(X * [1, 10, 1, 0.1], y, l1=path.l1[50] * factor, standardize=True)
    np.testing.assert_allclose(path.coef[50], want.coef, atol=1e-6)


def test_a_categorical_that_is_forced_in_keeps_its_reference():
    X, y = sample()
    pl = pytest.importorskip("polars")
    table = pl.DataFrame({"a": X[:, 0], "site": np.where(X[:, 1] > 0, "u", "v"), "b": X[:, 2]})
    first = jlr.fit_path(table, y, penalty_factor={"site": 0}).models[0]
    assert first.feature_names == ("a", "site[v]", "b")
    assert (first.coef != 0).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("factor", "message"),
    [([1, -1, 1], "-1 for column 'x1'"), ({"age": 0}, "names 'age'"), (0, "every column")],
)
def test_bad_factors_are_refused(factor, message):
    with pytest.raises(ValueError, match=message):
        jlr.fit_path(*sample(), penalty_factor=factor)
