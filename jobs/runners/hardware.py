"""What this machine has, and how many workers it holds. Only a machine with NVIDIA's driver imports torch."""

import functools
import logging
import os
import re
import sys
from collections.abc import Sequence

import psutil

from framebank.errors import FramebankError, UsageError
from framebank.pipeline.steps.step import Step
from framebank.pipeline.worker.messages import Seat
from framebank.system import cgroups, nvidia

log = logging.getLogger("framebank")

# Python, torch and a decoder, before any weights.
_PROCESS_BYTES = 800 << 20
# glibc otherwise returns each activation to the system, and faults it back in for the next layer.
WORKER_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "MALLOC_TOP_PAD_": str(64 << 20),
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def check_device_name(device: str) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        raise UsageError(f"unknown device {device!r}; choose auto, cpu, cuda, cuda:N or mps")


def local_devices(device: str) -> list[str]:
    """Return the devices on this machine that a `--device` value stands for.

    `auto` passes over GPUs that torch cannot use, and says why. Naming such a GPU raises FramebankError.
    """
    if device == "mps" and sys.platform != "darwin":
        raise FramebankError("--device mps: that is the GPU of a Mac; choose auto, cpu or cuda")
    if device in ("cpu", "mps"):
        return [device]
    gpus = nvidia.survey()
    chosen = [name for name in gpus.names if device in ("auto", "cuda", name)]
    if not chosen and device != "auto":
        count = len(gpus.names) or "no"
        raise FramebankError(
            f"--device {device}: torch can use {count} CUDA devices here: {gpus.problem or gpus.summary}"
        )
    if gpus.problem and device in ("auto", "cuda"):
        _warn_once(f"running on {', '.join(chosen) or 'the CPU'} only: {gpus.problem}")
    return chosen or ["cpu"]


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def usable_cores() -> int:
    """Count the cores that this process may use, within its affinity and its container's or job's share."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *cgroups.core_limits()])


def usable_memory() -> int:
    """Return the bytes of memory that are free, within the container's or job's limit."""
    return min([psutil.virtual_memory().available, *cgroups.memory_limits()])


def worker_bytes(steps: Sequence[Step]) -> int:
    """Estimate from above the memory of one worker that has loaded these steps."""
    return _PROCESS_BYTES + sum({step.computation_key(): step.memory_bytes() for step in steps}.values())


def seats(device: str, cores: int, memory_bytes: float, bytes_per_worker: int, workers: int | None) -> list[Seat]:
    """Divide a machine among workers.

    A CPU gets one per core if memory allows, and otherwise fewer, whose lanes share the weights.
    """
    count = workers or (max(1, min(cores, int(memory_bytes // bytes_per_worker))) if device == "cpu" else 1)
    return [Seat(device, max(1, (cores + number) // count)) for number in range(count)]
