"""Every source gives the answer, or the error, that arrays in memory give."""

import numpy as np
import optax
import pytest
from support import (
    HARD_CASES,
    distance_to_optimum,
    estimates,
    hard_case,
    sample,
    separated,
    sharded,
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
