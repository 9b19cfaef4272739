"""The base of the engine's interchangeable parts: queries, likelihoods and penalties."""

import dataclasses
import functools
from abc import ABC
from collections.abc import Iterable
from typing import Any, Self, TypeVar, dataclass_transform

import jax

from jaxlogreg._common.arrays import has_tracer

Value = TypeVar("Value")

STATIC = {"static": True}
"""The metadata of a field that is no leaf. Changing it compiles anew."""


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Frozen(ABC):  # noqa: B024
    """Every subclass is a frozen dataclass and a pytree.

    With `register_dataclass`, two classes of the same fields compare equal, and `jit` can run the
    program of one for the other. Here the class is part of the structure.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))  # type: ignore[arg-type]
        static = [field.name for field in fields if field.metadata == STATIC]
        leaves = [field.name for field in fields if field.metadata != STATIC]

        def flatten(node: Frozen) -> tuple[list[object], tuple[object, ...]]:
            settings = [getattr(node, name) for name in static]
            return [getattr(node, name) for name in leaves], (cls, *settings)

        def unflatten(structure: tuple[object, ...], values: Iterable[object]) -> Frozen:
            return cls(**dict(zip(static + leaves, (*structure[1:], *values), strict=True)))

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


class cached(functools.cached_property[Value]):
    """A property that is worked out once, unless a tracer would then outlive its trace."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        value = self.func(instance)
        if not has_tracer(value):
            instance.__dict__[self.attrname] = value
        return value
