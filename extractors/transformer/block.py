"""The pre-norm transformer block that every vision and text tower here is built of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
import torch

from framebank.extractors.linear.layers import QUICK_GELU_SLOPE, Activation, Affine, Norm
from framebank.extractors.linear.precision import Layer, linear_layer

# Texts in the int16 kernel are arrays, and all other tokens are tensors.
Tokens = TypeVar("Tokens", torch.Tensor, np.ndarray)
Int8Layers = Mapping[str, Callable[[Affine, Activation, float | None], Layer]]
"""What makes a layer in int8 from its weights, its activation and its norm's epsilon, by its name in `BlockWeights`."""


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
    attention_bias: torch.Tensor | None = None
    """What a vision transformer adds to the scores, by head, query and key."""

    def to(self, target: torch.device) -> "BlockWeights":
        """Return the layers on another device."""
        return replace(
            self,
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

    def with_scaled_branches(self, attention_scale: torch.Tensor, mlp_scale: torch.Tensor) -> "BlockWeights":
        """Return the weights with a scale for each channel of either branch's output folded in."""
        return replace(self, out=self.out.scaled(attention_scale), down=self.down.scaled(mlp_scale))

    def with_quick_gelu_as_silu(self) -> "BlockWeights":
        """Return weights with which SiLU computes QuickGELU, in one pass instead of three.

        QuickGELU is x * sigmoid(1.702 x), which equals silu(1.702 x) / 1.702.
        """
        up = Affine(self.up.weight * QUICK_GELU_SLOPE, self.up.bias * QUICK_GELU_SLOPE)
        return replace(self, up=up, down=Affine(self.down.weight / QUICK_GELU_SLOPE, self.down.bias))


class TransformerBlock(Generic[Tokens]):
    """Self-attention and an MLP, each after a LayerNorm and each added to the tokens.

    `precision` is one that `linear_layer` takes. In all but `autograd`, a call overwrites the tokens.
    The `int8_layers` are in int8 instead, and their norms must be folded.
    """

    def __init__(
        self,
        weights: BlockWeights,
        shape: TransformerShape,
        precision: str,
        device: torch.device,
        int8_layers: Int8Layers | None = None,
    ) -> None:
        def make_layer(name: str, layer: Affine, norm: Norm | None = None, activation: Activation = "none") -> Layer:
            if int8_layers and name in int8_layers:
                return int8_layers[name](layer, activation, norm.eps if norm else None)
            return linear_layer(layer, precision, device, norm, activation)

        norm = Norm(shape.eps, weights.attention_norm)
        # The faster layers apply the norm themselves. torch's plain ones share a single result of it.
        self._shared_norm: Layer | None = norm if precision == "autograd" else None
        self._qkv = [make_layer("qkv", layer, None if self._shared_norm else norm) for layer in weights.qkv]
        self._out = make_layer("out", weights.out)
        self._up = make_layer("up", weights.up, Norm(shape.eps, weights.mlp_norm), shape.activation)
        self._down = make_layer("down", weights.down)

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
