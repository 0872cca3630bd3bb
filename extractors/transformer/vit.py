"""A pre-norm vision transformer arranged for inference speed, shared by CLIP, SigLIP, ViT and DINOv2."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F

from framebank.extractors.base import Extractor
from framebank.extractors.linear import int8, layers
from framebank.extractors.linear.layers import Affine, Norm
from framebank.extractors.linear.precision import linear_layer
from framebank.extractors.transformer.block import BlockWeights, TransformerBlock, TransformerShape, torch_attention

# The tokens in a batch on a GPU, which is fully used from about this many.
_GPU_TOKENS = 6400


class VisionTransformer:
    """A transformer that turns uint8 pixels into the last block's tokens.

    With a `class_token` only that token is returned, and only that token goes through the last block.
    `read_block` is called for each of `depth` blocks in turn, so that one block's unpacked weights are held at a time.
    """

    def __init__(
        self,
        model: Extractor,
        shape: TransformerShape,
        patches: Affine,
        positions: torch.Tensor,
        read_block: Callable[[int], BlockWeights],
        depth: int,
        class_token: torch.Tensor | None = None,
        input_norm: Affine | None = None,
    ) -> None:
        # bf16 has too few digits for the sum of all blocks, so only the products are in bf16.
        self._dtype = torch.float32 if model.precision == "bf16" else model.dtype
        self._is_int8 = model.precision == "int8"
        if self._is_int8:
            int8.check_kernels()
        self._patch_size = patches.weight.shape[-1]
        height, width = model.preprocess.size
        if (height // self._patch_size) * (width // self._patch_size) + (class_token is not None) != len(positions):
            raise ValueError(f"its pictures are resized to {width}x{height}, but its weights are for another size")
        embedding = _fold_normalisation(patches, model.preprocess.mean, model.preprocess.std)
        self._embed = linear_layer(embedding, model.precision, model.device, inputs="pixels")
        self._positions = positions.to(model.device, self._dtype, copy=True)
        self._class_token = None if class_token is None else class_token.to(model.device, self._dtype, copy=True)
        input_norm = input_norm and input_norm.to(model.device, self._dtype, copy=True)
        self._input_norm = None if input_norm is None else Norm(shape.eps, input_norm)
        self._attend = functools.partial(torch_attention, heads=shape.heads)
        pools = [
            _class_token_of if class_token is not None and number == depth - 1 else None for number in range(depth)
        ]
        self._blocks = [
            (_fast_block(read_block(number), shape, model, pool is not None), pool) for number, pool in enumerate(pools)
        ]
        batch_tokens = layers.CPU_TOKENS if model.device.type == "cpu" else _GPU_TOKENS
        self.batch_size = max(1, batch_tokens // len(positions))
        self._fixed_batch = model.device.type == "cpu" and model.precision != "int16"

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        if not self._fixed_batch:
            return self._forward(pixels)
        # MKL packs weights for one batch size. A fixed size also fixes the order of summation, and so a row's bits.
        blank_pictures = -len(pixels) % self.batch_size
        # The pairs run from the last dimension to the first, so this pads only the end of the batch.
        padded = F.pad(pixels, (0, 0, 0, 0, 0, 0, 0, blank_pictures))
        return torch.cat([self._forward(batch) for batch in padded.split(self.batch_size)])[: len(pixels)]

    def _forward(self, pixels: torch.Tensor) -> torch.Tensor:
        patch_size = self._patch_size
        # The grid is (picture, row, column, channel, y, x).
        grid = pixels.unfold(2, patch_size, patch_size).unfold(3, patch_size, patch_size).permute(0, 2, 3, 1, 4, 5)
        patches = grid.reshape(len(pixels), -1, 3 * patch_size * patch_size)
        tokens = self._embed(patches if self._is_int8 else patches.to(self._dtype).sub_(128)).to(self._dtype)
        if self._class_token is not None:
            tokens = torch.cat([self._class_token.expand(len(tokens), 1, -1), tokens], dim=1)
        tokens += self._positions
        if self._input_norm is not None:
            tokens = self._input_norm(tokens)
        if self._is_int8:
            tokens = int8.rotate(tokens)
        for block, pool in self._blocks:
            tokens = block(tokens, self._attend, pool)
        return int8.rotate(tokens) if self._is_int8 else tokens


def _fold_normalisation(patches: Affine, mean: tuple[float, ...], std: tuple[float, ...]) -> Affine:
    """Return the normalisation and the patch convolution as one linear layer on pixels less 128."""
    centre, deviation = (255 * torch.tensor(values, dtype=torch.float64).view(3, 1, 1) for values in (mean, std))
    weight = patches.weight.double() / deviation
    return Affine(weight.flatten(1), patches.bias + (weight * (128 - centre)).sum((1, 2, 3)))


def _fast_block(
    weights: BlockWeights, shape: TransformerShape, model: Extractor, is_pooled: bool
) -> TransformerBlock[torch.Tensor]:
    """Build a block with all that is constant folded into its weights, and one product for queries, keys and values."""
    if shape.activation == "quick_gelu":
        weights, shape = weights.with_quick_gelu_as_silu(), replace(shape, activation="silu")
    weights = weights.with_joined_qkv().to(layers.exact_dtype(model.precision)).with_folded_norms()
    width = len(weights.out.bias)
    if model.precision == "int8":
        weights = _with_rotated_values(weights, width // shape.heads)
    if is_pooled:
        # All tokens give keys and values, but only the class token needs a query.
        (qkv,) = weights.qkv
        weights = replace(weights, qkv=(qkv.outputs(slice(width)), qkv.outputs(slice(width, None))))
    if model.precision == "int8":
        weights = _for_rotated_tokens(weights)
    return TransformerBlock(weights, shape, model.precision, model.device)


def _with_rotated_values(weights: BlockWeights, head_width: int) -> BlockWeights:
    """Rotate each head's values, and undo that in `out`. Attention is linear in the values, so its result stays."""
    (qkv,), values_start = weights.qkv, 2 * len(weights.out.bias)
    values = int8.rotate_outputs(qkv.outputs(slice(values_start, None)), head_width)
    qkv = Affine.joined([qkv.outputs(slice(values_start)), values])
    return replace(weights, qkv=(qkv,), out=int8.rotate_inputs(weights.out, head_width))


def _for_rotated_tokens(weights: BlockWeights) -> BlockWeights:
    """Return the weights of a block that takes and gives tokens under `int8.rotate`."""
    return replace(
        weights,
        qkv=tuple(map(int8.rotate_inputs, weights.qkv)),
        out=int8.rotate_outputs(weights.out),
        up=int8.rotate_inputs(weights.up),
        down=int8.rotate_outputs(weights.down),
    )


def _class_token_of(tokens: torch.Tensor) -> torch.Tensor:
    return tokens[:, :1].contiguous()
