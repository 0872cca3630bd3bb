"""Scanning each archive once. Its contents are kept in memory and in the user's cache, until it changes."""

import functools
import hashlib
import json
import threading
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, MutableMapping
from dataclasses import fields

from framebank.errors import VideoError
from framebank.pipeline.remote.network import in_background, result_of
from framebank.pipeline.sources.archives.compressed_tar import UnusableTar, open_decompressed
from framebank.pipeline.sources.archives.contents import ArchiveContents, Member
from framebank.pipeline.sources.archives.streams import ScanReader
from framebank.pipeline.sources.archives.tar import is_compressed, scan_tar
from framebank.pipeline.sources.archives.zip import scan_zip
from framebank.pipeline.sources.finding.video_names import ARCHIVE_SUFFIXES, has_suffix
from framebank.pipeline.sources.source import FileInfo, Source
from framebank.system.cache import Cache

# This goes into each cached file's name. Raise it whenever a scan of the same archive would give another result.
_CACHE_FORMAT = 3
_SCANS_AHEAD = 6
_MEMORY_BYTES = 256 << 20
_BYTES_PER_MEMBER, _BYTES_PER_ARCHIVE = 300, 100_000
_ALWAYS_IN_MEMORY = 8


def _counted_bytes(contents: ArchiveContents) -> int:
    """Estimate a scan's memory, up to a cap: the cache refuses a value above its limit, and a few must always fit."""
    estimate = _BYTES_PER_ARCHIVE + _BYTES_PER_MEMBER * len(contents.members) + contents.sidecar_bytes
    return min(estimate, _MEMORY_BYTES // _ALWAYS_IN_MEMORY)


@functools.cache
def scans_in_memory() -> MutableMapping[str, ArchiveContents]:
    """Return the latest scans. Clearing them is safe between jobs: the cache on disk has them too."""
    from cachetools import LRUCache  # which a host that runs only scripts/gpu.sh may lack

    return LRUCache(_MEMORY_BYTES, _counted_bytes)


_memory_lock = threading.Lock()
# Threads that want the same archive share a lock, so that one of them scans it.
_scan_locks = [threading.Lock() for _ in range(61)]


def contents_of(archive: Source, info: FileInfo) -> ArchiveContents:
    """Return what an archive holds. `info` describes the archive as it is now."""
    key = hashlib.sha256(ascii((_CACHE_FORMAT, archive.path, *info)).encode()).hexdigest()[:32]
    if contents := _recalled(key):
        return contents
    # A lane may have to wait for another thread's scan, and must give signs of life meanwhile.
    return result_of(in_background(functools.partial(_load_or_scan, archive, info, key)))


def _load_or_scan(archive: Source, info: FileInfo, key: str) -> ArchiveContents:
    with _scan_locks[int(key, 16) % len(_scan_locks)]:
        cached = Cache("archives").file(key)
        if (contents := _recalled(key) or _decoded(cached.read())) is None:
            contents = _scan(archive, info)
            cached.write(_encoded(contents))
        with _memory_lock:
            scans_in_memory()[key] = contents
        return contents


def scanned_ahead(files: Iterable[Source]) -> Iterator[Source]:
    """Yield the files in order, while the next few remote archives among them are scanned side by side."""
    waiting: deque[Source] = deque()
    for file in files:
        if file.is_remote() and has_suffix(file.path, ARCHIVE_SUFFIXES) and "::" not in file.path:
            # If this fails, whoever lists the archive meets the same fault, and reports it.
            in_background(functools.partial(_scan_now, file))
        waiting.append(file)
        if len(waiting) > _SCANS_AHEAD:
            yield waiting.popleft()
    yield from waiting


def _scan_now(archive: Source) -> None:
    contents_of(archive, archive.describe())


def _scan(archive: Source, info: FileInfo) -> ArchiveContents:
    with archive.open() as stream:
        reader = ScanReader(stream, reads_are_requests=archive.is_remote())
        if not reader.size:
            raise VideoError("the archive is empty")
        if has_suffix(archive.path, ".zip"):
            return scan_zip(reader)
        if not is_compressed(reader):
            return scan_tar(reader)
    try:
        plain = open_decompressed(archive, info)
    except UnusableTar as error:
        return ArchiveContents(damage=str(error))  # which is kept, so that a rerun does not decompress it again
    return scan_tar(ScanReader(plain, reads_are_requests=False), is_decompressed=True)


def _recalled(key: str) -> ArchiveContents | None:
    with _memory_lock:
        return scans_in_memory().get(key)


def _decoded(data: bytes | None) -> ArchiveContents | None:
    if data is None:
        return None
    values = json.loads(zlib.decompress(data))
    return ArchiveContents(
        **values | {"members": {name: Member(*member) for name, member in values["members"].items()}}
    )


def _encoded(contents: ArchiveContents) -> bytes:
    values = {field.name: getattr(contents, field.name) for field in fields(contents)}
    return zlib.compress(json.dumps(values).encode(), 1)
