"""`jaxlogreg`: parse the arguments, run a command, and turn mistakes into one line."""

import argparse
import csv
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

import jaxlogreg as jlr
from jaxlogreg._cli.check import run as run_check
from jaxlogreg._fitting import inputs


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxlogreg", description=jlr.__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    fit = commands.add_parser("fit", help="fit a model to a numeric CSV file")
    fit.add_argument("file")
    fit.add_argument("--target", required=True, metavar="COLUMN", help="the outcome")
    fit.set_defaults(run=None)
    check = commands.add_parser("check", help="check a hand-derived gradient")
    check.add_argument("loss", metavar="FILE.py:LOSS")
    check.add_argument("gradient", metavar="FILE.py:GRADIENT")
    check.add_argument("--hessian", metavar="FILE.py:HESSIAN")
    check.set_defaults(run=run_check)
    options = parser.parse_args(arguments)
    warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
    try:
        if options.run:
            return options.run(options)
        with open(options.file, encoding="utf-8-sig", newline="") as file:
            header, *rows = filter(None, csv.reader(file))
        table = inputs.as_numbers(options.file, inputs.matrix(rows, header), header)
        y = table[:, header.index(options.target)]
        model = jlr.fit(np.delete(table, header.index(options.target), axis=1), y)
        names = tuple(name for name in header if name != options.target)
        print(replace(model, schema=replace(model.schema, names=names)))
    except (OSError, ValueError, jlr.ConvergenceError) as error:
        print(f"jaxlogreg: {error}", file=sys.stderr)
        return 2
    return 0
