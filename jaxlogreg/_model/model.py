"""A fitted model, and its predictions."""

import os
import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from scipy import special

from jaxlogreg._arrays import Array, has_tracer, matmul, namespace
from jaxlogreg._engine.sources.finite import require_finite
from jaxlogreg._engine.sources.products import times
from jaxlogreg._errors import DataError
from jaxlogreg._input import inputs, tables
from jaxlogreg._model import saving
from jaxlogreg._model.schema import Schema
from jaxlogreg._precision import float64, is_traced, to_jax, usual_promotion
from jaxlogreg._status import Status, UnseenLevelWarning, listed, printable, require_kind


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """The result of `fit`. It is a pytree, and under `vmap` every number gains an axis of lanes.

    Attributes:
        coef: In the caller's own units: shape (d,), or (d, K) for K > 2 classes.
        intercept: 0 if none was fitted, and -inf for a class that had no weight.
        status: Why the fit stopped.
        nll: The weighted negative log-likelihood, without the penalty.
        n_iter: Steps taken on the whole data.
        history: The objective, penalty included, at the start and after each step.
        is_aliased: For each column, whether it repeats earlier ones and was given 0.
        is_penalised: Whether `l1` or `l2` was above 0 for any column.
        monitored: The results of an `Optax`'s monitor, with a row for the start and each iteration.
    """

    coef: Array
    intercept: Array
    status: Array
    nll: Array
    n_iter: Array
    history: Array
    is_aliased: Array
    is_penalised: Array
    schema: Schema = field(metadata={"static": True})
    monitored: Any = None

    @property
    def converged(self) -> Array:
        return self.status == Status.CONVERGED

    @property
    def device(self) -> str:
        """Where the passes over the data ran: "cpu", or "gpu" and the card's name, say."""
        return self.schema.device

    @property
    def plan(self) -> str:
        """The route that the fit took and why, in a line."""
        return self.schema.plan

    @property
    def message(self) -> Any:
        """Why the fit stopped and what to do about it; after `vmap`, an array of such texts."""
        return np.array([status.message for status in Status], object)[np.asarray(self.status)]

    @property
    def classes(self) -> np.ndarray:
        """The labels, as declared or else sorted. The later of two is the positive class."""
        return np.array(self.schema.classes, self.schema.class_dtype)

    @property
    def formula(self) -> str | None:
        formula = self.schema.columns.formula
        return None if formula is None else formula.text

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.schema.columns.names

    @property
    def aliased(self) -> tuple[str, ...]:
        """The names of the columns that repeat earlier ones, and were given the coefficient 0."""
        lanes = tuple(range(np.ndim(self.status)))
        return tuple(self.feature_names[j] for j in np.flatnonzero(np.any(self.is_aliased, lanes)))

    @property
    def reference(self) -> dict[str, str]:
        """For each categorical column, the level that its coefficients are measured against."""
        columns = self.schema.columns
        factors: Any = columns.terms or ()
        if columns.formula is not None:
            factors = [f for product in columns.formula.products for f in product if f.variable]
        return {f.name: f.reference for f in factors if f.reference is not None}

    @property
    def n_dropped(self) -> int:
        """How many rows `missing="drop"` left out."""
        return self.schema.n_dropped or 0

    @property
    def notes(self) -> list[str]:
        """What a reader of the coefficients needs to know about the columns and the rows."""
        levels = ", ".join(f"{printable(name)} {level!r}" for name, level in self.reference.items())
        notes = {
            f"Reference levels: {levels}.": levels,
            f"Aliased, and given 0: {listed(self.aliased)}.": self.aliased,
            f"Rows dropped for missing values: {self.n_dropped}.": self.n_dropped,
        }
        return [note for note, applies in notes.items() if applies]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON, for `load`. A file already there is replaced in one step."""
        require_model(self, "save")
        saving.write(path, self)

    @usual_promotion()
    def decision_function(
        self, X: Any, *, offset: Any = None, unseen: str = "error", missing: str = "error"
    ) -> Array:
        """Return the logits, intercept + X @ coef + offset: shape (n,), or (n, K) for K > 2.

        Args:
            offset: By default, for a frame, the column or the formula's terms that the fit used.
            unseen: "reference" scores a level that the model has not seen as the reference level,
                or with no indicator if a penalty shrinks every level. An `UnseenLevelWarning`
                counts such rows.
            missing: "drop" gives NaN for a row that has a missing value.
        """
        rows, logits = self.scored(X, offset, unseen, missing)
        return rows.in_place(logits)

    @usual_promotion()
    def predict_log_proba(
        self, X: Any, *, offset: Any = None, unseen: str = "error", missing: str = "error"
    ) -> Array:
        """Return each class's log-probability, shape (n, K), accurate however small it is."""
        rows, logits = self.scored(X, offset, unseen, missing)
        return rows.in_place(self._log_proba(logits))

    @usual_promotion()
    def predict_proba(
        self, X: Any, *, offset: Any = None, unseen: str = "error", missing: str = "error"
    ) -> Array:
        """Return each class's probability, shape (n, K), in the order of `classes`."""
        rows, logits = self.scored(X, offset, unseen, missing)
        if self.schema.custom_loss:
            return rows.in_place(self._linked(logits))
        return rows.in_place(namespace(logits).exp(self._log_proba(logits)))

    @usual_promotion()
    def predict(self, X: Any, *, offset: Any = None, unseen: str = "error") -> Array:
        """Return the likelier class for each row, shape (n,)."""
        try:
            _, logits = self.scored(X, offset, unseen, "error")
        except DataError as error:
            raise error.without_drop() from None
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
        return self.table(30, 8)

    def table(self, most_columns: int | None = None, most_classes: int | None = None) -> str:
        """Return the coefficients as text."""
        classes, status = self.schema.classes, Status(int(self.status))
        names = ("intercept", *map(printable, self.feature_names[:most_columns]))
        values = np.r_[np.ravel(self.intercept), np.ravel(self.coef[:most_columns])]
        values, width = values.reshape(len(names), -1)[:, :most_classes], max(map(len, names))
        what = "your loss" if self.schema.custom_loss else f"{len(classes)} classes"
        if what == "2 classes":
            is_counts = self.schema.columns.coding.is_counts
            first, second = ("failure", "success") if is_counts else map(repr, classes)
            what = f"log-odds of {second} against {first}"
        lines = [f"Model: {what}; {status} after {self.n_iter} steps; nll {self.nll:.7g}"]
        lines += [] if self.converged else [status.message]
        if self.coef.ndim > 1:
            lines += [" " * (2 + width) + "".join(f" {k!r:>14}" for k in classes[:most_classes])]
        for name, row in zip(names, values, strict=True):
            lines += [f"  {name:<{width}}" + "".join(f" {value:>14.7g}" for value in row)]
        if values[1:].size < self.coef.size:
            lines += [f"  ... and the rest of .coef, whose shape is {self.coef.shape}"]
        return "\n".join(lines + self.notes)

    def scored(
        self, X: Any, offset: Any, unseen: str, missing: str
    ) -> tuple[tables.NewRows, Array]:
        """Return the caller's rows as they are coded, and their logits."""
        if np.ndim(self.status):
            raise ValueError(
                f"This model holds {np.size(self.status)} fits. Predict with all of them by "
                "jax.vmap(lambda model: model.predict_proba(X))(models)."
            )
        rows = tables.new_rows(X, offset, self.schema.columns, unseen, missing)
        try:
            logits = self.coded_logits(rows.X, rows.offset)
        except DataError as error:
            raise error.among(np.flatnonzero(rows.kept)) from None
        if rows.unseen:
            warnings.warn(UnseenLevelWarning(rows.unseen), stacklevel=4)
        return rows, logits

    def coded_logits(self, X: Array, offset: Any) -> Array:
        """Return the logits of rows that are already coded as `feature_names` says."""
        if offset is None and self.schema.columns.has_offset:
            name = self.schema.columns.offset
            column = "" if name is None else f", and X has no column {name!r}"
            raise ValueError(
                f"This model was fitted with an offset{column}. Pass offset= for these rows too, "
                f"or np.zeros({(X.shape[0], *self.coef.shape[1:])}) to predict without one."
            )
        values = inputs.numbers_per_row("offset", offset, X.shape[0], 0.0)
        offset = values if offset is None else inputs.per_logit(values, self.coef.shape[1:])
        coef, intercept = self.coef, self.intercept
        if has_tracer(X, coef, intercept, offset):
            X, coef, intercept, offset = (to_jax(a, float) for a in (X, coef, intercept, offset))
            return ((matmul(X, coef) + intercept).T + offset.T).T
        require_finite("offset", offset)
        with np.errstate(invalid="ignore"), float64():
            product = times(X, np.array(coef, np.float64, order="C"))
        if not np.isfinite(product).all():
            require_finite("X", X, self.feature_names)
        return ((product + np.asarray(intercept)).T + offset.T).T

    def _log_proba(self, logits: Array) -> Array:
        xp = namespace(logits)
        if self.schema.custom_loss:
            with np.errstate(divide="ignore"):
                return xp.log(self._linked(logits))
        if logits.ndim > 1:
            return (special if xp is np else jax.nn).log_softmax(logits, axis=1)
        return -xp.logaddexp(0, xp.stack([logits, -logits], axis=1))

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
                p = np.asarray(jax.vmap(link)(logits) if logits.ndim > 1 else link(logits))
        return p if logits.ndim > 1 else namespace(p).stack([1 - p, p], axis=1)


def load(path: str | os.PathLike[str]) -> Model:
    """Return the model that `Model.save` wrote to `path`."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is of type {type(path).__name__}. Pass the name of a saved file.")
    return Model(**saving.read(path))


def require_model(model: Any, caller: str) -> None:
    """Raise unless this is one fit, whose numbers are known."""
    require_kind("model", model, Model, f"Pass {caller} the result of jlr.fit first.")
    if is_traced(model):
        raise ValueError(f"{caller} does not work under jit, vmap or grad. Call it outside them.")
    if np.ndim(model.status):
        raise ValueError(
            f"This model holds {np.size(model.status)} fits, and {caller} takes one. Pick fit k "
            "with jax.tree.map(lambda leaf: leaf[k], model)."
        )
