"""Finding the wanted files in a local folder, or those of a glob."""

import itertools
import os
import stat
from collections.abc import Collection, Iterator, Sequence

from framebank.pipeline.sources.finding.choosing import Chooser, FileVerdict, names_extension
from framebank.pipeline.sources.finding.passed_over import PassedOver
from framebank.pipeline.sources.finding.unpacking import FileGroup
from framebank.pipeline.sources.finding.video_names import in_claim_order, is_video
from framebank.pipeline.sources.finding.walking import WILDCARD, Folder, FolderEntry, KnownEntry, UnreadableFolder, walk
from framebank.pipeline.sources.local import LocalFile

_TAKEN = (FileVerdict.VIDEO, FileVerdict.IMAGE, FileVerdict.ARCHIVE)


class DiskFolder(Folder):
    """A folder on a local or network file system. The empty path is the working folder."""

    def __init__(self, path: str, real_path: str | None = None) -> None:
        self.path, self._real_path = path, real_path

    def entries(self, may_flatten: bool) -> list[Sequence[FolderEntry]]:
        try:
            entries = list(os.scandir(self.path or "."))
        except OSError as error:
            raise UnreadableFolder from error
        return [entries]

    def look_up(self, names: Collection[str]) -> list[KnownEntry]:
        """Unlike a listing, this finds `..`, and works in a folder that may be entered but not read."""
        return [entry for name in names if (entry := self._entry_named(name))]

    def subfolder(self, entry: FolderEntry) -> "DiskFolder":
        # Resolving a path costs a system call for each of its levels, and only a link needs it.
        if self._real_path and isinstance(entry, os.DirEntry) and not entry.is_symlink():
            return DiskFolder(entry.path, f"{self._real_path.rstrip('/')}/{entry.name}")
        return DiskFolder(entry.path)

    def real_path(self) -> str:
        self._real_path = self._real_path or os.path.realpath(self.path)
        return self._real_path

    def _entry_named(self, name: str) -> KnownEntry | None:
        path = os.path.join(self.path, name)
        try:
            return KnownEntry(name, path, stat.S_ISDIR(os.stat(path).st_mode))
        except (OSError, ValueError):
            return KnownEntry(name, path, False) if os.path.lexists(path) else None


def glob_on_disk(glob: str, passed_over: PassedOver) -> Iterator[tuple[str, bool]]:
    """Yield each path that a glob matches, and whether it is a folder."""

    def pass_over(path: str, reason: str) -> None:
        passed_over.add(os.path.abspath(path), reason)

    for matched in walk(DiskFolder("/" if glob[:1] == "/" else ""), pass_over, glob.lstrip("/")):
        if matched.is_unreadable:
            pass_over(matched.folder.path, "unreadable folder")
        for entries, are_folders in ((matched.files, False), (matched.subfolders, True)):
            # scandir puts `./` before the names in the working folder.
            yield from (
                (entry.path if glob[:2] == "./" else entry.path.removeprefix("./"), are_folders) for entry in entries
            )


class DiskFinder:
    """Finds the wanted files of a folder or a glob. It yields a folder's files as one group, which is faster."""

    def __init__(self, chooser: Chooser, passed_over: PassedOver) -> None:
        self._chooser, self._passed_over = chooser, passed_over

    def find(self, argument: str) -> Iterator[FileGroup]:
        if not os.path.isdir(argument):
            return self._of_glob(argument)
        folder = os.path.abspath(argument)
        return self._in_folder(folder, len(os.path.join(folder, "")))

    def _in_folder(self, top: str, name_at: int) -> Iterator[FileGroup]:
        for folder, files, _, is_unreadable in walk(DiskFolder(top), self._passed_over.add):
            if is_unreadable:  # as a source, the folder fails by name
                yield FileGroup([LocalFile(folder.path, top.rfind(os.sep) + 1 if folder.path == top else name_at)])
                continue
            paths = [file.path for file in files]
            are_all_mp4 = "\0".join([*paths, ""]).count(".mp4\0") == len(paths)  # a rerun spends its time here
            videos = sorted(paths) if are_all_mp4 else in_claim_order(filter(self._takes, paths))
            yield FileGroup(map(LocalFile, videos, itertools.repeat(name_at)), are_all_mp4)

    def _of_glob(self, glob: str) -> Iterator[FileGroup]:
        fixed = os.path.dirname(WILDCARD.split(glob)[0])
        name_at, takes_any = len(os.path.join(os.path.abspath(fixed), "")), names_extension(glob)
        is_folder = {os.path.abspath(path): is_dir for path, is_dir in glob_on_disk(glob, self._passed_over)}
        for path in in_claim_order(is_folder):
            if is_folder[path]:
                if "**" not in glob:
                    yield from self._in_folder(path, name_at)
            elif self._takes(path, takes_any):
                yield FileGroup([LocalFile(path, name_at)])

    def _takes(self, path: str, takes_any: bool = False) -> bool:
        verdict = self._chooser.verdict(path, takes_any)
        if verdict in _TAKEN or (verdict is FileVerdict.UNDECIDED and is_video(path)):
            return True
        self._passed_over.add(path)
        return False
