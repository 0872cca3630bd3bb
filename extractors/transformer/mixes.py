"""For which weights the default precision is a mix of int8 and int16, and which layers are then in int8."""

from collections.abc import Container, Mapping

from framebank.extractors.linear import int8

Mix = Mapping[str, Container[int]]
"""The numbers of the blocks in which each layer of `BlockWeights` is in int8."""

EVERY_LAYER: Mix = dict.fromkeys(("qkv", "out", "up", "down"), range(1000))

_MIXES: dict[tuple[str, int], Mix] = {}


def measured_mix(digest: str) -> Mix:
    """Return the mix for the weights with this digest on this processor, which is empty if none was measured."""
    return _MIXES.get((digest, int8.weight_bits()), {})
