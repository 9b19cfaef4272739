"""The public names: where they say that they are from, and their docstrings."""

import doctest
import importlib
import inspect
import pickle
import traceback

import numpy as np
import pytest
import reference
from support import sample

import jaxlogreg as jlr

NAMES = {
    f"{module.__name__}.{name}": value
    for module in reference.MODULES
    for name, value in reference.public(module).items()
}
CLASSES = {name: value for name, value in NAMES.items() if inspect.isclass(value)}
MAIN = [
    name
    for name, value in NAMES.items()
    if inspect.isfunction(value) and name.rpartition(".")[0] in ("jaxlogreg", "jaxlogreg.core")
]


def test_the_reference_is_current():
    page = reference.PAGE.read_text(encoding="utf-8")
    assert page == reference.text(), "Run: python docs/reference.py"


def test_every_public_name_has_a_docstring():
    members = {
        f"{name}.{own}": member
        for name, cls in CLASSES.items()
        for own, member in reference.members(cls).items()
    }
    assert [name for name, value in (NAMES | members).items() if not value.__doc__] == []


@pytest.mark.parametrize("name", MAIN)
def test_an_example_runs_as_it_stands(name):
    example = doctest.DocTestParser().get_doctest(NAMES[name].__doc__, {}, name, None, None)
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_is_from_a_public_module(name):
    cls = CLASSES[name]
    assert "._" not in repr(cls)
    assert getattr(importlib.import_module(cls.__module__), cls.__name__) is cls


def test_every_result_is_of_a_public_class_and_pickles():
    X, y = sample()
    model, fewer = jlr.fit(X, y), jlr.fit(X[:, :2], y)
    summary = jlr.summarize(model, X, y)
    results = [
        *(model, summary, jlr.fit_path(X, y, l1=[1, 2]), jlr.evaluate(model, X, y)),
        *(summary.tests(), summary.effects("x0"), summary.curve("x0", [0]), summary.predict(X)),
        *(summary.diagnostics(), summary.collinearity()),
        jlr.compare(jlr.summarize(fewer, X[:, :2], y), summary),
    ]
    for result in results:
        assert type(result) is getattr(jlr, type(result).__name__)
        assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


def test_an_error_shows_its_public_name():
    with pytest.raises(jlr.DataError) as caught:
        jlr.fit([[np.nan], [1]], [0, 1])
    assert traceback.format_exception_only(caught.value)[0].startswith("jaxlogreg.errors.DataError")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
