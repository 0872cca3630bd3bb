"""Whisper's encoder and decoder, on framebank's linear layers."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from framebank.extractors.linear import int16
from framebank.extractors.linear.layers import Activation, Affine, FloatLinear, Norm, dtype_of
from framebank.extractors.linear.precision import Layer
from framebank.extractors.speech.whisper_models import WhisperShape
from framebank.extractors.transformer.attention import kernel_attention, torch_attention
from framebank.extractors.weights.state import TensorReader

_EPS = 1e-5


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
        self._attend = kernel_attention if layers.in_kernel else torch_attention
        self._heads = shape.encoder_heads

    def __call__(self, spectrogram: torch.Tensor) -> torch.Tensor:
        """Return the states by position."""
        tokens = self._second(_with_neighbours(self._first(_with_neighbours(spectrogram, 1)), 2)) + self._positions
        for block in self._blocks:
            tokens = block.out(self._attend(block.qkv(tokens)[None], heads=self._heads)[0], tokens)
            tokens = block.down(block.up(tokens), tokens)
        return self._norm(tokens)


def _with_neighbours(frames: torch.Tensor, stride: int) -> torch.Tensor:
    """Put each `stride`th frame between its two neighbours, which makes a convolution a linear layer."""
    width = frames.shape[1]
    return F.pad(frames, (0, 0, 1, 1)).flatten().unfold(0, 3 * width, stride * width).contiguous()


class Decoder:
    """The decoder's layers. A `Decoding` runs them."""

    def __init__(self, layers: Layers, shape: WhisperShape) -> None:
        embedding = layers.tensors["decoder.embed_tokens.weight"]
        projection = layers.tensors["proj_out.weight"] if "proj_out.weight" in layers.tensors else embedding  # noqa: SIM401
        self.embedding = layers.table(embedding)
        self.positions = layers.table(layers.tensors["decoder.embed_positions.weight"])
        self.blocks = [_DecoderBlock(layers, f"decoder.layers.{number}") for number in range(shape.decoder_layers)]
        self.logits = layers.build(Affine(projection, torch.zeros(shape.tokens)), layers.read("decoder.layer_norm"))
        self.heads = shape.decoder_heads

    def listen(self, states: torch.Tensor) -> list[torch.Tensor]:
        """Return each block's keys and values for a window's encoded states."""
        return [block.sound_keys(states) for block in self.blocks]


class Decoding:
    """Texts that grow by one token at a time, each for one of the windows in `heard`."""

    def __init__(self, decoder: Decoder, heard: Sequence[list[torch.Tensor]]) -> None:
        self._decoder, self._heard = decoder, heard
        self._windows = np.arange(len(heard))
        width = decoder.embedding.shape[1]
        self._past = [decoder.embedding.new_empty(len(heard), 0, 2 * width) for _ in decoder.blocks]

    def step(self, tokens: Sequence[int], parents: Sequence[int]) -> torch.Tensor:
        """Add each token to the text that had the row `parent` in the last step, and return the new texts' states."""
        decoder, heads = self._decoder, self._decoder.heads
        self._windows = self._windows[list(parents)]
        windows, counts = np.unique(self._windows, return_counts=True)
        states = decoder.embedding[list(tokens)] + decoder.positions[self._past[0].shape[1]]
        width = states.shape[1]
        for number, block in enumerate(decoder.blocks):
            qkv = block.qkv(states)[:, None]
            past = self._past[number] = torch.cat([self._past[number][list(parents)], qkv[..., width:]], 1)
            states = block.out(torch_attention(qkv[..., :width], past, heads=heads)[:, 0], states)
            queries = block.sound_query(states).split(counts.tolist())
            mixed = [
                torch_attention(query[None], self._heard[window][number][None], heads=heads)[0]
                for window, query in zip(windows, queries, strict=True)
            ]
            states = block.sound_out(torch.cat(mixed), states)
            states = block.down(block.up(states), states)
        return states
