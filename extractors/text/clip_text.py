"""CLIP's text tower.

Its attention is causal, so a token's state depends only on the tokens before it. A batch is therefore run as a
prefix tree of its texts: there is no padding, and a prefix that texts share is computed once.
"""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from framebank.extractors.linear.layers import Affine
from framebank.extractors.text import clip_tokenizer
from framebank.extractors.transformer.block import BlockWeights, TransformerShape
from framebank.extractors.transformer.text_tower import TextTower, TextTransformer
from framebank.extractors.weights.state import State, TensorReader, count_of

log = logging.getLogger("framebank")

# In torch, attention over a tree costs the square of its size.
_TREE_TOKENS = 192
_HEAD_WIDTH = 64


def clip_block(tensors: TensorReader, number: int) -> BlockWeights:
    """Read the weights of one block of either CLIP encoder, under OpenAI's names. The projections may be separate."""
    prefix = f"transformer.resblocks.{number}"
    attention_norm = tensors.affine(f"{prefix}.ln_1")
    if f"{prefix}.attn.q_proj.weight" in tensors:
        qkv = tuple(tensors.affine(f"{prefix}.attn.{letter}_proj") for letter in "qkv")
    else:
        qkv = (Affine(tensors[f"{prefix}.attn.in_proj_weight"], tensors[f"{prefix}.attn.in_proj_bias"]),)
    return BlockWeights(
        attention_norm=attention_norm,
        qkv=qkv,
        out=tensors.affine(f"{prefix}.attn.out_proj"),
        mlp_norm=tensors.affine(f"{prefix}.ln_2"),
        up=tensors.affine(f"{prefix}.mlp.c_fc"),
        down=tensors.affine(f"{prefix}.mlp.c_proj"),
    )


TokenIds = tuple[int, ...]


def _add_branch(nodes: dict[TokenIds, int], sequence: TokenIds) -> dict[TokenIds, int]:
    """Add a sequence to a prefix tree, which maps each prefix to its node's number, and return the tree."""
    for length in range(1, len(sequence) + 1):
        nodes.setdefault(sequence[:length], len(nodes))
    return nodes


class Vocabulary(NamedTuple):
    """How a text is split into tokens, and the two tokens that enclose it."""

    token_ids: Callable[[str], list[int]]
    start_id: int
    end_id: int


_OPENAI_VOCABULARY = Vocabulary(clip_tokenizer.token_ids, clip_tokenizer.START_ID, clip_tokenizer.END_ID)


class ClipText(TextTower):
    """CLIP's text encoder, which reads at most `max_tokens` of a text. Its shape is OpenAI's unless one is given."""

    def __init__(
        self,
        state: State,
        max_tokens: int,
        device: torch.device,
        in_int16: bool,
        shape: TransformerShape | None = None,
        vocabulary: Vocabulary = _OPENAI_VOCABULARY,
    ) -> None:
        depth, tensors = count_of(state, "transformer.resblocks."), TensorReader(state)
        self.words = tensors["token_embedding.weight"].to(device)
        self._positions = tensors["positional_embedding"].to(device)
        self._max_tokens = max_tokens
        self._vocabulary = vocabulary
        shape = shape or TransformerShape(self.words.shape[1] // _HEAD_WIDTH, eps=1e-5, activation="quick_gelu")
        blocks = (clip_block(tensors, number) for number in range(depth))
        projection = tensors["text_projection"].T
        head = Affine(projection, torch.zeros(len(projection)))
        super().__init__(shape, blocks, tensors.affine("ln_final"), head, device, in_int16)
        tensors.check_all_read()

    def encode(
        self, texts: Sequence[str], contexts: torch.Tensor | None = None, context_indices: Sequence[int] = ()
    ) -> torch.Tensor:
        """Return one vector per text.

        With `contexts`, the learned vectors `contexts[context_indices[n]]` come before the words of text n.
        """
        needs_gradients = contexts is not None and contexts.requires_grad and torch.is_grad_enabled()
        context_length = 0 if contexts is None else contexts.shape[1]
        sequences = self._tokenized(texts, context_length, context_indices or [0] * len(texts))
        transformer, tree_tokens = self._plan(needs_gradients, _TREE_TOKENS)
        vectors: dict[TokenIds, torch.Tensor] = {}
        # Sorting puts sequences with a common start into the same tree.
        waiting = sorted(set(sequences), reverse=True)
        while waiting:
            nodes: dict[TokenIds, int] = {}
            leaves = []
            while waiting and len(nodes) < tree_tokens:
                leaves.append(waiting.pop())
                _add_branch(nodes, leaves[-1])
            vectors.update(zip(leaves, self._leaf_vectors(transformer, nodes, leaves, contexts), strict=True))
        return torch.stack([vectors[sequence] for sequence in sequences])

    def _test_vector(self, transformer: TextTransformer, text: str) -> torch.Tensor:
        leaves = self._tokenized([text], 0, [0])
        return self._leaf_vectors(transformer, _add_branch({}, leaves[0]), leaves, None)

    def token_ids(self, text: str) -> list[int]:
        """Return the tokens of a text that there is room for, without the start and end tokens."""
        return list(self._vocabulary.token_ids(text))[: self._max_tokens - 2]

    def _tokenized(self, texts: Sequence[str], context_length: int, context_indices: Sequence[int]) -> list[TokenIds]:
        """Return each text's token ids. The ids beyond the vocabulary stand for the contexts' vectors, in order."""
        room = self._max_tokens - 2  # the start and end tokens take two places
        word_ids = [self._vocabulary.token_ids(text) for text in texts]
        too_long = sum(context_length + len(ids) > room for ids in word_ids)
        if too_long:
            log.warning("the model reads only the first %d tokens of a text, and %d are longer", room, too_long)
        sequences = []
        for context_index, ids in zip(context_indices, word_ids, strict=True):
            first_context_id = len(self.words) + context_index * context_length
            body = [*range(first_context_id, first_context_id + context_length), *ids]
            sequences.append((self._vocabulary.start_id, *body[:room], self._vocabulary.end_id))
        return sequences

    def _leaf_vectors(
        self,
        transformer: TextTransformer,
        nodes: dict[TokenIds, int],
        leaves: list[TokenIds],
        contexts: torch.Tensor | None,
    ) -> torch.Tensor:
        """Return the vectors of a tree's leaves. `nodes` numbers every prefix of the leaves, parents first."""
        # A node attends to itself and to all that its parent attends to.
        attends_to = np.eye(len(nodes), dtype=bool)
        for prefix, number in nodes.items():
            parent = nodes.get(prefix[:-1], 0)
            attends_to[number] |= attends_to[parent]
        ids, depths = torch.tensor([(prefix[-1], len(prefix) - 1) for prefix in nodes], device=self.device).T
        tokens = self.words[ids.clamp_max(len(self.words) - 1)]
        if contexts is not None and contexts.numel():
            learned = contexts.flatten(0, 1)[(ids - len(self.words)).clamp_min(0)]
            tokens = torch.where(ids[:, None] >= len(self.words), learned, tokens)
        tokens = tokens + self._positions[depths]
        return transformer(tokens[None], [nodes[leaf] for leaf in leaves], attends_to)
