"""Write a file so that a failure leaves the old one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """Yield a UTF-8 file that takes the place of `path` only once it is complete.

    A link is followed. A pipe or a device is written to, since it has no contents to keep.
    """
    given = Path(path)
    try:
        if given.exists() and not given.is_file():
            with given.open("w", encoding="utf-8", newline="") as file:
                yield file
        else:
            with _draft_of(given.resolve()) as file:
                yield file
    except OSError as error:  # Name the caller's file, not the draft.
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None


@contextmanager
def _draft_of(target: Path) -> Iterator[TextIO]:
    draft = target.with_name(f".jaxlogreg-{uuid.uuid4().hex}")
    try:
        with draft.open("x", encoding="utf-8", newline="") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
