"""What a transformed fit compiles to."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlogreg as jlr


def shapes(*sizes):
    return [jax.ShapeDtypeStruct(size, np.float32) for size in sizes]


def coef(X, y, weight, **options):
    return jlr.fit(X, y, sample_weight=weight, **options).coef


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
    [
        (50, 3, {}),
        (50, 3, {"l1": 1.0, "n_classes": 3}),
        (50, 3, {"solver": optax.adam(0.1)}),
        (10, 90, {"l2": 1.0}),
        (400, 60, {"l2": 1.0, "n_classes": 6}),
        (20_000, 3, {}),
    ],
)
def test_lapack_is_never_batched_on_the_cpu(n, d, options):
    """Two batched calls at once wait for each other's threads, for ever."""
    slopes = jax.jacrev(lambda X, y, w: coef(X, y, w, **options)[:2], (0, 2))
    refits = jax.vmap(jax.vmap(slopes, (None, None, 0)))
    assert batches_given_to_lapack(refits, *shapes((2, n, d), (2, n), (2, 5, n))) == {()}


def test_lanes_with_an_x_each_take_their_own_steps():
    """So a lane that is slow holds up no other, and no matrix is carried for every lane."""
    program = jax.jit(jax.vmap(lambda X, y: jlr.fit(X, y, l2=1e-6).coef))
    text = program.lower(*shapes((7, 900, 300), (7, 900))).as_text()
    loops = re.findall(r"stablehlo.while.* : (.*)", text)
    assert sum("7x900x300" in carried for carried in loops) == 1


def slope(X, y, weight, **options):
    return jax.grad(lambda l2: coef(X, y, weight, l2=l2, **options).sum())(1.0)


PROGRAMS = {
    "jit": (lambda X, y: coef(X, y, None, l2=1.0), [(2000, 20), (2000,)], 155),
    "grad": (slope, [(2000, 20), (2000,), (2000,)], 218),
    "refits": (jax.vmap(coef, (None, None, 0)), [(2000, 20), (2000,), (200, 2000)], 287),
    "tall": (lambda X, y: coef(X, y, None, l2=1.0), [(500_000, 50), (500_000,)], 393),
    "probe": (lambda X, y: coef(X, y, None, l2=1.0, n_classes=50), [(5000, 256), (5000,)], 217),
    "episodes": (
        jax.vmap(jax.grad(lambda X: coef(X, np.arange(25) % 5, None, l2=1.0).var())),
        [(16, 25, 512)],
        271,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_number_of_kernels(name):
    """XLA takes about 10 ms to compile each. The room is for its other versions."""
    function, sizes, count = PROGRAMS[name]
    with jax.enable_x64(False):
        text = jax.jit(function).lower(*shapes(*sizes)).compile().as_text()
    assert text.count(" fusion(") <= 1.2 * count
