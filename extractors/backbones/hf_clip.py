"""CLIP from a checkpoint in transformers' layout, run on the same towers as OpenAI's checkpoints."""

from typing import Any

import torch
from tokenizers import Tokenizer

from framebank.extractors.backbones.clip import Clip
from framebank.extractors.base import Checkpoint, Preprocess
from framebank.extractors.text.clip_text import ClipText, Vocabulary
from framebank.extractors.transformer.block import TransformerShape
from framebank.extractors.weights.hf_models import check_setting, config_of, preprocess_for
from framebank.extractors.weights.state import State, read_state, renamed, take

# What transformers assumes where a config is silent.
_DEFAULTS = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_DEFAULT_HEADS = {"text": 8, "vision": 12}
_VISUAL_PROJECTION = "visual_projection.weight"
_TO_OPENAI = (
    (r"embeddings\.position_embedding\.weight", "positional_embedding"),
    (r"embeddings\.patch_embedding", "conv1"),
    (r"embeddings\.", ""),
    (r"pre_layrnorm", "ln_pre"),
    (r"post_layernorm", "ln_post"),
    (r"final_layer_norm", "ln_final"),
    (r"encoder\.layers", "transformer.resblocks"),
    (r"self_attn", "attn"),
    (r"layer_norm(\d)", r"ln_\1"),
    (r"fc1", "c_fc"),
    (r"fc2", "c_proj"),
)


class HfClip(Clip):
    """transformers' `CLIPModel`, with the config, processor and tokenizer that were saved beside the weights."""

    def _preprocess_for(self, side: int) -> Preprocess:
        return preprocess_for(self.checkpoint)

    def _vision_settings(self, width: int) -> tuple[int, bool]:
        config = _side_config(self.checkpoint, "vision")
        return config["num_attention_heads"], config["hidden_act"] == "quick_gelu"

    def _vision_state(self) -> State:
        return _side_state(self.checkpoint, "vision_model.", _VISUAL_PROJECTION, "proj")

    def _load_text_tower(self) -> ClipText:
        return text_tower_of(self.checkpoint, self.device, self.texts_in_int16)


class HfClipVision(HfClip):
    """CLIP's image tower alone. A row of a `CLIPVisionModel`, which has no projection, is its pooled output."""

    def _vision_state(self) -> State:
        state = renamed(read_state(self.checkpoint.weights), [(r"^vision_model\.", "")])
        is_projected = "CLIPVisionModelWithProjection" in (config_of(self.checkpoint).get("architectures") or ())
        if is_projected or _VISUAL_PROJECTION in state:
            projection = state.pop(_VISUAL_PROJECTION).T
        else:
            projection = torch.eye(len(state["post_layernorm.weight"]))
        return renamed(state, _TO_OPENAI, discard="position_ids$") | {"proj": projection}


def text_tower_of(checkpoint: Checkpoint, device: torch.device, in_int16: bool) -> ClipText:
    """Load the text side of a `CLIPModel` or an `XCLIPModel`."""
    config = _side_config(checkpoint, "text")
    state = _side_state(checkpoint, "text_model.", "text_projection.weight", "text_projection")
    tokenizer = Tokenizer.from_file(str(checkpoint.companions["tokenizer.json"]))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    # A special token that a user types, such as <|endoftext|>, is read as plain text.
    tokenizer.encode_special_tokens = True

    def token_ids(text: str) -> list[int]:
        # The tokenizer refuses the lone surrogates that stand for undecodable bytes of a command line.
        return tokenizer.encode(text.encode(errors="ignore").decode(), add_special_tokens=False).ids

    vocabulary = Vocabulary(token_ids, *tokenizer.encode("").ids)
    shape = TransformerShape(config["num_attention_heads"], config["layer_norm_eps"], config["hidden_act"])
    return ClipText(state, len(state["positional_embedding"]), device, in_int16, shape, vocabulary)


def _side_config(checkpoint: Checkpoint, side: str) -> dict[str, Any]:
    saved = config_of(checkpoint)
    # Early checkpoints have both keys, and transformers then follows the first.
    of_side = saved.get(f"{side}_config_dict") or saved.get(f"{side}_config") or {}
    if saved["model_type"] == "clip_vision_model":
        of_side = saved
    config = _DEFAULTS | {"num_attention_heads": _DEFAULT_HEADS[side]} | of_side
    check_setting(config, "hidden_act", "quick_gelu", "gelu")
    check_setting(config, "layer_norm_eps", 1e-5)
    return config


def _side_state(checkpoint: Checkpoint, prefix: str, projection: str, projection_name: str) -> State:
    """Read one side's tensors under OpenAI's names. The query, key and value projections stay separate."""
    saved = read_state(checkpoint.weights)
    state = renamed(take(saved, prefix), _TO_OPENAI, discard="position_ids$")
    return state | {projection_name: saved[projection].T}
