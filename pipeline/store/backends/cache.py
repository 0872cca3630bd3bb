"""Local copies of a bucket's objects, which several processes share without a lock.

A copy is written under a temporary name and renamed, and its modification time is that of its last use. Deleting one
at any moment is harmless: whoever has it open reads on, and the next reader fetches it again.
"""

import hashlib
import io
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import xxhash

from framebank.errors import FramebankError
from framebank.extractors.weights.digests import cache_home
from framebank.pipeline.remote.network import setting
from framebank.system.atomic import TEMPORARY_SUFFIX

LIMIT_VARIABLE = "FRAMEBANK_CACHE_GB"
_DEFAULT_GB = 20
_CHECKSUM_BYTES = 8
_ABANDONED_SECONDS = 3600
# Trimming looks at every file, so it frees this share of the limit beyond need, and waits until that is used up.
_SLACK = 1 / 64
# These decide which server a URL means.
_SERVER_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT", "AWS_PROFILE"),
    "az": ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}

_room_bytes = Counter[tuple[Path, int]]()


def cache_folder() -> Path:
    return cache_home() / "framebank/stores"


def limit_bytes() -> int:
    """Return the size that the cache may have."""
    return int(setting(LIMIT_VARIABLE, _DEFAULT_GB) * 1e9)


class Copy:
    """The place in the cache for what is at a URL, or for one `version` of it."""

    def __init__(self, url: str, version: str = "") -> None:
        server = [os.environ.get(name) for name in _SERVER_VARIABLES.get(url[:2], ())]
        self._path = cache_folder() / hashlib.sha256(repr((server, url, version)).encode()).hexdigest()

    def exists(self) -> bool:
        return os.path.exists(self._path)

    def open(self, download: Callable[[Path], object]) -> io.FileIO:
        """Open the copy, after making it with `download` if there is none. Its reader must check its content."""
        return self._opened() or self._added(download)

    def read(self) -> bytes | None:
        """Return what `write` has kept, or None if that is gone or damaged."""
        if not (file := self._opened()):
            return None
        with file, suppress(OSError):
            checksum, data = file.read(_CHECKSUM_BYTES), file.readall()
            if checksum == xxhash.xxh3_64_digest(data):
                return data
        return None

    def write(self, data: bytes) -> None:
        """Keep these bytes with their checksum, unless they alone would fill the cache."""

        def write_with_checksum(path: Path) -> None:
            with path.open("wb") as file:
                file.writelines([xxhash.xxh3_64_digest(data), data])

        if len(data) < limit_bytes():
            self._added(write_with_checksum).close()

    def drop(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def _opened(self) -> io.FileIO | None:
        with suppress(OSError):
            _mark_as_used(self._path)
            return io.FileIO(self._path)
        return None

    def _added(self, fill: Callable[[Path], object]) -> io.FileIO:
        folder = self._path.parent
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            descriptor, temporary = tempfile.mkstemp(TEMPORARY_SUFFIX, dir=folder)
            os.close(descriptor)
            try:
                fill(Path(temporary))
                _mark_as_used(Path(temporary))
                # Opened first, since another process may delete it as soon as it has its name.
                file = io.FileIO(temporary)
                os.replace(temporary, self._path)
            finally:
                Path(temporary).unlink(missing_ok=True)
        except FileNotFoundError:
            raise  # the object is gone
        except OSError as error:
            advice = f"set XDG_CACHE_HOME to another folder, or lower {LIMIT_VARIABLE}"
            raise FramebankError(f"{folder}: the cache cannot be written: {error.strerror}; {advice}") from error
        _trim(self._path, os.fstat(file.fileno()).st_size)
        return file


def _mark_as_used(path: Path) -> None:
    """The file system's own clock ticks only every few milliseconds, which would put several uses at one time."""
    now_ns = time.time_ns()
    os.utime(path, ns=(now_ns, now_ns))


def _trim(added: Path, added_bytes: int) -> None:
    """Delete the copies that have been unused for longest, until the cache is within its limit."""
    folder, limit = added.parent, limit_bytes()
    _room_bytes[folder, limit] -= added_bytes
    if _room_bytes[folder, limit] >= 0:
        return
    _room_bytes[folder, limit] = int(_SLACK * limit)
    total_bytes, deletable = 0, []
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            status = entry.stat()
            total_bytes += status.st_size
            is_arriving = entry.name.endswith(TEMPORARY_SUFFIX) and time.time() - status.st_mtime < _ABANDONED_SECONDS
            if not is_arriving and entry.name != added.name:
                deletable.append((status.st_mtime_ns, status.st_size, entry.name))
    for _, size, name in sorted(deletable):
        if total_bytes <= (1 - _SLACK) * limit:
            break
        (folder / name).unlink(missing_ok=True)
        total_bytes -= size
