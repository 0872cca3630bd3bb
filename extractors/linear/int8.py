"""Linear layers for inference in int8 on CPUs: through oneDNN, or without VNNI through framebank's kernel.

Nothing is calibrated on data and no scale spans two pictures, so a row depends on its picture alone.
Transformers have a few channels far larger than the rest, which ruin a shared scale. `rotate` mixes
them into all channels, and the rotation is folded into the weights, so it costs nothing at run time.
"""

import functools

import torch
import torch.nn.functional as F

from framebank.errors import UsageError
from framebank.extractors.linear import int16
from framebank.extractors.linear.layers import ONEDNN_ACTIVATIONS, Activation, Affine, cpu_has, kernel_fault
from framebank.spelling import option

# Without VNNI, oneDNN sums pairs of products in 16 bits, which 8-bit weights can overflow.
_WEIGHT_LEVELS = 63
# A rotated, layer-normed token is close to a standard normal: one fixed range serves every token.
_NORM_RANGE = 4.5
# No SiLU or GELU output is below minus this.
_ACTIVATION_FLOOR = 0.28


def check_kernels() -> None:
    """Raise UsageError unless oneDNN's int8 kernels, which are private to torch, work in this release.

    There is no fallback, since int8 rows must be the same on every machine.
    """

    def run(layer: Affine, activation: Activation, tokens: torch.Tensor) -> torch.Tensor:
        step = float(tokens.abs().max()) / 127
        return _Product(layer.weight)(_to_levels(tokens / step), step, 128, layer.bias, activation)

    fault = kernel_fault(run)
    if fault:
        raise UsageError(
            f"the int8 kernels of torch {torch.__version__} fail ({fault}); use {option('precision', 'fp32')}"
        )


def rotate(values: torch.Tensor, within: int | None = None) -> torch.Tensor:
    """Mix the last dimension (in groups of `within`) by a rotation that is its own inverse.

    The rotation is a regular Hadamard matrix, which keeps the all-ones direction, and so commutes with LayerNorm.
    """
    matrix = _hadamard(within or values.shape[-1])
    mixed = values.reshape(-1, len(matrix)).double() @ matrix
    return mixed.reshape(values.shape).to(values.dtype)


def rotate_inputs(layer: Affine, within: int | None = None) -> Affine:
    """Return the layer that gives the same outputs for rotated inputs."""
    return Affine(rotate(layer.weight, within), layer.bias)


def rotate_outputs(layer: Affine, within: int | None = None) -> Affine:
    """Return the layer that gives the same outputs, rotated."""
    return Affine(rotate(layer.weight.T, within).T, rotate(layer.bias, within))


@functools.cache
def _hadamard(width: int) -> torch.Tensor:
    """Return the regular Hadamard matrix whose size is the largest power of 4 that divides `width`."""
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while width % (4 * len(matrix)) == 0:
        matrix = torch.kron(matrix, 0.5 - torch.eye(4, dtype=torch.float64))
    return matrix


def _weight_levels(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Round a weight matrix to integers, and return them with the scale of each output."""
    scales = (weight.abs().amax(1) / _WEIGHT_LEVELS).clamp_min(1e-12)
    return (weight / scales[:, None]).round_(), scales


def _in_kernel(layer: Affine) -> int16.PackedLayer | None:
    """Pack a layer for framebank's kernel on processors where that beats oneDNN. Both round in the same way."""
    if int16.instruction_set() != "avx2" or cpu_has("avx512_f"):
        return None
    integers, scales = _weight_levels(layer.weight)
    return int16.PackedLayer(integers.to(torch.int8), layer.bias, scales)


class _Product:
    """A weight matrix, rounded to int8 with one scale per output, that multiplies uint8 levels."""

    def __init__(self, weight: torch.Tensor) -> None:
        integers, self._scales = _weight_levels(weight)
        self.row_sums = (integers.sum(1) * self._scales).float()
        self._scales = self._scales.float()
        self._packed = torch.ops.onednn.qlinear_prepack(integers.to(torch.int8).contiguous(), None)
        self._zeros = torch.zeros(len(weight), dtype=torch.long)

    def __call__(
        self,
        levels: torch.Tensor,
        scale: float = 1.0,
        zero_level: int = 0,
        bias: torch.Tensor | None = None,
        activation: Activation = "none",
    ) -> torch.Tensor:
        """Return the layer's fp32 outputs for the inputs `(levels - zero_level) * scale`."""
        name, algorithm = ONEDNN_ACTIVATIONS[activation]
        quantised_input = (levels, scale, zero_level)
        quantised_weight = (self._packed, self._scales, self._zeros)
        # A scale of 1 and a zero level of 0 leave the output as it is.
        float_output = (1.0, 0, torch.float32)
        return torch.ops.onednn.qlinear_pointwise(
            *quantised_input, *quantised_weight, bias, *float_output, name, [], algorithm
        )


def _to_levels(values: torch.Tensor) -> torch.Tensor:
    """Round values in [-128, 127] to uint8 levels around 128. torch casts to int8 twice as fast."""
    # Flipping the sign bit adds 128.
    return values.round_().to(torch.int8).view(torch.uint8).bitwise_xor_(128)


class QuantisedNormLinear:
    """LayerNorm without scale or shift, a linear layer, and an activation."""

    def __init__(self, layer: Affine, eps: float, activation: Activation) -> None:
        self._product = _in_kernel(layer) or _Product(layer.weight)
        self._bias = layer.bias.float()
        self._gain = torch.full(layer.weight.shape[1:], 127 / _NORM_RANGE)
        self._eps = eps
        self._activation = activation

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        if isinstance(self._product, int16.PackedLayer):
            return self._product(tokens, self._activation, self._eps, fixed_step=_NORM_RANGE / 127)
        values = F.layer_norm(tokens, self._gain.shape, self._gain, eps=self._eps).clamp_(-128, 127)
        return self._product(_to_levels(values), _NORM_RANGE / 127, 128, self._bias, self._activation)


class QuantisedLinear:
    """A linear layer with one scale per token. It overwrites its input."""

    def __init__(self, layer: Affine, after_activation: bool) -> None:
        self._product = _in_kernel(layer) or _Product(layer.weight)
        self._bias = layer.bias.float()
        self._after_activation = after_activation

    def __call__(self, values: torch.Tensor, add_to: torch.Tensor) -> torch.Tensor:
        """Add the layer's outputs to `add_to` in place, and return that."""
        if isinstance(self._product, int16.PackedLayer):
            return self._product(values, add_to=add_to, floor=_ACTIVATION_FLOOR if self._after_activation else 0)
        return add_to.add_(self._outputs(self._product, values))

    def _outputs(self, product: _Product, values: torch.Tensor) -> torch.Tensor:
        largest = values.amax(-1, keepdim=True)
        if not self._after_activation:
            step = torch.maximum(largest, -values.amin(-1, keepdim=True)).clamp_min_(1e-12).div_(127)
            return product(_to_levels(values.div_(step)), 1.0, 128).mul_(step).add_(self._bias)
        # Activations are lopsided, so each token gets a separate zero level. Most of them are near zero,
        # which therefore has to be a level exactly.
        # Two of the 255 steps are spare, for rounding the zero level up and the values to the nearest.
        step = largest.clamp_min_(0).add_(_ACTIVATION_FLOOR).div_(253)
        zero_level = (_ACTIVATION_FLOOR / step).ceil_()
        levels = _to_levels(torch.addcdiv(zero_level - 128, values, step, out=values))
        # The kernel takes one zero level for all tokens, so each token's is subtracted afterwards.
        products = product(levels).addcmul_(zero_level, product.row_sums, value=-1)
        return products.mul_(step).add_(self._bias)


class PixelLinear:
    """A linear layer on uint8 pixels, which need no rounding. Two 7-bit terms hold each weight."""

    def __init__(self, layer: Affine) -> None:
        step = (layer.weight.abs().amax(1, keepdim=True) / _WEIGHT_LEVELS).clamp_min(1e-12)
        coarse = (layer.weight / step).round() * step
        self._coarse, self._fine = _Product(coarse), _Product(layer.weight - coarse)
        self._bias = layer.bias.float()

    def __call__(self, patches: torch.Tensor) -> torch.Tensor:
        return self._coarse(patches, 1.0, 128, self._bias).add_(self._fine(patches, 1.0, 128))
