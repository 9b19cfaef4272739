"""Saved models."""

import dataclasses
import json
import os
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from support import X8, Y8, classes_sample, trial

import jaxlogreg as jlr
from jaxlogreg.model import _saving

VERSION_1 = Path(__file__).parent / "saved" / "model_v1.json"


@pytest.mark.parametrize("kind", ["frame", "classes", "booleans", "traced"])
def test_predictions_are_identical_after_loading(tmp_path, kind):
    X, y = {"frame": (pd.DataFrame(trial()), "cured"), "classes": classes_sample()}.get(
        kind, (X8, Y8 == 1)
    )
    model = jax.jit(jlr.fit)(X, y) if kind == "traced" else jlr.fit(X, y)
    model.save(tmp_path / "model.json")
    loaded = jlr.load(tmp_path / "model.json")
    np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X), strict=True)
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X), strict=True)
    assert (loaded.schema, repr(loaded)) == (model.schema, repr(model))


def test_version_1_opens_for_good():
    model = jlr.load(VERSION_1)
    assert (model.reference, model.classes.tolist()) == ({"group": "a"}, ["no", "yes"])
    # Saturated, so each group is predicted its own share.
    np.testing.assert_allclose(
        model.predict_proba(pd.DataFrame({"group": ["a", "b"]}))[:, 1], [1 / 4, 2 / 3]
    )


@pytest.mark.parametrize("name", ["model_v1", "model_v1_offset", "model_v1_classes"])
def test_version_1_loses_nothing_on_its_way_to_the_present_version(tmp_path, name):
    old, new = VERSION_1.with_stem(name), tmp_path / "model.json"
    jlr.load(old).save(new)
    before, after = (json.loads(path.read_text()) for path in (old, new))
    assert (before["version"], after["version"]) == (1, _saving.VERSION)
    for term in after["model"]["columns"] or ():
        assert term.pop("is_shrunk") is False
    assert {key: after["model"][key] for key in before["model"]} == before["model"]
    assert jlr.load(new).schema == jlr.load(old).schema
    assert jlr.load(old).schema.class_weighted is None


def test_version_2_keeps_its_padded_levels_and_its_reference():
    """A penalised fit of `y ~ site * x`, whose levels were ' a', ' b' and ' c'."""
    model = jlr.load(VERSION_1.with_stem("model_v2_padded"))
    assert model.feature_names[:2] == ("site[ b]", "site[ c]")
    b, c, x, bx, cx = model.coef
    want = model.intercept + np.array([x, b + x + bx, c + x + cx, x])
    for sites in ([" a", " b", " c", "new"], ["a", "b", "c  ", "new"]):
        with pytest.warns(jlr.UnseenLevelWarning, match="1 in 'site'"):
            got = model.decision_function(pd.DataFrame({"site": sites, "x": 1}), unseen="reference")
        np.testing.assert_allclose(got, want)


def test_version_3_predicts_as_it_did_with_a_formula_that_is_now_refused():
    model = jlr.load(VERSION_1.with_stem("model_v3"))
    assert model.formula == "y ~ I(0 < x < 1) + price + g + offset(z) + offset(z)"
    assert (model.schema.columns.offset, model.schema.signs) == ("z", ())
    new = {"x": [-1, 0.5, 2], "price": [10, 20, 30], "g": list("abc"), "z": [0.1, -0.2, 0]}
    as_released = [0.041442896146, -0.959441194223, -0.499902934581]
    np.testing.assert_allclose(model.decision_function(pd.DataFrame(new)), as_released)


@pytest.mark.parametrize("name", ["model_v2_padded", "model_v3"])
def test_an_old_model_is_saved_again_with_no_signs(tmp_path, name):
    old = jlr.load(VERSION_1.with_stem(name))
    old.save(tmp_path / "model.json")
    new = jlr.load(tmp_path / "model.json")
    assert (new.schema, new.schema.signs, repr(new)) == (old.schema, (), repr(old))


def test_version_3_loses_nothing_on_its_way_to_the_present_version(tmp_path):
    old, new = VERSION_1.with_stem("model_v3"), tmp_path / "model.json"
    jlr.load(old).save(new)
    before, after = (json.loads(path.read_text()) for path in (old, new))
    assert (before["version"], after["version"]) == (3, 4)
    assert after["model"] == before["model"] | {"signs": []}


def test_what_was_monitored_and_the_use_of_class_weights_are_saved(tmp_path):
    monitored = {"loss": np.array([1, np.nan, -np.inf], np.float32), "n": ([np.eye(2) > 0],)}
    model = dataclasses.replace(jlr.fit(X8, Y8, class_weight="balanced"), monitored=monitored)
    model.save(tmp_path / "model.json")
    loaded = jlr.load(tmp_path / "model.json")
    assert loaded.schema.class_weighted
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded.monitored, monitored
    )


def test_a_loaded_formula_can_call_only_the_listed_functions(tmp_path):
    path = tmp_path / "model.json"
    jlr.fit(pd.DataFrame({"x": X8[:, 0], "y": Y8}), "y ~ sqrt(x)").save(path)
    document = json.loads(path.read_text().replace("sqrt(x)", "print(x)"))
    path.write_text(json.dumps(document | {"sha256": _saving._checksum(document["model"])}))
    with pytest.raises(ValueError, match="damaged"):
        jlr.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: text.replace("-1.09", "-1.19"), "damaged"),
        (lambda text: "[" * 100_000 + "]" * 100_000, "damaged"),
        (lambda text: "[]", "not a jaxlogreg model"),
        (lambda text: text.replace('"version": 1', '"version": 5'), "version 5.*Upgrade"),
    ],
)
def test_unreadable_files(tmp_path, change, message):
    (tmp_path / "model.json").write_text(change(VERSION_1.read_text()))
    with pytest.raises(ValueError, match=message):
        jlr.load(tmp_path / "model.json")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "model.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        jlr.fit(X8, Y8).save(tmp_path / "model.json")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        jlr.load(VERSION_1).save(pipe)
        assert (pipe.is_fifo(), "jaxlogreg model" in reader.read()) == (True, True)
