"""Which NVIDIA GPUs torch can use here, and what to do about those that it cannot.

`torch.cuda.device_count()` asks NVML, which also counts GPUs that torch's CUDA cannot run on, so the driver is asked
directly. Only a machine with a working driver and a GPU imports torch.
"""

import ctypes
import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

# The driver's CUresult and CUdevice_attribute values, from cuda.h.
_STUB_LIBRARY, _NO_DEVICE = 34, 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_REBOOT = "Reboot, as is needed after a driver update. If `nvidia-smi` then fails, install the driver again."
_START_CURES = {
    802: "Start nvidia-fabricmanager, in the same version as the driver.",
    803: f"The driver's library and its kernel module differ in version. {_REBOOT}",
    804: "This GPU cannot use CUDA's forward compatibility: take its `compat` folder off the library path.",
}
# Within a major version of CUDA, any driver from the first one on will do.
_FIRST_DRIVER = {12: 525, 13: 580}


class Problem(NamedTuple):
    """Why a GPU cannot be used, and what to do about it."""

    cause: str
    cure: str

    def __str__(self) -> str:
        return f"{self.cause}. {self.cure}"


@dataclass(frozen=True)
class Gpus:
    """What the driver and torch make of this machine."""

    names: dict[str, str]
    """The GPUs that torch can use, such as `{"cuda:0": "NVIDIA L4"}`."""
    summary: str
    """The versions of CUDA, or why there is no GPU."""
    problem: Problem | None = None
    """It is set if a GPU is there, or seems to be, that torch cannot use."""


@functools.cache
def survey() -> Gpus:
    """Ask the driver for the GPUs, without taking memory on any."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Gpus({}, "NVIDIA's driver is not installed")
    status = driver.cuInit(0)
    if status == _STUB_LIBRARY:
        return Gpus({}, "the libcuda.so.1 on the library path is CUDA's stub, not the driver's")
    if status == _NO_DEVICE:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return Gpus({}, "the driver finds no GPU" + (visible is not None) * f" with CUDA_VISIBLE_DEVICES={visible!r}")
    if status:
        problem = Problem(f"NVIDIA's driver does not start (CUDA error {status})", _START_CURES.get(status, _REBOOT))
        return Gpus({}, problem.cause, problem)
    return _usable_by_torch(driver)


def _usable_by_torch(driver: ctypes.CDLL) -> Gpus:
    import torch

    driver_major, driver_minor = divmod(_integer(driver.cuDriverGetVersion) // 10, 100)
    summary = f"the driver has CUDA {driver_major}.{driver_minor}, and torch {torch.__version__} "
    summary += f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
    if not torch.version.cuda:
        return Gpus({}, summary, Problem(summary, f"Run {_torch_for(driver_major)}."))
    needed_major = int(torch.version.cuda.split(".")[0])
    if driver_major < needed_major:
        update = f"Update the driver to {_FIRST_DRIVER.get(needed_major, f'one for CUDA {needed_major}')} or later"
        # No release of torch that framebank runs on is built for a CUDA before 12.
        cure = f"{update}, or run {_torch_for(driver_major)}." if driver_major >= 12 else f"{update}."
        return Gpus({}, summary, Problem(f"NVIDIA's driver is too old: {summary}", cure))

    built_for = [int(number) for number in re.findall(r"\d+", " ".join(torch.cuda.get_arch_list()))]
    names, problem = {}, None
    for number in range(_integer(driver.cuDeviceGetCount)):
        name, capability = _describe(driver, number)
        if capability >= min(built_for, default=0):
            names[f"cuda:{number}"] = name
        else:
            cause = (
                f"cuda:{number}, {name}, has compute capability {capability / 10}, "
                f"and torch {torch.__version__} needs {min(built_for) / 10}"
            )
            problem = Problem(cause, f"Run {_torch_for(12)}, or hide this GPU with CUDA_VISIBLE_DEVICES.")
    return Gpus(names, summary, problem)


def _describe(driver: ctypes.CDLL, number: int) -> tuple[str, int]:
    """Return a GPU's name and its compute capability, as in 86 for 8.6."""
    device, name = _integer(driver.cuDeviceGet, number), ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), device)
    major, minor = (
        _integer(driver.cuDeviceGetAttribute, key, device) for key in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
    )
    return name.value.decode(errors="replace"), 10 * major + minor


def _integer(function: Callable[..., int], *arguments: int) -> int:
    """Call a function of the driver that answers through its first argument."""
    answer = ctypes.c_int()
    function(ctypes.pointer(answer), *arguments)
    return answer.value


def _torch_for(cuda_major: int) -> str:
    """Return the command that installs torch for a version of CUDA. The build for 12.6 has the oldest GPUs too."""
    index = " --index-url https://download.pytorch.org/whl/cu126" if cuda_major < 13 else ""
    return f"`pip install --force-reinstall torch torchvision{index}`"
