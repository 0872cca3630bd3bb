"""What an archive holds, and where."""

import functools
import posixpath
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from framebank.errors import VideoError
from framebank.pipeline.limits import MAX_ID_BYTES, MAX_MEMBERS, MAX_SIDECAR_BYTES, MAX_SIDECAR_BYTES_IN_ALL
from framebank.pipeline.sources.finding.video_names import is_hidden

IS_A_LINK = "it is a link, and links in an archive are not followed"
_SIDECAR_SUFFIXES = (".json", ".txt", ".cls")


class UnusableMember(VideoError):
    """The fault lies in the member itself, so that reading it again would not help."""


class Member(NamedTuple):
    """Where one file lies in its archive."""

    offset: int
    """Where its data begins in a tar, or its local header in a zip."""
    size: int
    problem: str | None = None
    """Why the member cannot be read, if it cannot."""
    crc: int | None = None
    """Set in a zip, and only there."""
    deflated_size: int | None = None
    """The size in the archive, if the member is compressed."""
    is_deflate64: bool = False
    is_in_compressed_tar: bool = False
    """If so, `offset` counts in the plain tar."""


@dataclass
class ArchiveContents:
    """An archive's files by name. Folders are left out."""

    members: dict[str, Member] = field(default_factory=dict)
    sidecars: dict[str, str] = field(default_factory=dict)
    """The text of the members that may be metadata."""
    unread_sidecars: dict[str, str] = field(default_factory=dict)
    """The members that may be metadata but could not be read, each with the cause."""
    superseded: list[str] = field(default_factory=list)
    """The names of members that a later one has too. As on unpacking, the last counts."""
    damage: str | None = None
    """What is wrong with the archive itself, so that members may be missing."""
    beside_damage: list[str] = field(default_factory=list)
    """The members just before and after those that are missing."""
    has_code_page_names: bool = False
    """Whether some names in a zip are not UTF-8. Those are spelt in code page 437, as the format says."""
    sidecar_bytes: int = 0

    def add(self, written_name: str, member: Member, read: Callable[[], bytes]) -> str:
        """Record a member, and return its name. `read` gives its bytes, and is called only if it may be metadata."""
        name = plain_name(written_name)
        if ".." in name.split("/"):
            member = member._replace(problem="its name leads out of the archive's folder")
        if len(name.encode("utf-8", "replace")) > MAX_ID_BYTES:
            name = f"{name[:100]}...{name[-100:]}"
            member = member._replace(problem=f"its name is longer than {MAX_ID_BYTES:,} bytes, which is the limit")
        if name in self.members:
            self.superseded.append(name)
            self.sidecars.pop(name, None)
            self.unread_sidecars.pop(name, None)
        elif len(self.members) == MAX_MEMBERS:
            raise VideoError(f"it has more than {MAX_MEMBERS:,} members, which is the limit")
        self.members[name] = member
        if name.lower().endswith(_SIDECAR_SUFFIXES) and not is_hidden_member(name):
            try:
                self.sidecars[name] = self._sidecar_text(member, read)
            except UnusableMember as error:
                self.unread_sidecars[name] = str(error)
        return name

    def _sidecar_text(self, member: Member, read: Callable[[], bytes]) -> str:
        if member.problem:
            raise UnusableMember(member.problem)
        if member.size > MAX_SIDECAR_BYTES:
            raise UnusableMember(f"it is larger than {MAX_SIDECAR_BYTES >> 20} MiB, which is the limit")
        self.sidecar_bytes += member.size
        if self.sidecar_bytes > MAX_SIDECAR_BYTES_IN_ALL:
            raise UnusableMember(f"the archive's metadata is past the limit of {MAX_SIDECAR_BYTES_IN_ALL >> 20} MiB")
        try:
            return read().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise UnusableMember("it is not UTF-8 text") from error

    def mark_cut(self, name: str | None, is_inside: bool) -> None:
        """Record that the file ends inside, or else after, the member of this name."""
        place = "before its first member" if name is None else f"{'in' if is_inside else 'after'} {name!r}"
        cut = f"the archive is cut off {place}, and any later members are lost"
        self.damage = f"{self.damage}; {cut}" if self.damage else cut
        self.beside_damage += [name] if name else []

    def mark_damaged(self, after: str | None) -> None:
        """Record that unreadable bytes follow the member of this name."""
        place = "before its first member" if after is None else f"after {after!r}"
        self.damage = self.damage or f"the archive is damaged {place}, and the members there are lost"
        self.beside_damage += [after] if after else []

    @functools.cached_property
    def by_folder(self) -> dict[str, list[str]]:
        """The names of the members directly in each folder, sorted."""
        names = defaultdict(list)
        for name in sorted(self.members):
            names[posixpath.dirname(name)].append(name)
        return dict(names)


def plain_name(written_name: str) -> str:
    """Return a member's name as unpacking would make it: relative, and without any `./`."""
    levels = written_name.replace("\0", " ").split("/")
    return "/".join(level for level in levels if level not in ("", ".")) or "nameless"


def cut_problem(present_bytes: int, stated_bytes: int | None) -> str:
    """Return the problem of the member in which a cut archive ends."""
    share = f"{max(present_bytes, 0):,}" + ("" if stated_bytes is None else f" of its {stated_bytes:,}")
    return f"the archive is cut off after {share} bytes"


def is_hidden_member(name: str) -> bool:
    """Tell whether a member is hidden, or is bookkeeping: macOS's `__MACOSX`, or WebDataset's `__NAME__` at the top."""
    levels = name.split("/")
    is_bookkeeping = "__MACOSX" in levels or (levels[0].startswith("__") and levels[0].endswith("__"))
    return is_bookkeeping or any(map(is_hidden, levels))
