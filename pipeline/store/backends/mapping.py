"""Which files may be memory-mapped.

Touching a page that the system cannot read kills the process. That happens on a network file system once another
machine deletes the file, as a compaction does, and on any file system once the file is cut short.
"""

import functools
import os

import psutil

from framebank.pipeline.store.backends.paths import LocalPath, StorePath

_LOCAL_FILE_SYSTEMS = {"apfs", "btrfs", "ext3", "ext4", "f2fs", "hfs", "overlay", "ramfs", "tmpfs", "xfs", "zfs"}


def may_be_mapped(path: StorePath) -> bool:
    """Tell whether a file is on a disk of this machine, where a mapping outlives the file's deletion."""
    return isinstance(path, LocalPath) and _is_on_local_disk(os.path.dirname(os.path.realpath(path)))


@functools.lru_cache(64)
def _is_on_local_disk(folder: str) -> bool:
    # Of two mounts at one place, the later hides the earlier.
    kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    mount = max((place for place in kinds if f"{folder}/".startswith(f"{place.rstrip('/')}/")), key=len, default="")
    return kinds.get(mount) in _LOCAL_FILE_SYSTEMS
