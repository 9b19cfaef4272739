"""Count the kernels of some transformed fits, and time their compiling and their later calls.

python benchmarks/programs.py
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from measure import in_new_process, show, timed, typical

import jaxlogreg as jlr


def table(*shape: int, classes: int = 2) -> tuple[np.ndarray, np.ndarray]:
    rng, d = np.random.default_rng(0), shape[-1]
    X = rng.standard_normal(shape, np.float32)
    logits = X @ rng.normal(size=(d, classes)) / d**0.5
    return X, (logits + rng.gumbel(size=logits.shape)).argmax(axis=-1)


def coef(X: Any, y: Any, weight: Any = None, l2: Any = 1.0, **options: Any) -> jax.Array:
    return jlr.fit(X, y, sample_weight=weight, l2=l2, **options).coef


def program(name: str) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Return a function and its arguments."""
    counts = np.random.default_rng(0).poisson(1, (200, 2000)).astype(np.float32)
    match name:
        case "jit":
            return coef, table(2000, 20)
        case "grad":
            return jax.grad(lambda *a: coef(*a).sum(), 3), (*table(2000, 20), counts[0], 1.0)
        case "refits":
            return jax.vmap(coef, (None, None, 0)), (*table(2000, 20), counts)
        case "tall":
            return coef, table(500_000, 50)
        case "probe":
            return lambda X, y: coef(X, y, n_classes=50), table(5000, 256, classes=50)
        case "episodes":
            slope = jax.grad(lambda X: coef(X, np.arange(25) % 5).var())
            return jax.vmap(slope), table(16, 25, 512)[:1]
    raise KeyError(name)


def kernels(compiled: Any) -> int:
    return compiled.as_text().count(" fusion(")


def measured(name: str) -> str:
    function, arguments = program(name)
    arguments = jax.device_put(arguments)
    jax.jit(jax.numpy.linalg.cholesky)(np.eye(2))  # This starts the compiler.
    compiling, compiled = timed(lambda: jax.jit(function).lower(*arguments).compile())
    later = typical(lambda: jax.block_until_ready(compiled(*arguments)))
    return f"{name}: {kernels(compiled)} kernels, compiled in {show(compiling)}, then {show(later)}"


def unequal_members() -> str:
    """Some of these tables are separable, so under a weak penalty they take far more steps."""
    X, y = table(7, 900, 300)
    y[::3] = X[::3, :, 0] > 0
    one, X = jax.jit(lambda X, y: coef(X, y, l2=1e-6)), jax.device_put(X)
    together = jax.jit(jax.vmap(one))
    by_vmap = typical(lambda: together(X, y).block_until_ready())
    in_turn = typical(
        lambda: jax.block_until_ready([one(*member) for member in zip(X, y, strict=True)])
    )
    return f"seven tables of 900 x 300: {show(by_vmap)} by vmap, {show(in_turn)} in a loop"


if __name__ == "__main__":
    for name in ("jit", "grad", "refits", "tall", "probe", "episodes"):
        print(in_new_process(measured, name), flush=True)
    print(in_new_process(unequal_members))
