"""Seekable streams over a known number of bytes."""

import io
import os
from typing import IO, Any, cast


class SizedReader(io.BufferedIOBase):
    """A read-only stream of `size` bytes. A subclass says how the bytes at a position are read."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._position = 0

    def read_at(self, position: int, count: int) -> bytes:
        """Return `count` bytes, all of which lie within the stream."""
        raise NotImplementedError

    def read(self, count: int | None = -1) -> bytes:
        left = self.size - self._position
        count = left if count is None or count < 0 else min(count, left)
        data = self.read_at(self._position, count) if count > 0 else b""
        self._position += len(data)
        return data

    def read_from(self, position: int, count: int) -> bytes:
        """Seek to a position, and read up to `count` bytes."""
        self.seek(position)
        return self.read(count)

    def read1(self, count: int = -1) -> bytes:
        return self.read(count)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


class ByteRange(SizedReader):
    """A range of another stream's bytes. Closing the range closes that stream."""

    def __init__(self, stream: Any, start: int, stop: int) -> None:
        super().__init__(stop - start)
        self._stream, self._start = stream, start

    @classmethod
    def of(cls, stream: IO[bytes], start: int, stop: int) -> IO[bytes]:
        return cast(IO[bytes], cls(stream, start, stop))

    def read_at(self, position: int, count: int) -> bytes:
        self._stream.seek(self._start + position)
        return self._stream.read(count)

    def close(self) -> None:
        self._stream.close()
        super().close()
