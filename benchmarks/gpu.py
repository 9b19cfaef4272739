"""Check and time everything on the default device: a tall fit, a probe, and many refits.

python benchmarks/gpu.py [tall] [probe] [refits] [--scale S] [--limit SECONDS]

The scale multiplies the numbers of rows, classes and refits. Without a GPU this runs on a second
CPU device, which is of use only for trying the script, at a scale such as 0.01.
"""

import argparse
import importlib.util
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import problems
from measure import in_new_process, show, timed, typical
from speed import GAP, TOLERANCES

import jaxlogreg as jlr

MOST_STEPS, MEMORY = 500, 30  # Of the rivals' L-BFGS.
SECTIONS = "tall", "probe", "refits"
Estimates = tuple[Any, Any]


def seconds(function: Callable[[], Any]) -> float:
    jax.block_until_ready(function())
    return typical(lambda: jax.block_until_ready(function()))


def losses(logits: jax.Array, y: jax.Array) -> jax.Array:
    if logits.ndim == 1:
        return optax.sigmoid_binary_cross_entropy(logits, y)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y)


@jax.jit
def objective(X: jax.Array, y: jax.Array, intercept: Any, coef: Any) -> jax.Array:
    """Return the objective in float64, a tenth of the rows at a time."""

    def part(rows: tuple[jax.Array, jax.Array]) -> jax.Array:
        return losses(rows[0].astype(float) @ coef + intercept, rows[1]).sum()

    tenths = X.reshape(10, -1, X.shape[1]), y.reshape(10, -1)
    return jax.lax.map(part, tenths).sum() + jnp.sum(coef**2) / 2


@partial(jax.jit, static_argnums=2)
def optax_lbfgs(
    X: jax.Array, y: jax.Array, shape: tuple[int, ...], tol: float, most: int
) -> Estimates:
    """One compiled loop in standardised coordinates, with products in float32."""
    mean, sd = X.mean(axis=0), X.std(axis=0)

    def raw(theta: jax.Array) -> Estimates:
        coef = (theta[1:].T / sd).T
        return theta[0] - mean @ coef, coef

    def loss(theta: jax.Array) -> jax.Array:
        intercept, coef = raw(theta)
        logits = jnp.matmul(X, coef.astype(X.dtype), precision="highest") + intercept
        return (losses(logits, y).sum() + jnp.sum(coef**2) / 2) / len(y)

    def step(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        theta, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(theta, state=state)
        update, state = lbfgs.update(grad, state, theta, value=value, grad=grad, value_fn=loss)
        return theta + update, state

    def goes_on(carry: tuple[Any, Any]) -> jax.Array:
        count, grad = (optax.tree.get(carry[1], key) for key in ("count", "grad"))
        return (count == 0) | ((jnp.abs(grad).max() > tol) & (count < most))

    lbfgs, start = optax.lbfgs(memory_size=MEMORY), jnp.zeros((X.shape[1] + 1, *shape))
    return raw(jax.lax.while_loop(goes_on, step, (start, lbfgs.init(start)))[0])


def torch_lbfgs(
    data: jax.Array, labels: jax.Array, shape: tuple[int, ...], tol: float, most: int
) -> Estimates:
    """`torch.optim.LBFGS`, in the same coordinates."""
    import torch
    from torch.nn import functional

    X, y = torch.from_dlpack(data), torch.from_dlpack(labels)
    sd, mean = (part.double() for part in torch.std_mean(X, dim=0))
    theta = torch.zeros(X.shape[1] + 1, *shape, dtype=torch.float64, device=X.device)
    lbfgs = torch.optim.LBFGS(
        [theta.requires_grad_()], 1, most, None, tol, 0, MEMORY, "strong_wolfe"
    )

    def raw() -> Estimates:
        coef = theta[1:] / (sd[:, None] if shape else sd)
        return theta[0] - mean @ coef, coef

    def loss() -> Any:
        lbfgs.zero_grad()
        intercept, coef = raw()
        logits = (X @ coef.float()).double() + intercept
        each = functional.cross_entropy if shape else functional.binary_cross_entropy_with_logits
        (value := (each(logits, y, reduction="sum") + (coef**2).sum() / 2) / len(y)).backward()
        return value

    lbfgs.step(loss)
    intercept, coef = raw()
    return intercept.detach().cpu().numpy(), coef.detach().cpu().numpy()


def race(
    name: str, fit: Callable[..., Estimates], gap_of: Callable[..., float], limit: float
) -> None:
    """Print the time of `fit(tol, most steps)` at the loosest tol that is close enough.

    A compiled loop cannot be stopped, so a few steps are timed, and it gets those that time allows.
    """

    def run(tol: float, most: int) -> tuple[float, Estimates]:
        return timed(lambda: jax.block_until_ready(fit(tol, most)))

    run(TOLERANCES[0], 1)  # It compiles.
    end = time.perf_counter() + limit
    step = run(0.0, 3)[0] / 3
    for tol in TOLERANCES:
        most = min(int((end - time.perf_counter()) / step), MOST_STEPS)
        if most < 1:
            break
        elapsed, found = run(tol, most)
        gap = gap_of(*found)
        print(f"  {name}, tol {tol:.0e}: gap {gap:.0e} in {show(elapsed)}")
        if gap <= GAP:
            if time.perf_counter() + 3 * elapsed < end:
                elapsed = typical(partial(run, tol, most))
            print(f"{name}: {show(elapsed)}")
            return
    print(f"{name}: did not reach a gap of {GAP:.0e}, with a limit of {limit:g} s")


def compare(name: str, X: jax.Array, y: jax.Array, limit: float) -> None:
    print(f"\n{name}: {X.shape[0]:,} x {X.shape[1]:,} {X.dtype}")
    read = seconds(partial(jax.jit(jnp.sum), X))
    model = jlr.fit(X, y, l2=1)
    later = seconds(lambda: jlr.fit(X, y, l2=1).coef)
    print(f"on {model.device}: later calls take {show(later)}")
    print(f"that is {later / read:.1f} reads of X, in {model.n_iter} steps; {model.plan}")

    optimum = objective(X, y, model.intercept, model.coef)
    assert abs(optimum / model.history[-1] - 1) < 1e-12, "the fit misreports its objective"
    few = np.flatnonzero(np.asarray(y) < 10)[:20_000]  # Many classes would take the CPU minutes.
    here = jlr.fit(X[few], y[few], l2=1).coef
    with jax.default_device(jax.devices("cpu")[0]):
        there = jlr.fit(np.asarray(X[few]), np.asarray(y[few]), l2=1).coef
    assert np.abs(here - there).max() < 2e-6 * np.abs(there).max(), "the CPU gives another answer"

    def ours(
        X: jax.Array, y: jax.Array, shape: tuple[int, ...], tol: float, most: int
    ) -> Estimates:
        return (found := jlr.fit(X, y, l2=1, tol=tol or None)).intercept, found.coef

    def gap_of(intercept: Any, coef: Any) -> float:
        return float(objective(X, y, intercept, coef) / optimum - 1)

    rivals = {"jaxlogreg": ours, "optax.lbfgs": optax_lbfgs}
    rivals |= {"torch.optim.LBFGS": torch_lbfgs} if importlib.util.find_spec("torch") else {}
    for rival, fit in rivals.items():
        try:
            race(rival, partial(fit, X, y, model.coef.shape[1:]), gap_of, limit)
        except RuntimeError as error:  # One that runs out of memory must not end the others.
            print(f"{rival}: failed with {str(error).splitlines()[0]}")


def probe(n: int, d: int, classes: int) -> tuple[jax.Array, jax.Array]:
    """Return embeddings of unit length around a centre for each class."""
    keys = jax.random.split(jax.random.key(0), 3)
    y, spectrum = jnp.arange(n) % classes, (1 + jnp.arange(d, dtype="f4")) ** -0.5
    X = jax.random.normal(keys[0], (classes, d), "f4")[y] / 5 + jax.random.normal(
        keys[1], (n, d), "f4"
    )
    X = X * spectrum @ jax.random.orthogonal(keys[2], d, dtype="f4")
    return X / jnp.linalg.norm(X, axis=1, keepdims=True), y


def data(name: str, scale: float) -> tuple[jax.Array, jax.Array]:
    """Return a problem on the default device. It is made on the CPU, to leave that no peak."""
    with jax.default_device(jax.devices("cpu")[0]):
        if name == "tall":
            X, y = problems.tall(10 * int(scale * 10**6), 128)
        else:
            X, y = probe(10 * int(scale * 10**5), 768, max(int(scale * 1000), 3))
    return jnp.asarray(np.asarray(X, np.float32)), jnp.asarray(np.asarray(y))


def chosen_device() -> jax.Device:
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    return jax.devices()[jax.default_backend() == "cpu"]


def first_call(name: str, scale: float, tol: float | None) -> str:
    """Return the time and the peak memory of a process's only fit."""
    with jax.default_device(device := chosen_device()):
        X, y = jax.block_until_ready(data(name, scale))
        elapsed, _ = timed(lambda: jlr.fit(X, y, l2=1, tol=tol))
    text = f"{name}, first call at tol={tol}: {show(elapsed)}"
    if memory := device.memory_stats():
        text += f", with a peak of {memory['peak_bytes_in_use'] / X.nbytes:.2f} X"
    return text


def refits(members: int) -> None:
    X, y = problems.tall(2000, 20)
    weights = np.random.default_rng(0).poisson(1.0, (members, 2000)) * 1.0
    refit = jax.jit(jax.vmap(lambda w: jlr.fit(X, y, sample_weight=w).coef))
    together = seconds(partial(refit, jnp.asarray(weights)))
    with jax.default_device(jax.devices("cpu")[0]):
        loop, want = timed(lambda: [jlr.fit(X, y, sample_weight=w).coef for w in weights[:200]])
    np.testing.assert_allclose(refit(weights)[:200], want, rtol=1e-5, atol=1e-8)
    ratio = (loop / len(want)) / (together / members)
    print(
        f"\n{members:,} refits: {show(together)}, {ratio:.1f} times as fast per fit as a CPU loop"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--limit", type=float, default=40.0, help="seconds for each rival")
    arguments = parser.parse_args()
    sections, scale, limit = arguments.sections or SECTIONS, arguments.scale, arguments.limit
    if not set(sections) <= set(SECTIONS):
        parser.error(f"the sections are {', '.join(SECTIONS)}")

    # Otherwise JAX takes three quarters of the card at its first operation, and torch has no room.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    sys.stdout.reconfigure(line_buffering=True)
    fits = [name for name in sections if name != "refits"]
    for name in fits:
        for tol in (None, GAP):
            print(in_new_process(first_call, name, scale, tol))
    with jax.default_device(chosen_device()):
        for name in fits:
            compare(name, *data(name, scale), limit)
        if "refits" in sections:
            refits(int(scale * 10_000))


if __name__ == "__main__":
    main()
