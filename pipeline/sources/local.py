"""Files on a local or network file system, and finding them in folders and by glob."""

import fnmatch
import functools
import itertools
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from framebank.errors import VideoError
from framebank.pipeline.sources.finding.passed_over import PassedOver
from framebank.pipeline.sources.finding.video_names import beginning_like, in_claim_order, is_hidden, is_video
from framebank.pipeline.sources.source import FileInfo, Source

Judge = Callable[[str, bool], bool | None]
"""Says whether to take a path, given whether the user named its extension. None means: only if it is a video."""

_WILDCARD = re.compile(r"[*?\[]")
_COARSEST_TIME_STAMP_NS = 3 * 10**9


class LocalFile(Source):
    __slots__ = ()

    def describe(self) -> FileInfo:
        status = os.stat(self.path)
        if stat.S_ISDIR(status.st_mode):
            os.listdir(self.path)  # a folder is a source only if it could not be listed, and this raises the cause
        if not stat.S_ISREG(status.st_mode):
            raise VideoError("it is not a regular file")
        return FileInfo(status.st_size, status.st_mtime_ns, (status.st_ino, status.st_ctime_ns))

    def open(self) -> IO[bytes]:
        return open(self.path, "rb")

    def native_path(self) -> str:
        return self.path

    def siblings(self) -> list[Source]:
        folder, pattern = os.path.split(self.path)
        status = os.stat(folder)
        # A folder that has just changed can change again without getting another time stamp.
        is_settled = time.time_ns() - status.st_ctime_ns > _COARSEST_TIME_STAMP_NS
        names = (_file_names if is_settled else _file_names.__wrapped__)(folder, status.st_ctime_ns)
        return [LocalFile(os.path.join(folder, name)) for name in beginning_like(pattern, names)]

    def is_gone(self) -> bool:
        return not os.path.lexists(self.path) or os.path.isdir(self.path)

    def stamp(self) -> int:
        # A rerun spends its time here, and needs none of the checks in `describe`.
        status = os.stat(self.path)
        return self.stamp_for(status.st_size, status.st_mtime_ns)


@functools.lru_cache(4)
def _file_names(folder: str, changed_ns: int) -> list[str]:
    with os.scandir(folder) as listing:
        return sorted(entry.name for entry in listing if entry.is_symlink() or not entry.is_dir())


class LocalFinder:
    """Finds the wanted files in a folder or of a glob. It yields a folder's at once, which keeps listing fast."""

    def __init__(self, passed_over: PassedOver, judge: Judge) -> None:
        self._judge = judge
        self._passed_over = passed_over

    def find(self, argument: str) -> Iterator[Iterable[Source]]:
        if not os.path.isdir(argument):
            return self._matches(argument)
        folder = os.path.abspath(argument)
        return self._walk(folder, len(os.path.join(folder, "")), ())

    def _walk(self, folder: str, name_at: int, above: tuple[str, ...]) -> Iterator[Iterable[Source]]:
        real = os.path.realpath(folder)
        if real in above:
            self._passed_over.add(folder, "looping link")
            return
        files: list[str] = []
        folders: list[str] = []
        try:
            with os.scandir(folder) as listing:
                for entry in listing:
                    if entry.name[0] == "." and is_hidden(entry.name):
                        self._passed_over.add(entry.path, "hidden")
                        continue
                    try:
                        (folders if entry.is_dir() else files).append(entry.path)
                    except OSError:  # a link that loops, or leads into a forbidden folder
                        files.append(entry.path)
        except OSError:
            yield [LocalFile(folder, name_at if above else folder.rfind(os.sep) + 1)]  # fails, by name
            return
        videos = [path for path in files if path.endswith(".mp4")]
        videos = sorted(videos) if len(videos) == len(files) else in_claim_order(filter(self._takes, files))
        yield map(LocalFile, videos, itertools.repeat(name_at))
        for path in sorted(folders):
            yield from self._walk(path, name_at, (*above, real))

    def _takes(self, path: str, if_unknown: bool = False) -> bool:
        verdict = self._judge(path, if_unknown)
        if verdict or (verdict is None and is_video(path, if_unknown)):
            return True
        self._passed_over.add(path)
        return False

    def _matches(self, pattern: str) -> Iterator[Iterable[Source]]:
        fixed = os.path.dirname(_WILDCARD.split(pattern)[0])
        name_at = len(os.path.join(os.path.abspath(fixed), ""))
        # Whoever writes `*.xyz` means those files, whatever the extension.
        names_extension = bool(re.search(r"\.\w+$", pattern))
        for path in in_claim_order(set(map(os.path.abspath, self.glob(pattern)))):
            if os.path.isdir(path):
                if "**" not in pattern:
                    yield from self._walk(path, name_at, ())
            elif self._takes(path, names_extension):
                yield [LocalFile(path, name_at)]

    def glob(self, pattern: str) -> Iterator[str]:
        """Match as `glob.glob` does, which would follow a looping link and hide a name that begins with dots."""
        parts = re.split("/+", pattern.lstrip("/"))
        return self._expand("/" if pattern[:1] == "/" else "", parts, ()) if pattern else iter(())

    def _expand(self, path: str, parts: list[str], above: tuple[str, ...]) -> Iterator[str]:
        part, rest = parts[0], parts[1:]
        if part == "**":
            if (real := os.path.realpath(path)) in above:
                self._passed_over.add(os.path.abspath(path), "looping link")
                return
            yield from self._expand(path, rest or ["*"], ())
            for folder in self._children(path, "*", only_folders=True):
                yield from self._expand(folder, parts, (*above, real))
            return
        if _WILDCARD.search(part):
            matches = self._children(path, part, only_folders=bool(rest))
        else:
            matches = list(filter(os.path.lexists, [os.path.join(path, part)]))
        if not rest:
            yield from matches
        for match in matches if rest else ():
            yield from self._expand(match, rest, ())

    def _children(self, folder: str, pattern: str, only_folders: bool) -> list[str]:
        matches, children = re.compile(fnmatch.translate(pattern)).match, []
        try:
            with os.scandir(folder or ".") as listing:
                for entry in (entry for entry in listing if matches(entry.name)):
                    path = os.path.join(folder, entry.name)
                    if is_hidden(entry.name) and pattern[0] != ".":
                        if not only_folders:
                            self._passed_over.add(os.path.abspath(path), "hidden")
                    elif not only_folders or (os.path.isdir(path) if entry.is_symlink() else entry.is_dir()):
                        children.append(path)
        except OSError:
            if os.path.isdir(folder) and not only_folders:
                self._passed_over.add(os.path.abspath(folder), "unreadable folder")
        return children
