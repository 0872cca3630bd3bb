"""The two networks of PP-OCRv6 small. Each takes a uint8 RGB picture (height, width, 3), and any thread may call it."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from framebank.extractors.ocr.layers import Layer, StoredLayers

DETECTOR_STRIDE = 32
"""The sides of the detector's input are multiples of this."""
LINE_HEIGHT = 48
"""The height of the recogniser's input."""
_ATTENTION_HEADS = 8


class _Stem:
    """Shrinks a picture to a quarter of its sides."""

    def __init__(self, stored: StoredLayers, device: torch.device) -> None:
        self._device = device
        # The networks were trained on BGR.
        weight, bias, _ = stored.weights()
        self._first = stored.convolution_of(weight.flip(1), bias, "relu", stride=2, padding=1)
        self._narrow, self._widen, self._second, self._last = (stored.convolution("relu") for _ in range(4))
        self._pool = stored.max_pool()

    def __call__(self, pixels: np.ndarray) -> torch.Tensor:
        levels = torch.from_numpy(pixels).to(self._device)[None].float().mul_(2 / 255).sub_(1)
        padded = _padded(self._first(levels.permute(0, 3, 1, 2)))
        branches = self._pool(padded), self._widen(_padded(self._narrow(padded)))
        return self._last(self._second(torch.cat(branches, 1)))


def _padded(values: torch.Tensor) -> torch.Tensor:
    """Add a row and a column of zeros, so that a window of 2 x 2 keeps the size."""
    count, channels, height, width = values.shape
    padded = values.new_empty(count, height + 1, width + 1, channels).permute(0, 3, 1, 2)
    padded[..., :-1, :-1], padded[..., -1, :], padded[..., -1] = values, 0, 0
    return padded


class _Gate:
    """Squeeze and excitation: scales each channel, in place, by what the whole picture holds."""

    def __init__(self, stored: StoredLayers, slope: float, least: float = 0) -> None:
        self._squeeze, self._excite = stored.convolution("relu"), stored.convolution()
        self._slope, self._least = slope, least

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        means = values.permute(0, 2, 3, 1).flatten(1, 2).mean(1)[..., None, None]
        return values.mul_((self._excite(self._squeeze(means)) * self._slope + 0.5).clamp_(0, 1) + self._least)


class _Block:
    """A block of PP-LCNetV4."""

    def __init__(self, stored: StoredLayers) -> None:
        inputs = stored.next_shape()[0]
        self._mix = stored.convolution()
        self._gate = _Gate(stored, 1 / 6) if stored.next_shape()[0] < inputs else None
        self._expand = stored.convolution("gelu")
        self._has_residual = stored.next_shape()[0] == inputs
        self._project = stored.convolution()

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        values = self._gate(self._mix(values)) if self._gate else self._mix(values)
        return self._project(self._expand(values), values if self._has_residual else None)


def _through(layers: list[_Block] | list[Layer], values: torch.Tensor) -> torch.Tensor:
    for layer in layers:
        values = layer(values)
    return values


class Detector:
    """Gives each pixel the probability that it lies in the core of a line of text."""

    def __init__(self, path: Path, device: torch.device) -> None:
        stored = StoredLayers(path, device)
        self._stem = _Stem(stored, device)
        self._stages = [[_Block(stored) for _ in range(count)] for count in (2, 3, 5, 3)]
        # The pyramid's layers go from the coarsest level to the finest.
        self._inward: list[list[Layer]] = [[stored.convolution(), _Gate(stored, 0.2, 1)] for _ in self._stages]
        self._outward: list[list[Layer]] = [
            [stored.convolution(), stored.convolution(), _Gate(stored, 0.2, 1)] for _ in self._stages
        ]
        self._head = stored.convolution("relu")
        # Two transposed convolutions make 4 x 4 pixels of each. Here those pixels are channels until the end.
        weight, bias, _ = stored.weights()
        self._double = stored.convolution_of(
            weight.permute(2, 3, 1, 0).flatten(0, 2)[..., None, None], bias.repeat(4), "relu"
        )
        weight, bias, _ = stored.weights()
        of_quarters = torch.block_diag(*[weight.flatten(1).T] * 4)
        in_rows = of_quarters.unflatten(0, (2, 2, 2, 2)).transpose(1, 2).flatten(0, 3)
        self._double_again = stored.convolution_of(in_rows[..., None, None], bias.repeat(16), "none")

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        levels = [self._stem(pixels)]
        for stage in self._stages:
            levels.append(_through(stage, levels[-1]))
        outputs, above = [], None
        for inward, outward, factor in zip(self._inward, self._outward, (8, 4, 2, 1), strict=True):
            level = _through(inward, levels.pop())
            above = level if above is None else level.add_(F.interpolate(above, scale_factor=2))
            outputs.append(F.interpolate(_through(outward, above), scale_factor=factor))
        logits = self._double_again(self._double(self._head(torch.cat(outputs, 1))))
        squares = logits[0].permute(1, 2, 0).sigmoid().unflatten(2, (4, 4))
        return squares.transpose(1, 2).reshape(pixels.shape[:2]).cpu().numpy()


class _Attention:
    """A transformer's block."""

    def __init__(self, stored: StoredLayers) -> None:
        self._norm, self._inward, self._outward = stored.norm(1e-5), stored.linear(), stored.linear()
        self._second_norm, self._expand, self._project = stored.norm(1e-5), stored.linear("silu"), stored.linear()

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        by_head = self._inward(self._norm(tokens)).unflatten(1, (3, _ATTENTION_HEADS, -1)).permute(1, 2, 0, 3)
        attended = F.scaled_dot_product_attention(*by_head[:, None])[0]
        tokens = tokens + self._outward(attended.transpose(0, 1).flatten(1))
        return tokens + self._project(self._expand(self._second_norm(tokens)))


class Recogniser:
    """Gives each eight columns of a line the probability of each of `symbols`."""

    def __init__(self, path: Path, device: torch.device) -> None:
        stored = StoredLayers(path, device)
        self.symbols = ["", *stored.metadata["character"].removesuffix("\n").split("\n"), " "]
        """The first is the blank that parts two characters, and the last is the space."""
        self._stem = _Stem(stored, device)
        self._blocks = [_Block(stored) for _ in range(13)]
        self._skip, self._narrow, self._local = (stored.convolution("silu") for _ in range(3))
        self._attention: list[Layer] = [_Attention(stored), _Attention(stored), stored.norm(1e-6)]
        self._head = stored.linear()

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        columns = F.avg_pool2d(_through(self._blocks, self._stem(pixels)), (3, 2))
        narrowed = self._narrow(columns)
        tokens = _through(self._attention, (narrowed + self._local(narrowed))[0, :, 0].T.contiguous())
        logits = self._head(tokens + self._skip(columns)[0, :, 0].T)
        # The clamp keeps out subnormal numbers, which would take a third of the time.
        odds = logits.sub_(logits.amax(1, keepdim=True)).clamp_(min=-30).exp_()
        return odds.div_(odds.sum(1, keepdim=True)).cpu().numpy()
