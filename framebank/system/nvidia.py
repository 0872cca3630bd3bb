"""Which NVIDIA GPUs torch can use here, and what to do about those that it cannot.

`torch.cuda.device_count()` asks NVML, which also counts GPUs that torch's CUDA cannot run on, so the driver is asked
directly. Only a machine with a working driver and a GPU imports torch.
"""

import ctypes
import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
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
# torch's build for CUDA 12.6 has no code for GPUs from this compute capability on, and that for 13 has.
_BLACKWELL = 100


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
    capabilities: dict[str, int] = field(default_factory=dict)
    """The compute capability of each GPU in `names`, as in 86 for 8.6."""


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
    gpus = [_describe(driver, number) for number in range(_integer(driver.cuDeviceGetCount))]
    # No release of torch that framebank runs on is built for a CUDA before 12.
    least_major = 13 if any(capability >= _BLACKWELL for _, capability in gpus) else 12
    if not torch.version.cuda:
        return Gpus({}, summary, Problem(summary, f"{_install(max(driver_major, least_major), driver_major)}."))
    needed_major = int(torch.version.cuda.split(".")[0])
    if driver_major < needed_major:
        other_way = f", or run {_torch_for(driver_major)}" if driver_major >= least_major else ""
        cure = f"{_driver_update(max(needed_major, least_major))}{other_way}."
        return Gpus({}, summary, Problem(f"NVIDIA's driver is too old: {summary}", cure))

    built_for = [(kind, int(code)) for kind, code in re.findall(r"([a-z]+)_(\d+)", str(torch.cuda.get_arch_list()))]
    names, capabilities, problem = {}, {}, None
    for number, (name, capability) in enumerate(gpus):
        # Machine code runs within its major version. PTX, which is listed as `compute`, runs on every later GPU.
        if not built_for or any(
            code <= capability and (kind == "compute" or code // 10 == capability // 10) for kind, code in built_for
        ):
            names[f"cuda:{number}"], capabilities[f"cuda:{number}"] = name, capability
        else:
            codes = [code / 10 for _, code in built_for]
            cause = (
                f"cuda:{number}, {name}, has compute capability {capability / 10}, "
                f"and torch {torch.__version__} needs {min(codes)} to {max(codes)}"
            )
            install = _install(13 if capability >= _BLACKWELL else 12, driver_major)
            problem = Problem(cause, f"{install}, or hide this GPU with CUDA_VISIBLE_DEVICES.")
    return Gpus(names, summary, problem, capabilities)


def free_bytes(device: str) -> int:
    """Return the free memory of a GPU that torch can use. Asking opens a context there, which takes some itself."""
    import torch

    try:
        return torch.cuda.mem_get_info(device)[0]
    except RuntimeError:  # there is no room for the context, or another program has the GPU to itself
        return 0


def video_library_problem() -> Problem | None:
    """Say so if the driver's library for NVDEC is missing."""
    try:
        ctypes.CDLL("libnvcuvid.so.1")
    except OSError:
        return Problem(
            "The driver's libnvcuvid.so.1 is missing",
            "In a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility,video; "
            "elsewhere install the driver's decoding package.",
        )
    return None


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


def _install(cuda_major: int, driver_major: int) -> str:
    """Say how to get torch for a version of CUDA, and first a driver for it if this one is older."""
    first = f"{_driver_update(cuda_major)}, and run" if driver_major < cuda_major else "Run"
    return f"{first} {_torch_for(cuda_major)}"


def _driver_update(cuda_major: int) -> str:
    return f"Update the driver to {_FIRST_DRIVER.get(cuda_major, f'one for CUDA {cuda_major}')} or later"


def _torch_for(cuda_major: int) -> str:
    """Return the command that installs torch for a version of CUDA. The build for 12.6 has the oldest GPUs too."""
    index = " --index-url https://download.pytorch.org/whl/cu126" if cuda_major < 13 else ""
    return f"`pip install --force-reinstall torch torchvision{index}`"
