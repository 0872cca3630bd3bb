"""Linear layers in 16-bit integers on x86 processors, by framebank's C extension.

They have nearly the speed of int8 and a thirtieth of bf16's rounding error, so their rows are the same feature as
fp32's. kernel/rounding.h explains the scales, and kernel/tiles.h the inner loops.
"""

import functools
import importlib
import logging
import threading
import timeit
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from framebank.extractors.linear.layers import ACTIVATIONS, Activation, Affine, AutogradLinear, Norm, cpu_has

if TYPE_CHECKING:
    from framebank.extractors.linear import _kernel as kernel
else:
    try:
        # Imported after torch, so that the kernel shares torch's OpenMP threads.
        kernel = importlib.import_module("framebank.extractors.linear._kernel")
    except ImportError:
        kernel = None

log = logging.getLogger("framebank")

INSTRUCTION_SETS = ("avx512_vnni", "avx512_vnni_winograd", "avx_vnni", "avx2")
"""The kernel's loops, which all give the same bits. The fastest come first, but the first two depend on the core."""
NOT_BUILT = "the int16 kernel was not built; install a C compiler with OpenMP, such as gcc, and reinstall framebank"

_CHECKED_TOKENS = 16
_ABSENT = np.zeros(0, np.float32)


@functools.cache
def instruction_set() -> str | None:
    """Return the instruction set that the layers use, or None if they cannot run here."""
    supported = list(filter(kernel.supports, INSTRUCTION_SETS)) if kernel else []
    if supported[:2] == list(INSTRUCTION_SETS[:2]):
        return quickest_of(supported[:2])
    return next(iter(supported), None)


def quickest_of(instruction_sets: list[str]) -> str:
    """Time a small layer with each of these loops, for a few milliseconds in all, and return the quickest."""
    weight, tokens = torch.ones(256, 512), np.ones((128, 512), np.float32)
    layers = {name: PackedLayer(weight, weight[:, 0], loops=name) for name in instruction_sets}
    # They take turns, since a core's clock changes as its wide units wake.
    turns = [
        (timeit.timeit(functools.partial(layer.on_arrays, tokens), number=1), name)
        for _ in range(12)
        for name, layer in layers.items()
    ]
    return min(turns)[1]


def missing_reason() -> str | None:
    """Return why the layers cannot run here, or None if they can."""
    if instruction_set():
        return None
    return NOT_BUILT if cpu_has("avx2") else "the int16 kernel needs an x86 processor with AVX2"


def beats_fp32() -> bool:
    """Tell whether the layers are faster than fp32 here. fp32 in AVX-512 beats them unless they have VNNI."""
    return instruction_set() is not None and (instruction_set() != "avx2" or not cpu_has("avx512_f"))


def _floats(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().float().contiguous().numpy()


class Int8Rounding(NamedTuple):
    """What makes a layer one in int8. `Layer` and `Call` in kernel/layout.h explain these."""

    gains: torch.Tensor
    levels: int
    class_tokens: int


class PackedLayer:
    """A layer in the layout of the kernel's `loops`, by default the fastest.

    A call with `norm_eps` applies a LayerNorm first. In int16, `norm` may give that LayerNorm a scale and a shift.
    """

    def __init__(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor,
        norm: Affine | None = None,
        int8: Int8Rounding | None = None,
        loops: str | None = None,
    ) -> None:
        norm_rows = _ABSENT if norm is None else np.stack([_floats(norm.weight), _floats(norm.bias)])
        gains, levels = (_ABSENT, 0) if int8 is None else (_floats(int8.gains), int8.levels)
        machine = (loops or str(instruction_set()), torch.get_num_threads())
        self._layer = kernel.pack(_floats(weight), _floats(bias), norm_rows, gains, levels, *machine)
        self._outputs, self._inputs = weight.shape
        self._class_tokens = None if int8 is None else int8.class_tokens

    def __call__(
        self,
        tokens: torch.Tensor,
        activation: Activation = "none",
        norm_eps: float | None = None,
        add_to: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return the outputs. With `add_to` they are added to that in place, before the activation."""
        if tokens.shape[-1] != self._inputs:
            raise ValueError(f"the layer takes {self._inputs} inputs, not {tokens.shape[-1]}")
        if add_to is None:
            return torch.from_numpy(self.on_arrays(_floats(tokens), None, activation, norm_eps))
        sums = add_to.float().contiguous()
        self.on_arrays(_floats(tokens), sums.numpy(), activation, norm_eps)
        return add_to if sums is add_to else add_to.copy_(sums)

    def on_arrays(
        self,
        tokens: np.ndarray,
        add_to: np.ndarray | None = None,
        activation: Activation = "none",
        norm_eps: float | None = None,
    ) -> np.ndarray:
        """Do what a call does, on contiguous float32 arrays."""
        out = np.empty((*tokens.shape[:-1], self._outputs), np.float32) if add_to is None else add_to
        options = (add_to is not None, ACTIVATIONS.index(activation), -1.0 if norm_eps is None else norm_eps)
        picture_tokens, class_tokens = (1, 0) if self._class_tokens is None else (tokens.shape[-2], self._class_tokens)
        kernel.apply(self._layer, tokens, out, *options, picture_tokens, class_tokens, torch.get_num_threads())
        return out


class Attention:
    """The kernel's attention, in which a query sees the tokens that are true in its row of `mask`."""

    def __init__(self, mask: np.ndarray, heads: int) -> None:
        self._seen = np.flatnonzero(mask) % mask.shape[1]
        self._bounds = np.concatenate([[0], np.count_nonzero(mask, axis=1).cumsum()])
        self._heads = heads

    @classmethod
    def listed(cls, seen: np.ndarray, heads: int) -> "Attention":
        """Return the attention in which a query sees the tokens whose numbers are in its row of `seen`."""
        attention = cls(np.ones(seen.shape, bool), heads)
        attention._seen = np.ascontiguousarray(seen, np.int64).ravel()
        return attention

    def __call__(self, queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the queries' results. All arrays are float32 tokens x channels, with the heads side by side."""
        out = np.empty_like(queries)
        kernel.attend(queries, keys, values, self._seen, self._bounds, out, self._heads, torch.get_num_threads())
        return out


class PackedKeys:
    """Keys and values in int16, for attention to many of them. Each of the float32 `tokens` ends with the two."""

    HEAD_WIDTHS = (32, 64, 96, 128)

    def __init__(self, tokens: np.ndarray, heads: int, width: int) -> None:
        machine = (str(instruction_set()), torch.get_num_threads())
        self._keys, self._width = kernel.pack_keys(tokens, len(tokens), heads, width // heads, *machine), width

    def __call__(self, tokens: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """Return the attention of the queries with which the tokens begin. Each key's `bias` is added to its scores."""
        out = np.empty((len(tokens), self._width), np.float32)
        kernel.attend_packed(self._keys, tokens, bias, out, torch.get_num_threads())
        return out


class Int16Linear:
    """A linear layer and an activation, after a LayerNorm without scale or shift if `norm_eps` is given.

    The first call packs the weights, and checks the kernel against fp32 on that call's tokens. A layer that fails the
    check stays in fp32. With `keeps_fp32` the fp32 weights are kept, and are used for tokens that need gradients.
    """

    # A layer's error is typically 1.4e-4 of its output. This bound is bf16's rounding step.
    max_relative_error = 4e-3

    def __init__(
        self, layer: Affine, activation: Activation = "none", norm_eps: float | None = None, keeps_fp32: bool = False
    ) -> None:
        self._fp32: Affine | None = layer
        self._packed: PackedLayer | None = None
        self._activation = activation
        self._norm_eps = norm_eps
        self._keeps_fp32 = keeps_fp32
        self._is_checked = False
        self._checking = threading.Lock()

    def __call__(self, tokens: torch.Tensor, add_to: torch.Tensor | None = None) -> torch.Tensor:
        """Return the outputs in fp32. With `add_to` they are added to that in place, before the activation."""
        if not (self._keeps_fp32 and tokens.requires_grad):
            with self._checking:
                if not self._is_checked:
                    self._pack_and_check(tokens)
            if self._packed is not None:
                return self._packed(tokens, self._activation, self._norm_eps, add_to)
        outputs = self._in_fp32(tokens, add_to)
        return outputs if add_to is None else add_to.copy_(outputs)

    def _in_fp32(self, tokens: torch.Tensor, add_to: torch.Tensor | None = None) -> torch.Tensor:
        assert self._fp32 is not None
        norm = None if self._norm_eps is None else Norm(self._norm_eps)
        return AutogradLinear(self._fp32.to(torch.float32), self._activation, norm)(tokens.float(), add_to)

    def _pack(self, layer: Affine) -> PackedLayer:
        return PackedLayer(layer.weight, layer.bias)

    def _pack_and_check(self, tokens: torch.Tensor) -> None:
        assert self._fp32 is not None
        packed = self._pack(self._fp32)
        sample = tokens.flatten(end_dim=-2)[:_CHECKED_TOKENS] if tokens.ndim > 1 else tokens
        expected = self._in_fp32(sample)
        error = (packed(sample, self._activation, self._norm_eps) - expected).norm()
        if error <= self.max_relative_error * expected.norm():
            self._packed = packed
            self._fp32 = self._fp32 if self._keeps_fp32 else None
        else:
            warn_of_fp32_layers()
        self._is_checked = True


@functools.cache
def warn_of_fp32_layers() -> None:
    """Warn that a layer has failed its check, once in a process."""
    log.warning("some of the model's layers run in fp32, since in integers they differ too much from it")
