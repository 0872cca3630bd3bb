"""Scanning each archive once. Its contents are kept in memory and in the user's cache, until it changes."""

import functools
import hashlib
import json
import threading
import zlib
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from dataclasses import fields

from framebank.errors import VideoError
from framebank.pipeline.remote.network import in_background, result_of
from framebank.pipeline.sources.archives.contents import Contents, Member
from framebank.pipeline.sources.archives.streams import ScanReader
from framebank.pipeline.sources.archives.tar import scan_tar
from framebank.pipeline.sources.archives.zip import scan_zip
from framebank.pipeline.sources.finding.video_names import has_suffix
from framebank.pipeline.sources.source import FileInfo, Source
from framebank.system.cache import Cache

# Part of each cached file's name. It changes when a scan would give anything else.
_CACHE_FORMAT = 2
_SCANS_AHEAD = 6
_MEMORY_BYTES = 256 << 20
_BYTES_PER_MEMBER, _BYTES_PER_ARCHIVE = 300, 100_000
_ALWAYS_IN_MEMORY = 8

_remembered: OrderedDict[str, Contents] = OrderedDict()
_remembered_lock = threading.Lock()
# Threads that want the same archive share a lock, so that one of them scans it.
_scan_locks = [threading.Lock() for _ in range(61)]


def contents_of(archive: Source, info: FileInfo) -> Contents:
    """Return what an archive holds. `info` describes the archive as it is now."""
    key = hashlib.sha256(ascii((_CACHE_FORMAT, archive.path, *info)).encode()).hexdigest()[:32]
    if contents := _recalled(key):
        return contents
    load = functools.partial(_load_or_scan, archive, key)
    # A lane may have to wait for another thread's scan, and must give signs of life meanwhile.
    return result_of(in_background(load)) if archive.is_remote() else load()


def _load_or_scan(archive: Source, key: str) -> Contents:
    with _scan_locks[int(key, 16) % len(_scan_locks)]:
        cached = Cache("archives").file(key)
        if (contents := _recalled(key) or _decoded(cached.read())) is None:
            contents = _scan(archive)
            cached.write(_encoded(contents))
        _remember(key, contents)
        return contents


def scanned_ahead(files: Iterable[Source]) -> Iterator[Source]:
    """Yield the files in order, while the next few remote archives among them are scanned side by side."""
    waiting: deque[Source] = deque()
    for file in files:
        if file.is_remote() and has_suffix(file.path, (".tar", ".zip")) and "::" not in file.path:
            # If this fails, whoever lists the archive meets the same fault, and reports it.
            in_background(functools.partial(_scan_now, file))
        waiting.append(file)
        if len(waiting) > _SCANS_AHEAD:
            yield waiting.popleft()
    yield from waiting


def _scan_now(archive: Source) -> None:
    contents_of(archive, archive.describe())


def _scan(archive: Source) -> Contents:
    with archive.open() as stream:
        reader = ScanReader(stream, reads_are_requests=archive.is_remote())
        if not reader.size:
            raise VideoError("the archive is empty")
        return scan_zip(reader) if has_suffix(archive.path, ".zip") else scan_tar(reader)


def _recalled(key: str) -> Contents | None:
    with _remembered_lock:
        if key in _remembered:
            _remembered.move_to_end(key)
        return _remembered.get(key)


def _remember(key: str, contents: Contents) -> None:
    with _remembered_lock:
        _remembered[key] = contents
        total_bytes = sum(map(_memory_bytes, _remembered.values()))
        while total_bytes > _MEMORY_BYTES and len(_remembered) > _ALWAYS_IN_MEMORY:
            total_bytes -= _memory_bytes(_remembered.popitem(last=False)[1])


def _memory_bytes(contents: Contents) -> int:
    return _BYTES_PER_ARCHIVE + _BYTES_PER_MEMBER * len(contents.members) + contents.sidecar_bytes


def _decoded(data: bytes | None) -> Contents | None:
    if data is None:
        return None
    values = json.loads(zlib.decompress(data))
    return Contents(**values | {"members": {name: Member(*member) for name, member in values["members"].items()}})


def _encoded(contents: Contents) -> bytes:
    values = {field.name: getattr(contents, field.name) for field in fields(contents)}
    return zlib.compress(json.dumps(values).encode(), 1)
