"""A mistaken call gets a message that says what to do."""

import pydoc
import warnings

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from support import QUASI_X, QUASI_Y, sample

import jaxlogreg as jlr
from jaxlogreg.sklearn import LogisticRegression

X, Y = sample()
TABLE = pd.DataFrame(X, columns=list("abc")).assign(site=np.resize(list("pqr"), 120), y=Y)
WIDE = pd.DataFrame(sample(4, 300)[0]).add_prefix("v").assign(y=[0, 1, 0, 1])


def model():
    return jlr.fit(X, Y)


def private():
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Within optax.
        optimizer = optax.contrib.dpsgd(0.1, 1.0, 1.0, 0)
    return jlr.fit(X, Y, solver=jlr.Optax(optimizer, batch_size=20), max_iter=1)


MISTAKES = {
    "model is of type ndarray": lambda: jlr.evaluate(Y * 0.9, Y),
    "model is of type DataFrame": lambda: jlr.summarize(TABLE, model()),
    "model is of type Path": lambda: jlr.plot.history(jlr.fit_path(X, Y, l2=[1])),
    "Pass plot.roc": lambda: jlr.plot.roc(Y * 0.9, Y),
    "Pass jlr.summarize": lambda: jlr.plot.coefficients(model()),
    "must be a Summary": lambda: jlr.plot.effect(model(), "x0"),
    "result of jlr.fit_path": lambda: jlr.plot.path(model()),
    "X is of type dict": lambda: jlr.fit({"a": X[:, 0]}, Y),
    "each row's gradient": private,
    "summarize does not work under": lambda: jax.vmap(lambda X: jlr.summarize(WHOLE, X, Y))(
        X[None]
    ),
    "evaluate does not work under": lambda: jax.jit(lambda m: jlr.evaluate(m, X, Y))(model()),
    "firth is 'no'": lambda: jlr.fit(X, Y, firth="no"),
    "across_hosts is 'no'": lambda: jlr.fit(X, Y, across_hosts="no"),
    "standardize is 'no'": lambda: jlr.fit_path(X, Y, standardize="no"),
    "raw is 'no'": lambda: jlr.Optax(optax.sgd(1), raw="no"),
    "fit_intercept is 'no'": lambda: LogisticRegression(fit_intercept="no").fit(X, Y),
    "penalty=None contradicts": lambda: LogisticRegression(None, C=0.01).fit(X, Y),
    r"such as the default C=1.0.$": lambda: LogisticRegression(None).fit(QUASI_X, QUASI_Y),
    "keep the penalties above 0.$": lambda: jlr.fit_path(QUASI_X, QUASI_Y, l2=[1, 0]),
    "Did you mean 'outcome'": lambda: jlr.fit(WIDE.rename(columns={"y": "outcome"}), "Outcom"),
    r"Write C\(site, ref='q'\)": lambda: jlr.fit(TABLE, "y ~ C(site, Treatment(reference='q'))"),
    r"Write C\(x, ref": lambda: jlr.fit(TABLE, "y ~ relevel(site, ref='q')"),
    "Did you mean 'site'": lambda: jlr.summarize(jlr.fit(TABLE, "y"), TABLE).curve("Site"),
    "l2 is 'auto'": lambda: jlr.fit(X, Y, l2="auto"),
    "init is of type Summary": lambda: jlr.fit(X, Y, init=jlr.summarize(WHOLE, X, Y)),
    "path is of type Model": lambda: jlr.load(WHOLE),
    "l2 gives penalties by name": lambda: jlr.fit_path(TABLE, "y", l2={"a": 1}),
    r"table.iloc\[\[i\]\]": lambda: jlr.fit(TABLE, "y").predict(TABLE.iloc[0]),
    r"X.reshape\(1, -1\)": lambda: model().predict(X[0]),
    "fitted with class_weight": lambda: jlr.summarize(jlr.fit(X, Y, class_weight={0: 2}), X, Y),
    "at most 20,000 numbers": lambda: jlr.fit(TABLE, "y ~ poly(a, 50):poly(b, 50):poly(c, 50)"),
    "over 10,000 terms": lambda: jlr.fit(WIDE, "y ~ .^2"),
    "limit is 4 GiB": lambda: jlr.fit(TABLE.sample(60_000, replace=True), BULKY),
}
WHOLE, BULKY = model(), "y ~ poly(a, 25):poly(b, 25):poly(c, 25)"


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_explained(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()


def test_help_lists_the_public_names():
    text = pydoc.render_doc(jlr, renderer=pydoc.plaintext)
    assert all(name in text for name in ("fit_path(", "class Model", jlr.__version__))


@pytest.mark.parametrize(
    ("function", "options", "advice"),
    [
        (jlr.fit, {"C": 1}, "l2=1 / C"),
        (jlr.fit_path, {"C": 1}, "l2=1 / C"),
        (jlr.fit, {"l2": "auto"}, r"fit_path\(X, y, l2='auto', cv=5\)"),
        (jlr.fit, {"l1": "auto"}, r"fit_path\(X, y, l1='auto', cv=5\)"),
        (jlr.fit, {"cv": 5}, "fit_path"),
        (jlr.fit, {"l3": 1}, "unexpected keyword argument 'l3'"),
    ],
)
def test_other_spellings_point_the_way(function, options, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        function([[1.0], [2.0]], [0, 1], **options)
