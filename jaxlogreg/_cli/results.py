"""What `jaxlogreg fit` prints, as text or as JSON."""

import json
from typing import NamedTuple

import numpy as np

from jaxlogreg._data.standardized import bare
from jaxlogreg.inference._summary import Summary
from jaxlogreg.model._model import Model, as_text
from jaxlogreg.paths._path import Path

WHY_NO_TESTS = "The penalty shrinks these estimates, so standard errors and p-values would mislead."
MEASURES = ("events", "log_likelihood", "deviance", "null_deviance", "aic", "bic", "pseudo_r2")


class Results(NamedTuple):
    """A model, with its summary if it has no penalty.

    Attributes:
        n_rows: Those of the file that were not dropped.
        chosen: The model's place in the `path`, if it was chosen by cross-validation.
    """

    model: Model
    n_rows: int
    summary: Summary | None = None
    path: Path | None = None
    chosen: int = 0

    def as_text(self) -> str:
        if self.summary is not None:
            return str(self.summary)
        lines = [as_text(self.model), WHY_NO_TESTS]
        if self.path is not None:
            chosen = (
                f"Chosen: l1 {self.path.l1[self.chosen]:.6g}, l2 {self.path.l2[self.chosen]:.6g}"
            )
            if self.path.standardize:
                chosen += ". To refit with them, add --standardize."
            lines = [repr(self.path), chosen, "", *lines]
        return "\n".join(lines)

    def as_json(self) -> str:
        model = self.model
        result: dict[str, object] = {
            "intercept": model.intercept.tolist(),
            "coef": dict(zip(model.feature_names, model.coef.tolist(), strict=True)),
            "classes": model.classes.tolist(),
            "reference": model.reference,
            "aliased": model.aliased,
            "n": self.n_rows,
            "n_dropped": model.n_dropped,
            "nll": model.nll,
        }
        if self.summary is not None:
            result |= _inference(self.summary)
        if self.path is not None:
            result["cv"] = {
                key: bare(getattr(self.path, key)).tolist()
                for key in ("l1", "l2", "cv_loss", "cv_se")
            } | {
                "standardize": self.path.standardize,
                "chosen_index": self.chosen,
                "n_left_out": self.path.n_left_out,
                "weights": self.path.weights,
            }
        return json.dumps(result, indent=1)


def _inference(summary: Summary) -> dict[str, object]:
    result: dict[str, object] = {"n": int(summary.n) if summary.n % 1 == 0 else float(summary.n)}
    for key in ("se", "p_value", "interval"):
        pairs = zip(summary.names, getattr(summary, key).tolist(), strict=True)
        result[key] = {name: value for name, value in pairs if np.isfinite(value).all()}
    for key in MEASURES:
        result[key] = float(value) if np.isfinite(value := getattr(summary, key)) else None
    kinds = {"covariance": summary.covariance_kind, "intervals": summary.interval_kind}
    return result | kinds | {"level": summary.level}
