"""CLIP's text tower. Its attention is causal, so a batch runs at the length of its longest text, not at 77."""

import logging
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from framebank.extractors.layers import Affine
from framebank.extractors.state import State, count_of
from framebank.extractors.vit import BlockWeights, Tensors

log = logging.getLogger("framebank")


def residual_block(tensors: Tensors, number: int) -> BlockWeights:
    at = f"transformer.resblocks.{number}"
    return BlockWeights(
        attention_norm=tensors.affine(f"{at}.ln_1"),
        qkv=Affine(tensors[f"{at}.attn.in_proj_weight"], tensors[f"{at}.attn.in_proj_bias"]),
        out=tensors.affine(f"{at}.attn.out_proj"),
        mlp_norm=tensors.affine(f"{at}.ln_2"),
        up=tensors.affine(f"{at}.mlp.c_fc"),
        down=tensors.affine(f"{at}.mlp.c_proj"),
    )


class ClipText:
    def __init__(self, state: State, device: torch.device) -> None:
        from open_clip.tokenizer import SimpleTokenizer

        def placed(layer: Affine) -> tuple[torch.Tensor, torch.Tensor]:
            return layer.weight.to(device, copy=True), layer.bias.to(device, copy=True)

        depth, tensors = count_of(state, "transformer.resblocks."), Tensors(state)
        self.tokenizer = SimpleTokenizer()
        self.words = tensors["token_embedding.weight"].to(device, copy=True)
        self._positions = tensors["positional_embedding"].to(device, copy=True)
        blocks = (residual_block(tensors, number).quick_gelu_as_silu() for number in range(depth))
        self._blocks = [[placed(layer) for layer in vars(block).values()] for block in blocks]
        self._norm = placed(tensors.affine("ln_final"))
        self._projection = tensors["text_projection"].to(device, copy=True)
        tensors.check_all_read()

    def encode(self, texts: Sequence[str], longest: int) -> torch.Tensor:
        tokens = self.tokenizer(list(texts), longest).to(self.words.device)
        ends = tokens.argmax(1)
        if cut := int((ends == longest - 1).sum()):
            log.warning("the model reads only the first %d tokens of a text, and %d reach that", longest - 2, cut)
        return self.from_embeddings(self.words[tokens[:, : int(ends.max()) + 1]], ends)

    def from_embeddings(self, embeddings: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        """`ends` has the position of each text's end token. Gradients reach `embeddings`."""
        tokens = embeddings + self._positions[: embeddings.shape[1]]
        width = tokens.shape[-1:]
        for attention_norm, qkv, out, mlp_norm, up, down in self._blocks:
            mixed = F.linear(F.layer_norm(tokens, width, *attention_norm), *qkv)
            query, key, value = mixed.unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
            attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
            tokens = tokens + F.linear(attended.transpose(1, 2).flatten(2), *out)
            tokens = tokens + F.linear(F.silu(F.linear(F.layer_norm(tokens, width, *mlp_norm), *up)), *down)
        return F.layer_norm(tokens[torch.arange(len(ends)), ends], width, *self._norm) @ self._projection
