"""The eager driver: every preconditioner gives the same answer, and each is built by its cost."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from support import classes_sample, passes, violation

import jaxlogreg as jlr
from jaxlogreg._engine import policy, work
from jaxlogreg._engine.costs import Shape
from jaxlogreg._engine.curvature import active_set
from jaxlogreg._engine.objective import products
from jaxlogreg._engine.penalties.lasso import Lasso
from jaxlogreg._engine.solver import cg_step, cholesky_step
from jaxlogreg._engine.sources.source import Traits


def correlated(n, d, classes):
    X, y = classes_sample(n, d, classes)
    return X.cumsum(axis=1) / d**0.5, y


@pytest.mark.parametrize("kind", list(policy.KINDS))
@pytest.mark.parametrize("options", [{"l2": 0.5}, {"l1": 1}, {"l1": 0.5, "l2": 0.5}])
def test_every_preconditioner_reaches_the_optimum(monkeypatch, kind, options):
    X, y = correlated(900, 25, 4)
    monkeypatch.setattr(work, "_best", lambda plan, *_: plan.specification(kind, 600, 26))
    monkeypatch.setattr(work.Work, "is_exhausted", lambda *_: False)
    model = jlr.fit(X, y, solver="lbfgs", **options)
    assert f"{policy.KINDS[kind]} from 600 rows" in model.plan
    assert violation(model, X, y, **options) < 1e-7


def test_a_preconditioner_is_built_only_where_it_repays():
    X, y = classes_sample(1500, 400, 2)
    easy, hard = jlr.fit(X, y, l2=1000), jlr.fit(X.cumsum(axis=1), y, l2=1)
    assert ("diagonal" in easy.plan, "whole Hessian" in hard.plan) == (True, True)
    assert (passes(easy) < 25, passes(hard) < 120) == (True, True)


def test_one_more_row_changes_the_work_little():
    X, y = classes_sample(1001, 4000, 2)
    fewer, more = (passes(jlr.fit(X[:n], y[:n], l2=1)) for n in (1000, 1001))
    assert fewer == pytest.approx(more, rel=0.2)


def test_each_solver_does_what_its_name_is_said_to():
    X, y = correlated(400, 5, 2)
    newton, other = (jlr.fit(X, y, l2=1, solver=name) for name in ("newton", "lbfgs"))
    assert newton.plan.startswith("Newton-Cholesky")
    assert passes(newton) == newton.n_iter + 1
    assert "Newton-CG" in other.plan
    np.testing.assert_allclose(newton.coef, other.coef, atol=1e-7)


@given(st.integers(2, 7), st.integers(1, 6), st.integers(1, 5), st.booleans(), st.integers(0, 9))
def test_a_preconditioner_s_matrices_keep_to_their_cap(rows, columns, logits, is_nonsmooth, spent):
    shape = Shape(8**rows, 7**columns, 6 ** (logits - 1))
    plan = policy.choose(shape, Traits(), policy.Request(is_nonsmooth=is_nonsmooth))
    counter = work.Work(policy.Specification("diagonal"), spent=10.0**spent)
    kind, p = work.due(plan, counter, np.ones(1, bool), 1.0).kind, shape.n_columns + 1
    width = 1 if is_nonsmooth else p
    held = {"whole": shape.size**2, "each": shape.n_logits * width**2, "shared": p**2}
    assert held.get(kind, 0) <= policy.MOST_ENTRIES


@given(st.integers(0, 1000), st.integers(1, 12), st.sampled_from([0, 0.9, 0.9999]))
def test_the_active_set_ends_on_the_optimality_conditions(seed, size, correlation):
    random = np.random.default_rng(seed)
    A = random.normal(size=(size + 3, size))
    A = (1 - correlation) * A + correlation * A[:, :1]
    point = random.normal(size=size) * (random.random(size) < 0.5)
    hessian, gradient = A.T @ A, A.T @ random.normal(size=size + 3)
    weights = random.random(size) * (random.random(size) < 0.8)
    model = cholesky_step._ByFactors(hessian, np.ones(size))
    with np.errstate(all="ignore"):
        step, _, done, _ = active_set.minimum(
            model, point, gradient, Lasso(weights), np.ones(size, bool), 200
        )
    end, slope = point + step, gradient + hessian @ step
    assert done
    np.testing.assert_allclose(slope[end != 0], -(weights * np.sign(end))[end != 0], atol=1e-7)
    assert (abs(slope) <= weights + 1e-7).all()


def test_alike_columns_enter_a_lasso_a_few_at_a_time():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(60, 1)) + 0.01 * random.normal(size=(60, 300)), np.arange(60) % 3
    model = jlr.fit(X, y, l1=0.3)
    assert violation(model, X, y, l1=0.3) < 1e-9
    assert passes(model) < 300


def test_a_mostly_full_sparse_matrix_is_fitted_as_a_dense_one(monkeypatch):
    monkeypatch.undo()
    X, y = classes_sample(400, 30, 3)
    X[abs(X) < 0.5] = 0
    dense, stored = jlr.fit(X, y, l2=1), jlr.fit(sparse.csr_array(X), y, l2=1)
    assert stored.plan == dense.plan
    np.testing.assert_array_equal(stored.coef, dense.coef)


@pytest.mark.parametrize("seed", range(12))
def test_a_flat_direction_is_seen_whichever_way_it_points(seed):
    random = np.random.default_rng(seed)
    b, a = random.integers(3, size=60), random.integers(4, size=60)
    y = np.where(a == 3, 1, random.integers(2, size=60))
    with pytest.raises(jlr.SeparationError):
        jlr.fit(np.c_[np.eye(3)[b], np.eye(4)[a]], y)


@pytest.mark.parametrize("classes", [2, 3])
def test_empty_columns_of_a_sparse_matrix_change_nothing(classes):
    X, y = classes_sample(300, 400, classes)
    X[abs(X) < 1.5], X[:, ::2] = 0, 0
    init = jlr.fit(X + 0.01 * X[::-1, ::-1], y, l2=1)
    for model in (
        jlr.fit(sparse.csr_array(X), y, l2=1, init=init),
        *jlr.fit_path(sparse.csr_array(X), y, l2=np.geomspace(9, 1, 8)).models[-1:],
    ):
        assert not model.coef[::2].any()
        np.testing.assert_allclose(model.coef, jlr.fit(X, y, l2=1).coef, atol=1e-6)


def test_a_member_is_not_held_up_by_the_walls_of_the_others():
    X, y = correlated(100, 200, 2)
    path = jlr.fit_path(X, y, l1=np.geomspace(3, 0.03, 30), cv=3)
    assert all("in a batch" in model.plan for model in path.models)
    assert max(map(passes, path.models)) < 6000
    assert violation(path.models[-1], X, y, l1=0.03) < 1e-7


@given(st.integers(1, 5000), st.integers(0, 300), st.integers(1, 40), st.sampled_from("CF"))
def test_thin_products_equal_plain_ones(n, d, logits, order):
    random = np.random.default_rng(0)
    X = np.asarray(random.normal(size=(n, d)), order=order)
    coef, values = random.normal(size=(d, logits)), random.normal(size=(logits, n)).T
    np.testing.assert_allclose(products.times(X, coef), X @ coef, atol=1e-10)
    np.testing.assert_allclose(products.transposed(X, values), values.T @ X, atol=1e-10)


@pytest.mark.parametrize("l2", [0, np.r_[0, np.ones(59)]], ids=["none", "partly"])
@pytest.mark.parametrize("start", [-60, 60, 2000])
def test_a_start_far_along_a_separating_direction_is_no_optimum(l2, start):
    X, y = classes_sample(4000, 60, 2)
    X[:, 0], y[:3] = np.arange(4000) < 3, 1
    with pytest.raises(jlr.SeparationError):
        jlr.fit(X, y, l2=l2, init=start * np.eye(60)[0])


def test_float32_takes_no_uphill_step_on_trust(monkeypatch):
    """Rounding makes such steps on heavy-tailed columns. Here one is planted."""
    plain = cg_step.solved

    def uphill(passes, at, model, forcing):
        step = plain(passes, at, model, forcing)
        if passes.stage != "float32" or model.decrement > 1e-2:
            return step
        return step._replace(change=-30 * step.change, decrement=-30 * step.decrement)

    monkeypatch.setattr(cg_step, "solved", uphill)
    history = jlr.fit(*correlated(2000, 60, 2), l1=1, solver="lbfgs").history
    assert (np.diff(history) < 1e-5 * history[1:]).all()
