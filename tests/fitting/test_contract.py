"""Every combination of choices gives the same answer, or a clear refusal."""

import itertools

import jax
import numpy as np
import optax
import pytest
from scipy import sparse
from support import (
    HARD_CASES,
    classes_sample,
    distance_to_optimum,
    estimates,
    hard_case,
    sample,
    separated,
    sharded,
    slow,
    violation,
)

import jaxlogreg as jlr


def streamed(X, y, sample_weight=None, offset=None, **options):
    def batches():
        for part in np.split(np.arange(len(y)), [1, 1, 50]):
            yield [None if a is None else a[part] for a in (X, y, sample_weight, offset)]

    return jlr.fit(jlr.Stream(batches), **options)


SOURCES = {
    "stream": streamed,
    "sharded": lambda X, y, **options: jlr.fit(sharded(X), y, **options),
}
each_source = pytest.mark.parametrize("fit", SOURCES.values(), ids=SOURCES)


@each_source
@pytest.mark.parametrize("name", HARD_CASES)
def test_hard_cases(fit, name):
    X, y, options = hard_case(name)
    assert distance_to_optimum(estimates(fit(X, y, **options)), X, y, **options) < 1e-7


@each_source
@pytest.mark.parametrize("name", ["complete", "rare level", "combination"])
def test_separation(fit, name):
    X, y, columns = separated(name)
    with pytest.raises(jlr.SeparationError) as caught:
        fit(X, y)
    assert caught.value.columns == columns


@each_source
def test_aliasing_and_bad_values(fit):
    X, y = sample()
    X[:, 2] = X[:, 0] + 1
    with pytest.warns(jlr.AliasWarning):
        assert fit(X, y).aliased == ("x2",)
    X[77, 1] = np.inf
    with pytest.raises(ValueError, match="row 77, column 'x1'"):
        fit(X, y)


@each_source
@pytest.mark.parametrize("solver", ["newton", jlr.GradientAscent(0.03), optax.sgd(4.0)])
def test_solvers(fit, solver):
    X, y = sample()
    assert distance_to_optimum(estimates(fit(X, y, solver=solver)), X, y) < 1e-6


LIKELIHOODS = {
    "binary": {},
    "multinomial": {},
    "custom": {"loss": lambda z, y: jax.nn.softplus(z) - y * z},
}
PENALTIES = {"none": {}, "l2": {"l2": 2}, "l1": {"l1": 6}, "both": {"l1": 6, "l2": 2}}
SOLVERS = {
    "auto": "auto",
    "newton": "newton",
    "lbfgs": "lbfgs",
    "ascent": jlr.GradientAscent(0.015),
    "optax": optax.sgd(3.0),
}
CHOICES = (
    LIKELIHOODS,
    PENALTIES,
    SOLVERS,
    ["array", "sparse", "stream", "sharded"],
    ["eager", "jit"],
)


def refusal(penalty, solver, source, transform):
    """The table in docs/fitting.md."""
    if transform == "jit" and source in ("sparse", "stream"):
        return "outside jit"
    return "exact zeros" if solver in ("ascent", "optax") and "l1" in PENALTIES[penalty] else None


def pairwise():
    """Yield combinations until each pair of choices has been in one: that works, if any does."""

    def pairs(case):
        return {(pair, refusal(*case[1:])) for pair in itertools.combinations(case, 2)}

    cases = {case: pairs(case) for case in itertools.product(*CHOICES)}
    wanted = set().union(*cases.values())
    while wanted:
        case = max(cases, key=lambda case: len(cases[case] & wanted))
        wanted -= cases[case]
        yield pytest.param(*case, marks=slow if "sharded" in case else [])


@pytest.mark.parametrize(
    ("likelihood", "penalty", "solver", "source", "transform"), list(pairwise())
)
def test_every_pair_of_choices_is_right_or_refused(likelihood, penalty, solver, source, transform):
    X, y = classes_sample(classes=3 if likelihood == "multinomial" else 2)
    options = LIKELIHOODS[likelihood] | PENALTIES[penalty] | {"solver": SOLVERS[solver]}
    data = {
        "array": (X, y),
        "sparse": (sparse.csr_array(X), y),
        "sharded": (sharded(X), y),
        "stream": (jlr.Stream(lambda: [(X, y)]), None),
    }[source]

    def fit():
        if transform == "eager":
            return jlr.fit(*data, **options)
        with jax.enable_x64(True):
            if source == "sharded":
                return jax.device_get(jax.jit(lambda X: jlr.fit(X, y, **options))(data[0]))
            return jax.device_get(jax.jit(lambda: jlr.fit(*data, **options))())

    if message := refusal(penalty, solver, source, transform):
        with pytest.raises(ValueError, match=message):
            fit()
    else:
        model = fit()
        assert model.converged
        assert violation(model, X, y, **PENALTIES[penalty]) < 1e-7
