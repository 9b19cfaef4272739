"""A file's bytes: unpacked, named if they are no table, and turned into UTF-8."""

import codecs
import gzip
import io
import zlib
from pathlib import Path
from typing import BinaryIO, TextIO

# A path while the file can be read where it lies, so that no copy is held.
Contents = Path | bytes

GZIP = b"\x1f\x8b"
PARQUET = b"PAR1\x15"  # With the first byte of a page, since PAR1 alone could name a column.
OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook, such as Excel's, or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"BZh91AY&SY": "a bzip2 archive",
    b"\xfd7zXZ\x00": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
}


def read(path: str) -> Contents:
    # A pipe can be read only once.
    contents: Contents = Path(path).absolute() if Path(path).is_file() else Path(path).read_bytes()
    if starts_with(contents, GZIP):
        try:
            with binary(contents) as file:
                contents = gzip.decompress(file.read())
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is a damaged gzip file ({error}). Restore it.") from None
    for signature, kind in OTHER_FORMATS.items():
        if starts_with(contents, signature):
            raise ValueError(f"{path} is {kind}. Save the table in it as CSV or Parquet.")
    return contents


def starts_with(contents: Contents, signature: bytes) -> bool:
    with binary(contents) as file:
        return file.read(len(signature)) == signature


def in_utf8(contents: Contents, encoding: str) -> Contents:
    try:
        if codecs.lookup(encoding).name in ("utf-8", "utf-8-sig"):
            return contents
        with binary(contents) as file:
            return file.read().decode(encoding).encode()
    except LookupError:
        raise ValueError(
            f"There is no encoding called {encoding!r}. Try utf-8, cp1252 or utf-16."
        ) from None


def binary(contents: Contents) -> BinaryIO:
    return io.BytesIO(contents) if isinstance(contents, bytes) else contents.open("rb")


def text(contents: Contents) -> TextIO:
    return io.TextIOWrapper(binary(contents), encoding="utf-8-sig", newline="")
