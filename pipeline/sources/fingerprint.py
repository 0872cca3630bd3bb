"""Telling whether a source holds the content that was stored."""

import functools
from collections.abc import Callable
from typing import IO

import xxhash

from framebank.pipeline.sources.source import FileInfo, Source
from framebank.pipeline.store.format.entries import DIGEST_MASK, FileState, digest

_READ_BYTES = 1 << 20
_FORMAT_1_SAMPLES = 16
_FORMAT_1_SAMPLE_BYTES = 1 << 16
# The clips that a manifest cuts from one file should cost one reading of it.
_REMEMBERED_FILES = 4096


@functools.lru_cache(_REMEMBERED_FILES)
def _known_fingerprints(path: str, info: FileInfo) -> dict[bool, int]:
    """Return the place for a file's fingerprints, by whether they are sampled."""
    return {}


class Content:
    """A source's content as it is now. It is read only when a question cannot be answered otherwise.

    `copy` is the path of a local copy of a remote source, which is then read instead.
    """

    def __init__(self, source: Source, on_progress: Callable[[], None] = lambda: None, copy: str | None = None) -> None:
        self._copy = copy
        self.source = source
        self.info = source.describe()
        self.stamp = source.stamp_for(self.info.size, self.info.mtime_ns)
        self._on_progress = on_progress

    def state(self, sampled: bool = False) -> FileState:
        """Describe the content with a fingerprint of every byte, or with format 1's sampled one.

        A remote file that is read in ranges is known by its ETag instead.
        """
        is_by_tag = not sampled and self.source.is_read_in_ranges(self.info.size)
        fingerprint = self._digest_of_tag() if is_by_tag else self._fingerprint(sampled)
        return FileState(self.info.size, self.info.mtime_ns, fingerprint, self.stamp, sampled)

    def resembles(self, stored: FileState) -> bool:
        """Tell whether the content has the stored fingerprint. A sampled fingerprint is no proof of the same bytes."""
        if stored.size != self.info.size:
            return False
        has_stored_tag = self.source.is_remote() and stored.fingerprint == self._digest_of_tag()
        return has_stored_tag or stored.fingerprint == self._fingerprint(stored.sampled)

    def is_same_as(self, stored: FileState) -> bool:
        """Tell whether this is known to be the content that the stored rows were made from."""
        if stored.stamp == self.stamp:
            return True
        return (not stored.sampled or stored.mtime_ns == self.info.mtime_ns) and self.resembles(stored)

    def is_unchanged_since(self, stored: FileState) -> bool:
        """Tell whether the file at the stored path has the stored size and time stamp, or else fingerprint."""
        return (self.info.size, self.info.mtime_ns) == (stored.size, stored.mtime_ns) or self.resembles(stored)

    def _fingerprint(self, sampled: bool) -> int:
        known = _known_fingerprints(self.source.path, self.info)
        if sampled not in known:
            known[sampled] = self._digest_of_samples() if sampled else self.digest_of_every_byte()
        return known[sampled]

    def _open(self) -> IO[bytes]:
        return open(self._copy, "rb") if self._copy else self.source.open()

    def _digest_of_tag(self) -> int:
        return digest(self.source.underlying().content_tag(), self.info.size)

    def digest_of_every_byte(self) -> int:
        state = xxhash.xxh3_64(seed=self.info.size)
        with self._open() as stream:
            while block := stream.read(_READ_BYTES):
                state.update(block)
                self._on_progress()
        return state.intdigest() & DIGEST_MASK

    def _digest_of_samples(self) -> int:
        size, samples = self.info.size, []
        with self._open() as stream:
            for number in range(_FORMAT_1_SAMPLES):
                stream.seek(number * (size - _FORMAT_1_SAMPLE_BYTES) // (_FORMAT_1_SAMPLES - 1))
                samples.append(stream.read(_FORMAT_1_SAMPLE_BYTES))
        return digest(b"".join(samples), size)
