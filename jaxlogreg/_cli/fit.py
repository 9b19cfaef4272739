"""`jaxlogreg fit`."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from jaxlogreg._cli.files import File
from jaxlogreg._fitting.fit import fit
from jaxlogreg._inference.summarize import summarize
from jaxlogreg._inference.summary import Summary
from jaxlogreg._input.frames import require_one_spelling
from jaxlogreg._model.model import Model

WHY_NO_TESTS = "The penalty shrinks these estimates, so standard errors and p-values would mislead."


def run(options: argparse.Namespace) -> int:
    roles = {"y": options.target, "sample_weight": options.weights, "offset": options.offset}
    special = [name for name in (*roles.values(), options.cluster) if name is not None]
    penalised = bool(options.l1 or options.l2)
    _require_consistent(options, penalised)
    file = File(options.file, options.encoding, [*special, *options.columns])
    file.require([*special, *options.columns, *options.exclude, *options.categorical])
    chosen = set(options.columns or set(file.names) - set(special)) - set(options.exclude)
    features = [name for name in file.names if name in chosen]
    if "intercept" in features and not options.no_intercept:
        raise ValueError(
            "A column is called 'intercept'. Rename it, --exclude it, or pass --no-intercept."
        )
    with file.located(**roles, cluster=options.cluster):
        labels = {options.cluster} - chosen - set(roles.values())
        frame = file.frame(list(dict.fromkeys(features + special)), {*options.categorical, *labels})
        X: Any = frame[features].with_columns(
            _as_category(frame[name]) for name in features if name in options.categorical
        )
        X = X if features else np.empty((len(frame), 0))
        data = {role: frame[name] for role, name in roles.items() if name is not None}
        data["y"] = _outcome(data["y"])
        cluster = None if options.cluster is None else frame[options.cluster]
        if options.drop_missing and cluster is not None:
            data["y"] = data["y"].clone().scatter(np.flatnonzero(cluster.is_null()), None)
        model = fit(
            X,
            **data,
            l1=options.l1,
            l2=options.l2,
            firth=options.firth,
            fit_intercept=not options.no_intercept,
            missing="drop" if options.drop_missing else "error",
        )
        if frame[options.target].dtype.is_numeric():  # Whole numbers read better as 1 than as 1.0.
            schema = replace(
                model.schema, classes=tuple(map(int, model.classes)), class_dtype="<i8"
            )
            model = replace(model, schema=schema)
        inference = {
            "cluster": cluster,
            "covariance": options.covariance,
            "intervals": options.intervals,
        }
        summary = None if penalised else summarize(model, X, **data, **inference)
    if options.out:
        model.save(options.out)
    if options.json:
        print(_as_json(model, summary))
    else:
        print(summary or f"{model.table()}\n{WHY_NO_TESTS}")
    return 0


def _require_consistent(options: argparse.Namespace, penalised: bool) -> None:
    asks_for_errors = options.cluster or (options.covariance, options.intervals) != (
        "model",
        "wald",
    )
    if penalised and asks_for_errors:
        raise ValueError(
            "A penalised fit has no standard errors. Leave out --cluster, --covariance and "
            "--intervals."
        )
    if options.out and Path(options.out).resolve() == Path(options.file).resolve():
        raise ValueError("--out names the data file, which it would replace. Name another.")
    if options.target in options.columns:
        raise ValueError(f"{options.target!r} is the target, so it cannot be in --columns.")


def _outcome(column: pl.Series) -> pl.Series:
    if column.dtype == pl.String:
        numbers = column.str.replace(",", ".").cast(pl.Float64, strict=False)
        if 2 * numbers.count() > column.count() > numbers.count():
            row = int(np.argmax(numbers.is_null() & column.is_not_null()))
            raise ValueError(
                f"y holds numbers, but has {column[row]!r} in row {row}. Correct that value, or "
                "leave it empty."
            )
    return column


def _as_category(column: pl.Series) -> pl.Series:
    """Return a column with its levels in order: by value if they are all numbers."""
    text = column.cast(pl.String)
    levels = text.drop_nulls().unique().sort()
    values = levels.cast(pl.Float64, strict=False)
    require_one_spelling(column.name, levels.to_list())
    return text.cast(pl.Enum(levels if values.null_count() else levels[values.arg_sort()]))


def _as_json(model: Model, summary: Summary | None) -> str:
    result: dict[str, Any] = {
        "intercept": model.intercept.tolist(),
        "coef": dict(zip(model.feature_names, model.coef.tolist(), strict=True)),
        "classes": model.classes.tolist(),
        "reference": model.reference,
        "aliased": model.aliased,
        "n_dropped": model.n_dropped,
        "nll": model.nll,
    }
    if summary is not None:
        for key in ("se", "p_value", "interval"):
            values = getattr(summary, key).tolist()
            result[key] = {
                name: v
                for name, v in zip(summary.names, values, strict=True)
                if np.isfinite(v).all()
            }
    return json.dumps(result, indent=1)
