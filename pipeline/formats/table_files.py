"""The files that tables come in: their suffixes, and their bytes where they are compressed."""

import io
import lzma
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, Any

from framebank.errors import FramebankError
from framebank.pipeline.limits import MAX_INFLATED_BYTES, MAX_INFLATION, MAX_INFLATION_FROM_BYTES

_PROGRAMS = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "zstd", ".lz4": "lz4"}
"""The program that unpacks each kind of compressed file."""
LIST_SUFFIXES = (".txt", ".lst", ".list")
_TEXT_SUFFIXES = (*LIST_SUFFIXES, ".csv", ".tsv", ".jsonl", ".ndjson", ".json")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (
    *(suffix + packing for suffix in _TEXT_SUFFIXES for packing in ("", *_PROGRAMS)),
    *(".parquet", *SPREADSHEET_SUFFIXES),
)
"""How the name of a table or a list ends. A spreadsheet is refused, with the way to convert it."""


def format_suffix(path: PurePath) -> str:
    """Return the suffix that says a file's format, in lower case: `.csv` for `a.CSV` and for `a.csv.gz`."""
    return (PurePath(path.stem) if path.suffix.lower() in _PROGRAMS else path).suffix.lower()


@contextmanager
def unpacked(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, which is decompressed if its suffix says so. A fault in reading it is a FramebankError."""
    suffix = path.suffix.lower()
    if suffix in SPREADSHEET_SUFFIXES:
        # 44, 34 and 76 stand for commas, quotation marks and UTF-8.
        command = f"soffice --headless --convert-to 'csv:Text - txt - csv (StarCalc):44,34,76' {shlex.quote(str(path))}"
        raise FramebankError(f"{path}: is a spreadsheet, which is not read; save it as CSV UTF-8, or run: {command}")
    try:
        with path.open("rb") as file:
            yield io.BufferedReader(_Unpacking(path, file)) if suffix in _PROGRAMS else file
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise FramebankError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from error


class _Unpacking(io.RawIOBase):
    """The content of a compressed file, up to the limit that holds for an archive's member."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        import pyarrow

        self._path, self._program = path, _PROGRAMS[path.suffix.lower()]
        codec = "bz2" if self._program == "bzip2" else self._program
        is_xz = codec == "xz"  # which Arrow lacks
        self._stream = lzma.LZMAFile(file) if is_xz else pyarrow.CompressedInputStream(file, codec)  # noqa: SIM115
        packed_bytes = os.fstat(file.fileno()).st_size
        self._bytes_left = min(MAX_INFLATED_BYTES, max(MAX_INFLATION_FROM_BYTES, MAX_INFLATION * packed_bytes))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        self._bytes_left -= count
        if self._bytes_left < 0:
            limit = f"{MAX_INFLATED_BYTES >> 30} GiB, and {MAX_INFLATION} times its packed size"
            command = f"{self._program} -dk {shlex.quote(str(self._path))}"
            raise FramebankError(f"{self._path}: inflates past the limit of {limit}; unpack it first: {command}")
        return count
