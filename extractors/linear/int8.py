"""Linear layers in 8-bit integers for the tokens of pictures, by framebank's C extension.

kernel/rotation.h explains how outliers are tamed, and kernel/linear.h what still goes through int16.
"""

import os

import torch

from framebank.errors import FramebankError
from framebank.extractors.linear import int16
from framebank.extractors.linear.layers import Activation, Affine


def weight_bits() -> int:
    """Return the bits of a weight: by default the most that run at full speed here.

    Without VNNI those are 7: see the note [Narrow weights] in kernel/rotation.h.
    """
    bits = os.environ.get("FRAMEBANK_INT8_BITS") or ("7" if int16.instruction_set() == "avx2" else "8")
    if bits not in ("7", "8"):
        raise FramebankError(f"FRAMEBANK_INT8_BITS must be 7 or 8, not {bits!r}")
    return int(bits)


class Int8Linear(int16.Int16Linear):
    """An `Int16Linear` that does most of its work in int8.

    It takes (picture, token, channel) tensors, in which each picture begins with `class_tokens` class tokens.
    """

    # A layer's error is typically 1% of its output.
    max_relative_error = 0.1

    def __init__(self, layer: Affine, activation: Activation, norm_eps: float | None, class_tokens: int) -> None:
        super().__init__(layer, activation, norm_eps)
        self._class_tokens, self._levels = class_tokens, 2 ** (weight_bits() - 1) - 1

    def _pack(self, layer: Affine) -> int16.PackedLayer:
        # The square root shares a channel's size between its values and its weights, whose errors then weigh alike.
        # Random signs keep the rotation from gathering a constant, such as that of an activation, in one channel.
        sizes = torch.linalg.vector_norm(layer.weight, dim=0).sqrt()
        signs = torch.randint(2, sizes.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
        rounding = int16.Int8Rounding(sizes * signs, self._levels, self._class_tokens)
        return int16.PackedLayer(layer.weight, layer.bias, int8=rounding)
