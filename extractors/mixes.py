"""For which weights the default precision is a mix of int8 and int16, and which layers are then in int8.

Later blocks amplify an early block's error, for a few pictures a hundredfold, so a mix begins in int16. Where int8 may
begin depends on the weights, and is measured: docs/internals.md gives the method.
"""

from typing import NamedTuple

from framebank.extractors.linear import int8


class Mix(NamedTuple):
    """The first block in which each layer of `BlockWeights` is in int8."""

    qkv: int
    out: int
    up: int
    down: int


EVERY_LAYER = Mix(0, 0, 0, 0)

# By the digest of the weights, and then by the bits of an int8 weight.
_MIXES = {
    # clip-vit-b32
    "e6d1bd7789aa45192b3bf90570a789b478bae1b74ebcce7eddd908e83a2b7c31": {8: Mix(5, 4, 4, 4), 7: Mix(7, 6, 7, 7)},
    # siglip-b16
    "ed1eb98ec6d7f1c1ca1b1b974e14bb258d6b03143d4aa905bda995c17190ade2": {8: Mix(8, 7, 7, 7)},
    # hf:google/siglip2-base-patch16-224
    "daea99fd2c6208717c979bac5734ff668a82a66a5ad2233c01388d87a6fe497b.siglip": {8: Mix(8, 7, 7, 7)},
}


def measured_mix(digest: str) -> Mix | None:
    """Return the mix for the weights with this digest on this processor, if one was measured."""
    return _MIXES.get(digest, {}).get(int8.weight_bits())
