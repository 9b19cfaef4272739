"""Streams and files."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from support import estimates, sample, trial

import jaxlogreg as jlr


def counted(make_pass):
    """Return a stream whose passes are numbered, and the list of those made so far."""
    passes = []

    def make_batches():
        passes.append(len(passes))
        return make_pass(passes[-1])

    return jlr.Stream(make_batches), passes


def test_awkward_batches_reach_the_optimum_in_few_passes():
    X, y = sample(200_000)
    X, y = X[np.argsort(y)], np.where(np.sort(y), "yes", "no")

    def refilled(number):
        buffer, ends = (
            np.empty_like(X),
            np.sort(np.random.default_rng(number).integers(len(y), size=9)),
        )
        for index in [np.arange(0), *np.split(np.arange(len(y)), ends)][:: (-1) ** number]:
            buffer[: len(index)] = X[index]
            yield buffer[: len(index)], y[index]
            buffer[: len(index)] = np.nan

    stream, passes = counted(refilled)
    model = jlr.fit(stream, l2=1)
    np.testing.assert_allclose(
        estimates(model), estimates(jlr.fit(X, y, l2=1, solver="newton")), rtol=1e-8
    )
    assert (model.classes.tolist(), len(passes) <= 10) == (["no", "yes"], True)


def test_batch_sizes_compile_nothing(caplog):
    X, y = sample(1000)
    jlr.fit(jlr.Stream(lambda: [(X, y)]))
    with jax.log_compiles():
        jlr.fit(jlr.Stream(lambda: [(X[:i], y[:i]) for i in range(1, 40)]))
    assert "Compiling" not in caplog.text


X, Y = sample()


@pytest.mark.parametrize(
    ("make_pass", "message"),
    [
        (lambda k: [] if k else [(X, Y)], "read only once"),
        (lambda k: [(X[k:], Y[k:])], "120 rows, then 119"),
        (lambda k: [(X + 1e-9 * k, Y)], "changed between passes"),
        (lambda k: [(X, np.roll(Y, k))], "changed between passes"),
        (lambda k: [(X + (k > 1), Y)], "changed between passes"),
        (lambda k: [(X, Y), (X[:, :2], Y)], "batch 1.*first batch"),
        (lambda k: [(X, Y), (X, Y, Y, Y)], "no offset"),
        (
            lambda k: [(X, Y), (np.where(X[7, 1] == X, np.nan, X), Y)],
            "batch 1.*row 127, column 'x1'",
        ),
        (lambda k: [(X, Y), (X, Y.astype(str))], "do not go together"),
        (lambda k: [(X, Y * 0), (X, Y * 0)], "only one class"),
        (lambda k: [X], "must be a tuple"),
        (lambda k: [], "no rows"),
    ],
)
def test_bad_streams(make_pass, message):
    with pytest.raises(ValueError, match=message):
        jlr.fit(counted(make_pass)[0])


def test_an_iterator_is_not_a_stream():
    with pytest.raises(ValueError, match="Pass a function"):
        jlr.Stream(iter([(X, Y)]))


def test_a_line_search_is_refused():
    with pytest.raises(ValueError, match="one dense array"):
        jlr.fit(jlr.Stream(lambda: [(X, Y)]), solver=optax.lbfgs())


def test_files_work_directly(tmp_path):
    np.save(tmp_path / "X.npy", np.asfortranarray(X))
    np.save(tmp_path / "y.npy", Y)
    want = jlr.fit(X, Y, offset=Y / 2).coef
    for file in (tmp_path / "X.npy", np.load(tmp_path / "X.npy", mmap_mode="r")):
        np.testing.assert_allclose(jlr.fit(file, str(tmp_path / "y.npy"), offset=Y / 2).coef, want)


def test_a_declared_order_holds_across_batches(tmp_path):
    y, want = pd.Categorical.from_codes(Y.astype(int), ["control", "case"]), jlr.fit(X, Y).coef
    np.save(tmp_path / "X.npy", X)
    by_class = jlr.Stream(lambda: [(X[k == Y], y[k == Y]) for k in (1, 0)])
    for model in (jlr.fit(by_class), jlr.fit(tmp_path / "X.npy", y)):
        assert model.classes.tolist() == ["control", "case"]
        np.testing.assert_allclose(model.coef, want)
    with pytest.raises(ValueError, match="same categories, in the same order"):
        jlr.fit(jlr.Stream(lambda: [(X, y), (X, y.reorder_categories(["case", "control"]))]))


def test_categories_inferred_for_each_batch_are_sorted():
    y = np.where(Y, "yes", "no")
    model = jlr.fit(jlr.Stream(lambda: [(X[k == Y], pd.Categorical(y[k == Y])) for k in (1, 0)]))
    assert model.classes.tolist() == ["no", "yes"]


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_levels_are_those_with_weight_in_any_batch(fit_intercept):
    frame = pd.DataFrame(trial())
    frame["w"] = 1.0 * ((frame.arm == "placebo") | ((frame.arm == "low") & (frame.index >= 60)))
    stream = jlr.Stream(lambda: [(frame[:60], "cured", "w"), (frame[60:], "cured", "w")])
    model = jlr.fit(stream, fit_intercept=fit_intercept)
    want = jlr.fit(frame, "cured", sample_weight="w", fit_intercept=fit_intercept)
    assert (model.feature_names, model.reference) == (want.feature_names, want.reference)
    np.testing.assert_allclose(model.coef, want.coef)


def test_rounding_is_kept_for_each_column():
    a, b = X[:, :2].T.astype(np.float32)
    frame = pd.DataFrame({"a": a, "b": b, "sum": a + b, "x": X[:, 2]})
    with pytest.warns(jlr.AliasWarning):
        model = jlr.fit(jlr.Stream(lambda: [(frame, Y), (frame.astype(float), Y)]))
    assert model.aliased == ("sum",)
