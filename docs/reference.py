"""Write reference.md from the docstrings: python docs/reference.py"""

import dataclasses
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import jaxlogreg
import jaxlogreg.sklearn

PAGE = Path(__file__).with_suffix(".md")
MODULES = jaxlogreg.core, jaxlogreg, jaxlogreg.testing, jaxlogreg.plot, jaxlogreg.sklearn
BUILT_BY_THE_CALLER = "GradientAscent", "Optax", "Stream", *jaxlogreg.sklearn.__all__
INNER = "schema", "restraints"  # Fields of a model that only the package reads.
OPENING = """# Reference

Every public name. `help()` gives the rest of each docstring, and the other pages say how they are
used. `python docs/reference.py` writes this page.
"""


def public(module: ModuleType) -> dict[str, object]:
    """Return a module's functions, and then its classes."""
    values = {name: getattr(module, name) for name in module.__all__}
    names = sorted(values, key=lambda name: inspect.isclass(values[name]))
    return {name: values[name] for name in names if not inspect.ismodule(values[name])}


def members(cls: type) -> dict[str, object]:
    """Return the public methods and properties that this package gives a class."""
    own = [vars(base) for base in cls.__mro__ if base.__module__.startswith("jaxlogreg")]
    found = {name: value for names in own for name, value in names.items() if name[0] != "_"}
    return {
        name: value
        for name, value in found.items()
        if isinstance(value, property)
        or (inspect.isfunction(value) and value.__module__.startswith("jaxlogreg"))
    }


def purpose(value: object) -> str:
    """Return the opening of a docstring. Where that leads up to a formula, it has that too."""
    first, *rest = inspect.cleandoc(value.__doc__).split("\n\n")
    return " ".join((first if first.endswith(".") else f"{first} {rest[0]}").split())


def signature(name: str, value: object) -> str:
    if isinstance(value, property) or (inspect.isclass(value) and name not in BUILT_BY_THE_CALLER):
        return name
    parameters = inspect.signature(value).parameters
    bare = [p.replace(annotation=p.empty) for p in parameters.values() if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def entry(name: str, value: object, indent: str = "") -> str:
    return f"{indent}- `{signature(name, value)}`<br>\n{indent}  {purpose(value)}"


def lines() -> Iterator[str]:
    yield OPENING
    listed = set()
    for module in MODULES:
        yield f"## `{module.__name__}`\n\n{purpose(module)}\n"
        for name, value in public(module).items():
            yield entry(name, value)
            if not inspect.isclass(value) or issubclass(value, Exception):
                continue
            if dataclasses.is_dataclass(value) and name not in BUILT_BY_THE_CALLER:
                fields = [field.name for field in dataclasses.fields(value)]
                shown = [f"`{field}`" for field in fields if field[0] != "_" and field not in INNER]
                yield f"  - Attributes: {', '.join(shown)}"
            own = members(value)
            yield from (entry(name, own[name], "  ") for name in own if own[name] not in listed)
            if again := [f"`{name}`" for name in own if own[name] in listed]:
                yield f"  - As above: {', '.join(again)}"
            listed.update(own.values())
        yield ""


def text() -> str:
    return "\n".join(lines())


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
