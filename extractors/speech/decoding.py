"""Running Whisper's decoder a token at a time, for the beams of several windows at once.

A *row* is one text of one window, and the rows are in the order of their windows.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from framebank.extractors.linear import int16
from framebank.extractors.speech.network import Decoder, Encoded
from framebank.extractors.transformer.attention import torch_attention

_FIRST_SLOTS = 256


class _KernelAttention:
    """A step's attention in framebank's C extension, which reads a window's keys once for all of its rows."""

    def __init__(self, decoder: Decoder, windows: Sequence[Encoded]) -> None:
        self._heads, width = decoder.heads, decoder.embedding.shape[1]
        self._keys = [
            [int16.PackedKeys(block.sound_keys(window.states).numpy(), self._heads, width) for window in windows]
            for block in decoder.blocks
        ]

    def begin_step(self, row_windows: np.ndarray, biases: Sequence[np.ndarray], slots: np.ndarray) -> None:
        """Note each row's window and the slots of its tokens, and each window's bias."""
        windows, firsts, counts = np.unique(row_windows, return_index=True, return_counts=True)
        self._groups = [
            (window, slice(first, first + count), biases[window])
            for window, first, count in zip(windows.tolist(), firsts.tolist(), counts.tolist(), strict=True)
        ]
        self._to_text = int16.Attention.listed(slots, self._heads)

    def to_text(self, queries: torch.Tensor, past: torch.Tensor) -> torch.Tensor:
        """Attend to each row's tokens, whose keys and then values `past` has by slot."""
        return torch.from_numpy(self._to_text(queries.contiguous().numpy(), *past.numpy()))

    def to_sound(self, queries: torch.Tensor, block: int) -> torch.Tensor:
        """Attend to each row's window."""
        keys, array = self._keys[block], queries.numpy()
        return torch.from_numpy(
            np.concatenate([keys[window](array[rows], bias) for window, rows, bias in self._groups])
        )


class _TorchAttention:
    """The same in torch, with one call for all windows, since on a GPU a step's time goes into starting calls."""

    def __init__(self, decoder: Decoder, windows: Sequence[Encoded]) -> None:
        self._heads = decoder.heads
        states = pad_sequence([window.states for window in windows], batch_first=True)
        # For each block: keys and values, by window, head and position.
        self._keys = [
            block.sound_keys(states).unflatten(2, (2, self._heads, -1)).permute(2, 0, 3, 1, 4).contiguous()
            for block in decoder.blocks
        ]
        self._windows = np.arange(len(windows))

    def begin_step(self, row_windows: np.ndarray, biases: Sequence[np.ndarray], slots: np.ndarray) -> None:
        device = self._keys[0].device
        # Dropping finished windows copies the others' keys, so it waits until a quarter have finished.
        # Up to the first token they may still come back, by a restart.
        if slots.shape[1] > 1 and 4 * len(live := np.unique(row_windows)) <= 3 * len(self._windows):
            kept, self._windows = torch.from_numpy(self._windows.searchsorted(live)).to(device), live
            for block, keys in enumerate(self._keys):
                self._keys[block] = keys[:, kept]
        ranks = np.arange(len(row_windows)) - row_windows.searchsorted(row_windows)
        self._most_rows = int(ranks.max()) + 1
        self._places = torch.from_numpy(self._windows.searchsorted(row_windows) * self._most_rows + ranks).to(device)
        mask = np.full((len(self._windows), self._keys[0].shape[3]), -np.inf, np.float32)
        for row, window in zip(mask, self._windows.tolist(), strict=True):
            row[: len(biases[window])] = biases[window]
        self._mask = torch.from_numpy(mask).to(self._keys[0])[:, None, None]
        self._slots = torch.from_numpy(slots).to(device)

    def to_text(self, queries: torch.Tensor, past: torch.Tensor) -> torch.Tensor:
        return torch_attention(queries[:, None], *past[:, self._slots], heads=self._heads)[:, 0]

    def to_sound(self, queries: torch.Tensor, block: int) -> torch.Tensor:
        padded = queries.new_zeros(len(self._windows) * self._most_rows, queries.shape[1])
        padded[self._places] = queries
        by_head = padded.view(len(self._windows), self._most_rows, self._heads, -1).transpose(1, 2)
        keys, values = self._keys[block]
        mixed = F.scaled_dot_product_attention(by_head, keys, values, self._mask)
        return mixed.transpose(1, 2).reshape(padded.shape)[self._places]


class Decoding:
    """Texts that grow by one token at a time. At first there is an empty one for each window.

    A token's keys and values are written once, to a *slot*, and the texts that branch from it share that.
    """

    def __init__(self, decoder: Decoder, windows: Sequence[Encoded]) -> None:
        self._decoder, self._windows = decoder, windows
        self._attention = (_KernelAttention if decoder.in_kernel else _TorchAttention)(decoder, windows)
        shape = (2, _FIRST_SLOTS * len(windows), decoder.embedding.shape[1])
        self._past = [decoder.embedding.new_empty(shape) for _ in decoder.blocks]
        self.restart()

    def restart(self, spans: Mapping[int, slice] | None = None) -> None:
        """Begin again, before any text has a second token. A window in `spans` hears only those of its positions."""
        self._biases = [window.bias for window in self._windows]
        for number, span in (spans or {}).items():
            self._biases[number] = np.full_like(self._biases[number], -np.inf)
            self._biases[number][span] = self._windows[number].bias[span]
        self._row_windows = np.arange(len(self._windows))
        self._slots = np.zeros((len(self._windows), 0), np.int64)
        self._used_slots = 0

    def step(self, tokens: list[int], parents: list[int]) -> torch.Tensor:
        """Add each token to the text that was its parent row in the last step, and return the new rows' states."""
        decoder, attention = self._decoder, self._attention
        first, stop = self._used_slots, self._used_slots + len(tokens)
        states = decoder.embedding[tokens] + decoder.positions[self._slots.shape[1]]
        self._row_windows, self._used_slots = self._row_windows[parents], stop
        self._slots = np.column_stack([self._slots[parents], np.arange(first, stop)])
        attention.begin_step(self._row_windows, self._biases, self._slots)
        for number, block in enumerate(decoder.blocks):
            if stop > (past := self._past[number]).shape[1]:
                self._past[number] = past.new_empty(2, 2 * stop, past.shape[2])
                self._past[number][:, :first] = past[:, :first]
            past, qkv = self._past[number], block.qkv(states).view(len(tokens), 3, -1).transpose(0, 1)
            past[:, first:stop] = qkv[1:]
            states = block.out(attention.to_text(qkv[0], past[:, :stop]), states)
            states = block.sound_out(attention.to_sound(block.sound_query(states), number), states)
            states = block.down(block.up(states), states)
        return states
