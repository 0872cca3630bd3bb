"""The pre-norm text transformer that CLIP and SigLIP share.

On a CPU a text gets the same bits in any batch. In the int16 kernel, each token's result depends only on the tokens
that it attends to. torch's products round differently for each shape, so without the kernel each text runs alone.
"""

import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F

from framebank.extractors.linear import int16
from framebank.extractors.linear.layers import Activation, Affine, activate

log = logging.getLogger("framebank")

_MIN_PACKED_COSINE = 0.9999
_TEST_TEXT = "Two people in red jackets walk past 3 cars"


@dataclass(frozen=True)
class TextBlockWeights:
    """The layers of one block, in the order in which they run."""

    attention_norm: Affine
    query: Affine
    key: Affine
    value: Affine
    out: Affine
    mlp_norm: Affine
    up: Affine
    down: Affine


@dataclass(frozen=True)
class TextShape:
    """The settings of a text transformer that its weights do not show."""

    heads: int
    eps: float
    activation: Activation


@dataclass(frozen=True)
class _Weights:
    blocks: list[TextBlockWeights]
    final_norm: Affine
    head: Affine


class Transformer(Protocol):
    """The blocks, the final norm and the projection, in one precision."""

    def __call__(self, tokens: torch.Tensor, pooled: list[int], mask: np.ndarray | None = None) -> torch.Tensor:
        """Return the vectors at the positions `pooled` of (batch, position, channel) tokens, which it may overwrite.

        A position attends to those that are true in its row of `mask`, or else to all.
        """


class _PlainTransformer:
    """In fp32 on any device, straight on the checkpoint's weights. Gradients pass through."""

    def __init__(self, weights: _Weights, shape: TextShape) -> None:
        self._weights, self._shape = weights, shape

    def __call__(self, tokens: torch.Tensor, pooled: list[int], mask: np.ndarray | None = None) -> torch.Tensor:
        weights, shape = self._weights, self._shape
        sees = None if mask is None else torch.from_numpy(mask).to(tokens.device)
        for block in weights.blocks:
            normed = _normed(tokens, block.attention_norm, shape.eps)
            query, key, value = (
                _linear(normed, layer).unflatten(-1, (shape.heads, -1)).transpose(1, 2)
                for layer in (block.query, block.key, block.value)
            )
            if block is weights.blocks[-1]:
                # No other token is read after the last block.
                tokens, query = tokens[:, pooled], query[:, :, pooled]
                sees = None if sees is None else sees[pooled]
            attended = F.scaled_dot_product_attention(query, key, value, sees)
            tokens = tokens + _linear(attended.transpose(1, 2).flatten(2), block.out)
            hidden = _linear(_normed(tokens, block.mlp_norm, shape.eps), block.up)
            tokens = tokens + _linear(activate(hidden, shape.activation), block.down)
        return _linear(_normed(tokens, weights.final_norm, shape.eps), weights.head).flatten(0, 1)


class _PackedTransformer:
    """In the int16 kernel. The layers are packed as they lie in the checkpoint, since a first query waits for that."""

    def __init__(self, weights: _Weights, shape: TextShape) -> None:
        def packed(layer: Affine, norm: Affine | None = None) -> int16.PackedLayer:
            return int16.PackedLayer(layer.weight, layer.bias, norm=norm)

        self._blocks = [
            (
                *(packed(layer, block.attention_norm) for layer in (block.query, block.key, block.value)),
                *(packed(block.out), packed(block.up, block.mlp_norm), packed(block.down)),
            )
            for block in weights.blocks
        ]
        self._head = packed(weights.head, weights.final_norm)
        self._shape = shape

    def __call__(self, tokens: torch.Tensor, pooled: list[int], mask: np.ndarray | None = None) -> torch.Tensor:
        (batch, length, width), eps = tokens.shape, self._shape.eps
        # The kernel takes the batch as one sequence, in which no text sees another.
        mask = np.ones((length, length), bool) if mask is None else mask
        mask = mask if batch == 1 else np.kron(np.eye(batch, dtype=bool), mask)
        attention = int16.Attention(mask, self._shape.heads)
        states = np.ascontiguousarray(tokens.numpy(force=True), np.float32).reshape(-1, width)
        for block in self._blocks:
            query, key, value, out, up, down = block
            keys, values = key.on_arrays(states, norm_eps=eps), value.on_arrays(states, norm_eps=eps)
            if block is self._blocks[-1]:
                read = (length * np.arange(batch)[:, None] + pooled).ravel()
                states, attention = states[read], int16.Attention(mask[read], self._shape.heads)
            out.on_arrays(attention(query.on_arrays(states, norm_eps=eps), keys, values), states, adds=True)
            down.on_arrays(up.on_arrays(states, None, self._shape.activation, eps), states, adds=True)
        return torch.from_numpy(self._head.on_arrays(states, norm_eps=eps))


class TextTower(ABC):
    """A text encoder. A subclass turns texts into tokens, and says which of them are read at the end."""

    def __init__(
        self,
        shape: TextShape,
        blocks: Iterable[TextBlockWeights],
        final_norm: Affine,
        head: Affine,
        device: torch.device,
        in_int16: bool,
    ) -> None:
        def placed(layer: Affine) -> Affine:
            return Affine(layer.weight.to(device), layer.bias.to(device))

        self.device = device
        self._in_int16 = in_int16
        self._shape = shape
        placed_blocks = [TextBlockWeights(*map(placed, vars(block).values())) for block in blocks]
        self._weights = _Weights(placed_blocks, placed(final_norm), placed(head))
        self._plain = _PlainTransformer(self._weights, shape)

    @abstractmethod
    def _test_vector(self, transformer: Transformer, text: str) -> torch.Tensor:
        """Return a short text's vector by this transformer, or something as telling that costs less."""

    def _plan(self, needs_gradients: bool, tokens_at_once: int) -> tuple[Transformer, int]:
        """Return the transformer for a call, and how many tokens to give it at once. One token means one text."""
        if needs_gradients or self.device.type != "cpu":
            return self._plain, tokens_at_once
        return (self._packed, tokens_at_once) if self._packed else (self._plain, 1)

    @functools.cached_property
    def _packed(self) -> Transformer | None:
        """The transformer in int16, unless that is not wanted or disagrees with fp32 on a test text."""
        if not self._in_int16:
            return None
        packed = _PackedTransformer(self._weights, self._shape)
        with torch.no_grad():
            expected = self._test_vector(self._plain, _TEST_TEXT)
            cosine = F.cosine_similarity(self._test_vector(packed, _TEST_TEXT), expected).item()
        if cosine >= _MIN_PACKED_COSINE:
            return packed
        log.warning("texts are encoded in fp32: in int16 their cosine is %.4f", cosine)
        return None


def _linear(values: torch.Tensor, layer: Affine) -> torch.Tensor:
    return F.linear(values, layer.weight, layer.bias)


def _normed(tokens: torch.Tensor, norm: Affine, eps: float) -> torch.Tensor:
    return F.layer_norm(tokens, norm.weight.shape, norm.weight, norm.bias, eps)
