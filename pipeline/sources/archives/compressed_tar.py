"""A compressed tar cannot be read in place. It is decompressed once, into the user's cache, and read from there."""

import bz2
import fcntl
import functools
import gzip
import io
import logging
import lzma
import os
import shlex
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from framebank.errors import VideoError
from framebank.pipeline.limits import MAX_INFLATION, MAX_INFLATION_FROM_BYTES
from framebank.pipeline.remote.network import in_background, result_of
from framebank.pipeline.sources.byte_range import SizedReader
from framebank.pipeline.sources.source import FileInfo, Source
from framebank.system.atomic import sync
from framebank.system.cache import Cache
from framebank.system.environment import setting

log = logging.getLogger("framebank")

LIMIT_VARIABLE = "FRAMEBANK_TAR_CACHE_GB"
_DEFAULT_GB = 20
_STEP_BYTES = 1 << 20
_KEPT_OPEN = 2
# A listing that runs far ahead of the workers costs a second time. A third shows that the order is to blame.
_TIMES_BEFORE_WARNING = 3


class Compression(NamedTuple):
    program: str
    first_bytes: bytes
    reader: Callable[[IO[bytes]], Any]


def _by_arrow(codec: str, packed: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(packed, codec)


_COMPRESSIONS = (
    Compression("gzip", b"\x1f\x8b", gzip.open),
    Compression("bzip2", b"BZh", bz2.open),
    Compression("xz", b"\xfd7zXZ", lzma.open),
    Compression("zstd", b"\x28\xb5\x2f\xfd", functools.partial(_by_arrow, "zstd")),
    Compression("zstd", b"\x50\x2a\x4d\x18", functools.partial(_by_arrow, "zstd")),  # as pzstd begins
    Compression("lz4", b"\x04\x22\x4d\x18", functools.partial(_by_arrow, "lz4")),
)


class UnusableTar(VideoError):
    """The fault lies in the compressed tar itself, so that decompressing it again would not help."""


class _Unreadable(Exception):
    """Carries the archive's OSError past the cache, which would take it for one of its own disk."""


class _CopyReader(SizedReader):
    """One of several threads' streams over an open file. The file closes with the last reference to it."""

    def __init__(self, copy: io.FileIO) -> None:
        super().__init__(os.fstat(copy.fileno()).st_size)
        self._copy = copy

    def read_at(self, position: int, count: int) -> bytes:
        return os.pread(self._copy.fileno(), count, position)


# These stay readable when the cache deletes them, so two large archives do not take turns at being decompressed.
_latest_copies: dict[tuple[Path, str, FileInfo], io.FileIO] = {}
_latest_lock = threading.Lock()
_times_decompressed = Counter[tuple[str, FileInfo]]()


def compression_of(first_bytes: bytes) -> Compression | None:
    return next((each for each in _COMPRESSIONS if first_bytes.startswith(each.first_bytes)), None)


def open_decompressed(archive: Source, info: FileInfo) -> IO[bytes]:
    """Open the plain tar that a compressed one holds. `info` describes the archive as it is now."""
    cache = Cache("tars", int(setting(LIMIT_VARIABLE, _DEFAULT_GB) * 1e9), f", or lower {LIMIT_VARIABLE}")
    key = cache.folder, archive.path, info
    # In the background, since a lane must give signs of life meanwhile.
    copy = _latest_copies.get(key) or result_of(in_background(functools.partial(_cached_copy, cache, archive, info)))
    with _latest_lock:
        _latest_copies.pop(key, None)
        _latest_copies[key] = copy
        if len(_latest_copies) > _KEPT_OPEN:
            del _latest_copies[next(iter(_latest_copies))]
    return cast(IO[bytes], _CopyReader(copy))


def _cached_copy(cache: Cache, archive: Source, info: FileInfo) -> io.FileIO:
    def decompress(path: Path) -> None:
        _count(archive, info)
        with path.open("wb") as file:
            file.writelines(_blocks(archive, info.size, cache.limit_bytes))
        sync(path)  # a tar has no checksum that would show a loss later

    cached = cache.file(archive.path, *info)
    try:
        with ExitStack() as turn:
            if not cached.exists():
                turn.enter_context(_one_at_a_time(cache.folder / f".{archive.stamp_for(*info[:2]):x}.lock"))
            return cached.open(decompress)
    except _Unreadable as error:
        raise error.args[0] from None


@contextmanager
def _one_at_a_time(lock: Path) -> Iterator[None]:
    """Have the lanes that want one archive wait for the first. Where files cannot be locked, each does the work."""
    with ExitStack() as cleanup:
        with suppress(OSError):
            lock.parent.mkdir(0o700, parents=True, exist_ok=True)
            fcntl.flock(cleanup.enter_context(lock.open("wb")), fcntl.LOCK_EX)
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()


def _blocks(archive: Source, packed_bytes: int, limit_bytes: int) -> Iterator[bytes]:
    """Yield the plain tar's bytes. A checksum comes only at the end, so a fault anywhere costs all members."""
    advice = ""
    try:
        with archive.open() as packed:
            if (compression := compression_of(packed.read(8))) is None:
                raise VideoError("the archive changed while it was being read")
            name = os.path.basename(archive.file_name())
            advice = f"decompress it with: {compression.program} -dc < {shlex.quote(name)} > plain.tar"
            packed.seek(0)
            plain, size = compression.reader(packed), 0
            while block := plain.read(_STEP_BYTES):
                size += len(block)
                if max(size, packed_bytes) > limit_bytes:
                    limit = f"{limit_bytes / 1e9:g} GB, which is the limit"
                    raise VideoError(f"it holds more than {limit}; raise {LIMIT_VARIABLE}, or {advice}")
                if size > max(MAX_INFLATION_FROM_BYTES, MAX_INFLATION * packed.tell()):
                    limit = f"{MAX_INFLATION} times its packed size, which is the limit"
                    raise UnusableTar(f"it inflates to more than {limit}; if you trust it, {advice}")
                yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        # The decompressors' OSErrors have no number, unlike those of disks and networks.
        if isinstance(error, OSError) and (error.errno or not advice):
            raise _Unreadable(error) from error
        raise UnusableTar(f"it is cut off or damaged ({error}); to save what is left, {advice}") from error


def _count(archive: Source, info: FileInfo) -> None:
    _times_decompressed[archive.path, info] += 1
    if _times_decompressed[archive.path, info] == _TIMES_BEFORE_WARNING:
        log.warning(
            "%s: is decompressed again and again, since its members are wanted amid those of more archives than the "
            "cache holds; name the archives themselves, or raise %s",
            archive.path,
            LIMIT_VARIABLE,
        )
