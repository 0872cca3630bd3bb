"""The layers of an ONNX file, in the order of its graph, as framebank's kernels or torch compute them."""

import itertools
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from torch import nn

from framebank.extractors.convolution import layers as kernels
from framebank.extractors.linear import int16
from framebank.extractors.linear.layers import Activation, Affine
from framebank.extractors.linear.precision import linear_layer

Layer = Callable[..., torch.Tensor]
"""Takes (batch, channels, height, width) with the channels last in memory. A convolution also takes a residual."""

_FUNCTIONS: dict[Activation, Layer] = {"none": lambda values: values, "relu": F.relu, "gelu": F.gelu, "silu": F.silu}
_WITH_WEIGHTS = ("Conv", "ConvTranspose", "MatMul")


class StoredLayers:
    """Hands out a file's layers one after another, each with the bias or batch norm that follows it.

    They are in int16 on a CPU that has the kernels, and otherwise in fp32.
    """

    def __init__(self, path: Path, device: torch.device) -> None:
        model = onnx.load(path, load_external_data=False)
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self._device = device
        self._has_kernels = device.type == "cpu" and kernels.kernel is not None and int16.beats_fp32()
        self._stored = {tensor.name: tensor for tensor in model.graph.initializer}
        nodes = [node for node in model.graph.node if node.op_type != "Identity"]
        # The scale of a layer norm is a product with a vector.
        self._pairs = deque(
            (node, following)
            for node, following in itertools.pairwise(nodes)
            if any(self._stored[name].dims[:] not in ([], [1]) for name in node.input if name in self._stored)
            and node.op_type in (*_WITH_WEIGHTS, "Mul")
        )

    def next_shape(self) -> tuple[int, ...]:
        return tuple(self._stored[self._pairs[0][0].input[1]].dims)

    def weights(self) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
        """Take the next layer's weights, bias and attributes."""
        node, following = self._pairs.popleft()
        (weight,), after = self._tensors_of(node), self._tensors_of(following)
        bias = torch.zeros(len(weight), device=self._device)
        if following.op_type == "Add":
            bias = after[0].flatten()
        elif following.op_type == "BatchNormalization":
            scale, shift, mean, variance = after
            factors = scale * (variance + _attributes_of(following)["epsilon"]).rsqrt()
            weight, bias = weight * factors[:, None, None, None], shift - mean * factors
        return weight, bias, _attributes_of(node)

    def convolution(self, activation: Activation = "none") -> Layer:
        weight, bias, attributes = self.weights()
        padding = attributes.get("pads", [0, 0])[:2]
        return self.convolution_of(weight, bias, activation, attributes["strides"], padding, attributes["group"])

    def convolution_of(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor,
        activation: Activation,
        stride: Any = 1,
        padding: Any = 0,
        groups: int = 1,
    ) -> Layer:
        size: Any = weight.shape[2:]
        layer = nn.Conv2d(weight.shape[1] * groups, len(weight), size, stride, padding, groups=groups, device="meta")
        layer.weight, layer.bias = nn.Parameter(weight.contiguous(), False), nn.Parameter(bias, False)
        if self._has_kernels:
            fused = kernels.Convolution(layer)
            fused.activation = activation
            return fused.forward
        function = _FUNCTIONS[activation]
        return lambda values, residual=None: function(layer(values) if residual is None else layer(values) + residual)

    def max_pool(self) -> Layer:
        """Return the largest of each 2 x 2 pixels."""
        pool = nn.MaxPool2d(2, 1)
        return kernels.MaxPool(pool).forward if self._has_kernels else pool

    def linear(self, activation: Activation = "none") -> Layer:
        """Take a layer that works on (tokens, channels)."""
        weight, bias, _ = self.weights()
        precision = "int16" if self._has_kernels else "fp32"
        return linear_layer(Affine(weight.T.contiguous(), bias), precision, self._device, activation=activation)

    def norm(self, eps: float) -> Layer:
        scale, shift, _ = self.weights()
        return lambda values: F.layer_norm(values, scale.shape, scale, shift, eps)

    def _tensors_of(self, node: onnx.NodeProto) -> list[torch.Tensor]:
        arrays = (onnx.numpy_helper.to_array(self._stored[name]) for name in node.input if name in self._stored)
        return [torch.tensor(array, device=self._device) for array in arrays]


def _attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
