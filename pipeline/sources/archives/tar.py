"""Listing a tar file, also one that is cut off or damaged."""

import functools
import tarfile
from collections.abc import Iterator
from typing import IO, cast

from framebank.errors import VideoError
from framebank.pipeline.limits import MAX_SIDECAR_BYTES
from framebank.pipeline.sources.archives.compressed_tar import compression_of
from framebank.pipeline.sources.archives.contents import IS_A_LINK, ArchiveContents, Member, cut_problem, plain_name
from framebank.pipeline.sources.archives.streams import ScanReader

_BLOCK_BYTES = tarfile.BLOCKSIZE
_TYPE_AT = 156
_USUAL_HEADER_BYTES = 4 * _BLOCK_BYTES
# Joined tars have some zeros between them. A longer run of zeros is a hole in a download.
_MAX_PADDING_BYTES = 1 << 20


def is_compressed(reader: ScanReader) -> bool:
    """Judge by the content, since downloads get decompressed under their old names, and the other way round."""
    first_block = reader.read_from(0, _BLOCK_BYTES)
    return not _is_header(first_block) and compression_of(first_block) is not None


def scan_tar(reader: ScanReader, is_decompressed: bool = False) -> ArchiveContents:
    """Read every header. After damage, or the end of one of several joined tars, go on at the next sound header."""
    first_block = reader.read_from(0, _BLOCK_BYTES)
    if any(first_block) and not _is_header(first_block):
        raise VideoError("it is not a tar file, or is damaged")
    contents, name, end = ArchiveContents(), None, 0
    reader.largest_read_bytes = MAX_SIDECAR_BYTES
    follows_damage = False
    for header, next_at in _headers(reader):
        if header.offset > end and _hides_members(reader, end, header.offset):
            contents.mark_damaged(name)
            follows_damage = True
        end, present_bytes = next_at, reader.size - header.offset_data
        if header.isdir():
            continue
        is_cut = header.isreg() and not header.issparse() and present_bytes < header.size
        problem = cut_problem(present_bytes, header.size) if is_cut else _problem(header)
        member = Member(header.offset_data, header.size, problem, is_in_compressed_tar=is_decompressed)
        if header.islnk():  # tar packs a file with several names once, and its other names as hard links
            member = contents.members.get(plain_name(header.linkname), member)
        name = contents.add(header.name, member, functools.partial(reader.read_from, member.offset, member.size))
        if follows_damage:
            contents.beside_damage.append(name)
            follows_damage = False
        if is_cut:
            contents.mark_cut(name, is_inside=True)
            return contents
    if reader.read_from(end, _BLOCK_BYTES) == bytes(_BLOCK_BYTES):
        if _hides_members(reader, end, reader.size):
            contents.mark_damaged(name)
    elif reader.size - end > _USUAL_HEADER_BYTES:
        contents.mark_damaged(name)
    else:
        contents.mark_cut(name, is_inside=False)
    return contents


def _headers(reader: ScanReader) -> Iterator[tuple[tarfile.TarInfo, int]]:
    """Yield each sound header, with the position at which the next should be."""
    position = 0
    while position < reader.size:
        reader.seek(position)
        try:
            with tarfile.open(None, "r:", cast(IO[bytes], reader), ignore_zeros=True, encoding="utf-8") as archive:
                while header := archive.next():
                    if header.size < 0 or archive.offset <= position:
                        raise tarfile.ReadError
                    position = archive.offset
                    yield header, position
                    archive.members.clear()  # type: ignore[attr-defined]
            return
        except (tarfile.TarError, ValueError, IndexError, RecursionError):
            position = max(position + _BLOCK_BYTES, reader.tell() // _BLOCK_BYTES * _BLOCK_BYTES)


def _problem(header: tarfile.TarInfo) -> str | None:
    if header.issym() or header.islnk():
        return IS_A_LINK
    if header.issparse():
        return "it was packed as a sparse file; pack it again without --sparse"
    return None if header.isreg() else "it is not a regular file"


def _hides_members(reader: ScanReader, start: int, stop: int) -> bool:
    """Tell whether a gap between members may have held others: it is neither padding nor a global pax header."""
    if stop - start > _MAX_PADDING_BYTES:
        return True
    gap = reader.read_from(start, stop - start).lstrip(b"\0")
    return bool(gap) and not (gap[_TYPE_AT : _TYPE_AT + 1] == tarfile.XGLTYPE and _is_header(gap[:_BLOCK_BYTES]))


def _is_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True
