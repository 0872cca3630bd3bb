"""CLIP's token states, against those of transformers."""

import open_clip
import pytest
import torch
import transformers

from framebank.extractors.backbones.clip_tokens import ClipTokens
from framebank.extractors.weights.state import read_state, renamed
from tests.extractors.parity import TEXTS, assert_close, loaded

RENAMINGS = [
    (r"^token_embedding", "text_model.embeddings.token_embedding"),
    (r"^positional_embedding", "text_model.embeddings.position_embedding.weight"),
    (r"^transformer\.resblocks", "text_model.encoder.layers"),
    (r"^ln_final", "text_model.final_layer_norm"),
    (r"\.ln_(\d)", r".layer_norm\1"),
    (r"\.attn\.", ".self_attn."),
    ("c_fc", "fc1"),
    ("c_proj", "fc2"),
]


def upstream(weights):
    """transformers' default text model is that of ViT-B/32."""
    state = renamed(read_state(weights), RENAMINGS, discard="^visual|^logit_scale")
    state["text_projection.weight"] = state.pop("text_projection").T
    for name in [name for name in state if "in_proj_" in name]:
        for letter, projection in zip("qkv", state.pop(name).chunk(3), strict=True):
            state[name.replace("in_proj_", f"{letter}_proj.")] = projection
    model = transformers.CLIPTextModelWithProjection(transformers.CLIPTextConfig())
    model.load_state_dict(state)
    return model.eval().requires_grad_(False)


@pytest.mark.weights
def test_every_token_is_that_of_transformers():
    model = loaded("clip-vit-b32", "auto")
    tower, reference = ClipTokens(model), upstream(model.checkpoint.weights)
    expected = {}
    for text in TEXTS:
        tokens = open_clip.tokenize([text])
        expected[text] = reference(input_ids=tokens[:, : tokens.argmax() + 1])
    # Many texts run in more than one tree.
    for texts in (TEXTS, TEXTS * 7):
        for text, states in zip(texts, tower.states(texts), strict=True):
            assert_close(torch.from_numpy(states), expected[text].last_hidden_state[0], 0.9999)
            assert_close(torch.from_numpy(states[-1] @ tower.projection), expected[text].text_embeds[0], 0.9999)
