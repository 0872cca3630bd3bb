"""The C extension, whose source is in kernel/. All arrays are contiguous, and float32 unless noted."""

import numpy as np

def supports(instruction_set: str, /) -> bool:
    """Tell whether this processor runs the loops of that name."""

def pack(
    matrix: np.ndarray,
    bias: np.ndarray,
    norm: np.ndarray,
    gains: np.ndarray,
    levels: int,
    instruction_set: str,
    threads: int,
    /,
) -> object:
    """Return a packed layer: in int16 if `gains` is empty, and otherwise in int8, with weights up to `levels`.

    `norm` is empty, or has the scales and then the shifts of the LayerNorm before a layer in int16.
    """

def apply(
    layer: object,
    tokens: np.ndarray,
    out: np.ndarray,
    adds_to_output: bool,
    activation: int,
    norm_eps: float,
    picture_tokens: int,
    class_tokens: int,
    threads: int,
    /,
) -> None:
    """Apply a packed layer. `Call` in kernel/layout.h explains the arguments."""

def attend_all(
    queries: np.ndarray,
    keys_and_values: np.ndarray,
    bias: np.ndarray | bytes,
    out: np.ndarray,
    pictures: int,
    query_count: int,
    key_count: int,
    heads: int,
    instruction_set: str,
    threads: int,
    /,
) -> None:
    """Compute attention within each picture. `PictureAttention` in kernel/layout.h explains the arguments."""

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
    """Compute attention. `Attention` in kernel/masked_attention.h explains `seen` and `bounds`, which are int64."""

def pack_keys(
    tokens: np.ndarray, count: int, heads: int, head_width: int, instruction_set: str, threads: int, /
) -> object:
    """Return the keys and values with which each of `count` tokens ends, rounded to int16."""

def attend_packed(keys: object, queries: np.ndarray, bias: np.ndarray, out: np.ndarray, threads: int, /) -> None:
    """Compute attention to packed keys. `RoundedAttention` in kernel/layout.h explains the arguments."""
