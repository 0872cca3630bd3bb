"""CLIP's text tower.

Its attention is causal, so a token's state depends only on the tokens before it. A batch is therefore run as a tree
of its texts' beginnings: there is no padding, and what texts have in common at their start is computed once.
"""

import logging
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from framebank.extractors.layers import Affine
from framebank.extractors.state import State, count_of
from framebank.extractors.vit import BlockWeights, Tensors

log = logging.getLogger("framebank")

# Attention over a tree costs the square of its size.
_TREE_TOKENS = 384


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

    def encode(
        self, texts: Sequence[str], longest: int, contexts: torch.Tensor | None = None, own: Sequence[int] = ()
    ) -> torch.Tensor:
        """With `contexts`, the vectors `contexts[own[n]]` come before the words of text n."""
        count, first_learned = 0 if contexts is None else contexts.shape[1], len(self.words)
        words = [self.tokenizer.encode(text) for text in texts]
        if cut := sum(len(tokens) > longest - 2 - count for tokens in words):
            log.warning("the model reads only the first %d tokens of a text, and %d are longer", longest - 2, cut)
        learned = [
            range(first_learned + at * count, first_learned + (at + 1) * count) for at in own or [0] * len(texts)
        ]
        start, end = self.tokenizer.sot_token_id, self.tokenizer.eot_token_id
        paths = [(start, *[*before, *after][: longest - 2], end) for before, after in zip(learned, words, strict=True)]

        found, ordered = dict[tuple[int, ...], torch.Tensor](), sorted(set(paths), reverse=True)
        while ordered:
            nodes: dict[tuple[int, ...], int] = {}
            ends = []
            while ordered and len(nodes) < _TREE_TOKENS:
                ends.append(path := ordered.pop())
                for length in range(1, len(path) + 1):
                    nodes.setdefault(path[:length], len(nodes))
            found.update(zip(ends, self._forward(nodes, ends, contexts), strict=True))
        return torch.stack([found[path] for path in paths])

    def _forward(
        self, nodes: dict[tuple[int, ...], int], ends: list[tuple[int, ...]], contexts: torch.Tensor | None
    ) -> torch.Tensor:
        device, sees = self.words.device, np.eye(len(nodes), dtype=bool)
        for path, number in nodes.items():
            sees[number] |= sees[nodes.get(path[:-1], 0)]
        ids, depths = torch.tensor([(path[-1], len(path) - 1) for path in nodes], device=device).T
        tokens = self.words[ids.clamp_max(len(self.words) - 1)]
        if contexts is not None and contexts.numel():
            learned = contexts.flatten(0, 1)[(ids - len(self.words)).clamp_min(0)]
            tokens = torch.where(ids[:, None] >= len(self.words), learned, tokens)
        tokens, width = tokens + self._positions[depths], tokens.shape[-1:]
        mask, last = torch.from_numpy(sees).to(device), [nodes[path] for path in ends]
        for number, (attention_norm, qkv, out, mlp_norm, up, down) in enumerate(self._blocks, start=1):
            mixed = F.linear(F.layer_norm(tokens, width, *attention_norm), *qkv)
            query, key, value = mixed.view(1, len(nodes), 3, -1, 64).permute(2, 0, 3, 1, 4)
            if number == len(self._blocks):
                tokens, query, mask = tokens[last], query[:, :, last], mask[last]
            attended = F.scaled_dot_product_attention(query, key, value, mask)
            tokens = tokens + F.linear(attended[0].transpose(0, 1).flatten(1), *out)
            tokens = tokens + F.linear(F.silu(F.linear(F.layer_norm(tokens, width, *mlp_norm), *up)), *down)
        return F.layer_norm(tokens, width, *self._norm) @ self._projection
