"""Whisper's encoder and decoder, on framebank's linear layers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from framebank.extractors.linear import int16
from framebank.extractors.linear.layers import Activation, Affine, FloatLinear, Norm, dtype_of
from framebank.extractors.linear.precision import Layer
from framebank.extractors.speech.whisper_models import POSITIONS, WhisperShape
from framebank.extractors.transformer.attention import torch_attention
from framebank.extractors.weights.state import TensorReader

_EPS = 1e-5
PADDING_KEPT = 50
PADDING_STRIDE = 16
"""Whisper needs the silence that pads a window, and loops or stops early without it. But its positions differ little,
so beyond the first `PADDING_KEPT` one stands for this many, and counts as often in every attention."""


class Layers:
    """Reads a checkpoint's layers, and builds them in one precision on one device."""

    def __init__(self, tensors: TensorReader, precision: str, device: torch.device) -> None:
        self.tensors, self.device, self.dtype = tensors, device, dtype_of(precision)
        self.in_kernel = precision == "int16"

    def read(self, *names: str) -> Affine:
        """Return the named layers side by side. Keys have no bias."""
        weights = [self.tensors[f"{name}.weight"] for name in names]
        biases = [
            torch.zeros(len(weight)) if name.endswith("k_proj") else self.tensors[f"{name}.bias"]
            for name, weight in zip(names, weights, strict=True)
        ]
        return Affine(torch.cat(weights), torch.cat(biases))

    def build(self, weights: Affine, norm: Affine | None = None, activation: Activation = "none") -> Layer:
        """Return a layer for any number of tokens. Given a residual too, the layer adds its outputs to that."""
        if self.in_kernel:
            packed, eps = int16.PackedLayer(weights.weight, weights.bias, norm), _EPS if norm else None
            return lambda tokens, add_to=None: packed(tokens, activation, eps, add_to)
        # The other libraries pack the weights for one number of tokens.
        linear = FloatLinear(weights, self.device, self.dtype, activation, library="torch")
        if norm is None:
            return linear
        normed = Norm(_EPS, norm.to(self.device, self.dtype, copy=True))
        return lambda tokens: linear(normed(tokens))

    def packs_keys(self, head_width: int) -> bool:
        """Tell whether attention to the sound runs in the kernel."""
        return self.in_kernel and head_width in int16.PackedKeys.HEAD_WIDTHS

    def table(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy of an embedding on the device, which no longer holds the checkpoint's file open."""
        return tensor.to(self.device, self.dtype, copy=True)


class _Block:
    """The self-attention and the MLP that the blocks of the encoder and the decoder both have."""

    def __init__(self, layers: Layers, name: str) -> None:
        projections = layers.read(*(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        self.qkv = layers.build(projections, layers.read(f"{name}.self_attn_layer_norm"))
        self.out = layers.build(layers.read(f"{name}.self_attn.out_proj"))
        self.up = layers.build(layers.read(f"{name}.fc1"), layers.read(f"{name}.final_layer_norm"), "gelu")
        self.down = layers.build(layers.read(f"{name}.fc2"))


class _DecoderBlock(_Block):
    """A block that also attends to the sound."""

    def __init__(self, layers: Layers, name: str) -> None:
        super().__init__(layers, name)
        attention = f"{name}.encoder_attn"
        self.sound_query = layers.build(layers.read(f"{attention}.q_proj"), layers.read(f"{attention}_layer_norm"))
        self.sound_keys = layers.build(layers.read(f"{attention}.k_proj", f"{attention}.v_proj"))
        self.sound_out = layers.build(layers.read(f"{attention}.out_proj"))


class Encoded(NamedTuple):
    """A window's state at each position that was kept."""

    states: torch.Tensor
    bias: np.ndarray
    """The logarithm of how many positions each stands for."""


class Encoder:
    """Turns a window's spectrogram into a state for each of its positions."""

    def __init__(self, layers: Layers, shape: WhisperShape) -> None:
        convolutions = [layers.read(f"encoder.conv{number}") for number in (1, 2)]
        self._first, self._second = (
            layers.build(Affine(layer.weight.transpose(1, 2).flatten(1), layer.bias), activation="gelu")
            for layer in convolutions
        )
        self._positions = layers.table(layers.tensors["encoder.embed_positions.weight"])
        self._blocks = [_Block(layers, f"encoder.layers.{number}") for number in range(shape.encoder_layers)]
        self._norm = Norm(_EPS, layers.read("encoder.layer_norm").to(layers.device, layers.dtype, copy=True))
        self._heads = shape.encoder_heads
        self._in_kernel = layers.packs_keys(shape.width // self._heads)

    def __call__(self, spectrogram: torch.Tensor, sounding: int = POSITIONS) -> Encoded:
        """Encode a window, and thin out the padding that follows its first `sounding` positions."""
        whole = min(POSITIONS, sounding + PADDING_KEPT)
        starts = np.concatenate([np.arange(whole), np.arange(whole, POSITIONS, PADDING_STRIDE)])
        counts = np.diff(starts, append=POSITIONS)
        kept, bias = torch.from_numpy(starts + counts // 2).to(spectrogram.device), np.log(counts, dtype=np.float32)
        frames = self._first(_with_neighbours(spectrogram, 1).contiguous())
        tokens = self._second(_with_neighbours(frames, 2)[kept]) + self._positions[kept]
        mask = None if counts.max() == 1 else torch.from_numpy(bias[None, None, None]).to(tokens)
        for block in self._blocks:
            qkv = block.qkv(tokens)
            if self._in_kernel:
                mixed = torch.from_numpy(int16.PackedKeys(qkv.numpy(), self._heads, tokens.shape[1])(qkv.numpy(), bias))
            else:
                mixed = torch_attention(qkv[None], heads=self._heads, mask=mask)[0]
            tokens = block.out(mixed, tokens)
            tokens = block.down(block.up(tokens), tokens)
        return Encoded(self._norm(tokens), bias)


def _with_neighbours(frames: torch.Tensor, stride: int) -> torch.Tensor:
    """Put each `stride`th frame between its two neighbours, which makes a convolution a linear layer."""
    width = frames.shape[1]
    return F.pad(frames, (0, 0, 1, 1)).flatten().unfold(0, 3 * width, stride * width)


class Decoder:
    """The decoder's layers. A `Decoding` runs them."""

    def __init__(self, layers: Layers, shape: WhisperShape, language_tokens: Sequence[int]) -> None:
        embedding = layers.tensors["decoder.embed_tokens.weight"]
        projection = layers.tensors["proj_out.weight"] if "proj_out.weight" in layers.tensors else embedding  # noqa: SIM401
        self.embedding = layers.table(embedding)
        self.positions = layers.table(layers.tensors["decoder.embed_positions.weight"])
        self.blocks = [_DecoderBlock(layers, f"decoder.layers.{number}") for number in range(shape.decoder_layers)]
        norm, languages = layers.read("decoder.layer_norm"), projection[list(language_tokens)]
        self.logits = layers.build(Affine(projection, torch.zeros(shape.tokens)), norm)
        self.language_logits = layers.build(Affine(languages, torch.zeros(len(languages))), norm)
        self.heads = shape.decoder_heads
        self.in_kernel = layers.packs_keys(shape.width // self.heads)
