"""Every fast path equals `core`."""

import jax
import numpy as np
import pytest
from hypothesis import given
from support import sample

from jaxlogreg import core
from jaxlogreg._data.host import Host
from jaxlogreg._data.sample import Sample
from jaxlogreg._data.segment import capacity
from jaxlogreg._data.table import Table
from jaxlogreg._objective.basis import Basis
from jaxlogreg._objective.evaluation import Rows
from jaxlogreg._objective.likelihood import Binary
from jaxlogreg._objective.objective import Objective
from jaxlogreg.testing import examples, labels, reals

pytestmark = pytest.mark.usefixtures("x64")

MIX = np.triu(np.arange(1.0, 17).reshape(4, 4)) / 10
BASIS = Basis(np.array([1.0, -2, 0.5]), np.array([0.9, 2, 0.5, 1]), np.ones(4, bool))
POINT = np.array([0.3, -0.2, 0.1, 0.5])


def assert_equals_core(source, basis, rows, point):
    Z = np.c_[np.ones(len(rows.y)), rows.X - basis.centre] * basis.scale
    Z = Z if basis.mix is None else Z @ basis.mix
    size = rows.weight @ (1 + np.abs(Z).max(axis=1)) ** 2
    for order in (1, 2):
        total = source.total(Objective(Binary(), basis, np.zeros(4)), point, order)
        functions = (core.nll, core.gradient, core.hessian)[: order + 1]
        for got, function in zip(total, functions, strict=False):
            want = function(point, Z, rows.y, sample_weight=rows.weight, offset=rows.offset)
            np.testing.assert_allclose(got, want, rtol=1e-13, atol=1e-13 * size + 1e-300)


@pytest.mark.parametrize(
    "basis", [BASIS, BASIS._replace(mix=MIX, row_mix=MIX)], ids=["scaled", "mixed"]
)
@given(e=examples())
def test_every_source_equals_core(basis, e):
    rows, point = Rows(*e[1:]), np.r_[0, e.coef]
    assert_equals_core(Host(rows), basis, rows, point)
    assert_equals_core(Table(rows._replace(X=basis.columns(e.X))), basis, rows, point)


@pytest.mark.parametrize("layout", ["C", "F", "strided", "float32", "float32 F", "int"])
@pytest.mark.parametrize(
    ("extra_rows", "misalignment"), [(0, 0), (65, 1), (1024, 7), (1040, 7), (70_777, 3)]
)
def test_every_memory_layout_equals_core(layout, extra_rows, misalignment):
    n = capacity(3) + extra_rows
    values, y = sample(n)
    dtype = "float32" if "float32" in layout else "int64" if layout == "int" else "float64"
    memory = np.full(6 * n + 32, 0 if layout == "int" else np.nan, dtype)
    memory = memory[-memory.ctypes.data % 64 // memory.itemsize + misalignment :]
    memory = memory[::2] if layout == "strided" else memory
    X = memory[: 3 * n].reshape((n, 3), order="F" if "F" in layout else "C")
    X[:] = 3 * values
    rows = Rows(X, y * 1.0, np.arange(n) % 3.0, np.cos(np.arange(n)))
    assert_equals_core(Host(rows), BASIS, rows, POINT)
    want = (((X - BASIS.centre) * BASIS.scale[1:]) ** 2).sum(axis=1)
    np.testing.assert_allclose(
        Host(rows).distances(BASIS.centre, BASIS.scale[1:]), want, rtol=1e-14
    )


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("n", "d"), [(70_000, 0), (3_100, 2_000), (263, 8_200)])
def test_no_columns_and_long_rows_equal_core(n, d, order):
    X = np.asarray(np.random.default_rng(0).normal(size=(n, d)), order=order)
    y, point = np.arange(n) % 2.0, np.cos(np.arange(d + 1)) / 50
    basis = Basis(np.zeros(d), np.ones(d + 1), np.ones(d + 1, bool))
    source = Host(Rows(X, y, np.ones(n), np.zeros(n)))
    total = source.total(Objective(Binary(), basis, np.zeros(d + 1)), point, 1)
    want = core.gradient(point, np.c_[np.ones(n), X], y)
    np.testing.assert_allclose(total.gradient, want, rtol=1e-13, atol=1e-13 * n)


@jax.jit
def terms_and_autodiff(logits, y):
    def loss(z, y):
        return core.nll(z[None], np.ones((1, 1)), y[None])

    functions = loss, jax.grad(loss), jax.hessian(loss)
    return Binary().terms(logits, y)[:3], [jax.vmap(function)(logits, y) for function in functions]


@given(reals(8, 3) | reals(8, 700), labels(8))
def test_row_terms_equal_autodiff_to_their_last_digits(logits, y):
    got, want = terms_and_autodiff(logits, y)
    np.testing.assert_allclose(got, want, rtol=1e-14)


@given(reals(4, 3), reals(4, 5))
def test_the_penalty_s_derivatives_equal_autodiff(point, l2):
    objective = Objective(Binary(), BASIS._replace(mix=MIX, row_mix=MIX), np.abs(l2))
    nothing = Rows(np.zeros((1, 3)), *np.zeros((3, 1)))
    got = objective.complete(point, Table(nothing).total(objective, point, 2))
    for hand, auto in ((got.gradient, jax.grad), (got.curvature, jax.hessian)):
        np.testing.assert_allclose(hand, auto(objective.penalty)(point), atol=1e-12)


def test_a_sample_keeps_important_rows_and_stands_for_the_rest():
    n = 100_000
    rows = Rows(np.arange(n)[:, None], np.zeros(n), np.ones(n), np.zeros(n))
    drawn = Sample(rows, np.where(np.arange(n) % 10_000 == 0, 1000.0, 1)).draw(5000).rows
    assert np.count_nonzero(drawn.X % 10_000 == 0) == 10
    assert drawn.weight.sum() == pytest.approx(n, rel=4 / 5000**0.5)  # Four standard errors.
