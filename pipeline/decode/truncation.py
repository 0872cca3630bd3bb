"""Telling a file that was cut short from a whole one.

FFmpeg ends both the same way, and headers misstate duration and frame count too often to go by. So each
container is asked whether its own structure is complete.
"""

import os
import struct
from collections.abc import Callable
from typing import BinaryIO

_MATROSKA_SEGMENT = 0x18538067
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MXF_HEADER_PARTITION = bytes.fromhex("060e2b34020501010d0102010102")
_LONGEST_OGG_PAGE = 65307
_LONGEST_PADDING = 1 << 14


def is_truncated(path: str, container_format: str, tick: Callable[[], None]) -> bool:
    check = _CHECKS.get(container_format)
    if check is None:
        return False
    with open(path, "rb") as file:
        return check(_File(file, tick))


class _File:
    def __init__(self, file: BinaryIO, tick: Callable[[], None]) -> None:
        self._file = file
        self._tick = tick
        self.size = os.fstat(file.fileno()).st_size

    def read(self, at: int, count: int) -> bytes:
        self._tick()
        self._file.seek(max(at, 0))
        return self._file.read(count)

    def number(self, at: int, count: int) -> int:
        return int.from_bytes(self.read(at, count))

    def tail(self, count: int) -> bytes:
        return self.read(self.size - count, count)

    def ends_in_zeros(self, count: int = _LONGEST_PADDING) -> bool:
        """As a download does that was given its full size first, and then stopped."""
        return not any(self.tail(count))


def _mp4(file: _File) -> bool:
    at, kind = 0, b""
    while at + 8 <= file.size:
        length, kind = struct.unpack(">I4s", file.read(at, 8))
        if length == 1:
            length = file.number(at + 8, 8)
        if length < 8:
            return False
        at += length
    # Anything else past the end is a trailer of some camera's own, or padding.
    return kind == b"moof" or (at > file.size and kind in (b"mdat", b"moov"))


def _matroska(file: _File) -> bool:
    at, end = 0, file.size
    while at < end:
        head = file.read(at, 12)
        id_length = 9 - head[0].bit_length()
        if id_length > 4 or id_length >= len(head):
            return True
        size_length = 9 - head[id_length].bit_length()
        unknown = (1 << 7 * size_length) - 1
        size = int.from_bytes(head[id_length : id_length + size_length]) & unknown
        at += id_length + size_length
        if size == unknown:
            continue  # a live recording: step inside
        if at + size > file.size:
            return True
        if int.from_bytes(head[:id_length]) == _MATROSKA_SEGMENT:
            end = at + size if size else end
        else:
            at += size
    return at > file.size


def _avi(file: _File) -> bool:
    at = 0
    while at + 8 <= file.size:
        kind, length = struct.unpack("<4sI", file.read(at, 8))
        if kind != b"RIFF" or length in (0, 0xFFFFFFFF):  # the latter: written to a pipe
            return False
        at += 8 + length + length % 2
    return at > file.size + 1 or file.ends_in_zeros()


def _asf(file: _File) -> bool:
    header = file.read(0, 1 << 20)
    at = header.find(_ASF_FILE_PROPERTIES)
    if at < 0 or at + 100 > len(header):
        return False
    is_broadcast = header[at + 88] & 1
    promised, packet_size = struct.unpack_from("<Q48xI", header, at + 40)
    return (not is_broadcast and promised > file.size) or file.ends_in_zeros(min(packet_size + 1, 1 << 20))


def _flv(file: _File) -> bool:
    header = file.read(0, 4096)
    at = header.find(b"\x00\x08filesize\x00")
    if 0 <= at <= len(header) - 19 and (promised := struct.unpack_from(">d", header, at + 11)[0]):
        return promised > file.size or file.ends_in_zeros()
    last_tag = int.from_bytes(file.tail(4))
    return last_tag >= file.size or file.number(file.size - 3 - last_tag, 3) + 11 != last_tag


def _ogg(file: _File) -> bool:
    tail = file.tail(_LONGEST_OGG_PAGE)
    page = tail[tail.rfind(b"OggS\x00") :]
    if len(page) < 27:
        return True
    ends_stream = page[5] & 4
    return not ends_stream or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])


def _gif(file: _File) -> bool:
    return not file.tail(64).rstrip(b"\x00\r\n").endswith(b";")


def _transport_stream(file: _File) -> bool:
    """Whole if it ends on whole packets. A cut between two packets leaves a valid stream."""
    tail = file.tail(1024)
    layouts = ((188, 188), (192, 188), (204, 204))
    return not any(set(tail[-last::-step]) == {0x47} for step, last in layouts)


def _program_stream(file: _File) -> bool:
    """Whole if its last video packet is. A cut between two packets leaves a valid stream."""
    tail = file.tail(1 << 17)
    at = tail.rfind(b"\x00\x00\x01\xe0")
    is_cut = at >= 0 and at + 6 + int.from_bytes(tail[at + 4 : at + 6]) > len(tail)
    return is_cut or file.ends_in_zeros(1 << 17)


def _mxf(file: _File) -> bool:
    header = file.read(0, 1 << 16)
    at = header.find(_MXF_HEADER_PARTITION)
    if at < 0 or at + 64 > len(header):
        return False
    value = at + 17 + (header[at + 16] & 0x7F if header[at + 16] & 0x80 else 0)
    return int.from_bytes(header[value + 24 : value + 32]) >= file.size


_CHECKS: dict[str, Callable[[_File], bool]] = {
    "mov": _mp4,
    "matroska": _matroska,
    "avi": _avi,
    "asf": _asf,
    "flv": _flv,
    "ogg": _ogg,
    "gif": _gif,
    "mpegts": _transport_stream,
    "mpeg": _program_stream,
    "mxf": _mxf,
}
