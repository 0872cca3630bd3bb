"""Caches in the user's folder, which several processes share without a lock.

A file appears whole, and its modification time is that of its last use. Deleting one at any moment is harmless:
whoever has it open reads on, and the next reader makes it again. diskcache is not used, since it rests on SQLite,
which is unsafe on the NFS homes of clusters.
"""

import hashlib
import io
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from framebank.errors import FramebankError
from framebank.system.atomic import TEMPORARY_SUFFIX, renamed_when_whole

_CHECKSUM_BYTES = 8
_ABANDONED_SECONDS = 3600
# Trimming looks at every file, so it frees this share of the limit beyond need, and waits until that is used up.
_SLACK = 1 / 64

_room_bytes = Counter[tuple[Path, int]]()


class Stamp(NamedTuple):
    """What any write to a file, or replacement of it, changes. No program can set back `changed_ns`."""

    size: int
    inode: int
    modified_ns: int
    changed_ns: int


def stamp_of(file: object) -> Stamp:
    """Return the stamp of a local path or a descriptor. What is kept of a file holds for as long as that does."""
    status = os.stat(file if isinstance(file, int) else str(file))
    return Stamp(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


def cache_home() -> Path:
    """Return the folder in which programs keep this user's caches."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()


class Cache(NamedTuple):
    """One folder of cached files. Past its limit, the files that have been unused for longest are deleted."""

    name: str
    limit_bytes: int = 2 << 30
    other_cure: str = ""
    """What else a user can do when the disk is full, as the end of a sentence."""

    @property
    def folder(self) -> Path:
        return cache_home() / "framebank" / self.name

    def file(self, *key: object) -> "CachedFile":
        """Return the place for one thing. The key must say all that the thing depends on."""
        return CachedFile(self, self.folder / hashlib.sha256(repr(key).encode()).hexdigest())


class CachedFile:
    """A place in a cache. It holds either a download, or bytes with their checksum."""

    def __init__(self, cache: Cache, path: Path) -> None:
        self._cache, self._path = cache, path

    def exists(self) -> bool:
        return os.path.exists(self._path)

    def open(self, download: Callable[[Path], object]) -> io.FileIO:
        """Open the file, after making it with `download` if there is none. The caller must check its content."""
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
        """Keep these bytes, unless they alone would fill the cache. A full or read-only home costs only time."""

        def write_with_checksum(path: Path) -> None:
            with path.open("wb") as file:
                file.writelines([xxhash.xxh3_64_digest(data), data])

        if len(data) < self._cache.limit_bytes:
            with suppress(OSError, FramebankError):
                self._added(write_with_checksum).close()

    def drop(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def _opened(self) -> io.FileIO | None:
        _mark_as_used(self._path)
        with suppress(OSError):
            return io.FileIO(self._path)
        return None

    def _added(self, fill: Callable[[Path], object]) -> io.FileIO:
        folder = self._path.parent
        try:
            # A cache holds names, columns and rows, which are not for the machine's other users.
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with renamed_when_whole(self._path) as temporary:
                temporary.touch(0o600)
                fill(temporary)
                _mark_as_used(temporary)
                # Opened first, since another process may delete it as soon as it has its name.
                file = io.FileIO(temporary)
        except FileNotFoundError:
            raise  # what was to be downloaded is gone
        except OSError as error:
            advice = f"set XDG_CACHE_HOME to another folder{self._cache.other_cure}"
            raise FramebankError(f"{folder}: the cache cannot be written: {error.strerror}; {advice}") from error
        _trim(self._path, os.fstat(file.fileno()).st_size, self._cache.limit_bytes)
        return file


def _mark_as_used(path: Path) -> None:
    """The file system's clock ticks only every few milliseconds, which would put several uses at one time."""
    now_ns = time.time_ns()
    with suppress(OSError):
        os.utime(path, ns=(now_ns, now_ns))


def _trim(added: Path, added_bytes: int, limit: int) -> None:
    """Delete the files that have been unused for longest, until the cache is within its limit."""
    folder = added.parent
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
