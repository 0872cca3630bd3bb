"""A file in an archive as a source. Its path is `ARCHIVE::NAME`."""

import errno
import posixpath
import re
from dataclasses import dataclass, field
from typing import IO, cast

from framebank.errors import VideoError
from framebank.pipeline.sources.archives.contents import Member
from framebank.pipeline.sources.archives.scanning import contents_of
from framebank.pipeline.sources.archives.zip import open_zip_member
from framebank.pipeline.sources.finding.video_names import ARCHIVE_SUFFIXES, beginning_like
from framebank.pipeline.sources.named import NamedSource
from framebank.pipeline.sources.source import FileInfo, Source

LOST_MEMBERS = "*"
"""The name under which an archive's own damage fails. It is gone once the archive is sound."""

_SUFFIX = re.compile(f"({'|'.join(map(re.escape, ARCHIVE_SUFFIXES))})$", re.IGNORECASE)


@dataclass(slots=True)
class ArchiveMember(NamedSource):
    """A range of the bytes of another source."""

    archive: Source = field(kw_only=True, repr=False)
    place: tuple[Member, FileInfo] | None = field(default=None, kw_only=True, repr=False, compare=False)
    """Where it was found, and in which version of the archive. So a worker need not scan the archive again."""

    @classmethod
    def of(cls, archive: Source, name: str, place: tuple[Member, FileInfo] | None = None) -> "ArchiveMember":
        return cls(f"{archive.path}::{name}", len(archive.path) + 2, archive=archive, place=place)

    @property
    def archive_name(self) -> str:
        """Return the archive's own name, as in an id."""
        return _SUFFIX.sub("", self.archive.file_name())

    def describe(self) -> FileInfo:
        """Give a zip's checksum as the time stamp, and in a tar the archive's own, since packers make up members'."""
        member, archive = self._locate()
        mtime_ns = archive.mtime_ns if member.crc is None else member.crc
        return FileInfo(member.size, mtime_ns, (archive.size, archive.mtime_ns, *archive.version))

    def open(self) -> IO[bytes]:
        member, _ = self._locate()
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

    def _locate(self) -> tuple[Member, FileInfo]:
        info = self.archive.describe()
        # The rest of the description can differ between machines that see the same file.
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
