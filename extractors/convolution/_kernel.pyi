"""The C extension, whose source is in kernel/. All arrays are contiguous float32, with the channels last."""

import numpy as np

from framebank.extractors.convolution.layers import Shape

def packed_size(shape: Shape, /) -> int:
    """Return the length of the array that holds a layer's packed weights."""

def pack(shape: Shape, weights: np.ndarray, factors: np.ndarray, packed: np.ndarray, threads: int, /) -> None:
    """Pack weights that are in torch's order, each output's times its factor."""

def apply(
    shape: Shape,
    weights: np.ndarray,
    bias: np.ndarray,
    values: np.ndarray,
    residual: np.ndarray,
    out: np.ndarray,
    items: int,
    in_size: tuple[int, ...],
    out_size: tuple[int, ...],
    activation: int,
    threads: int,
    /,
) -> None:
    """Apply a layer. `Pass` in kernel/shape.h explains the arguments, and an absent array is empty.

    A layer with one channel in each group has weights that are not packed, as kernel/by_channel.h says.
    """
