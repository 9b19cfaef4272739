"""The shapes and types in which made-up inputs are handed to the caller's code."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg._common.arrays import Array
from jaxlogreg.checking._evidence.layout import ParameterLayout

VECTOR, COLUMN, ROW = (-1,), (-1, 1), (1, -1)
NUMBERS = 0.7, 0.3, 0.45, 0.6  # For penalties and the like. 0 and 1 would hide a missing factor.


class Dataset(NamedTuple):
    """What an objective reads of XGBoost's `DMatrix` or LightGBM's `Dataset`."""

    label: Array

    def get_label(self) -> Array:
        return self.label.copy()

    def get_weight(self) -> Array:
        return row_weights(len(self.label))

    def num_row(self) -> int:
        return len(self.label)

    def num_data(self) -> int:
        return len(self.label)


class Form(NamedTuple):
    """One reading of a loss's arguments.

    A probe always has X with one row per example, and labels of 0 and 1. If there is a bias, X has
    a column of ones for it, which the caller's code is not shown.

    Attributes:
        bias: The position of the bias among the parameters, 0 or -1, if there is one.
        container: "arrays", "matrices", "lists", or "integers" for arrays with integer labels.
    """

    names: tuple[str, ...]
    roles: tuple[str, ...]
    theta_shape: tuple[int, ...] = VECTOR
    y_shape: tuple[int, ...] = VECTOR
    transposed: bool = False
    bias: int | None = None
    container: str = "arrays"
    signed: bool = False

    @property
    def argnums(self) -> tuple[int, ...]:
        return tuple(i for i, r in enumerate(self.roles) if r in ("theta", "bias", "logits"))

    def layout(self, d: int) -> ParameterLayout:
        """Return the layout of the parameters, for d features."""
        if "bias" not in self.roles:
            return ParameterLayout(np.zeros(d + (self.bias is not None)))
        parts = (0.0, np.zeros(d)) if self.bias == 0 else (np.zeros(d), 0.0)
        return ParameterLayout(parts, [self.names[i] for i in self.argnums])

    def arguments(self, parameters: Any, X: Array, y: Array) -> tuple[Any, ...]:
        """Return the loss's arguments for a probe."""
        theta, bias = parameters, None
        if "bias" in self.roles:
            theta, bias = parameters[::-1] if self.bias == 0 else parameters
        if self.bias is not None:
            X = X[:, 1:] if self.bias == 0 else X[:, :-1]
        y = 2 * y - 1 if self.signed else y
        y = y.astype(int) if self.container == "integers" else y
        arguments: list[Any] = []
        for place, role in enumerate(self.roles):
            if role in ("theta", "logits"):
                arguments.append(self._contained(theta, self.theta_shape))
            elif role == "X":
                arguments.append(self._contained(X.T if self.transposed else X))
            elif role == "y":
                arguments.append(self._contained(y, self.y_shape))
            elif role == "weights":
                arguments.append(self._contained(row_weights(len(y)), self.y_shape))
            elif role == "dataset":
                arguments.append(Dataset(y))
            else:
                earlier = sum(r in ("penalty", "number") for r in self.roles[:place])
                numbers = {"bias": bias, "rows": len(y), "columns": X.shape[1]}
                arguments.append(numbers.get(role, NUMBERS[earlier % len(NUMBERS)]))
        return tuple(arguments)

    def describe(self) -> str:
        def shape(pattern: tuple[int, ...], length: str) -> str:
            return str(pattern).replace("-1", length)

        inside = self.bias is not None and "bias" not in self.roles
        labels = "-1 and 1" if self.signed else "0 and 1"
        words = {
            "theta": f"coefficients {shape(self.theta_shape, 'd + 1' if inside else 'd')}",
            "logits": f"logits {shape(self.theta_shape, 'n')}",
            "X": "data (d, n)" if self.transposed else "data (n, d)",
            "y": f"labels {shape(self.y_shape, 'n')} of {labels}",
            "dataset": f"a data set with labels of {labels}",
            "weights": "row weights",
            "bias": "bias",
            "rows": "n",
            "columns": "d",
        }
        numbers = itertools.cycle(NUMBERS)
        pairs = zip(self.names, self.roles, strict=True)
        text = ", ".join(f"{name}: {words.get(role) or next(numbers)}" for name, role in pairs)
        return f"loss({text})" + (f" with {self.container}" if self.container != "arrays" else "")

    def _contained(self, array: Array, shape: tuple[int, ...] = VECTOR) -> Any:
        array = array if shape == VECTOR else array.reshape(shape)
        if self.container == "matrices":
            return np.asmatrix(array)
        return array.tolist() if self.container == "lists" else array


def row_weights(n: int) -> np.ndarray:
    return 0.5 + np.arange(n) % 3


def candidates(names: tuple[str, ...], roles: tuple[str, ...]) -> Iterator[Form]:
    """Yield the forms that these roles can take, the plainest first."""
    biases: list[int | None] = [None, 0] if "X" in roles else [None]
    if "bias" in roles:
        biases = [0 if roles.index("bias") < roles.index("theta") else -1]
    shapes = list(itertools.product((VECTOR, COLUMN, ROW), repeat=2))
    shapes.sort(key=lambda pair: pair[0] != pair[1])
    by_container = {
        "arrays": shapes,
        "matrices": [pair for pair in shapes if VECTOR not in pair],
        "integers": shapes[:1],
        "lists": shapes[:1],
    }
    for container, pairs in by_container.items():
        for bias, (theta, y), transposed in itertools.product(biases, pairs, (False, True)):
            if "X" in roles or not transposed:
                yield Form(names, roles, theta, y, transposed, bias, container)
