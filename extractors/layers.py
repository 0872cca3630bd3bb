"""Linear layers for inference in floating point."""

import threading
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F

from framebank.extractors.base import cpu_has_bf16

Activation = Literal["none", "silu", "gelu", "gelu_tanh"]
ONEDNN_ACTIVATIONS = {
    "none": ("none", ""),
    "silu": ("swish", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
}
_CALLED_ONLY = ("qkv", "proj", "projection", "fc1", "fc2", "query", "key", "value", "dense")
# Per batch. The activations then stay in cache.
CPU_TOKENS = 400


@dataclass(frozen=True)
class Affine:
    weight: torch.Tensor
    bias: torch.Tensor

    def after_norm(self, norm: "Affine") -> "Affine":
        """This layer with the scale and shift of the LayerNorm before it folded in."""
        return Affine(self.weight * norm.weight, self.bias + self.weight @ norm.bias)

    def outputs(self, which: slice) -> "Affine":
        return Affine(self.weight[which], self.bias[which])


class Linear:
    """A linear layer and an activation. On x86 the weights are packed once, for the fastest kernel.

    In fp32 that is MKL's, except on AMD's processors with AVX-512, where it has 40% of the speed of oneDNN's.
    """

    def __init__(
        self, layer: Affine, device: torch.device, dtype: torch.dtype, activation: Activation = "none"
    ) -> None:
        self._weight = layer.weight.to(device, dtype).contiguous()
        self._bias = layer.bias.to(device, dtype, copy=True)
        self._activation = activation
        self._library = _library(device, dtype)
        self._packed: torch.Tensor | None = None
        self._rows = 0
        self._packing = threading.Lock()
        if self._library == "onednn":
            self._pack(CPU_TOKENS)

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        values = values.to(self._bias.dtype)
        if self._library == "torch":
            return _activate(F.linear(values, self._weight, self._bias), self._activation)
        rows = values.numel() // values.shape[-1]
        self._pack(rows)
        values = values.contiguous()
        if self._library == "onednn":
            name, algorithm = ONEDNN_ACTIVATIONS[self._activation]
            return torch.ops.mkldnn._linear_pointwise(values, self._packed, self._bias, name, [], algorithm)
        assert rows == self._rows, "MKL packs for one number of rows"
        values = torch.ops.mkl._mkl_linear(values, self._packed, self._weight, self._bias, rows)
        return _activate(values, self._activation)

    def _pack(self, rows: int) -> None:
        with self._packing:
            if self._packed is None:
                mkl, onednn = torch.ops.mkl._mkl_reorder_linear_weight, torch.ops.mkldnn._reorder_linear_weight
                self._packed, self._rows = (mkl if self._library == "mkl" else onednn)(self._weight, rows), rows
                # From here on a kernel reads only the original's shape, so its memory can go.
                self._weight = torch.full((1, 1), torch.nan).expand_as(self._weight)


class NormLinear:
    """LayerNorm without scale or shift, a linear layer, and an activation."""

    def __init__(
        self, layer: Affine, eps: float, activation: Activation, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._linear = Linear(layer, device, dtype, activation)
        self._eps = eps

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._linear(F.layer_norm(tokens, tokens.shape[-1:], eps=self._eps))


class _PackedModule(torch.nn.Module):
    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias.detach()
        self._linear = Linear(Affine(layer.weight.detach(), bias), layer.weight.device, torch.float32)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return self._linear(values)


def pack_linears(module: torch.nn.Module, device: torch.device) -> None:
    """Move another library's large linear layers to oneDNN, where that is the faster kernel."""
    if _library(device, torch.float32) == "onednn":
        for parent in list(module.modules()):
            for name, layer in parent.named_children():
                # Only under names whose weights no library reads directly.
                if type(layer) is torch.nn.Linear and name in _CALLED_ONLY and not _reads_qkv(parent, name):
                    setattr(parent, name, _PackedModule(layer))


def _reads_qkv(parent: torch.nn.Module, name: str) -> bool:
    return name == "qkv" and hasattr(parent, "q_bias")


def _activate(values: torch.Tensor, activation: Activation) -> torch.Tensor:
    if activation == "none":
        return values
    if activation == "silu":
        return F.silu(values, inplace=True)
    return torch.ops.aten.gelu_(values, approximate="tanh" if activation == "gelu_tanh" else "none")


def _library(device: torch.device, dtype: torch.dtype) -> Literal["torch", "mkl", "onednn"]:
    if device.type != "cpu" or not torch.backends.mkl.is_available():
        return "torch"
    if dtype != torch.float32:
        return "onednn" if dtype == torch.bfloat16 and cpu_has_bf16() else "torch"
    # Only AMD has SSE4a.
    return "onednn" if all(map(torch.cpu.get_capabilities().get, ("sse4a", "avx512_f"))) else "mkl"
