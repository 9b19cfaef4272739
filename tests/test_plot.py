"""Plots show the right numbers."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score
from support import X8, Y8, classes_sample, sample

import jaxlogreg as jlr


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()


def test_coefficients(ax):
    frame = pd.DataFrame({r"cost in $ \oops $": X8[:, 0]})
    summary = jlr.summarize(jlr.fit(frame, Y8), frame, Y8)
    jlr.plot.coefficients(summary, ax=ax)
    np.testing.assert_array_equal(ax.collections[0].get_segments()[0][:, 0], summary.interval[1])


def test_history(ax):
    model = jlr.fit(X8, Y8)
    assert jlr.plot.history(model, ax=ax).lines[0].get_ydata()[0] == pytest.approx(
        8 * np.log(2) - model.nll
    )


def test_path(ax):
    path = jlr.fit_path(*sample(), l1=[10, 3, 1], cv=2)
    jlr.plot.path(path, ax=ax)
    np.testing.assert_array_equal(ax.figure.axes[1].lines[0].get_ydata(), path.cv_loss)


def test_roc_with_ties_and_weights(ax):
    (X, y), weight = sample(), 1 + np.arange(120) % 3
    model = jlr.fit(X.round(), y)
    false, true = jlr.plot.roc(model, X.round(), y, sample_weight=weight, ax=ax).lines[1].get_data()
    assert np.trapezoid(true, false) == pytest.approx(
        roc_auc_score(y, model.decision_function(X.round()), sample_weight=weight)
    )


def test_one_bin_of_the_training_data_is_calibrated(ax):
    X, y = classes_sample()
    for k, line in enumerate(jlr.plot.calibration(jlr.fit(X, y), X, y, bins=1, ax=ax).lines[1:]):
        np.testing.assert_allclose(line.get_xydata(), np.mean(y == k))
