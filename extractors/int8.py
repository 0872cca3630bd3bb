"""Linear layers for inference in int8 on CPUs, through oneDNN.

Nothing is calibrated on data and no scale spans two pictures, so a row depends on its picture alone.
Transformers have a few channels far larger than the rest, which ruin a shared scale. `spread` rotates
them over all channels, and the rotation is folded into the weights, so it costs nothing at run time.
"""

import functools

import torch
import torch.nn.functional as F

from framebank.extractors.layers import ONEDNN_ACTIVATIONS, Activation, Affine

# Without VNNI, oneDNN sums pairs of products in 16 bits, which 8-bit weights can overflow.
_WEIGHT_LEVELS = 63
# A spread, layer-normed token is close to a standard normal: one fixed range serves every token.
_NORM_RANGE = 4.5
# No SiLU or GELU output is below minus this.
_ACTIVATION_FLOOR = 0.28


def spread(values: torch.Tensor, within: int | None = None) -> torch.Tensor:
    """Mix the last dimension (in groups of `within`) by a rotation that is its own inverse.

    It is a regular Hadamard matrix, which keeps the all-ones direction, and so commutes with LayerNorm.
    """
    matrix = _hadamard(within or values.shape[-1])
    mixed = values.reshape(-1, len(matrix)).double() @ matrix
    return mixed.reshape(values.shape).to(values.dtype)


@functools.cache
def _hadamard(width: int) -> torch.Tensor:
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while width % (4 * len(matrix)) == 0:
        matrix = torch.kron(matrix, 0.5 - torch.eye(4, dtype=torch.float64))
    return matrix


class _Product:
    def __init__(self, weight: torch.Tensor, levels: int = _WEIGHT_LEVELS) -> None:
        self._scales = (weight.abs().amax(1) / levels).clamp_min(1e-12)
        integers = (weight / self._scales[:, None]).round_()
        self.row_sums = (integers.sum(1) * self._scales).float()
        self._scales = self._scales.float()
        self._packed = torch.ops.onednn.qlinear_prepack(integers.to(torch.int8).contiguous(), None)
        self._zeros = torch.zeros(len(weight), dtype=torch.long)

    def __call__(
        self,
        levels: torch.Tensor,
        scale: float = 1.0,
        zero: int = 0,
        bias: torch.Tensor | None = None,
        activation: Activation = "none",
    ) -> torch.Tensor:
        name, algorithm = ONEDNN_ACTIVATIONS[activation]
        return torch.ops.onednn.qlinear_pointwise(
            *(levels, scale, zero, self._packed, self._scales, self._zeros, bias),
            *(1.0, 0, torch.float32, name, [], algorithm),
        )


def _to_levels(values: torch.Tensor) -> torch.Tensor:
    """Round values in [-128, 127] to uint8 levels around 128. torch casts to int8 twice as fast."""
    return values.round_().to(torch.int8).view(torch.uint8).bitwise_xor_(128)


class NormLinear:
    """LayerNorm without scale or shift, a linear layer, and an activation."""

    def __init__(self, layer: Affine, eps: float, activation: Activation) -> None:
        self._product = _Product(layer.weight)
        self._bias = layer.bias.float()
        self._gain = torch.full(layer.weight.shape[1:], 127 / _NORM_RANGE)
        self._eps = eps
        self._activation = activation

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        values = F.layer_norm(tokens, self._gain.shape, self._gain, eps=self._eps).clamp_(-128, 127)
        return self._product(_to_levels(values), _NORM_RANGE / 127, 128, self._bias, self._activation)


class Linear:
    """A linear layer with one scale per token. It overwrites its input."""

    def __init__(self, layer: Affine, after_activation: bool) -> None:
        self._product = _Product(layer.weight)
        self._bias = layer.bias.float()
        self._after_activation = after_activation

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        top = values.amax(-1, keepdim=True)
        if not self._after_activation:
            step = torch.maximum(top, -values.amin(-1, keepdim=True)).clamp_min_(1e-12).div_(127)
            return self._product(_to_levels(values.div_(step)), 1.0, 128).mul_(step).add_(self._bias)
        # Activations are lopsided, so each token gets its own zero level. Most of them are near zero,
        # which therefore has to be a level exactly.
        step = top.clamp_min_(0).add_(_ACTIVATION_FLOOR).div_(253)
        zero = (_ACTIVATION_FLOOR / step).ceil_()
        levels = _to_levels(torch.addcdiv(zero - 128, values, step, out=values))
        return self._product(levels).addcmul_(zero, self._product.row_sums, value=-1).mul_(step).add_(self._bias)


class PixelLinear:
    """A linear layer on uint8 pixels, which need no rounding. Two 7-bit terms hold each weight."""

    def __init__(self, layer: Affine) -> None:
        step = (layer.weight.abs().amax(1, keepdim=True) / _WEIGHT_LEVELS).clamp_min(1e-12)
        coarse = (layer.weight / step).round() * step
        self._coarse, self._fine = _Product(coarse), _Product(layer.weight - coarse)
        self._bias = layer.bias.float()

    def __call__(self, patches: torch.Tensor) -> torch.Tensor:
        return self._coarse(patches, 1.0, 128, self._bias).add_(self._fine(patches, 1.0, 128))
