"""BEiT, from a checkpoint in timm's layout. Its feature is the normed mean of the patch tokens."""

import functools

import torch
from timm.models.beit import gen_relative_position_index

from framebank.extractors.base import Checkpoint, Extractor, Preprocess
from framebank.extractors.linear.layers import Norm, exact_dtype
from framebank.extractors.transformer.block import BlockWeights, TransformerShape
from framebank.extractors.transformer.vit import VisionTransformer
from framebank.extractors.weights.state import TensorReader, count_of, read_state, renamed

_GRID = (14, 14)
_EPS = 1e-6


def _block(tensors: TensorReader, number: int) -> BlockWeights:
    prefix = f"blocks.{number}"
    biases = tensors[f"{prefix}.attn.relative_position_bias_table"]
    return BlockWeights(
        attention_norm=tensors.affine(f"{prefix}.norm1"),
        qkv=(tensors.qkv(f"{prefix}.attn"),),
        out=tensors.affine(f"{prefix}.attn.proj"),
        mlp_norm=tensors.affine(f"{prefix}.norm2"),
        up=tensors.affine(f"{prefix}.mlp.fc1"),
        down=tensors.affine(f"{prefix}.mlp.fc2"),
        attention_bias=biases.T[:, gen_relative_position_index(_GRID)],
    ).with_scaled_branches(tensors[f"{prefix}.gamma_1"], tensors[f"{prefix}.gamma_2"])


class Beit(Extractor):
    """BEiT without its classifier, at the width and depth of the checkpoint."""

    preprocess = Preprocess((224, 224), 248, "bicubic", (0.5,) * 3, (0.5,) * 3)
    half_is_safe = True
    has_int16 = has_int8 = True

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        super().__init__(checkpoint, device, precision)
        state = renamed(read_state(checkpoint.weights), [], discard=r"^head\.|relative_position_index")
        self.dim = state["cls_token"].shape[-1]
        tensors = TensorReader(state)
        self._transformer = VisionTransformer(
            self,
            TransformerShape(self.dim // 64, _EPS, "gelu"),
            patches=tensors.affine("patch_embed.proj"),
            # Its positions are in the attention's biases.
            positions=torch.zeros(1 + _GRID[0] * _GRID[1], 1),
            read_block=functools.partial(_block, tensors),
            depth=count_of(state, "blocks."),
            class_token=tensors["cls_token"].flatten(),
            keeps_patches=True,
            sums_in_fp32=True,
        )
        self._norm = Norm(_EPS, tensors.affine("fc_norm").to(device, exact_dtype(self.precision), copy=True))
        tensors.check_all_read()
        self.batch_size = self._transformer.batch_size

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        return self._norm(self._transformer(pixels)[:, 1:].mean(1, dtype=exact_dtype(self.precision)))

    def _half_is_measured(self) -> bool:
        return False
