"""A fitted model, and its predictions."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from scipy import special

from jaxlogreg._arrays import Array, has_tracer, matmul, namespace
from jaxlogreg._data.finite import require_finite
from jaxlogreg._fitting import inputs
from jaxlogreg._precision import float64, is_traced, to_jax
from jaxlogreg._status import Status, listed


@dataclass(frozen=True)
class Schema:
    """What a model knows of its data, apart from numbers.

    Attributes:
        named: Whether the names are the caller's, so that frames are matched by them.
    """

    names: tuple[str, ...]
    named: bool
    classes: tuple[Any, ...]
    class_dtype: str
    has_offset: bool
    device: str
    custom_loss: bool = False
    inverse_link: Callable[[Array], Array] | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """The result of `fit`. It is a pytree, and under `vmap` every number gains an axis of lanes.

    Attributes:
        coef: In the caller's own units: shape (d,), or (d, K) for K > 2 classes.
        intercept: 0 if none was fitted.
        status: Why the fit stopped.
        nll: The weighted negative log-likelihood, without the penalty.
        n_iter: Steps taken on the whole data.
        history: The objective, penalty included, at the start and after each step.
        is_aliased: For each column, whether it repeats earlier ones and was given 0.
    """

    coef: Array
    intercept: Array
    status: Array
    nll: Array
    n_iter: Array
    history: Array
    is_aliased: Array
    schema: Schema = field(metadata={"static": True})

    @property
    def converged(self) -> Array:
        return self.status == Status.CONVERGED

    @property
    def device(self) -> str:
        """Where the passes over the data ran: "cpu", or "gpu" and the card's name, say."""
        return self.schema.device

    @property
    def message(self) -> Any:
        """Why the fit stopped and what to do about it; after `vmap`, an array of such texts."""
        return np.array([status.message for status in Status], object)[np.asarray(self.status)]

    @property
    def classes(self) -> np.ndarray:
        """The labels, sorted. The later of two is the positive class."""
        return np.array(self.schema.classes, self.schema.class_dtype)

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.schema.names

    @property
    def aliased(self) -> tuple[str, ...]:
        """The names of the columns that repeat earlier ones, and were given the coefficient 0."""
        lanes = tuple(range(np.ndim(self.status)))
        return tuple(self.feature_names[j] for j in np.flatnonzero(np.any(self.is_aliased, lanes)))

    def decision_function(self, X: Any, *, offset: Any = None) -> Array:
        """Return the logits, intercept + X @ coef + offset: shape (n,), or (n, K) for K > 2."""
        if np.ndim(self.status):
            raise ValueError(
                f"This model holds {np.size(self.status)} fits. Predict with all of them by "
                "jax.vmap(lambda model: model.predict_proba(X))(models)."
            )
        X = self._matrix(X)
        if offset is None and self.schema.has_offset:
            raise ValueError(
                "This model was fitted with an offset. Pass offset= for these rows too, or "
                "np.zeros(len(X)) to predict without one."
            )
        if offset is not None and self.coef.ndim > 1:
            raise ValueError("An offset is for two classes. Leave it out.")
        offset = inputs.numbers_per_row("offset", offset, X.shape[0], 0.0)
        coef, intercept = self.coef, self.intercept
        if has_tracer(X, coef, intercept, offset):
            X, coef, intercept, offset = (to_jax(a, float) for a in (X, coef, intercept, offset))
            return ((matmul(X, coef) + intercept).T + offset).T
        require_finite("offset", offset)
        with np.errstate(invalid="ignore"), float64():
            logits = np.asarray(X @ np.array(coef, np.float64)) + np.asarray(intercept)
        if not np.isfinite(logits).all():
            require_finite("X", X, self.feature_names)
        return (logits.T + offset).T

    def predict_log_proba(self, X: Any, *, offset: Any = None) -> Array:
        """Return each class's log-probability, shape (n, K), accurate however small it is."""
        logits = self.decision_function(X, offset=offset)
        xp = namespace(logits)
        if self.schema.custom_loss:
            with np.errstate(divide="ignore"):
                return xp.log(self._linked(logits))
        if logits.ndim > 1:
            return (special if xp is np else jax.nn).log_softmax(logits, axis=1)
        return -xp.logaddexp(0, xp.stack([logits, -logits], axis=1))

    def predict_proba(self, X: Any, *, offset: Any = None) -> Array:
        """Return each class's probability, shape (n, K), in the order of `classes`."""
        if self.schema.custom_loss:
            return self._linked(self.decision_function(X, offset=offset))
        log_proba = self.predict_log_proba(X, offset=offset)
        return namespace(log_proba).exp(log_proba)

    def predict(self, X: Any, *, offset: Any = None) -> Array:
        """Return the likelier class for each row, shape (n,)."""
        logits = self.decision_function(X, offset=offset)
        if not self.schema.classes:
            raise ValueError("This model's y did not hold classes. Use decision_function.")
        if not has_tracer(logits) and np.isnan(logits).any():
            raise ValueError(f"This model has no coefficients. {self.message}")
        if has_tracer(logits) and self.classes.dtype.kind not in "biuf":
            raise ValueError("JAX cannot hold text. Under a transform, use predict_proba.")
        if self.schema.inverse_link is not None:
            logits = self._linked(logits)
        likeliest = logits.argmax(axis=1) if logits.ndim > 1 else (logits > 0).astype(int)
        return namespace(logits).asarray(self.classes)[likeliest]

    def __repr__(self) -> str:
        if has_tracer(self) or not isinstance(self.coef, np.ndarray | jax.Array):
            return f"Model(coef={self.coef!r}, intercept={self.intercept!r}, ...)"
        if np.ndim(self.status):
            counts = Counter(map(Status, np.ravel(self.status).tolist())).most_common()
            lines = [f"  {count} {status}. {status.message}" for status, count in counts]
            return "\n".join([f"Model: fits of shape {np.shape(self.status)}", *lines])
        return self._table()

    def _table(self) -> str:
        classes, status, most = self.schema.classes, Status(int(self.status)), 30
        names = ("intercept", *self.feature_names[:most])
        values = np.r_[np.ravel(self.intercept), np.ravel(self.coef[:most])].reshape(len(names), -1)
        notes = ("", *(" (aliased)" if aliased else "" for aliased in self.is_aliased[:most]))
        width, what = (
            max(map(len, names)),
            "your loss" if self.schema.custom_loss else f"{len(classes)} classes",
        )
        if what == "2 classes":
            what = f"log-odds of {classes[1]!r} against {classes[0]!r}"
        lines = [f"Model: {what}; {status} after {self.n_iter} steps; nll {self.nll:.7g}"]
        lines += [] if self.converged else [status.message]
        if len(classes) > 2:
            lines += [" " * (2 + width) + "".join(f" {label!r:>14}" for label in classes[:8])]
        for name, row, note in zip(names, values, notes, strict=True):
            lines += [
                f"  {name:<{width}}" + "".join(f" {value:>14.7g}" for value in row[:8]) + note
            ]
        if len(self.coef) > most or len(classes) > 8:
            lines += [f"  ... and the rest of .coef, whose shape is {self.coef.shape}"]
        return "\n".join(lines)

    def _linked(self, logits: Array) -> Array:
        link = self.schema.inverse_link
        if link is None:
            raise ValueError(
                "This model was fitted with your own loss, so its logits are not known to be "
                "log-odds. Pass inverse_link= to fit for probabilities, or use decision_function."
            )
        if is_traced(logits):
            p = jax.vmap(link)(to_jax(logits, float))
        else:
            with float64():
                p = np.asarray(link(logits))
        return namespace(p).stack([1 - p, p], axis=1)

    def _matrix(self, X: Any) -> Array:
        names = self.feature_names
        given = inputs.column_names(X) if self.schema.named else None
        if given is not None:
            if missing := sorted(set(names) - set(given)):
                raise ValueError(f"X lacks the columns {listed(missing)}. Add them to predict.")
            X = X[list(names)]
        X = inputs.matrix(X, given and names)
        if X.shape[1] != len(names):
            raise ValueError(
                f"X has {X.shape[1]} columns, but the model was fitted on {len(names)}. "
                "Pass the same columns, in the same order."
            )
        return X
