"""The pre-norm text transformer that CLIP and SigLIP share.

On a CPU a text gets the same bits in any batch. In the int16 kernel, each token's result depends only on the tokens
that it attends to. torch's products round differently for each shape, so without the kernel each text runs alone.
"""

import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F

from framebank.extractors.linear import int16
from framebank.extractors.linear.layers import Affine, Norm
from framebank.extractors.linear.precision import linear_layer
from framebank.extractors.transformer.attention import torch_attention
from framebank.extractors.transformer.block import BlockWeights, TransformerBlock, TransformerShape

log = logging.getLogger("framebank")

_MIN_PACKED_COSINE = 0.9999
_TEST_TEXT = "Two people in red jackets walk past 3 cars"


class TextTransformer(ABC):
    """The blocks, the final norm and the projection, in one precision.

    Nothing is folded into the weights and no layers are joined, since a first query would wait for those copies.
    """

    precision: str

    def __init__(self, blocks: list[BlockWeights], shape: TransformerShape, final_norm: Affine, head: Affine) -> None:
        device = head.weight.device
        self._blocks: list[TransformerBlock] = [
            TransformerBlock(weights, shape, self.precision, device) for weights in blocks
        ]
        self._last_block = self._blocks.pop()
        self._head = linear_layer(head, self.precision, device, Norm(shape.eps, final_norm))
        self._heads = shape.heads

    @abstractmethod
    def __call__(self, tokens: torch.Tensor, pooled: list[int], mask: np.ndarray | None = None) -> torch.Tensor:
        """Return the vectors at the positions `pooled` of (batch, position, channel) tokens, which may be overwritten.

        A position attends to the positions that are true in its row of `mask`, or else to all.
        """


class _PlainTransformer(TextTransformer):
    """In fp32 on any device, straight on the checkpoint's weights. Gradients pass through."""

    precision = "autograd"

    def __call__(self, tokens: torch.Tensor, pooled: list[int], mask: np.ndarray | None = None) -> torch.Tensor:
        sees = None if mask is None else torch.from_numpy(mask).to(tokens.device)
        attend = functools.partial(torch_attention, heads=self._heads, mask=sees)
        for block in self._blocks:
            tokens = block(tokens, attend)
        attend = functools.partial(attend, mask=None if sees is None else sees[pooled])
        return self._head(self._last_block(tokens, attend, lambda values: values[:, pooled])).flatten(0, 1)


class _PackedTransformer(TextTransformer):
    """In the int16 kernel."""

    precision = "int16_arrays"

    def __call__(self, tokens: torch.Tensor, pooled: list[int], mask: np.ndarray | None = None) -> torch.Tensor:
        batch, length, width = tokens.shape
        # The kernel takes the batch as one sequence, in which no text sees another.
        mask = np.ones((length, length), bool) if mask is None else mask
        mask = mask if batch == 1 else np.kron(np.eye(batch, dtype=bool), mask)
        attend = int16.Attention(mask, self._heads)
        states = np.ascontiguousarray(tokens.numpy(force=True), np.float32).reshape(-1, width)
        for block in self._blocks:
            states = block(states, attend)
        read = (length * np.arange(batch)[:, None] + pooled).ravel()
        states = self._last_block(states, int16.Attention(mask[read], self._heads), lambda values: values[read])
        return torch.from_numpy(self._head(states))


class TextTower(ABC):
    """A text encoder. A subclass turns texts into tokens, and says which of them are read at the end."""

    def __init__(
        self,
        shape: TransformerShape,
        blocks: Iterable[BlockWeights],
        final_norm: Affine,
        head: Affine,
        device: torch.device,
        in_int16: bool,
    ) -> None:
        self.device = device
        self._in_int16 = in_int16
        on_device = [block.to(device).with_separate_qkv() for block in blocks]
        self._architecture = on_device, shape, final_norm.to(device), head.to(device)
        self._plain = _PlainTransformer(*self._architecture)

    @abstractmethod
    def _test_vector(self, transformer: TextTransformer, text: str) -> torch.Tensor:
        """Return a short text's vector by this transformer, to compare two precisions. Padding may be left out."""

    def _plan(self, needs_gradients: bool, tokens_at_once: int) -> tuple[TextTransformer, int]:
        """Return the transformer for a call, and how many tokens to give it at once. With 1, each text runs alone."""
        if needs_gradients or self.device.type != "cpu":
            return self._plain, tokens_at_once
        return (self._packed, tokens_at_once) if self._packed else (self._plain, 1)

    @functools.cached_property
    def _packed(self) -> TextTransformer | None:
        """The transformer in int16, unless that is not wanted or disagrees with fp32 on a test text."""
        if not self._in_int16:
            return None
        packed = _PackedTransformer(*self._architecture)
        with torch.no_grad():
            expected = self._test_vector(self._plain, _TEST_TEXT)
            cosine = F.cosine_similarity(self._test_vector(packed, _TEST_TEXT), expected).item()
        if cosine >= _MIN_PACKED_COSINE:
            return packed
        log.warning("texts are encoded in fp32: in int16 their cosine is %.4f", cosine)
        return None
