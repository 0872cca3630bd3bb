"""Convolutions and max-pooling by framebank's C extension, on tensors whose channels lie last in memory.

kernel/dense.h explains the convolutions, and kernel/products.h the rounding to int16.
"""

import functools
import importlib
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import nn

from framebank.extractors.convolution.memory import Recycler, new_array
from framebank.extractors.linear import int16
from framebank.extractors.linear.layers import ACTIVATIONS, Activation

if TYPE_CHECKING:
    from framebank.extractors.convolution import _kernel as kernel
else:
    try:
        # Imported after torch, so that the kernel shares torch's OpenMP threads.
        kernel = importlib.import_module("framebank.extractors.convolution._kernel")
    except ImportError:
        kernel = None

TorchConvolution = nn.Conv2d | nn.Conv3d
TorchPool = nn.MaxPool2d | nn.MaxPool3d
BatchNorm = nn.BatchNorm2d | nn.BatchNorm3d

_ABSENT = np.zeros(0, np.float32)
# The kernel computes up to this many outputs at once, so it takes narrower groups several at a time.
_PANEL = 32


class Shape(NamedTuple):
    """A layer as the kernel knows it. The channels are those of one group, and a 2D layer has a depth of 1."""

    instruction_set: str
    groups: int
    inputs: int
    outputs: int
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]


def can_replace(layer: nn.Module | None) -> bool:
    """Tell whether the kernel computes a layer. It takes no subclass, since that may compute anything."""
    if type(layer) is nn.Conv2d or type(layer) is nn.Conv3d:
        return layer.padding_mode == "zeros" and not isinstance(layer.padding, str) and set(layer.dilation) == {1}
    if type(layer) is nn.MaxPool2d or type(layer) is nn.MaxPool3d:
        return layer.dilation == 1 and not layer.ceil_mode and not layer.return_indices
    return False


class KernelLayer(nn.Module):
    """A layer that the kernel applies. It adds a residual, if it is given one, and then activates the sum."""

    activation: Activation = "none"
    overwrites_residual = False
    _weights = _bias = _ABSENT

    def __init__(self, layer: TorchConvolution | TorchPool) -> None:
        super().__init__()
        self.recycler = Recycler()
        axes = 2 if isinstance(layer, nn.Conv2d | nn.MaxPool2d) else 3
        self._window = [
            (first,) * (3 - axes) + tuple(np.broadcast_to(sizes, axes).tolist())
            for sizes, first in ((layer.kernel_size, 1), (layer.stride, 1), (layer.padding, 0))
        ]

    def _shape(self, groups: int, inputs: int, outputs: int) -> Shape:
        return Shape(str(int16.instruction_set()), groups, inputs, outputs, *self._window)

    def _apply_kernel(self, shape: Shape, values: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        pixels = _channels_last(values)
        items, size = len(pixels), pixels.shape[1:-1]
        in_size = (1, *size)[-3:]
        out_size = _out_size(shape, in_size)
        out_shape = (items, *out_size[-len(size) :], shape.groups * shape.outputs)
        added = _ABSENT if residual is None else _channels_last(residual.expand(items, out_shape[-1], *out_shape[1:-1]))
        out = added if self.overwrites_residual else self.recycler.array(out_shape)
        settings = (items, in_size, out_size, ACTIVATIONS.index(self.activation), torch.get_num_threads())
        kernel.apply(shape, self._weights, self._bias, pixels, added, out, *settings)
        return torch.from_numpy(out.transpose(0, -1, *range(1, out.ndim - 1)))


class MaxPool(KernelLayer):
    """Max-pooling that does not note where each maximum lay, as torch's does."""

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return self._apply_kernel(self._shape(values.shape[1], 1, 1), values, None)


class Convolution(KernelLayer):
    """A convolution with the batch norm after it folded in. It is in int16 unless it is depthwise."""

    def __init__(self, layer: TorchConvolution, norm: BatchNorm | None = None) -> None:
        super().__init__(layer)
        weight = layer.weight.detach()
        factors, bias = torch.ones(len(weight)), torch.zeros(len(weight)) if layer.bias is None else layer.bias
        if norm is not None:
            assert norm.running_mean is not None and norm.running_var is not None
            factors = norm.weight * (norm.running_var + norm.eps).rsqrt()
            bias = (bias - norm.running_mean) * factors + norm.bias
        self._bias = bias.detach().numpy().copy()
        if layer.groups == layer.in_channels == layer.out_channels:
            self._layer = self._shape(layer.groups, 1, 1)
            self._weights = new_array((weight[0].numel(), len(weight)))
            self._weights[:] = (weight.flatten(1).T * factors).detach()
            return
        weight, groups = _with_wide_groups(weight, layer.groups)
        self._layer = self._shape(groups, weight.shape[1], len(weight) // groups)
        self._weights = new_array((kernel.packed_size(self._layer),))
        arrays = (weight.contiguous().numpy(), factors.detach().numpy(), self._weights)
        kernel.pack(self._layer, *arrays, torch.get_num_threads())

    def forward(self, values: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        return self._apply_kernel(self._layer, values, residual)


def _channels_last(values: torch.Tensor) -> np.ndarray:
    """NumPy's views cost less than torch's, which shows in a small network."""
    return np.ascontiguousarray(values.numpy().transpose(0, *range(2, values.ndim), 1))


@functools.lru_cache(1024)
def _out_size(shape: Shape, in_size: tuple[int, ...]) -> tuple[int, ...]:
    axes = zip(in_size, shape.kernel, shape.stride, shape.padding, strict=True)
    return tuple((length + 2 * padding - window) // stride + 1 for length, window, stride, padding in axes)


def _with_wide_groups(weight: torch.Tensor, groups: int) -> tuple[torch.Tensor, int]:
    """Join neighbouring groups, with zeros between them, as far as they fit a panel. Return how many there then are."""
    outputs = len(weight) // groups
    joined = max((count for count in range(1, _PANEL // outputs + 1) if groups % count == 0), default=1)
    if joined == 1:
        return weight, groups
    place = torch.arange(len(weight)) // outputs % joined
    wide = weight.new_zeros(len(weight), joined, *weight.shape[1:])
    wide[torch.arange(len(weight)), place] = weight
    return wide.flatten(1, 2), groups // joined
