"""Linear layers in 16-bit integers on x86 processors, by framebank's C extension.

They have nearly the speed of int8 and a thirtieth of bf16's rounding error, so their rows are the same feature as
fp32's. kernel/rounding.h explains the scales, and kernel/tiles.h the inner loops.
"""

import functools
import importlib
import logging
import threading
from typing import TYPE_CHECKING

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

INSTRUCTION_SETS = ("avx512_vnni", "avx_vnni", "avx2")
"""The fastest first."""
NOT_BUILT = "the int16 kernel was not built; install a C compiler with OpenMP, such as gcc, and reinstall framebank"

# A layer's error is typically 1.4e-4 of its output. This bound is bf16's rounding step.
_MAX_RELATIVE_ERROR = 4e-3
_CHECKED_TOKENS = 16
_ABSENT = np.zeros(0, np.float32)


@functools.cache
def instruction_set() -> str | None:
    """Return the instruction set that the layers use, or None if they cannot run here."""
    return next(filter(kernel.supports, INSTRUCTION_SETS), None) if kernel else None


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


class PackedLayer:
    """A layer in the kernel's layout: in int16, or in int8 if `weight` has int8 levels and their `scales` are given.

    A call with `norm_eps` applies a LayerNorm first, and `norm` is that LayerNorm's scale and shift.
    """

    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor, scales: torch.Tensor | None = None, norm: Affine | None = None
    ) -> None:
        matrix = _floats(weight) if scales is None else weight.contiguous().numpy()
        row_scales = _ABSENT if scales is None else _floats(scales)
        norm_rows = _ABSENT if norm is None else np.stack([_floats(norm.weight), _floats(norm.bias)])
        threads = torch.get_num_threads()
        self._layer = kernel.pack(matrix, _floats(bias), row_scales, str(instruction_set()), threads, norm_rows)
        self._outputs, self._inputs = weight.shape

    def __call__(
        self,
        tokens: torch.Tensor,
        activation: Activation = "none",
        norm_eps: float | None = None,
        add_to: torch.Tensor | None = None,
        fixed_step: float = 0,
        floor: float = 0,
    ) -> torch.Tensor:
        """Apply the layer. `fixed_step` and `floor` are for int8; see `Call` in kernel/linear.h."""
        shape = (*tokens.shape[:-1], self._outputs)
        if tokens.shape[-1] != self._inputs:
            raise ValueError(f"the layer takes {self._inputs} inputs, not {tokens.shape[-1]}")
        out = torch.empty(shape, dtype=torch.float32) if add_to is None else add_to.float().contiguous()
        array = out.numpy()
        self.on_arrays(
            _floats(tokens), None if add_to is None else array, activation, norm_eps, array, fixed_step, floor
        )
        return out if add_to is None or out is add_to else add_to.copy_(out)

    def on_arrays(
        self,
        tokens: np.ndarray,
        add_to: np.ndarray | None = None,
        activation: Activation = "none",
        norm_eps: float | None = None,
        out: np.ndarray | None = None,
        fixed_step: float = 0,
        floor: float = 0,
    ) -> np.ndarray:
        """Add the outputs to `add_to`, or else write them to `out` or to a new array. Return that array."""
        if add_to is not None:
            out = add_to
        elif out is None:
            out = np.empty((len(tokens), self._outputs), np.float32)
        eps = -1.0 if norm_eps is None else norm_eps
        options = (add_to is not None, ACTIVATIONS.index(activation), eps, fixed_step, floor, torch.get_num_threads())
        kernel.apply(self._layer, tokens, out, *options)
        return out


class Attention:
    """The kernel's attention, in which a query sees the tokens that are true in its row of `mask`."""

    def __init__(self, mask: np.ndarray, heads: int) -> None:
        self._seen = np.flatnonzero(mask) % mask.shape[1]
        self._bounds = np.concatenate([[0], np.count_nonzero(mask, axis=1).cumsum()])
        self._heads = heads

    def __call__(self, queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the queries' results. All arrays are float32 tokens x channels, with the heads side by side."""
        out = np.empty_like(queries)
        kernel.attend(queries, keys, values, self._seen, self._bounds, out, self._heads, torch.get_num_threads())
        return out


class Int16Linear:
    """A linear layer and an activation, after a LayerNorm without scale or shift if `norm_eps` is given.

    The first call packs the weights, and checks the kernel against fp32 on that call's tokens. A layer that fails the
    check stays in fp32. With `keeps_fp32` the fp32 weights are kept, and are used for tokens that need gradients.
    """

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

    def _pack_and_check(self, tokens: torch.Tensor) -> None:
        assert self._fp32 is not None
        packed = PackedLayer(self._fp32.weight, self._fp32.bias)
        sample = tokens.flatten(end_dim=-2)[:_CHECKED_TOKENS] if tokens.ndim > 1 else tokens
        expected = self._in_fp32(sample)
        error = (packed(sample, self._activation, self._norm_eps) - expected).norm()
        if error <= _MAX_RELATIVE_ERROR * expected.norm():
            self._packed = packed
            self._fp32 = self._fp32 if self._keeps_fp32 else None
        else:
            warn_of_fp32_layers()
        self._is_checked = True


@functools.cache
def warn_of_fp32_layers() -> None:
    """Warn that a layer has failed its check, once in a process."""
    log.warning("some of the model's layers run in fp32, since in int16 they differ too much from it")
