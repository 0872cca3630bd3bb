"""Linear layers for inference in floating point."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F

Activation = Literal["none", "silu", "gelu", "gelu_tanh"]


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
    """On x86 in fp32 the weights are packed once, for the first input's shape, which later ones must keep."""

    def __init__(self, layer: Affine, device: torch.device, dtype: torch.dtype) -> None:
        self._weight = layer.weight.to(device, dtype).contiguous()
        self._bias = layer.bias.to(device, dtype, copy=True)
        self._packs = packs_weights(device, dtype)
        self._packed: torch.Tensor | None = None
        self._rows = 0

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        if not self._packs:
            return F.linear(values, self._weight, self._bias)
        rows = values.numel() // values.shape[-1]
        if self._packed is None:
            self._packed, self._rows = torch.ops.mkl._mkl_reorder_linear_weight(self._weight, rows), rows
            # From here on the kernel reads only the original's shape, so its memory can go.
            self._weight = torch.full((1, 1), torch.nan).expand_as(self._weight)
        assert rows == self._rows
        return torch.ops.mkl._mkl_linear(values.contiguous(), self._packed, self._weight, self._bias, rows)


class NormLinear:
    """LayerNorm without scale or shift, a linear layer, and an activation."""

    def __init__(
        self, layer: Affine, eps: float, activation: Activation, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._linear = Linear(layer, device, dtype)
        self._eps = eps
        self._activation = activation

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        values = self._linear(F.layer_norm(tokens, tokens.shape[-1:], eps=self._eps))
        if self._activation == "none":
            return values
        if self._activation == "silu":
            return F.silu(values, inplace=True)
        return torch.ops.aten.gelu_(values, approximate="tanh" if self._activation == "gelu_tanh" else "none")


def packs_weights(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32 and torch.backends.mkl.is_available()
