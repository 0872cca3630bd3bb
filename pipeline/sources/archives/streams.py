"""Seekable streams over an archive, for a scan, and over a zip's members."""

import os
import tempfile
import zlib
from collections.abc import Iterator
from typing import IO

from framebank.pipeline.sources.archives.contents import UnusableMember
from framebank.pipeline.sources.byte_range import ByteRange, SizedReader

_FIRST_BLOCK_BYTES = 1 << 16
_LARGEST_BLOCK_BYTES = 8 << 20
# An object store sends about this much in the time that one more request would take.
_SKIP_WORTH_A_REQUEST_BYTES = 2 << 20
_INFLATE_STEP_BYTES = 1 << 20
# inflate64 returns all that its input gives, which can be 30,000 times as much.
_DEFLATE64_STEP_BYTES = 1 << 10
_INFLATED_IN_MEMORY_BYTES = 32 << 20
_DAMAGED = "it is damaged: its bytes do not match the archive's checksum"


class ScanReader(SizedReader):
    """An archive as a scan reads it: a header, a skip, the next header. Closing it leaves the archive open.

    If each read is a request, blocks grow for as long as the skips are short, and shrink when one is long.
    """

    def __init__(self, archive: IO[bytes], reads_are_requests: bool) -> None:
        super().__init__(archive.seek(0, os.SEEK_END))
        self.largest_read_bytes = self.size
        """A header states its length, so a damaged one could otherwise ask for the whole archive."""
        self._archive = archive
        self._reads_are_requests = reads_are_requests
        self._block, self._block_at, self._block_bytes = b"", 0, _FIRST_BLOCK_BYTES

    def read_at(self, position: int, count: int) -> bytes:
        if count > self.largest_read_bytes:
            raise ValueError(f"a header of {count:,} bytes")
        block_end = self._block_at + len(self._block)
        if position < self._block_at or position + count > block_end:
            is_near = self._block and self._block_at <= position < block_end + _SKIP_WORTH_A_REQUEST_BYTES
            self._block_bytes = min(8 * self._block_bytes, _LARGEST_BLOCK_BYTES) if is_near else _FIRST_BLOCK_BYTES
            self._archive.seek(position)
            self._block = self._archive.read(max(count, self._block_bytes) if self._reads_are_requests else count)
            self._block_at = position
        start = position - self._block_at
        return self._block[start : start + count]


class StoredMember(ByteRange):
    """A zip's member that is not compressed. Its CRC is checked when it is read from start to end."""

    def __init__(self, packed: IO[bytes], size: int, crc: int) -> None:
        super().__init__(packed, 0, size)
        self._crc = crc
        self._checked_bytes = self._running_crc = 0

    def read_at(self, position: int, count: int) -> bytes:
        data = super().read_at(position, count)
        if len(data) < count:
            raise UnusableMember("the archive ends before this member does")
        if position == self._checked_bytes:
            self._checked_bytes, self._running_crc = position + count, zlib.crc32(data, self._running_crc)
            if self._checked_bytes == self.size and self._running_crc != self._crc:
                raise UnusableMember(_DAMAGED)
        return data


class DeflatedMember(SizedReader):
    """Inflates as far as it is read, and no further than `size`, into a temporary file without a name.

    zipfile's own stream would start again from the first byte at each seek backwards, and lacks Deflate64.
    """

    def __init__(self, packed: IO[bytes], size: int, crc: int, is_deflate64: bool) -> None:
        super().__init__(size)
        self._packed, self._crc, self._running_crc = packed, crc, 0
        self._blocks = _inflated64(packed) if is_deflate64 else _inflated(packed)
        self._copy = tempfile.SpooledTemporaryFile(_INFLATED_IN_MEMORY_BYTES)  # noqa: SIM115

    def read_at(self, position: int, count: int) -> bytes:
        while (missing := self.size - self._copy.seek(0, os.SEEK_END)) > self.size - position - count:
            try:
                data = next(self._blocks)[:missing]
            except (StopIteration, zlib.error, ValueError) as error:
                raise UnusableMember(_DAMAGED) from error
            self._running_crc = zlib.crc32(data, self._running_crc)
            if len(data) == missing and self._running_crc != self._crc:
                self._blocks = iter(())
                raise UnusableMember(_DAMAGED)
            self._copy.write(data)
        self._copy.seek(position)
        return self._copy.read(count)

    def close(self) -> None:
        self._packed.close()
        self._copy.close()
        super().close()


def _inflated(packed: IO[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    while not inflater.eof:
        data = inflater.unconsumed_tail or packed.read(_INFLATE_STEP_BYTES)
        block = inflater.decompress(data, _INFLATE_STEP_BYTES)
        if not (data or block):
            return
        yield block


def _inflated64(packed: IO[bytes]) -> Iterator[bytes]:
    from inflate64 import Inflater  # which a host that runs only scripts/gpu.sh may lack

    # inflate64 never frees an object that it is given, so it gets the same one again and again.
    inflater, step = Inflater(), bytearray(_DEFLATE64_STEP_BYTES)
    while not inflater.eof and (data := packed.read(len(step))):
        step[: len(data)] = data
        yield inflater.inflate(step if len(data) == len(step) else data)
