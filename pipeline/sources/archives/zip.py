"""Listing a zip file, also one that is cut off, and opening its members. The layout is that of PKWARE's APPNOTE."""

import functools
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, NamedTuple, cast

from framebank.errors import VideoError
from framebank.pipeline.limits import MAX_INFLATED_BYTES, MAX_INFLATION, MAX_INFLATION_FROM_BYTES
from framebank.pipeline.sources.archives.contents import IS_A_LINK, ArchiveContents, Member, UnusableMember, cut_problem
from framebank.pipeline.sources.archives.streams import DeflatedMember, ScanReader, StoredMember
from framebank.pipeline.sources.byte_range import ByteRange, SizedReader

_LOCAL_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_LOCAL_SIGNATURE, _DIRECTORY_SIGNATURE, _DESCRIPTOR_SIGNATURE = b"PK\3\4", b"PK\1\2", b"PK\7\x08"
_IS_ENCRYPTED, _HAS_DESCRIPTOR, _HAS_UTF8_NAME = 1, 1 << 3, 1 << 11
_ZIP64_FIELD, _UNICODE_NAME_FIELD = 0x0001, 0x7075
_DEFLATE64 = 9  # the method with which Windows packs large files
_SIZE_IS_IN_ZIP64_FIELD = 0xFFFFFFFF
_LONGEST_DESCRIPTOR_BYTES = 24
_SEARCH_BYTES = 1 << 16
# In Shift-JIS, GBK and Big5 a character's second byte, which follows one above 127, may equal a backslash.
_SURE_BACKSLASH = re.compile(rb"(?<![\x80-\xff])\\|\\$")
_IS_MISPLACED = "it is not where the archive's directory says; the archive is damaged, or split into parts"


class _ZipHeader(NamedTuple):
    offset: int
    name: bytes
    extra: bytes
    flags: int
    method: int
    crc: int
    packed_size: int
    size: int
    problem: str | None = None


def scan_zip(reader: ScanReader) -> ArchiveContents:
    """Read the directory at the file's end or, where that is missing, each member's local header."""
    contents = ArchiveContents()
    if (headers := _directory(reader)) is not None:
        end = 0
        for header in sorted(headers, key=lambda header: header.offset):
            # Members that share their bytes could each inflate them anew, and so get around the limit.
            if end <= header.offset <= reader.size - header.packed_size:
                end = header.offset + _LOCAL_HEADER.size + header.packed_size
            else:
                header = header._replace(problem=_IS_MISPLACED)
            _add(contents, reader, header)
        return contents
    if reader.read_from(0, 4) != _LOCAL_SIGNATURE:
        raise VideoError("it is not a zip file, or is one part of a split one")
    name, position = None, 0
    while found := _local_header(reader, position):
        header, position = found
        name = _add(contents, reader, header) or name
        if header.problem:
            contents.mark_cut(name, is_inside=True)
            return contents
    if reader.read_from(position, 4) != _DIRECTORY_SIGNATURE:
        contents.mark_cut(name, is_inside=False)
    return contents


def open_zip_member(open_range: Callable[[int, int], IO[bytes]], member: Member) -> SizedReader:
    """Return a stream of a member's bytes. `open_range` opens the archive from one position to another."""
    packed_size = member.size if member.deflated_size is None else member.deflated_size
    with open_range(member.offset, member.offset + _LOCAL_HEADER.size) as stream:
        fixed = stream.read()
    if len(fixed) < _LOCAL_HEADER.size or not fixed.startswith(_LOCAL_SIGNATURE) or member.crc is None:
        raise UnusableMember(_IS_MISPLACED)
    data_at = member.offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(fixed)[-2:])
    packed = open_range(data_at, data_at + packed_size)
    if member.deflated_size is None:
        return StoredMember(packed, member.size, member.crc)
    return DeflatedMember(packed, member.size, member.crc, member.is_deflate64)


def _directory(reader: ScanReader) -> list[_ZipHeader] | None:
    try:
        with zipfile.ZipFile(reader) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        return None
    # The last directory in a zip that is cut off may be that of a zip inside it.
    is_elsewhere = bool(entries) and all(entry.header_offset for entry in entries)
    if is_elsewhere and reader.read_from(0, 4) == _LOCAL_SIGNATURE:
        return None
    return [
        _ZipHeader(
            max(entry.header_offset, 0),
            entry.orig_filename.encode("utf-8" if entry.flag_bits & _HAS_UTF8_NAME else "cp437"),
            entry.extra,
            entry.flag_bits,
            entry.compress_type,
            entry.CRC,
            entry.compress_size,
            entry.file_size,
            IS_A_LINK if stat.S_ISLNK(entry.external_attr >> 16) else None,
        )
        for entry in entries
    ]


def _add(contents: ArchiveContents, reader: ScanReader, header: _ZipHeader) -> str | None:
    """Record a member and return its name, unless it is a folder."""
    name, is_utf8 = _name(header)
    if name.endswith("/"):
        return None
    deflated_size = None if header.method == zipfile.ZIP_STORED else header.packed_size
    problem, is_deflate64 = header.problem or _problem(header), header.method == _DEFLATE64
    member = Member(header.offset, header.size, problem, header.crc, deflated_size, is_deflate64)
    contents.has_code_page_names |= not is_utf8
    return contents.add(name, member, functools.partial(_whole, reader, member))


def _whole(reader: ScanReader, member: Member) -> bytes:
    # The member's stream closes the reader, which only sets a flag that the reader does not heed.
    with open_zip_member(functools.partial(ByteRange.of, cast(IO[bytes], reader)), member) as stream:
        return stream.read()


def _name(header: _ZipHeader) -> tuple[str, bool]:
    """Decode a name, and tell whether it is UTF-8.

    macOS and Linux write UTF-8 without saying so, and Windows may add the UTF-8 name in an extra field.
    """
    name, unicode_field = header.name, dict(_extra_fields(header.extra)).get(_UNICODE_NAME_FIELD, b"")
    if unicode_field[1:5] == zlib.crc32(name).to_bytes(4, "little"):
        name = unicode_field[5:]
    try:
        return name.decode("utf-8").replace("\\", "/"), True
    except UnicodeDecodeError:
        return _SURE_BACKSLASH.sub(b"/", name).decode("cp437"), False


def _problem(header: _ZipHeader) -> str | None:
    if header.flags & _IS_ENCRYPTED:
        return "it is encrypted; unpack the archive with its password"
    if header.method == zipfile.ZIP_STORED:
        return None if header.size == header.packed_size else _IS_MISPLACED
    if header.method not in (zipfile.ZIP_DEFLATED, _DEFLATE64):
        method = zipfile.compressor_names.get(header.method, f"method {header.method}")  # type: ignore[attr-defined]
        return f"it is compressed with {method}, which is not read in place; unpack the archive with: 7z x ARCHIVE"
    if header.size > min(MAX_INFLATED_BYTES, max(MAX_INFLATION_FROM_BYTES, MAX_INFLATION * header.packed_size)):
        limit = f"{MAX_INFLATED_BYTES >> 30} GiB, and {MAX_INFLATION} times its packed size"
        return f"it inflates from {header.packed_size:,} to {header.size:,} bytes; the limit is {limit}"
    return None


def _local_header(reader: ScanReader, offset: int) -> tuple[_ZipHeader, int] | None:
    """Return the header at an offset, and where its member ends. A member that is cut off has a problem."""
    fixed = reader.read_from(offset, _LOCAL_HEADER.size)
    if len(fixed) < _LOCAL_HEADER.size or not fixed.startswith(_LOCAL_SIGNATURE):
        return None
    _, flags, method, crc, packed_size, size, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(fixed)
    name, extra = reader.read(name_bytes), reader.read(extra_bytes)
    if len(name) < name_bytes:
        return None
    data_at = offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
    zip64 = dict(_extra_fields(extra)).get(_ZIP64_FIELD)
    if zip64 and _SIZE_IS_IN_ZIP64_FIELD in (size, packed_size):
        with suppress(struct.error):
            size, packed_size = struct.unpack_from("<QQ", zip64)
    end, problem = data_at + packed_size, None
    if flags & _HAS_DESCRIPTOR:
        if descriptor := _descriptor(reader, data_at, zip64 is not None):
            crc, packed_size, size, end = descriptor
        else:
            problem = cut_problem(reader.size - data_at, None)
    elif end > reader.size:
        problem = cut_problem(reader.size - data_at, packed_size)
    return _ZipHeader(offset, name, extra, flags, method, crc, packed_size, size, problem), end


def _descriptor(reader: ScanReader, data_at: int, is_zip64: bool) -> tuple[int, int, int, int] | None:
    """Find the record after a streamed member's data. Return its checksum and sizes, and where it ends."""
    layout = struct.Struct("<4xIQQ" if is_zip64 else "<4xIII")
    for position in range(data_at, reader.size, _SEARCH_BYTES):
        block, at = reader.read_from(position, _SEARCH_BYTES + _LONGEST_DESCRIPTOR_BYTES), -1
        while 0 <= (at := block.find(_DESCRIPTOR_SIGNATURE, at + 1)) <= len(block) - layout.size:
            crc, packed_size, size = layout.unpack_from(block, at)
            if data_at + packed_size == position + at:
                return crc, packed_size, size, position + at + layout.size
    return None


def _extra_fields(extra: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at + 4 <= len(extra):
        kind, size = struct.unpack_from("<HH", extra, at)
        yield kind, extra[at + 4 : at + 4 + size]
        at += 4 + size
