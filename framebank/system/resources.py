"""The cores and memory that this process may use, within the limits of its container or batch job.

A limit may be set on the process's cgroup or on any above it, in cgroups of version 1 or 2: SLURM sets `--mem` on the
job, and runs the process two or three levels below. Where SLURM enforces nothing, only its variables tell.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROCESS_FOLDER = Path("/proc/self")
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
# What the kernel cannot reclaim, under the names of version 2 and of version 1. Cached files do not count.
_HELD_MEMORY = (("anon", "shmem"), ("total_rss", "total_shmem"))


def usable_cores() -> int:
    """Count the cores that this process may use, within its affinity and its container's or job's share."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_core_limits()])


def usable_memory() -> int:
    """Return the bytes of memory that are free, within the container's or job's limit."""
    import psutil  # which a wrong call should not wait for

    return min([psutil.virtual_memory().available, *_memory_limits()])


def _core_limits() -> Iterator[int]:
    """Yield each limit on the number of cores, rounded up."""
    for group in _cgroups("cpu"):
        quota_and_period = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota_and_period) == 2:
            yield math.ceil(quota_and_period[0] / quota_and_period[1])
    if cores := _slurm("CPUS_ON_NODE"):
        yield cores


def _memory_limits() -> Iterator[int]:
    """Yield the bytes that are left under each limit on memory."""
    for group in _cgroups("memory"):
        if limits := _numbers(group, *_MEMORY_LIMITS):
            counts = dict(line.split() for line in _text(group / "memory.stat").splitlines())
            held = max(sum(int(counts.get(name, 0)) for name in names) for names in _HELD_MEMORY)
            yield max(0, min(limits) - held)
    if mebibytes := _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE"):
        yield mebibytes << 20


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of those above it, as far up as they are mounted."""
    paths: dict[str, PurePosixPath] = {}
    for line in _text(PROCESS_FOLDER / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in _text(PROCESS_FOLDER / "mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            # Version 2 has one hierarchy, which is listed without a controller.
            group = paths.get("" if kind == "cgroup2" else controller)
            # A container may have only its part of the hierarchy mounted.
            mounted_root, mount_point = mount.split(" ")[3:5]
            if group and group.is_relative_to(mounted_root):
                below = group.relative_to(mounted_root)
                yield from (Path(mount_point, level) for level in (below, *below.parents))


def _numbers(group: Path, *file_names: str) -> list[int]:
    """Return the numbers in a cgroup's files, leaving out `max` and -1, which mean that there is no limit."""
    return [int(word) for name in file_names for word in _text(group / name).split() if word.isdecimal()]


def _slurm(name: str) -> int:
    """Return the number in one of SLURM's variables, or 0 if there is none. `--mem=0` too means no limit."""
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
