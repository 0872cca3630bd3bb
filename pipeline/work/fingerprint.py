"""Telling whether a file is the one that was stored."""

import os
import stat

from xxhash import xxh3_64_intdigest

from framebank.extractors.errors import VideoError
from framebank.pipeline.sources import Source
from framebank.pipeline.store.entries import WHOLE, FileState, digest

_SAMPLES = 16
_SAMPLE_BYTES = 1 << 16


def stamp(source: Source, status: os.stat_result) -> int:
    """A rerun spends its time here, so `digest` is written out."""
    text = source.path
    if source.given_id or source.clip != WHOLE:
        text = f"{text}\0{source.given_id}\0{source.clip}"
    seed = (status.st_mtime_ns + status.st_size * 0x9E3779B97F4A7C15) & 0xFFFFFFFFFFFFFFFF
    return xxh3_64_intdigest(text.encode("utf-8", "surrogateescape"), seed) & 0x7FFFFFFFFFFFFFFF


def regular_status(path: str) -> os.stat_result:
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        os.listdir(path)
    if not stat.S_ISREG(status.st_mode):
        raise VideoError("it is not a regular file")
    return status


def file_state(source: Source) -> FileState:
    """The fingerprint covers the size and 1 MiB of content, spread from the first byte to the last."""
    status = regular_status(source.path)
    size = status.st_size
    with open(source.path, "rb") as file:
        if size <= _SAMPLES * _SAMPLE_BYTES:
            content = file.read()
        else:
            offsets = (n * (size - _SAMPLE_BYTES) // (_SAMPLES - 1) for n in range(_SAMPLES))
            content = b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, offset) for offset in offsets)
    return FileState(size, status.st_mtime_ns, digest(content, size), stamp(source, status))


def cause_of(error: Exception) -> str:
    if isinstance(error, VideoError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"it cannot be read: {error.strerror}"
    return f"it cannot be decoded: {type(error).__name__}: {getattr(error, 'strerror', None) or error}"
