"""Files on a local or network file system."""

import functools
import os
import stat
import time
from typing import IO

from framebank.errors import VideoError
from framebank.pipeline.sources.finding.video_names import beginning_like
from framebank.pipeline.sources.source import FileInfo, Source

_COARSEST_TIME_STAMP_NS = 3 * 10**9


class LocalFile(Source):
    """A file at an absolute path."""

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
        prefix = os.path.join(folder, "")
        return [LocalFile(prefix + name) for name in beginning_like(pattern, names)]

    def is_gone(self) -> bool:
        return not os.path.lexists(self.path) or os.path.isdir(self.path)

    def stamp(self) -> int:
        # A rerun spends its time here, and needs none of the checks in `describe`.
        status = os.stat(self.path)
        return self.stamp_for(status.st_size, status.st_mtime_ns)


@functools.lru_cache(4)
def _file_names(folder: str, changed_ns: int) -> list[str]:
    """List a folder's files. `changed_ns` only keys the cache, so that a folder that has changed is listed anew."""
    with os.scandir(folder) as listing:
        return sorted(entry.name for entry in listing if entry.is_symlink() or not entry.is_dir())
