"""A stand-in for a CUDA device, to catch a tensor on the wrong device where there is no GPU.

Its tensors hold real values and are computed by the CPU, so results can be checked and autograd works, which torch's
FakeTensorMode does not allow. They say that they are on `cuda:0`, and refuse what a GPU's tensors refuse: meeting a CPU
tensor in one operation, and becoming a NumPy array. It holds in this process only, on the test's thread and on threads
that start during the test. It does not imitate a GPU's arithmetic, or the order in which streams run.

    from tests.fake_cuda import fake_cuda  # noqa: F401

    def test_something(fake_cuda): ...
"""

import contextlib
import importlib
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from framebank.extractors import base, resize
from framebank.pipeline.decode.pictures import colour
from framebank.system import nvidia

CUDA = torch.device("cuda:0")
_INDEXING = ("__getitem__", "__setitem__", "index_put", "index_put_")
# These take tensors of both devices on a real GPU too.
_MAY_MIX = ("__set__", "_has_compatible_shallow_copy_type", "_pack_padded_sequence", "lstm", "gru", "tensor_split")
_READING_BACK = ("item", "tolist", "__bool__", "__int__", "__float__", "__index__")


def _tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def _storage(tensor):
    """Views share their storage, so that is what carries the mark of a device."""
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _place_of(tensor):
    return getattr(_storage(tensor), "place", "cpu")


def _put(tensor, place):
    _storage(tensor).place = place
    return tensor


def _is_cuda(device):
    return isinstance(device, int) or (device is not None and torch.device(device).type == "cuda")


class FakeCuda(TorchFunctionMode):
    """Follows where each tensor is, and counts what a GPU would be asked to do."""

    def __init__(self):
        super().__init__()
        self.kernels = Counter()
        """The calls that computed something on the device, by name. A view is none."""
        self.copies = Counter()
        """Copies `up` and `down`, each `pinned` (so that the host need not wait) or `blocking`."""
        self.threads = set()
        """The threads that launched kernels."""

    def fail(self):
        """Raise as after an illegal address, and have streams do so from now on."""
        _Finished.fault = (
            "CUDA error: an illegal memory access was encountered\nCUDA kernel errors might be reported later"
        )
        raise RuntimeError(_Finished.fault)

    def restart(self):
        """Forget the fault, as a new process does."""
        _Finished.fault = None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name in ("_parse_to", "device"):
            return func(*args, **kwargs)
        if name in ("to", "cuda", "cpu", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "copy_":
            self._count_copy(args[1], args[0], kwargs.get("non_blocking", False))
            return func(*args, **kwargs)
        if name == "pin_memory":
            return _put(args[0].clone(), "pinned")
        if name == "is_pinned":
            return _place_of(args[0]) == "pinned"
        inputs = list(_tensors_in((args, kwargs)))
        on_device = any(_place_of(tensor) == "cuda" for tensor in inputs)
        if on_device:
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if name == "__get__" and getattr(func.__self__, "__name__", "") in answers:
                return answers[func.__self__.__name__]
            self._check(name, inputs)
        place = "cuda" if on_device else "pinned" if kwargs.pop("pin_memory", False) else None
        if (device := kwargs.get("device")) is not None:
            place = "cuda" if _is_cuda(device) else "pinned" if place == "pinned" else None
            kwargs["device"] = "cpu" if _is_cuda(device) else device
        result = func(*args, **kwargs)
        if name in ("tensor", "as_tensor", "asarray", "new_tensor") and (place == "cuda" or on_device):
            stays = place == "cuda" and any(result is tensor and on_device for tensor in inputs)
            result = result if stays else result.clone()
            self.copies["up, blocking"] += place == "cuda" and not stays
        if name == "__set__" and func.__self__.__name__ == "data":
            return result
        if place:
            self._mark(name, result, inputs, place)
        return result

    def _check(self, name, inputs):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        self.copies["down, blocking"] += name in _READING_BACK
        # A CPU tensor may be a scalar, or an index into a tensor on the device.
        strays = [tensor for tensor in inputs if _place_of(tensor) != "cuda" and tensor.dim() > 0]
        if name in _INDEXING and _place_of(inputs[0]) == "cuda":
            strays = [tensor for tensor in strays if tensor.is_floating_point()]
        is_slice_assignment = name == "__setitem__" and len(inputs) == 2
        if strays and name not in _MAY_MIX and not is_slice_assignment:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu")

    def _mark(self, name, result, inputs, place):
        known = {id(_storage(tensor)) for tensor in inputs}
        new = [tensor for tensor in _tensors_in(result) if id(_storage(tensor)) not in known]
        for tensor in new[:1] if name == "_pack_padded_sequence" else new:
            _put(tensor, place)
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if place == "cuda" and (new or is_in_place) and name not in ("empty", "empty_like", "new_empty", "__get__"):
            self.kernels[name] += 1
            self.threads.add(threading.current_thread())

    def _move(self, name, tensor, *args, **kwargs):
        must_copy = kwargs.pop("copy", False)
        if name in ("cuda", "cpu"):
            device, dtype, non_blocking = name, None, kwargs.get("non_blocking", False)
        elif args and isinstance(args[0], torch.Tensor):
            device, dtype, non_blocking = "cuda" if _place_of(args[0]) == "cuda" else "cpu", args[0].dtype, False
        else:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if str(device) == "meta":
            return tensor.to(device, dtype)
        was_on_device = _place_of(tensor) == "cuda"
        on_device = was_on_device if device is None else _is_cuda(device)
        layout = kwargs.get("memory_format", torch.preserve_format)
        moved = tensor.to("cpu", dtype, copy=must_copy or on_device != was_on_device, memory_format=layout)
        if moved is not tensor and (on_device or was_on_device):
            # torch makes the target of a non-blocking copy from a GPU pinned.
            _put(moved, "cuda" if on_device else "pinned" if non_blocking else "cpu")
            self._count_copy(tensor, moved, non_blocking)
        return moved

    def _count_copy(self, source, target, non_blocking):
        places = _place_of(source), _place_of(target)
        if places == ("cuda", "cuda"):
            self.kernels["copy"] += 1
        elif "cuda" in places:
            how = "pinned" if non_blocking and "pinned" in places else "blocking"
            self.copies[f"{'up' if places[1] == 'cuda' else 'down'}, {how}"] += 1


class _Finished:
    """A stream or an event. The CPU has always done its work already."""

    def __init__(self, *_, **__):
        pass

    fault = None
    """The error that the GPU gives since `FakeCuda.fail`."""

    def query(self):
        if self.fault:
            raise RuntimeError(self.fault)
        return True

    def is_capturing(self):
        return False

    def record_event(self, event=None):
        return event or self

    record = synchronize = wait = wait_event = wait_stream = __init__


def imitate_cuda_module(setattr):
    """Make `torch.cuda` report one GPU, through a function that sets attributes."""
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": "Fake GPU",
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(name="Fake GPU", total_memory=16 << 30, major=9, minor=0),
        "mem_get_info": (16 << 30, 16 << 30),
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "get_rng_state_all": [torch.zeros(16, dtype=torch.uint8)],
        "current_stream": _Finished(),
        "default_stream": _Finished(),
        "stream": contextlib.nullcontext(),
        **dict.fromkeys(("init", "set_device", "synchronize", "empty_cache", "set_rng_state", "set_rng_state_all")),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    setattr(torch.cuda, "Stream", _Finished)
    setattr(torch.cuda, "Event", _Finished)
    setattr(torch.Tensor, "record_stream", lambda *_: None)
    setattr(torch.accelerator, "current_stream", _Finished)


def _forget_cached_tensors():
    """Tensors that are cached per device must not pass between a real GPU and this one."""
    for module in (base, resize, colour):
        for function in vars(module).values():
            getattr(function, "cache_clear", lambda: None)()


@pytest.fixture
def fake_cuda(monkeypatch):
    mode, run, start_autocast = FakeCuda(), threading.Thread.run, torch.autocast.__init__

    def run_in_mode(thread):
        with mode:
            run(thread)

    def autocast_on_cpu(self, device_type, dtype=None, *args, **kwargs):
        start_autocast(self, "cpu", dtype or (torch.float16 if device_type == "cuda" else None), *args, **kwargs)

    # Optimisers import this, and it must see the real `torch.cuda`.
    importlib.import_module("torch._dynamo")
    imitate_cuda_module(monkeypatch.setattr)
    monkeypatch.setattr(nvidia, "survey", lambda: nvidia.Gpus({"cuda:0": "Fake GPU"}, "the GPU is a fake"))
    monkeypatch.setattr(threading.Thread, "run", run_in_mode)
    monkeypatch.setattr(torch.autocast, "__init__", autocast_on_cpu)
    _forget_cached_tensors()
    with mode:
        yield mode
    mode.restart()
    _forget_cached_tensors()
