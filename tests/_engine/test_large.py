"""Tables large enough to be sampled give the answer of exact Newton steps."""

import numpy as np
import pytest
from support import estimates, sample

import jaxlogreg as jlr

N = 100_000


@pytest.mark.parametrize("l2", [0, 1])
@pytest.mark.parametrize(
    "kind",
    ["plain", "sorted", "rare column", "rare class", "heavy weights", "year cubic", "outlier"],
)
def test_samples_do_not_change_the_answer(kind, l2):
    (X, y), weight, rng = sample(N), np.ones(N), np.random.default_rng(3)
    match kind:
        case "sorted":
            X, y = X[np.argsort(y)], np.sort(y)
        case "rare column":
            X[:, 2], y[[5, 6, 7]] = np.isin(range(N), [5, 6, 7]), [0, 1, 1]
        case "rare class":
            y = y * (rng.random(N) < 1e-4)
        case "heavy weights":
            weight = rng.lognormal(0, 5, N)
        case "year cubic":
            X = (2000 + np.round(8 * X[:, :1])) ** [1, 2, 3]
        case "outlier":
            X[77, 0], y[77] = 1e12, 1
    model = jlr.fit(X, y, sample_weight=weight, l2=l2)
    exact = jlr.fit(X, y, sample_weight=weight, l2=l2, solver="newton")
    np.testing.assert_allclose(estimates(model), estimates(exact), rtol=1e-6)
    assert len(model.history) == model.n_iter + 1


def test_one_row_can_separate():
    X, y = sample(N)
    X[:, 2] = np.arange(N) == 54_321
    with pytest.raises(jlr.SeparationError) as caught:
        jlr.fit(X, y)
    assert caught.value.columns == ("x2",)


def test_a_column_is_aliased_only_if_every_row_agrees():
    X, y = sample(N)
    X[:, 2] = X[:, 0] - X[:, 1]
    with pytest.warns(jlr.AliasWarning, match="x2"):
        jlr.fit(X, y)
    X[[11, 12], 2] += 0.01
    y[[11, 12]] = 0, 1
    assert jlr.fit(X, y).coef[2] != 0


@pytest.mark.parametrize("row", [0, 54_321, N - 1])
def test_a_nan_anywhere_is_found(row):
    X, y = sample(N)
    X[row, 1] = np.nan
    with pytest.raises(ValueError, match=f"row {row}, column 'x1'"):
        jlr.fit(X, y, sample_weight=np.arange(N) != row)


def test_a_fit_repeats_to_the_last_bit():
    X, y = sample(N)
    assert jlr.fit(X, y).coef.tolist() == jlr.fit(X, y).coef.tolist()
