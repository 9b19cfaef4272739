"""Values as bytes that are safe to read: a line of JSON, then the bytes of each array.

None, booleans, numbers, text and lists are JSON's own. Anything else is an object whose "kind" says
what it is. A message can name a named tuple only among those that its reader expects.
"""

import io
import json
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np


def encode(value: Any) -> bytes:
    """Return a message for nested lists and tuples of None, scalars, text, dtypes and arrays."""
    arrays = io.BytesIO()

    def described(part: Any) -> Any:
        if isinstance(part, np.ndarray) and part.dtype.kind in "OT":  # These hold pointers.
            items = described(part.ravel().tolist())
            return {"kind": part.dtype.kind, "shape": part.shape, "items": items}
        if isinstance(part, np.ndarray | np.generic | jax.Array):
            array = np.asarray(part)
            arrays.write(array.tobytes())
            kind = "scalar" if isinstance(part, np.generic) else "array"
            return {"kind": kind, "dtype": str(array.dtype), "shape": array.shape}
        if isinstance(part, np.dtype):
            return {"kind": "dtype", "name": str(part)}
        if isinstance(part, tuple):
            name = _name(type(part)) if hasattr(part, "_fields") else None
            return {"kind": "tuple", "name": name, "items": described(list(part))}
        if isinstance(part, list):
            return [described(item) for item in part]
        if part is None or isinstance(part, bool | int | float | str):
            return part
        raise TypeError(f"A {type(part).__name__} cannot be sent to another process.")

    line = json.dumps(described(value))
    return f"{line}\n".encode() + arrays.getvalue()


def decode(message: bytes, types: Iterable[type] = ()) -> Any:
    """Return the value that was encoded, given the named tuples it may hold. Padding is ignored."""
    stream, expected = io.BytesIO(message), {_name(known): known for known in types}

    def rebuilt(part: Any) -> Any:
        match part:
            case list():
                return [rebuilt(item) for item in part]
            case {"kind": "array" | "scalar" as kind, "dtype": str(dtype), "shape": shape}:
                raw = stream.read(math.prod(shape) * np.dtype(dtype).itemsize)
                # frombuffer refuses every dtype that holds pointers.
                array = np.frombuffer(raw, dtype).reshape(shape).copy()
                return array[()] if kind == "scalar" else array
            case {"kind": "O" | "T" as kind, "shape": shape, "items": items}:
                return np.fromiter(rebuilt(items), object).astype(kind).reshape(shape)
            case {"kind": "dtype", "name": str(name)}:
                return np.dtype(name)
            case {"kind": "tuple", "name": None, "items": items}:
                return tuple(rebuilt(items))
            case {"kind": "tuple", "name": str(name), "items": items} if name in expected:
                return expected[name](*rebuilt(items))
            case dict():
                raise ValueError(
                    "Another process sent a value of an unexpected type. Give every process the "
                    "same version of jaxlogreg."
                )
        return part

    return rebuilt(json.loads(stream.readline()))


def named_tuples(value: Any) -> set[type]:
    """Return the types of the named tuples anywhere in a value."""
    if not isinstance(value, list | tuple):
        return set()
    own = {type(value)} if hasattr(value, "_fields") else set()
    return own.union(*map(named_tuples, value))


def _name(named_tuple: type) -> str:
    return f"{named_tuple.__module__}.{named_tuple.__qualname__}"
