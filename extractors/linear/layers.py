"""Linear layers in floating point, and the weights, norms and activations that layers of every precision share.

The fast kernels are private to torch, and any release may drop or change them. Each is therefore tried once on a
small layer, and one that fails is replaced by torch's public `linear`, which costs only speed.
"""

import functools
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F

log = logging.getLogger("framebank")

Activation = Literal["none", "silu", "gelu", "gelu_tanh", "quick_gelu", "relu"]
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)
Library = Literal["torch", "mkl", "onednn"]
# The name and the algorithm by which oneDNN knows each activation. QuickGELU must be folded into SiLU first.
ONEDNN_ACTIVATIONS: dict[Activation, tuple[str, str]] = {
    "none": ("none", ""),
    "silu": ("swish", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
    "relu": ("relu", ""),
}
# The tokens in a batch on a CPU. With this many, the activations stay in cache.
CPU_TOKENS = 400
QUICK_GELU_SLOPE = 1.702
# In `mixed`, which only `auto` chooses, some layers are in int8. Whatever is not in int8 is in int16.
INTEGER_PRECISIONS = ("int16", "mixed", "int8")


@dataclass(frozen=True)
class Affine:
    """The weight and bias of a linear layer, a convolution or a norm."""

    weight: torch.Tensor
    bias: torch.Tensor

    @classmethod
    def joined(cls, layers: Sequence["Affine"]) -> "Affine":
        """Return one layer that has the outputs of these layers side by side."""
        return cls(torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers]))

    def to(self, *target: Any, **options: Any) -> "Affine":
        """Return the layer on another device or in another dtype, as `torch.Tensor.to` does."""
        return Affine(self.weight.to(*target, **options), self.bias.to(*target, **options))

    def after_norm(self, norm: "Affine") -> "Affine":
        """Return this layer with the scale and shift of the LayerNorm before it folded in."""
        return Affine(self.weight * norm.weight, self.bias + self.weight @ norm.bias)

    def scaled(self, scales: torch.Tensor) -> "Affine":
        """Return the linear layer whose outputs are these times as large."""
        return Affine(self.weight * scales[:, None], self.bias * scales)

    def outputs(self, channels: slice) -> "Affine":
        """Return the layer that computes only the given output channels."""
        return Affine(self.weight[channels], self.bias[channels])


@dataclass(frozen=True)
class Norm:
    """A LayerNorm over the last dimension."""

    eps: float
    scale_and_shift: Affine | None = None

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        eps, affine = self.eps, self.scale_and_shift
        if affine is None:
            return F.layer_norm(tokens, tokens.shape[-1:], eps=eps)
        return F.layer_norm(tokens, affine.weight.shape, affine.weight, affine.bias, eps)


class AutogradLinear:
    """A norm, a linear layer and an activation in torch's public calls, through which gradients pass."""

    def __init__(self, layer: Affine, activation: Activation = "none", norm: Norm | None = None) -> None:
        self._weight, self._bias = layer.weight, layer.bias
        self._activation = activation
        self._norm = norm

    def __call__(self, values: torch.Tensor, add_to: torch.Tensor | None = None) -> torch.Tensor:
        """Return the outputs as a new tensor. `add_to` is added to them before the activation."""
        outputs = F.linear(values if self._norm is None else self._norm(values), self._weight, self._bias)
        return activate(outputs if add_to is None else add_to + outputs, self._activation)


class FloatLinear:
    """A linear layer and an activation, after a LayerNorm without scale or shift if `norm_eps` is given.

    On x86 the weights are packed once, for the fastest kernel. In fp32 that is MKL's, except on AMD's processors with
    AVX-512, where MKL has 40% of oneDNN's speed.
    """

    def __init__(
        self,
        layer: Affine,
        device: torch.device,
        dtype: torch.dtype,
        activation: Activation = "none",
        norm_eps: float | None = None,
        library: Library | None = None,
    ) -> None:
        self._weight = layer.weight.to(device, dtype).contiguous()
        self._bias = layer.bias.to(device, dtype, copy=True)
        self._activation = activation
        self._norm = None if norm_eps is None else Norm(norm_eps)
        self._library = library or _library(device, dtype)
        self._packed: torch.Tensor | None = None
        self._packed_rows = 0
        self._packing = threading.Lock()
        if self._library == "onednn":
            self._pack(CPU_TOKENS)

    def __call__(self, values: torch.Tensor, add_to: torch.Tensor | None = None) -> torch.Tensor:
        """Return the outputs, or add them to `add_to` in place and return that, if there is no activation."""
        assert add_to is None or self._activation == "none"
        outputs = self._outputs(values if self._norm is None else self._norm(values))
        return outputs if add_to is None else add_to.add_(outputs)

    def _outputs(self, values: torch.Tensor) -> torch.Tensor:
        values = values.to(self._bias.dtype)
        if self._library == "torch":
            return activate(F.linear(values, self._weight, self._bias), self._activation)
        rows = values.numel() // values.shape[-1]
        self._pack(rows)
        values = values.contiguous()
        if self._library == "onednn":
            name, algorithm = ONEDNN_ACTIVATIONS[self._activation]
            return torch.ops.mkldnn._linear_pointwise(values, self._packed, self._bias, name, [], algorithm)
        assert rows == self._packed_rows, "MKL packs for one number of rows"
        values = torch.ops.mkl._mkl_linear(values, self._packed, self._weight, self._bias, rows)
        return activate(values, self._activation)

    def _pack(self, rows: int) -> None:
        """Put the weights in the kernel's layout for inputs of this many rows, unless that is done."""
        with self._packing:
            if self._packed is not None:
                return
            if self._library == "mkl":
                self._packed = torch.ops.mkl._mkl_reorder_linear_weight(self._weight, rows)
            else:
                self._packed = torch.ops.mkldnn._reorder_linear_weight(self._weight, rows)
            self._packed_rows = rows
            # From here on a kernel reads only the shape of the unpacked weights, so their memory is freed.
            self._weight = torch.full((1, 1), torch.nan).expand_as(self._weight)


def activate(values: torch.Tensor, activation: Activation) -> torch.Tensor:
    """Apply an activation, in place where torch can."""
    if activation == "none":
        return values
    if activation == "silu":
        return F.silu(values, inplace=True)
    if activation == "relu":
        return F.relu(values, inplace=True)
    if activation == "quick_gelu":
        return values * torch.sigmoid(QUICK_GELU_SLOPE * values)
    # torch's public GELU has no in-place form.
    gelu = getattr(torch.ops.aten, "gelu_", F.gelu)
    return gelu(values, approximate="tanh" if activation == "gelu_tanh" else "none")


def dtype_of(precision: str) -> torch.dtype:
    """Return the dtype of the tensors that a model of this precision multiplies. Integer layers take and give fp32."""
    return {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision, torch.float32)


def exact_dtype(precision: str) -> torch.dtype:
    """Return the dtype for a model's last small layers.

    Rows with int8 in them are the same in every batch, since in float64 the order of summation does not show.
    """
    return torch.float64 if precision in ("mixed", "int8") else torch.float32


def cpu_has(capability: str) -> bool:
    """Return whether the processor has an instruction set, or False if this release of torch cannot tell."""
    try:
        return bool(torch.cpu.get_capabilities().get(capability))
    except (AttributeError, TypeError):  # the call is gone or has changed
        return False


def cpu_has_bf16() -> bool:
    """Return whether the processor multiplies in bf16."""
    return cpu_has("avx512_bf16")


def gains_by_packing(device: torch.device) -> bool:
    """Tell whether `FloatLinear` is much faster in fp32 than torch's layer, for any number of tokens."""
    return _library(device, torch.float32) == "onednn"


def _library(device: torch.device, dtype: torch.dtype) -> Library:
    """Return the fastest library whose kernel works in this release of torch."""
    library = _fastest_library(device, dtype)
    return library if library == "torch" or kernel_works(library, dtype) else "torch"


def _fastest_library(device: torch.device, dtype: torch.dtype) -> Library:
    if device.type != "cpu" or not torch.backends.mkl.is_available():
        return "torch"
    if dtype != torch.float32:
        return "onednn" if dtype == torch.bfloat16 and cpu_has_bf16() else "torch"
    # Only AMD has SSE4a.
    return "onednn" if cpu_has("sse4a") and cpu_has("avx512_f") else "mkl"


@functools.cache
def kernel_works(library: Library, dtype: torch.dtype) -> bool:
    """Try a library's kernel with every activation, once in a process, and warn if it fails."""

    def run(layer: Affine, activation: Activation, tokens: torch.Tensor) -> torch.Tensor:
        return FloatLinear(layer, tokens.device, dtype, activation, library=library)(tokens)

    fault = kernel_fault(run)
    if fault:
        log.warning("models run more slowly: the %s kernel of torch %s fails (%s)", library, torch.__version__, fault)
    return fault is None


def kernel_fault(run: Callable[[Affine, Activation, torch.Tensor], torch.Tensor]) -> str | None:
    """Return why `run` does not compute a small linear layer and each activation, or None if it does."""
    # A private generator leaves the caller's random draws as they were.
    generator = torch.Generator().manual_seed(0)
    weight, bias, tokens = (torch.randn(shape, generator=generator) for shape in ((16, 32), (16,), (1, 4, 32)))
    layer = Affine(weight / 8, bias)
    for activation in ONEDNN_ACTIVATIONS:
        expected = activate(F.linear(tokens, layer.weight, layer.bias), activation)
        try:
            # The bound admits the rounding of bf16. A misread argument is off by far more.
            if not torch.allclose(run(layer, activation, tokens).float(), expected.float(), atol=0.1):
                return "its results are wrong"
        except Exception as error:  # a private call may raise any class of error
            return f"{type(error).__name__}: " + str(error).partition("\n")[0]
    return None
