"""`jaxlogreg`: parse the arguments, run a command, and turn mistakes into one line.

Nothing here imports JAX, so that --help is instant.
"""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

MISTAKE = 2
IN_FLAGS = {
    "l2= (for example l2=1.0)": "--l2 1",
    "l2=": "--l2",
    "firth=True": "--firth",
    "declare it categorical": "name it in --categorical",
    "Leave it out,": "Leave it out with --exclude,",
    "Drop or impute those rows": "Fill those rows in, or pass --drop-missing",
    "sample_weight": "--weights",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(MISTAKE, f"{self.prog}: {message}. See {self.prog} --help.\n")


def parser() -> Parser:
    top = Parser(
        prog="jaxlogreg", description="Logistic regression whose derivatives are verified."
    )
    commands = top.add_subparsers(required=True, dest="command", metavar="COMMAND")
    names: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "COLUMN"}

    fit = commands.add_parser("fit", help="fit a model to a CSV or Parquet file")
    fit.add_argument("file", metavar="FILE")
    fit.add_argument("--target", required=True, metavar="COLUMN", help="the outcome")
    fit.add_argument("--columns", **names, help="the features; by default, all other columns")
    fit.add_argument("--exclude", **names, help="columns to leave out")
    fit.add_argument("--categorical", **names, help="columns to treat as categories")
    fit.add_argument("--weights", metavar="COLUMN", help="how many times each row counts")
    fit.add_argument("--cluster", metavar="COLUMN", help="groups for clustered standard errors")
    fit.add_argument("--l1", type=float, default=0.0, help="the lasso penalty")
    fit.add_argument("--l2", type=float, default=0.0, help="the ridge penalty")
    fit.add_argument("--firth", action="store_true", help="finite estimates under separation")
    fit.add_argument("--no-intercept", action="store_true", help="fit no intercept")
    fit.add_argument("--covariance", choices=["model", "hc0", "hc1", "hc3"], default="model")
    fit.add_argument("--intervals", choices=["wald", "profile"], default="wald")
    fit.add_argument("--out", metavar="MODEL", help="save the model here")
    fit.add_argument("--json", action="store_true", help="print JSON instead of a table")

    predict = commands.add_parser("predict", help="write a CSV of probabilities")
    predict.add_argument("model", metavar="MODEL")
    predict.add_argument("file", metavar="FILE")
    predict.add_argument("--keep", **names, help="columns to copy to the output")
    predict.add_argument("--out", metavar="CSV", help="write here instead of standard output")

    for command, verb in ((fit, "drop"), (predict, "leave blank the")):
        command.add_argument("--offset", metavar="COLUMN", help="a known term in each logit")
        command.add_argument("--drop-missing", action="store_true", help=f"{verb} incomplete rows")
        command.add_argument("--encoding", default="utf-8", help="of a CSV file; by default utf-8")

    check = commands.add_parser(
        "check",
        help="check a hand-derived gradient",
        epilog="Exits with 0 if it is right, 1 if wrong, 3 if inconclusive, and 2 for a mistake.",
    )
    check.add_argument("loss", metavar="FILE.py:LOSS")
    check.add_argument("gradient", metavar="FILE.py:GRADIENT")
    check.add_argument("--hessian", metavar="FILE.py:HESSIAN")
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    command = importlib.import_module(f"jaxlogreg._cli.{options.command}")
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda message, *_: _complain(f"warning: {message}")
        try:
            return command.run(options)
        except BrokenPipeError:  # The reader has seen enough, as `head` does.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        except KeyboardInterrupt:
            return 130
        except (OSError, ValueError, RuntimeError, MemoryError) as error:
            of_file = (
                isinstance(error, OSError)
                and error.filename
                and f"{error.filename}: {error.strerror}"
            )
            _complain(of_file or str(error))
            return MISTAKE


def launch() -> int:
    """Run the command line as a process of its own, which keeps compiled programs on disk."""
    import platformdirs

    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", platformdirs.user_cache_dir("jaxlogreg"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    warnings.filterwarnings("ignore", ".*persistent compilation cache")  # It is only a cache.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    return main()


def _complain(message: str) -> None:
    for python, flag in IN_FLAGS.items():
        message = message.replace(python, flag)
    print("jaxlogreg:", " ".join(message.splitlines()), file=sys.stderr)
