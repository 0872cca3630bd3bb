"""The C extension, whose source is in kernel/. All arrays are contiguous, and float32 unless noted."""

import numpy as np

def supports(instruction_set: str, /) -> bool:
    """Tell whether this processor runs the `avx2`, `avx_vnni` or `avx512_vnni` loop."""

def pack(
    matrix: np.ndarray,
    bias: np.ndarray,
    scales: np.ndarray,
    instruction_set: str,
    threads: int,
    norm: np.ndarray = ...,
    /,
) -> object:
    """Return a packed layer: in int16 if `scales` is empty, and otherwise of an int8 `matrix` with those scales.

    `norm` is empty, or has the scales and then the shifts of the LayerNorm before the layer.
    """

def apply(
    layer: object,
    tokens: np.ndarray,
    out: np.ndarray,
    adds_to_output: bool,
    activation: int,
    norm_eps: float,
    fixed_step: float,
    floor: float,
    threads: int,
    /,
) -> None:
    """Apply a packed layer. `Call` in kernel/linear.h explains the arguments."""

def attend(
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    seen: np.ndarray,
    bounds: np.ndarray,
    out: np.ndarray,
    heads: int,
    threads: int,
    /,
) -> None:
    """Compute attention. `Attention` in kernel/attention.h explains `seen` and `bounds`, which are int64."""
