"""What a transformed fit compiles to."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import programs
import pytest
from programs import coef
from support import cpu_only, slow, slow_except

import jaxlogreg as jlr


def shapes(*sizes):
    return [jax.ShapeDtypeStruct(size, np.float32) for size in sizes]


def batches_given_to_lapack(function, *arguments):
    """Return the leading axes of the matrices in each call of LAPACK on the CPU."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cpu",)).as_text()
    calls = re.findall(r"custom_call @lapack_.* : \(tensor<((?:\d+x)+)", text)
    assert calls
    return {tuple(sizes.split("x")[:-3]) for sizes in calls}


def test_a_batched_factorisation_would_be_seen():
    assert batches_given_to_lapack(jnp.linalg.cholesky, *shapes((7, 3, 3))) == {("7",)}


@pytest.mark.parametrize(
    ("n", "d", "options"),
    slow_except(
        1,
        3,
        of=[
            (50, 3, {"l2": 0}),
            (50, 3, {"l1": 1.0, "n_classes": 3}),
            (50, 3, {"solver": optax.adam(0.1)}),
            (10, 90, {"l2": 1.0}),
            (400, 60, {"l2": 1.0, "n_classes": 6}),
            (20_000, 3, {"l2": 0}),
        ],
    ),
)
def test_lapack_is_never_batched_on_the_cpu(n, d, options):
    """Two batched calls at once wait for each other's threads, for ever."""
    slopes = jax.jacrev(lambda X, y, w: coef(X, y, w, **options)[:2], (0, 2))
    refits = jax.vmap(jax.vmap(slopes, (None, None, 0)))
    assert batches_given_to_lapack(refits, *shapes((2, n, d), (2, n), (2, 5, n))) == {()}


def test_a_card_gets_its_batches_and_the_cpu_beside_it_none(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    refits, arguments = jax.vmap(coef, (None, None, 0)), shapes((50, 3), (50,), (7, 50))
    assert batches_given_to_lapack(refits, *arguments) == {()}
    text = jax.jit(refits).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert re.search(r"(cholesky|potrf).*tensor<7x4x4x", text)


@cpu_only
def test_members_with_an_x_each_take_their_own_steps():
    """So a member that is slow holds up no other, and no matrix is carried for every member."""
    program = jax.jit(jax.vmap(lambda X, y: jlr.fit(X, y, l2=1e-6).coef))
    text = program.lower(*shapes((7, 900, 300), (7, 900))).as_text()
    loops = re.findall(r"stablehlo.while.* : (.*)", text)
    assert sum("7x900x300" in carried for carried in loops) == 1


KERNELS = {  # With JAX 0.10, and with 0.12.
    "jit": (168, 208),
    "grad": (238, 275),
    "refits": (250, 262),
    "tall": (395, 454),
    "probe": (218, 231),
    "episodes": (262, 279),
}


@pytest.mark.parametrize("name", slow_except(0, 1, of=KERNELS))
@cpu_only
def test_the_number_of_kernels(name):
    """XLA takes about 10 ms to compile each. The room is for its other versions."""
    function, arguments = programs.program(name)
    count = KERNELS[name][0 if jax.__version_info__ < (0, 11) else 1]
    with jax.enable_x64(False):
        assert programs.kernels(jax.jit(function).lower(*arguments).compile()) <= 1.15 * count


@slow
def test_a_tall_table_starts_from_the_optimum_of_its_sample():
    X, y = programs.table(100_000, 10)
    with jax.enable_x64(False):
        model = jax.jit(jlr.fit)(X, y)
    assert model.history[0] < 1.005 * model.nll
    assert model.n_iter <= 3
