"""The one walk through folders on disks, in buckets and in archives, and the one glob.

Walking a whole folder is matching the glob `**`. Globs match as Python's `glob.glob` does, except that a link back to
a folder above is not followed, and that a name which begins with several dots is not hidden.
"""

import fnmatch
import functools
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from framebank.pipeline.sources.finding.video_names import is_hidden

WILDCARD = re.compile(r"[*?\[]")

_Place = tuple[int, tuple[str, ...]]
"""The number of the glob's level that is to be matched next and, for a `**`, the real paths that it has entered."""


class FolderEntry(Protocol):
    """A file or a subfolder. `os.DirEntry` is one, so a walk on a disk makes no other object for each file."""

    @property
    def name(self) -> str: ...

    @property
    def path(self) -> str: ...

    def is_dir(self) -> bool: ...


@dataclass(slots=True)
class KnownEntry:
    """A `FolderEntry` from a flat listing or a look-up."""

    name: str
    path: str
    is_folder: bool
    info: Any = None
    """Whatever the listing says of a file."""

    def is_dir(self) -> bool:
        return self.is_folder


class UnreadableFolder(Exception):
    """A folder cannot be listed, and the walk can go on without it."""


class Folder(ABC):
    """What a walk needs of a folder."""

    path: str

    @abstractmethod
    def entries(self, may_flatten: bool) -> Iterable[Sequence[FolderEntry]]:
        """Yield the entries in batches. The walk enters a batch's subfolders before it asks for the next batch.

        With `may_flatten`, the files at any depth in a subfolder that is not hidden may be given in its place.
        """

    @abstractmethod
    def subfolder(self, entry: FolderEntry) -> "Folder": ...

    def look_up(self, names: Collection[str]) -> Sequence[FolderEntry] | None:
        """Return the entries that have these names, or None if only a listing can tell."""
        return None

    def real_path(self) -> str:
        """Return the path with links resolved, by which a walk knows a folder that it is already in."""
        return self.path

    def hides(self, entry: FolderEntry) -> bool:
        """Tell whether wildcards skip an entry. This is asked only for names that begin with `.` or `_`."""
        return is_hidden(entry.name)


class FlatFolder(Folder):
    """A folder that exists only as the prefix of some paths, as in a bucket or an archive.

    `pages` give each file's path with its `info`. A folder and its subfolders share that one listing and use it up, so
    a walk asks for no page twice, and for none before it is needed. `path` is empty, or ends in a slash. `hides_path`
    answers `hides` for an entry's whole path.
    """

    def __init__(
        self, path: str, pages: Iterable[Iterable[tuple[str, Any]]], hides_path: Callable[[str], bool]
    ) -> None:
        self.path, self._pages, self._hides_path = path, iter(pages), hides_path
        self._page: deque[tuple[str, Any]] = deque()

    def entries(self, may_flatten: bool) -> Iterator[list[KnownEntry]]:
        page, name_at = self._page, len(self.path)
        while self._has_more():
            files = []
            while page and (path := page[0][0]).startswith(self.path):
                between, _, name = path[name_at:].rpartition("/")
                if between and (not may_flatten or between[0] in "._" or "/." in between or "/_" in between):
                    break
                files.append(KnownEntry(name, path, False, page.popleft()[1]))
            if files:
                yield files
                continue
            name = page[0][0][name_at:].partition("/")[0]
            yield [KnownEntry(name, self.path + name, True)]
            while self._has_more(f"{name}/"):  # the walk has not entered the subfolder
                page.popleft()

    def subfolder(self, entry: FolderEntry) -> "FlatFolder":
        folder = FlatFolder(f"{entry.path}/", self._pages, self._hides_path)
        folder._page = self._page
        return folder

    def hides(self, entry: FolderEntry) -> bool:
        return self._hides_path(entry.path)

    def _has_more(self, subfolder: str = "") -> bool:
        while not self._page:
            if (page := next(self._pages, None)) is None:
                return False
            self._page.extend(page)
        return self._page[0][0].startswith(self.path + subfolder)


class FolderMatches(NamedTuple):
    """What a glob matches in one batch of a folder's entries."""

    folder: Folder
    files: Sequence[FolderEntry] = ()
    subfolders: Sequence[FolderEntry] = ()
    is_unreadable: bool = False
    """Whether the folder could not be listed, so that matches may be missing."""


_Visit = Iterator["FolderMatches | _Visit"]


def walk(folder: Folder, pass_over: Callable[[str, str], None], glob: str = "**") -> Iterator[FolderMatches]:
    """Yield what a glob matches below a folder: a batch's matches, and then those in its subfolders by name.

    `pass_over` is called with the path of each hidden entry or looping link that is left out, and with the reason.
    """
    # A stack stands in for recursion, since a key can have more levels than Python has frames.
    stack = [_Walk(glob, pass_over).visit(folder, [(0, ())])]
    while stack:
        if (item := next(stack[-1], None)) is None:
            stack.pop()
        elif isinstance(item, FolderMatches):
            yield item
        else:
            stack.append(item)


class _Walk:
    """Lists each folder once, for all the places in the glob that the path to the folder can have reached."""

    def __init__(self, glob: str, pass_over: Callable[[str, str], None]) -> None:
        self._levels = re.split("/+", glob)
        self._levels += ["*"] if self._levels[-1] == "**" else []
        self._last = len(self._levels) - 1
        self._literals = {at: level for at, level in enumerate(self._levels) if not WILDCARD.search(level)}
        self._pass_over = pass_over
        self._last_hidden: str | None = None

    def visit(self, folder: Folder, places: Iterable[_Place]) -> _Visit:
        """Yield a folder's matches, and a visit for each subfolder in which there can be more."""
        tested, descending = self._levels_in(folder, places)
        literals = tested & self._literals.keys()
        if literals and (found := folder.look_up({self._literals[at] for at in literals})) is not None:
            yield from self._visit_batch(folder, found, literals, ())
            tested -= literals
        # Below a glob's last `**`, with one level to go, all folders are alike. Not entering each one is faster.
        may_flatten = tested == {self._last} and {at for at, _ in descending} == {self._last - 1}
        try:
            for batch in folder.entries(may_flatten) if tested or descending else ():
                yield from self._visit_batch(folder, batch, tested, descending)
        except UnreadableFolder:
            if self._last in tested:
                yield FolderMatches(folder, is_unreadable=True)

    def _visit_batch(
        self, folder: Folder, batch: Sequence[FolderEntry], tested: set[int], descending: Collection[_Place]
    ) -> _Visit:
        entering: list[tuple[list[FolderEntry], Collection[_Place]]] = []
        for at in tested:
            files, subfolders = _split(self._matching(folder, batch, self._levels[at], at == self._last))
            if at < self._last:
                entering.append((subfolders, [(at + 1, ())]))
            elif files or subfolders:
                yield FolderMatches(folder, files, subfolders)
            if descending and self._levels[at] == "*":  # `**` enters the same subfolders, which spares a second pass
                entering.append((subfolders, descending))
                descending = ()
        if descending:
            entering.append((_split(self._matching(folder, batch, "*", is_last=False))[1], descending))
        entered: dict[str, tuple[FolderEntry, set[_Place]]] = {}
        for subfolders, places in entering:
            for entry in subfolders:
                entered.setdefault(entry.name, (entry, set()))[1].update(places)
        for name in sorted(entered):
            entry, places = entered[name]
            yield self.visit(folder.subfolder(entry), places)

    def _levels_in(self, folder: Folder, places: Iterable[_Place]) -> tuple[set[int], set[_Place]]:
        """Return the levels that a folder's entries are matched with, and the places of each `**` that goes deeper."""
        tested, descending, is_loop = set(), set(), False
        for at, above in places:
            while self._levels[at] == "**":
                if (real_path := folder.real_path()) in above:
                    is_loop = True
                    break
                descending.add((at, (*above, real_path)))
                at, above = at + 1, ()
            else:
                tested.add(at)
        if is_loop:
            self._pass_over(folder.path, "looping link")
        return tested, descending

    def _matching(
        self, folder: Folder, entries: Sequence[FolderEntry], level: str, is_last: bool
    ) -> Sequence[FolderEntry]:
        """Return the entries that one level of the glob matches. Only a level with a leading dot takes hidden ones."""
        if level != "*":
            matches = _name_test(level)
            entries = [entry for entry in entries if matches(entry.name)]
        if level[:1] in ("", "."):
            return entries
        hidden = [entry for entry in entries if entry.name[0] in "._" and folder.hides(entry)]
        for entry in hidden if is_last else ():
            # A bucket can list a folder twice: as the empty object that marks it, and as a prefix.
            if entry.path != self._last_hidden:
                self._pass_over(entry.path, "hidden")
            self._last_hidden = entry.path
        return _without(hidden, entries) if hidden else entries


@functools.lru_cache
def _name_test(level: str) -> Callable[[str], object]:
    return re.compile(fnmatch.translate(level)).match


def _split(entries: Sequence[FolderEntry]) -> tuple[Sequence[FolderEntry], list[FolderEntry]]:
    """Return the files and the subfolders."""
    try:
        subfolders = [entry for entry in entries if entry.is_dir()]
    except OSError:
        subfolders = list(filter(_is_folder, entries))
    return (_without(subfolders, entries) if subfolders else entries), subfolders


def _is_folder(entry: FolderEntry) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that loops, or leads into a forbidden folder
        return False


def _without(unwanted: Iterable[FolderEntry], entries: Iterable[FolderEntry]) -> list[FolderEntry]:
    paths = {entry.path for entry in unwanted}
    return [entry for entry in entries if entry.path not in paths]
