"""Choosing the device for extraction, queries and training. Importing this does not import torch."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from framebank.errors import FramebankError
from framebank.spelling import option
from framebank.system import nvidia
from framebank.system.threads import torch_threads

if TYPE_CHECKING:
    import torch

log = logging.getLogger("framebank")

# Room for a head, a small model, and the workspaces of cuBLAS.
_LEAST_FREE_BYTES = 1 << 30
_chosen = ContextVar("device", default="auto")


def local_devices(device: str) -> list[str]:
    """Return the devices on this machine that a user's `device` stands for.

    `auto` passes over GPUs that torch cannot use, and says why. Naming such a GPU raises FramebankError.
    """
    if device == "mps" and sys.platform != "darwin":
        raise FramebankError(f"{option('device', 'mps')}: that is the GPU of a Mac; choose auto, cpu or cuda")
    if device in ("cpu", "mps"):
        return [device]
    gpus = nvidia.survey()
    chosen = [name for name in gpus.names if device in ("auto", "cuda", name)]
    if not chosen and device != "auto":
        count = len(gpus.names) or "no"
        raise FramebankError(
            f"{option('device', device)}: torch can use {count} CUDA devices here: {gpus.problem or gpus.summary}"
        )
    if gpus.problem and device in ("auto", "cuda"):
        warn_once(f"running on {', '.join(chosen) or 'the CPU'} only: {gpus.problem}")
    return chosen or ["cpu"]


def default_device() -> torch.device:
    """Return the device for queries and training: the first that extraction would use, and by default that has room.

    All of them come here before they compute, so this also limits torch's threads.
    """
    import torch

    torch_threads()
    device = _chosen.get()
    return torch.device(next((name for name in local_devices(device) if device != "auto" or had_room(name)), "cpu"))


@functools.cache
def had_room(device: str) -> bool:
    """Tell whether a device had memory free when it was first asked. What this process takes later does not count."""
    if device == "cpu" or (free_bytes := nvidia.free_bytes(device)) >= _LEAST_FREE_BYTES:
        return True
    log.warning("%s is passed over, since only %d MiB of its memory are free", device, free_bytes >> 20)
    return False


@contextmanager
def on_device(device: str) -> Iterator[None]:
    """Have `default_device` in this thread follow a user's `device`."""
    token = _chosen.set(device)
    try:
        yield
    finally:
        _chosen.reset(token)


@functools.cache
def warn_once(message: str) -> None:
    log.warning("%s", message)
