"""A stand-in for libcuda, with the signatures of cuda.h."""

import ctypes
import functools
from types import SimpleNamespace

import pytest
import torch

from framebank.system import devices, nvidia

needs_nvdec = pytest.mark.skipif(bool(nvidia.video_library_problem()), reason="no GPU decoder: libnvcuvid is missing")
ARCHITECTURES = {
    "12": ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"],
    "13": ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"],
}
"""What torch's builds for CUDA 12.6 and 13.0 have code for."""


def install_driver(monkeypatch, version=13000, status=0, capabilities=(90,), torch_cuda="13.0"):
    def answering(function):
        def call(pointer, *arguments):
            pointer.contents.value = function(*arguments)
            return 0

        return call

    driver = SimpleNamespace(
        cuInit=lambda flags: status,
        cuDriverGetVersion=answering(lambda: version),
        cuDeviceGetCount=answering(lambda: len(capabilities)),
        cuDeviceGet=answering(lambda ordinal: ordinal),
        cuDeviceGetAttribute=answering(lambda key, device: divmod(capabilities[device], 10)[{75: 0, 76: 1}[key]]),
        cuDeviceGetName=lambda buffer, length, device: setattr(buffer, "value", b"Stand-in GPU"),
        cuDevicePrimaryCtxSetFlags_v2=(context_flags := {}).__setitem__,
        context_flags=context_flags,
    )
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name, *a, **k: driver if name == "libcuda.so.1" else load(name, *a, **k))
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ARCHITECTURES[torch_cuda[:2]])
    # New caches, so that nothing is remembered from the real machine or by later tests.
    monkeypatch.setattr(nvidia, "survey", functools.cache(nvidia.survey.__wrapped__))
    monkeypatch.setattr(devices, "had_room", functools.cache(devices.had_room.__wrapped__))
    monkeypatch.setattr(devices, "warn_once", functools.cache(devices.warn_once.__wrapped__))
    return driver
