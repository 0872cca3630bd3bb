"""A file in an archive as a source. Its path is `ARCHIVE::NAME`."""

import errno
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, cast

from framebank.errors import VideoError
from framebank.pipeline.sources.archives.compressed_tar import open_decompressed
from framebank.pipeline.sources.archives.contents import Member
from framebank.pipeline.sources.archives.scanning import contents_of
from framebank.pipeline.sources.archives.zip import open_zip_member
from framebank.pipeline.sources.byte_range import ByteRange
from framebank.pipeline.sources.finding.video_names import (
    ARCHIVE_SUFFIXES,
    COMPRESSED_SUFFIXES,
    MEMBER_PATH,
    beginning_like,
    has_suffix,
)
from framebank.pipeline.sources.source import FileInfo, Source

LOST_MEMBERS = "*"
"""Damage to an archive is reported as a failure of `ARCHIVE::*`, which counts as gone once the archive is sound."""

_SUFFIX = re.compile(f"({'|'.join(map(re.escape, ARCHIVE_SUFFIXES))})$", re.IGNORECASE)


@dataclass(slots=True)
class ArchiveMember(Source):
    """A file in a tar or zip, which is read through the source `archive`."""

    archive: Source = field(kw_only=True, repr=False)
    place: tuple[Member, FileInfo] | None = field(default=None, kw_only=True, repr=False, compare=False)
    """Where the member lies, and in which version of the archive, so that a worker need not scan it again."""

    @classmethod
    def of(cls, archive: Source, name: str, place: tuple[Member, FileInfo] | None = None) -> "ArchiveMember":
        return cls(f"{archive.path}::{name}", len(archive.path) + 2, archive=archive, place=place)

    @property
    def archive_name(self) -> str:
        """Return the archive's name without its extension, as it is used in ids."""
        return _SUFFIX.sub("", self.archive.file_name())

    def describe(self) -> FileInfo:
        """Describe the member, with its CRC as `mtime_ns` in a zip, and the whole archive's `mtime_ns` in a tar.

        The time in a member's header would not show a change, since packing tools often write a fixed one.
        """
        member, archive = self._locate()
        mtime_ns = archive.mtime_ns if member.crc is None else member.crc
        return FileInfo(member.size, mtime_ns, (archive.size, archive.mtime_ns, *archive.version))

    def open(self) -> IO[bytes]:
        member, info = self._locate()
        if member.is_in_compressed_tar:
            return ByteRange.of(open_decompressed(self.archive, info), member.offset, member.offset + member.size)
        if member.crc is None:
            return self.archive.open_range(member.offset, member.offset + member.size)
        return cast(IO[bytes], open_zip_member(self.archive.open_range, member))

    def is_remote(self) -> bool:
        return self.archive.is_remote()

    def siblings(self) -> list[Source]:
        info, folder = self.archive.describe(), posixpath.dirname(self.file_name())
        contents = contents_of(self.archive, info)
        if folder in map(posixpath.dirname, contents.beside_damage):
            raise VideoError(f"some of its files may be missing: {contents.damage}")
        names = beginning_like(self.file_name(), contents.by_folder.get(folder, []))
        return [self.of(self.archive, name, (contents.members[name], info)) for name in names]

    def with_path(self, path: str) -> Source:
        return self.of(self.archive, path[self.name_at :])

    def _locate(self) -> tuple[Member, FileInfo]:
        info = self.archive.describe()
        # `version` is left out, since it can differ between machines that see the same file.
        if self.place is None or self.place[1][:2] != info[:2]:
            contents = contents_of(self.archive, info)
            if (found := contents.members.get(self.file_name())) is None:
                if contents.damage:
                    raise VideoError(contents.damage)
                raise FileNotFoundError(errno.ENOENT, "the archive has no such member", self.path)
            self.place = found, info
        if (member := self.place[0]).problem:
            raise VideoError(member.problem)
        return member, info


def by_compressed_tar(sources: Iterable[Source]) -> Iterator[Source]:
    """Yield the members of compressed tars last, and each tar's together, since the cache holds only so many tars."""
    waiting: dict[str, list[Source]] = {}
    for source in sources:
        member = MEMBER_PATH.fullmatch(source.path) if "::" in source.path else None
        if member and has_suffix(member["archive"], COMPRESSED_SUFFIXES):
            waiting.setdefault(member["archive"], []).append(source)
        else:
            yield source
    for members in waiting.values():
        yield from members
