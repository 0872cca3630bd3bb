"""The engines that the peer may run its model on, each on one thread and with its usage reports off."""

import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from framebank.extractors.linear.layers import cpu_has

Encoder = Callable[[torch.Tensor], np.ndarray]
"""Takes a batch of uint8 pixels, and returns its rows."""
NAMES = ("openvino", "onnxruntime", "torch")
# The instructions by which a processor multiplies in each precision below fp32.
_INSTRUCTIONS = {"bf16": "avx512_bf16", "fp16": "avx512_fp16"}


class PeerModel(NamedTuple):
    """A module from uint8 pixels to rows, in the forms that the engines take."""

    build: Callable[[], torch.nn.Module]
    item_shape: tuple[int, ...]
    onnx_file: Path

    def blank_batch(self, size: int) -> torch.Tensor:
        return torch.zeros(size, *self.item_shape, dtype=torch.uint8)

    def export(self) -> None:
        """Write the ONNX file, which takes batches of any size."""
        options = {"input_names": ["pixels"], "dynamic_axes": {"pixels": {0: "batch"}}, "opset_version": 17}
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            torch.onnx.export(self.build(), (self.blank_batch(1),), str(self.onnx_file), dynamo=False, **options)


class Engine(NamedTuple):
    """An engine with its settings."""

    name: str
    precision: str
    batch_size: int | None
    """The one size that it is compiled for, which is faster, or None for any size."""

    def __str__(self) -> str:
        return f"{self.name} {self.precision} x{self.batch_size}"

    @property
    def reads_onnx(self) -> bool:
        return self.name != "torch"

    def load(self, model: PeerModel) -> Encoder:
        """Compile the model, and warm it up."""
        encode = {"openvino": _openvino, "onnxruntime": _onnxruntime, "torch": _torch}[self.name](self, model)
        encode(model.blank_batch(self.batch_size or 1))
        return encode


def installed(names: list[str]) -> list[str]:
    """Return those of the engines that this machine has, and say which are left out."""
    present = []
    for name in names:
        packages = [name] if name == "torch" else [name, "onnx"]
        if missing := [package for package in packages if not importlib.util.find_spec(package)]:
            print(f"The peer does not try {name}: it needs {' and '.join(missing)}", file=sys.stderr)
        else:
            present.append(name)
    return present


def candidates(names: list[str], batch_sizes: tuple[int, ...]) -> list[Engine]:
    """Return the engines with each batch size, in each precision that they and this processor have."""
    precisions = ["fp32", *(precision for precision, needed in _INSTRUCTIONS.items() if cpu_has(needed))]
    return [
        Engine(name, precision, size)
        for name in names
        for precision in (["fp32"] if name == "onnxruntime" else precisions)
        for size in batch_sizes
    ]


def _openvino(engine: Engine, model: PeerModel) -> Encoder:
    # Importing OpenVINO sends a report through this package, which pip installs with it. If the package cannot be
    # imported, OpenVINO takes a stub that does nothing (tools/ovc/telemetry_utils.py). Its libraries open no sockets.
    sys.modules["openvino_telemetry"] = None
    import openvino

    core = openvino.Core()
    graph = core.read_model(model.onnx_file)
    graph.reshape([engine.batch_size or -1, *model.item_shape])
    settings = {
        "INFERENCE_PRECISION_HINT": engine.precision.replace("fp", "f"),
        "INFERENCE_NUM_THREADS": 1,
        "NUM_STREAMS": 1,
        # Each process would pin its thread to the same first core.
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda pixels: request.infer([pixels.contiguous().numpy()], share_inputs=True)[0]


def _onnxruntime(engine: Engine, model: PeerModel) -> Encoder:
    # ONNX Runtime reports usage unless this is set before it starts; see the Privacy.md in its package.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    if engine.batch_size:
        options.add_free_dimension_override_by_name("batch", engine.batch_size)
    session = onnxruntime.InferenceSession(model.onnx_file, options, ["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {"pixels": pixels.contiguous().numpy()})[0]


def _torch(engine: Engine, model: PeerModel) -> Encoder:
    """Trace and freeze the module, which folds its batch norms and casts its weights once."""
    dtype = torch.float16 if engine.precision == "fp16" else torch.bfloat16
    lowered = torch.autocast("cpu", dtype, enabled=engine.precision != "fp32", cache_enabled=False)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        with lowered:
            traced = torch.jit.trace(model.build(), model.blank_batch(1), check_trace=False)
        frozen = torch.jit.freeze(traced)

    @torch.no_grad()
    def encode(pixels: torch.Tensor) -> np.ndarray:
        # Convolutions are fastest with the channels last. TorchScript's profiling runs would gain nothing.
        with torch.jit.optimized_execution(False):
            return frozen(pixels.movedim(-3, -1).contiguous().movedim(-1, -3)).float().numpy()

    return encode
