"""What BLIP and BLIP-2 share: LAVIS's tensor names, its treatment of text, and the vision transformer."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import BertWordPieceTokenizer

from framebank.extractors.base import CLIP_MEAN, CLIP_STD, Preprocess
from framebank.extractors.weights.state import State, count_of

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
_POSITIONS = "embeddings.position_embedding"
_MAX_WORDS = 50


def vision_settings(state: State, head_width: int, side: int | None) -> dict[str, Any]:
    """Return transformers' config for these tensors, and resize the position embeddings in `state` to `side` pixels.

    Nothing is taken from a config file: published ones have carried wrong head counts and epsilons.
    """
    width, _, patch, _ = state["embeddings.patch_embedding.weight"].shape
    grid_side = math.isqrt(state[_POSITIONS].shape[1] - 1)
    if side and side // patch != grid_side:
        class_position, patch_positions = state[_POSITIONS].float().split([1, grid_side * grid_side], dim=1)
        patch_positions = patch_positions.unflatten(1, (grid_side, grid_side)).permute(0, 3, 1, 2)
        grid_side = side // patch
        patch_positions = F.interpolate(patch_positions, (grid_side, grid_side), mode="bicubic", align_corners=False)
        state[_POSITIONS] = torch.cat([class_position, patch_positions.flatten(2).transpose(1, 2)], dim=1)
    return {
        "hidden_size": width,
        "intermediate_size": len(state["encoder.layers.0.mlp.fc1.weight"]),
        "num_hidden_layers": count_of(state, "encoder.layers."),
        "num_attention_heads": width // head_width,
        "image_size": grid_side * patch,
        "patch_size": patch,
        "layer_norm_eps": 1e-6,
    }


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
