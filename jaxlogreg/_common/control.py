"""Branches and loops for the shared mathematics: Python's own, or JAX's if a value is traced."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jax.custom_batching import custom_vmap

from jaxlogreg._common.arrays import Array, Flag, PyTree, Tree, has_tracer


def select(condition: Flag | bool, if_true: Tree, if_false: Tree) -> Tree:
    if not isinstance(condition, Tracer):
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def when(condition: Flag | bool, work: Callable[[], Tree], otherwise: Tree) -> Tree:
    """As `lax.cond`, which under `vmap` would copy X for every member if the work reads it."""
    if not isinstance(condition, Tracer):
        return work() if condition else otherwise
    otherwise = varying(otherwise, condition)
    done = lax.cond(
        _in_any_member(condition), lambda: varying(work(), otherwise), lambda: otherwise
    )
    return _in_own_member(condition, done, otherwise)


@custom_vmap
def _in_any_member(condition: Array) -> Array:
    return condition


@_in_any_member.def_vmap
def _(size: int, batched: list[bool], condition: Array) -> tuple[Array, bool]:
    return _in_any_member(condition.any(axis=0)), False


@custom_vmap
def _in_own_member(condition: Array, done: Tree, otherwise: Tree) -> Tree:
    return done


@_in_own_member.def_vmap
def _(size: int, batched: PyTree, *arguments: PyTree) -> tuple[PyTree, PyTree]:
    if not batched[0]:
        return _in_own_member(*arguments), batched[1]
    axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
    result = jax.vmap(select, axes)(*arguments)
    return result, jax.tree.map(lambda _: True, result)


def while_loop(goes_on: Callable[[Tree], Flag], step: Callable[[Tree], Tree], value: Tree) -> Tree:
    if has_tracer(*value) if isinstance(value, tuple) else has_tracer(value):
        return lax.while_loop(goes_on, lambda last: varying(step(last), last), varying(value))
    while goes_on(value):
        value = step(value)
    return value


def fori_loop(count: int, step: Callable[[Array | int, Tree], Tree], value: Tree) -> Tree:
    if has_tracer(value):
        return lax.fori_loop(0, count, lambda k, last: varying(step(k, last), last), varying(value))
    for index in range(count):
        value = step(index, value)
    return value


def varying(tree: Tree, like: PyTree = None) -> Tree:
    """Return values that `shard_map` takes to vary wherever any of them does, or any of `like`.

    It asks that of a loop's carry, and of the results of two branches.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves((tree, like))))

    def cast(leaf: Array) -> Array:
        others = tuple(axes - _varying_axes(leaf))
        return lax.pcast(jnp.asarray(leaf), others, to="varying") if others else leaf

    return jax.tree.map(cast, tree)


def _varying_axes(leaf: Array) -> frozenset[str]:
    return jax.typeof(leaf).manual_axis_type.varying
