"""The pre-norm transformer block that every vision and text tower here is built of."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
import torch
import torch.nn.functional as F

from framebank.extractors.linear.layers import QUICK_GELU_SLOPE, Activation, Affine, Norm
from framebank.extractors.linear.precision import Layer, linear_layer

# Texts in the int16 kernel are arrays, and all other tokens are tensors.
Tokens = TypeVar("Tokens", torch.Tensor, np.ndarray)


@dataclass(frozen=True)
class TransformerShape:
    """The settings of a transformer that its weights do not show."""

    heads: int
    eps: float
    activation: Activation


@dataclass(frozen=True)
class BlockWeights:
    """The layers of one block, in the order in which they run. A norm is None once it is folded into the next layer."""

    attention_norm: Affine | None
    qkv: tuple[Affine, ...]
    """The query, key and value projections. Checkpoints have them as three layers, or as one."""
    out: Affine
    mlp_norm: Affine | None
    up: Affine
    down: Affine

    def to(self, target: torch.device | torch.dtype) -> "BlockWeights":
        """Return the weights on another device, or in another dtype."""
        return BlockWeights(
            attention_norm=self.attention_norm and self.attention_norm.to(target),
            qkv=tuple(layer.to(target) for layer in self.qkv),
            out=self.out.to(target),
            mlp_norm=self.mlp_norm and self.mlp_norm.to(target),
            up=self.up.to(target),
            down=self.down.to(target),
        )

    def with_joined_qkv(self) -> "BlockWeights":
        """Return the weights with the three projections as one layer. Joining copies them."""
        return self if len(self.qkv) == 1 else replace(self, qkv=(Affine.joined(self.qkv),))

    def with_separate_qkv(self) -> "BlockWeights":
        """Return the weights with the three projections as three layers. Splitting copies nothing."""
        if len(self.qkv) == 3:
            return self
        (qkv,) = self.qkv
        return replace(self, qkv=tuple(map(Affine, qkv.weight.chunk(3), qkv.bias.chunk(3))))

    def with_folded_norms(self) -> "BlockWeights":
        """Return the weights with each LayerNorm's scale and shift folded into the layers after it."""
        assert self.attention_norm and self.mlp_norm
        qkv = tuple(layer.after_norm(self.attention_norm) for layer in self.qkv)
        return replace(self, attention_norm=None, qkv=qkv, mlp_norm=None, up=self.up.after_norm(self.mlp_norm))

    def with_quick_gelu_as_silu(self) -> "BlockWeights":
        """Return weights with which SiLU computes QuickGELU, in one pass instead of three.

        QuickGELU is x * sigmoid(1.702 x), which equals silu(1.702 x) / 1.702.
        """
        up = Affine(self.up.weight * QUICK_GELU_SLOPE, self.up.bias * QUICK_GELU_SLOPE)
        return replace(self, up=up, down=Affine(self.down.weight / QUICK_GELU_SLOPE, self.down.bias))


class TransformerBlock(Generic[Tokens]):
    """Self-attention and an MLP, each after a LayerNorm and each added to the tokens.

    `precision` is one that `linear_layer` takes. In all but `autograd`, a call overwrites the tokens.
    """

    def __init__(self, weights: BlockWeights, shape: TransformerShape, precision: str, device: torch.device) -> None:
        make_layer = functools.partial(linear_layer, precision=precision, device=device)
        norm = Norm(shape.eps, weights.attention_norm)
        # The faster layers apply the norm themselves. torch's plain ones share a single result of it.
        self._shared_norm: Layer | None = norm if precision == "autograd" else None
        self._qkv = [make_layer(layer, norm=None if self._shared_norm else norm) for layer in weights.qkv]
        self._out = make_layer(weights.out)
        self._up = make_layer(weights.up, norm=Norm(shape.eps, weights.mlp_norm), activation=shape.activation)
        self._down = make_layer(weights.down, inputs="activations")

    def __call__(
        self, tokens: Tokens, attend: Callable[..., Tokens], pool: Callable[[Tokens], Tokens] | None = None
    ) -> Tokens:
        """Return the tokens after the block. `attend` takes the output of each layer in the weights' `qkv`.

        In a last block, `pool` picks the tokens that are read afterwards, and the others give only keys and values.
        The query projection must then be a separate layer.
        """
        inputs: Tokens = tokens if self._shared_norm is None else self._shared_norm(tokens)
        if pool is None:
            projections = [layer(inputs) for layer in self._qkv]
        else:
            tokens = pool(tokens)
            query, *others = self._qkv
            # torch's plain product rounds differently for each shape, so pooling first would change a text's last bits.
            queries = query(tokens) if self._shared_norm is None else pool(query(inputs))
            projections = [queries, *(layer(inputs) for layer in others)]
        tokens = self._out(attend(*projections), tokens)
        return self._down(self._up(tokens), tokens)


def torch_attention(*projections: torch.Tensor, heads: int, mask: torch.Tensor | None = None) -> torch.Tensor:
    """Return the attention of queries, keys and values, each as (batch, token, channel).

    If fewer than three tensors are given, the last has the remaining projections side by side.
    """
    *separate, last = projections
    joined = 3 - len(separate)
    by_head = [projection.unflatten(-1, (heads, -1)).transpose(1, 2) for projection in separate]
    last = last.unflatten(-1, (joined * heads, -1)).transpose(1, 2)
    by_head += last.chunk(joined, 1) if joined > 1 else [last]
    query, key, value = by_head
    return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)
