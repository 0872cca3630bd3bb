"""What BLIP and BLIP-2 share: LAVIS's tensor names, its treatment of text, and the vision transformer."""

import functools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import BertWordPieceTokenizer

from framebank.extractors.backbones.modules import ModuleExtractor
from framebank.extractors.base import CLIP_MEAN, CLIP_STD, Extractor, Preprocess
from framebank.extractors.linear.layers import Norm
from framebank.extractors.transformer.block import BlockWeights, TransformerShape
from framebank.extractors.transformer.vit import VisionModel, VisionTransformer, resized_positions
from framebank.extractors.weights.state import State, TensorReader, check_nothing_left, count_of, take

VISION_NAMES = (
    (r"^visual_encoder\.cls_token", "vision_model.embeddings.class_embedding"),
    (r"^visual_encoder\.pos_embed", "vision_model.embeddings.position_embedding"),
    (r"^visual_encoder\.patch_embed\.proj\.", "vision_model.embeddings.patch_embedding."),
    (r"^(visual_encoder\.norm|ln_vision)\.", "vision_model.post_layernorm."),
    (r"^(visual_encoder\.blocks\.\d+)\.norm(\d)\.", r"\1.layer_norm\2."),
    (r"^(visual_encoder\.blocks\.\d+)\.attn\.proj\.", r"\1.attn.projection."),
    (r"^(visual_encoder\.blocks\.\d+)\.attn\.", r"\1.self_attn."),
    (r"^visual_encoder\.blocks\.", "vision_model.encoder.layers."),
)
_MAX_WORDS = 50
_PATCHES = "vision_model.embeddings.patch_embedding"
_POSITIONS = "vision_model.embeddings.position_embedding"
_BLOCKS = "vision_model.encoder.layers."
_EPS = 1e-6


def vision_input(state: State, side: int | None) -> tuple[Preprocess, int]:
    """Return the preprocessing and the width of the state's vision transformer, by default at the checkpoint's side."""
    width, _, patch, _ = state[f"{_PATCHES}.weight"].shape
    return squashed(patch * (side // patch if side else math.isqrt(state[_POSITIONS].shape[1] - 1))), width


class VisionTower:
    """The vision transformer and its last norm, from uint8 pixels to fp32 tokens. It takes its tensors from the state.

    Nothing is taken from a config file: published ones have carried wrong head counts and epsilons.
    """

    def __init__(
        self, model: VisionModel, state: State, head_width: int = 64, last_eps: float = _EPS, keeps_patches: bool = True
    ) -> None:
        depth, tensors = count_of(state, _BLOCKS), TensorReader(state)
        patches = tensors.affine(_PATCHES)
        width, _, patch, _ = patches.weight.shape
        self._transformer = VisionTransformer(
            model,
            TransformerShape(width // head_width, _EPS, "gelu"),
            patches,
            resized_positions(tensors[_POSITIONS][0], [length // patch for length in model.preprocess.size]),
            read_block=functools.partial(_block, tensors),
            depth=depth,
            class_token=tensors["vision_model.embeddings.class_embedding"].flatten(),
            keeps_patches=keeps_patches,
            sums_in_fp32=True,
        )
        self._norm = Norm(last_eps, tensors.affine("vision_model.post_layernorm").to(model.device, copy=True))
        check_nothing_left(take(state, "vision_model."))

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        return self._norm(self._transformer(pixels))


def _block(tensors: TensorReader, number: int) -> BlockWeights:
    prefix = f"{_BLOCKS}{number}"
    return BlockWeights(
        attention_norm=tensors.affine(f"{prefix}.layer_norm1"),
        qkv=(tensors.qkv(f"{prefix}.self_attn"),),
        out=tensors.affine(f"{prefix}.self_attn.projection"),
        mlp_norm=tensors.affine(f"{prefix}.layer_norm2"),
        up=tensors.affine(f"{prefix}.mlp.fc1"),
        down=tensors.affine(f"{prefix}.mlp.fc2"),
    )


class LavisExtractor(ModuleExtractor):
    """A model with a `VisionTower`, which alone runs in half precision or in int8."""

    has_int8 = True

    def _in_fp32(self) -> Extractor:
        # A tower is built for one precision.
        return Extractor._in_fp32(self)


def bert_settings(state: State, intermediate: str = "intermediate") -> dict[str, Any]:
    """Return the widths, depth and head count of the BERT encoder that has these tensors."""
    mlp_width, width = state[f"encoder.layer.0.{intermediate}.dense.weight"].shape
    depth = count_of(state, "encoder.layer.")
    return {
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": depth,
        "num_attention_heads": width // 64,
    }


def embedding_settings(state: State) -> dict[str, int]:
    """Return the vocabulary size and the longest input of the BERT embeddings that have these tensors."""
    words, positions = (len(state[f"embeddings.{kind}_embeddings.weight"]) for kind in ("word", "position"))
    return {"vocab_size": words, "max_position_embeddings": positions}


def squashed(side: int) -> Preprocess:
    """Return LAVIS's preprocessing, which squashes a picture to a square without cropping it."""
    return Preprocess((side, side), (side, side), "bicubic", CLIP_MEAN, CLIP_STD)


def cleaned(text: str) -> str:
    """Return the text as LAVIS's `blip_caption` processor leaves it."""
    return " ".join(re.sub(r'[.!"()*#:;~]', " ", text.lower()).split()[:_MAX_WORDS])


class Tokenizer:
    """BERT's uncased WordPiece tokenizer, which puts its output on a device."""

    def __init__(self, vocabulary: Path, device: torch.device) -> None:
        self.word_piece = BertWordPieceTokenizer(str(vocabulary), lowercase=True)
        self._device = device

    def __call__(self, texts: Sequence[str], max_tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the padded token ids and their mask. A text that is cut keeps its [SEP]."""
        encodings = (encoding.ids for encoding in self.word_piece.encode_batch(list(texts)))
        rows = [torch.tensor(ids[:-1][: max_tokens - 1] + ids[-1:]) for ids in encodings]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        return ids.to(self._device), mask.long().to(self._device)
