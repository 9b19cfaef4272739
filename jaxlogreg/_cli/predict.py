"""`jaxlogreg predict`."""

import argparse
import contextlib
import csv
import sys
from pathlib import Path
from typing import Any

import numpy as np

from jaxlogreg._cli import numerals
from jaxlogreg._cli.files import File
from jaxlogreg._input.frames import Frame, Term
from jaxlogreg._model.model import load


def run(options: argparse.Namespace) -> int:
    model = load(options.model)
    if model.schema.columns.has_offset and options.offset is None:
        raise ValueError("This model was fitted with an offset. Name its column with --offset.")
    if options.out and Path(options.out).resolve() in (
        Path(options.file).resolve(),
        Path(options.model).resolve(),
    ):
        raise ValueError("--out names an input file, which it would replace. Name another.")
    terms = model.schema.columns.terms or tuple(map(Term, model.feature_names))
    needed = list(
        dict.fromkeys([term.name for term in terms] + [options.offset] * bool(options.offset))
    )
    file = File(options.file, options.encoding, needed + options.keep)
    file.require(needed + options.keep)

    with file.located(offset=options.offset):
        frame = file.frame(needed or file.names[:1], [term.name for term in terms if term.levels])
        table = Frame(frame)
        kept = ~table.is_missing(needed) if options.drop_missing else np.ones(len(frame), bool)
        X = np.where(kept[:, None], table.matrix(terms, kept), 0)
        offset = options.offset and np.where(
            kept, table.matrix((Term(options.offset),), kept)[:, 0], 0
        )
        proba = model.predict_proba(X, offset=offset)

    predicted = model.classes[proba.argmax(axis=1)].tolist()
    copied = [file.cells[name].to_list() for name in options.keep]
    with (
        open(options.out, "w", encoding="utf-8", newline="")
        if options.out
        else contextlib.nullcontext(sys.stdout) as out
    ):
        writer = csv.writer(out, lineterminator="\n")
        writer.writerow(
            map(_inert, [*options.keep, *(f"p_{label}" for label in model.classes), "predicted"])
        )
        for row, p in enumerate(proba.tolist()):
            answer = [*p, predicted[row]] if kept[row] else [""] * (len(p) + 1)
            writer.writerow(map(_inert, [*(column[row] for column in copied), *answer]))
    return 0


def _inert(cell: Any) -> Any:
    """Return a cell that a spreadsheet will not take for a formula."""
    if not isinstance(cell, str) or numerals.PATTERNS["."].fullmatch(cell):
        return cell
    cell = cell.replace("\r", "\n")
    return (
        f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell[:1] == "\t" else cell
    )
