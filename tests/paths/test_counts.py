"""A table of counts cross-validates as its rows would, and other weights stay whole."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support import sample

import jaxlogreg as jlr

L2 = [1e5, 100, 10, 1]


def tables(classes=2, n=2000):
    """Return some rows of two factors, and the same as distinct rows with a count `n`."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"a": rng.choice(list("pqr"), n), "b": rng.integers(0, 3, n)})
    logits = np.outer((rows.a == "p") - 0.5 * rows.b, np.arange(classes))
    rows["y"] = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return rows, rows.groupby(["a", "b", "y"]).size().rename("n").reset_index()


def as_arguments(form, counts):
    wide = counts.pivot_table("n", ["a", "b"], "y", fill_value=0)
    cells, trials = wide.index.to_frame(index=False), wide.sum(axis=1).to_numpy()
    shares = wide.to_numpy() / trials[:, None]
    return {
        "cells": (counts, "y", "n"),
        "text": (counts.assign(y=counts.y.map("class {}".format)), "y ~ a + b", "n"),
        "cbind": (
            cells.assign(s=wide[1].to_numpy(), f=wide[0].to_numpy()),
            "cbind(s, f) ~ .",
            None,
        ),
        "proportions": (cells, shares[:, 1], trials),
        "shares": (cells, shares, trials),
    }[form]


@pytest.mark.parametrize(
    ("form", "classes"),
    [("cells", 2), ("text", 3), ("cbind", 2), ("proportions", 2), ("shares", 2), ("shares", 3)],
)
@pytest.mark.parametrize("options", [{}, {"class_weight": "balanced"}])
def test_counts_cross_validate_as_their_rows(form, classes, options):
    rows, counts = tables(classes)
    X, y, weight = as_arguments(form, counts)
    for cv, tolerance in (("loo", 1e-7), (5, 4e-3)):  # Folds are drawn by chance.
        want = jlr.fit_path(rows, "y", l2=L2, cv=cv, **options)
        got = jlr.fit_path(X, y, sample_weight=weight, l2=L2, cv=cv, **options)
        np.testing.assert_allclose(got.coef, want.coef, atol=1e-6)
        np.testing.assert_allclose(got.cv_loss, want.cv_loss, rtol=tolerance)
        if cv == "loo":
            np.testing.assert_allclose(got.cv_se, want.cv_se, rtol=1e-5)
        assert "read as counts" in repr(got)
        assert want.weights is None


def test_folds_of_counts_are_drawn_by_chance():
    """Equal parts of each count would test on the very proportions that were trained on."""
    rng = np.random.default_rng(0)
    path = jlr.fit_path(
        np.eye(200), rng.binomial(20, 0.5, 200) / 20, sample_weight=[20] * 200, l2=[1e5, 0.01], cv=5
    )
    assert path.cv_loss[1] > path.cv_loss[0] + 0.02


def test_what_is_read_as_counts():
    _, counts = tables()
    X, y, n = np.c_[counts.a == "p", counts.a == "q", counts.b], counts.y.to_numpy(), counts.n

    def reading(X, y, sample_weight, **options):
        return jlr.fit_path(X, y, sample_weight=sample_weight, l2=[1], cv=3, **options).weights

    assert reading(sparse.csr_array(X), y, n) == "counts"
    assert reading(X + np.array([0, 0, 1e15]), y, n * 10**9) == "counts"
    assert reading(counts, "y ~ b", "n") == "counts"
    assert reading(X[::2], np.round(np.arange(1, 10) / 13, 2), [13] * 9) == "counts"
    assert reading(X[::2], np.linspace(0.13, 0.87, 9), [3] * 9) == "sampling"
    assert reading(counts, "y ~ b", n) == "counts"
    assert reading(X[::2], np.arange(1, 10) / 10**9, [10**9] * 9) == "counts"
    assert reading(X[::2], np.linspace(0.13, 0.85, 9), np.arange(101, 110)) == "sampling"
    assert reading(X[::2], np.cos(np.arange(9)) ** 2, np.arange(9) + 10**7) == "sampling"
    assert reading(X, y, n + 0.5) == "sampling"
    assert reading(X, y, n, weights="sampling") == "sampling"
    assert reading(X[:, 2:], y, n) == "sampling"
    assert reading(X[:, 2:], y, n, weights="counts") == "counts"
    assert reading(X, y, None, class_weight={0: 2, 1: 5}) is None
    with pytest.raises(jlr.DataError, match=r"sample_weight is 0\.5 in row 0\. Counts are whole"):
        reading(X, y, 0 * n + 0.5, weights="counts")
    with pytest.raises(ValueError, match="themselves as sample_weight"):
        reading(X, y, None, weights=n)


@pytest.mark.parametrize("cv", [4, "loo"])
def test_other_whole_weights_are_held_out_whole(cv):
    (X, y), weight = sample(40, 60), np.arange(40) % 7 + 5.0
    got = jlr.fit_path(X, y, sample_weight=weight, l2=L2, cv=cv)
    want = jlr.fit_path(X, y, sample_weight=weight / 16, l2=np.divide(L2, 16), cv=cv)
    np.testing.assert_allclose(got.cv_loss, want.cv_loss, rtol=1e-6)
    assert "read as sampling weights" in repr(got)


@pytest.mark.parametrize("folds", [{"cv": np.arange(18) // 6}, {"cv": 3, "groups": np.arange(18)}])
def test_the_caller_s_folds_and_groups_split_no_row(folds):
    got, want = (
        jlr.fit_path(tables()[1], "y", sample_weight="n", l2=L2, weights=kind, **folds)
        for kind in ("counts", "sampling")
    )
    np.testing.assert_array_equal(got.cv_loss, want.cv_loss)
