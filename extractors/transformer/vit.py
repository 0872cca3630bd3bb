"""A pre-norm vision transformer arranged for inference speed, shared by CLIP, SigLIP, BLIP, BEiT and others."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import torch
import torch.nn.functional as F

from framebank.extractors.base import Checkpoint, Preprocess
from framebank.extractors.linear import int8, layers
from framebank.extractors.linear.layers import Affine, Norm
from framebank.extractors.linear.precision import linear_layer
from framebank.extractors.mixes import EVERY_LAYER, Mix, measured_mix
from framebank.extractors.transformer.attention import kernel_attention, torch_attention
from framebank.extractors.transformer.block import BlockWeights, Int8Layers, TransformerBlock, TransformerShape

# The tokens in a batch on a GPU, which is fully used from about this many.
_GPU_TOKENS = 6400


class VisionModel(Protocol):
    """The extractor or captioner that a vision transformer is built for."""

    checkpoint: Checkpoint
    device: torch.device
    precision: str
    preprocess: Preprocess


class VisionTransformer:
    """A transformer that turns uint8 pixels into the last block's tokens.

    With a `class_token` only that token is returned, and only that token goes through the last block, unless it
    `keeps_patches`. `read_block` is called for each of `depth` blocks in turn. With `sums_in_fp32`, only the products
    are in fp16, for weights whose sum of all blocks may be beyond its range.
    """

    def __init__(
        self,
        model: VisionModel,
        shape: TransformerShape,
        patches: Affine,
        positions: torch.Tensor,
        read_block: Callable[[int], BlockWeights],
        depth: int,
        class_token: torch.Tensor | None = None,
        input_norm: Affine | None = None,
        keeps_patches: bool = False,
        sums_in_fp32: bool = False,
    ) -> None:
        self._device = model.device
        self._precision = "int16" if model.precision in layers.INTEGER_PRECISIONS else model.precision
        # bf16 has too few digits for the sum of all blocks.
        self._dtype = torch.float32 if sums_in_fp32 or model.precision == "bf16" else layers.dtype_of(model.precision)
        self._patch_size = patches.weight.shape[-1]
        height, width = model.preprocess.size
        if (height // self._patch_size) * (width // self._patch_size) + (class_token is not None) != len(positions):
            raise ValueError(f"its pictures are resized to {width}x{height}, but its weights are for another size")
        embedding = _fold_normalisation(patches, model.preprocess.mean, model.preprocess.std)
        self._embed = linear_layer(embedding, self._precision, model.device)
        self._positions = positions.to(model.device, self._dtype, copy=True)
        self._class_token = None if class_token is None else class_token.to(model.device, self._dtype, copy=True)
        input_norm = input_norm and input_norm.to(model.device, self._dtype, copy=True)
        self._input_norm = None if input_norm is None else Norm(shape.eps, input_norm)
        mix = _mix_of(model)
        in_int8 = functools.partial(int8.Int8Linear, class_tokens=int(class_token is not None))
        self._blocks = []
        for number in range(depth):
            int8_layers = {name: in_int8 for name, first in mix._asdict().items() if number >= first} if mix else {}
            is_pooled = number == depth - 1 and class_token is not None and not keeps_patches
            self._blocks.append(self._fast_block(read_block(number), shape, int8_layers, is_pooled))
        batch_tokens = layers.CPU_TOKENS if model.device.type == "cpu" else _GPU_TOKENS
        self.batch_size = max(1, batch_tokens // len(positions))

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        if self._device.type != "cpu":
            return self._forward(pixels)
        # MKL packs weights for one batch size. A fixed size also fixes the order of summation, and so a row's bits.
        blank_pictures = 0 if self._precision == "int16" else -len(pixels) % self.batch_size
        # The pairs run from the last dimension to the first, so this pads only the end of the batch.
        padded = F.pad(pixels, (0, 0, 0, 0, 0, 0, 0, blank_pictures))
        return torch.cat([self._forward(batch) for batch in padded.split(self.batch_size)])[: len(pixels)]

    def _forward(self, pixels: torch.Tensor) -> torch.Tensor:
        patch_size = self._patch_size
        # The grid is (picture, row, column, channel, y, x).
        grid = pixels.unfold(2, patch_size, patch_size).unfold(3, patch_size, patch_size).permute(0, 2, 3, 1, 4, 5)
        patches = grid.reshape(len(pixels), -1, 3 * patch_size * patch_size)
        tokens = self._embed(patches.to(self._dtype).sub_(128)).to(self._dtype)
        if self._class_token is not None:
            tokens = torch.cat([self._class_token.expand(len(tokens), 1, -1), tokens], dim=1)
        tokens += self._positions
        if self._input_norm is not None:
            tokens = self._input_norm(tokens)
        for block in self._blocks:
            tokens = block(tokens)
        return tokens

    def _fast_block(
        self, weights: BlockWeights, shape: TransformerShape, int8_layers: Int8Layers, is_pooled: bool
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        """Build a block with all that is constant folded into its weights, and with its projections joined."""
        if shape.activation == "quick_gelu" and self._precision != "int16":  # the kernel has it
            weights, shape = weights.with_quick_gelu_as_silu(), replace(shape, activation="silu")
        weights = weights.with_joined_qkv().with_folded_norms()
        if is_pooled:
            # All tokens give keys and values, but only the class token needs a query.
            (qkv,), width = weights.qkv, len(weights.out.bias)
            weights = replace(weights, qkv=(qkv.outputs(slice(width)), qkv.outputs(slice(width, None))))
        bias = weights.attention_bias
        attend = functools.partial(
            kernel_attention if self._precision == "int16" else torch_attention,
            heads=shape.heads,
            mask=None if bias is None else bias.to(self._device, layers.dtype_of(self._precision)).contiguous(),
        )
        block = TransformerBlock[torch.Tensor](weights, shape, self._precision, self._device, int8_layers)
        return functools.partial(block, attend=attend, pool=_class_token_of if is_pooled else None)


def resized_positions(positions: torch.Tensor, grid: Sequence[int]) -> torch.Tensor:
    """Return the position embeddings of a class token and a square of patches, for this many rows and columns."""
    side = math.isqrt(len(positions) - 1)
    resized = F.interpolate(positions[1:].T.reshape(1, -1, side, side), list(grid), mode="bicubic")
    return torch.cat([positions[:1], resized[0].flatten(1).T])


def _mix_of(model: VisionModel) -> Mix | None:
    if model.precision == "mixed":
        return measured_mix(model.checkpoint.digest)
    return EVERY_LAYER if model.precision == "int8" else None


def _fold_normalisation(patches: Affine, mean: tuple[float, ...], std: tuple[float, ...]) -> Affine:
    """Return the normalisation and the patch convolution as one linear layer on pixels less 128."""
    centre, deviation = (255 * torch.tensor(values, dtype=torch.float64).view(3, 1, 1) for values in (mean, std))
    weight = patches.weight.double() / deviation
    return Affine(weight.flatten(1), patches.bias + (weight * (128 - centre)).sum((1, 2, 3)))


def _class_token_of(tokens: torch.Tensor) -> torch.Tensor:
    return tokens[:, :1].contiguous()
