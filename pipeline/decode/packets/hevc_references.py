"""Which HEVC pictures no wanted picture depends on, as the slice headers say (ITU-T H.265, 7.3).

A unit's type does not tell: an iPhone marks every picture as a reference, though three in four are B-frames that no
later P-frame needs. But each picture lists all earlier pictures that it or any later one may refer to.
"""

from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import av
from av.video.codeccontext import VideoCodecContext

from framebank.pipeline.decode.packets.parameter_sets import ParameterSets

MAX_PACKETS_AHEAD = 64
"""The most packets that are held back until it is known whether they are needed."""
_FIRST_RANDOM_ACCESS_TYPE, _IDR_TYPES, _FIRST_NON_PICTURE_TYPE, _SPS, _PPS = 16, (19, 20), 32, 33, 34
_SLICE_HEADER_BYTES, _PARAMETER_SET_BYTES = 128, 4096
_PROFILE_BITS, _LEVEL_BITS = 88, 8


class _Bits:
    """Reads the fields of a NAL unit, after its header. Raises ValueError at its end."""

    def __init__(self, unit: bytes) -> None:
        payload = unit[2:].replace(b"\0\0\3", b"\0\0")
        self._bits, self._position = f"{int.from_bytes(payload):0{8 * len(payload)}b}", 0

    def fixed(self, count: int = 1) -> int:
        start, self._position = self._position, self._position + count
        if self._position > len(self._bits):
            raise ValueError("the unit is cut short")
        return int(self._bits[start : self._position] or "0", 2)

    def golomb(self) -> int:
        zeros = self._bits.index("1", self._position) - self._position
        return self.fixed(2 * zeros + 1) - 1

    def skip_golombs(self, count: int) -> None:
        for _ in range(count):
            self.golomb()


class _Picture(NamedTuple):
    """A picture's order count, and those of its reference picture set. Only the low bits are given, which suffices."""

    order: int
    references: set[int]
    is_random_access: bool


class HevcReferences:
    """Follows the packets that a decoder gets, since slice headers are read by their parameter sets."""

    def __init__(self, codec: VideoCodecContext) -> None:
        self._parameter_sets = ParameterSets(codec)
        self._order_bits: dict[int, int] = {}
        """By SPS, how many bits of the order count a slice header has."""
        self._slice_layouts: dict[int, tuple[int, int, int]] = {}
        """By PPS: its SPS, whether a slice header has an output flag, and how many extra bits it has."""
        self._is_lost = False
        """Whether the decoder may have parameter sets that were not understood here."""
        for unit in self._parameter_sets.header_units():
            self._note(unit)

    def marked(
        self, packets: Iterable[tuple[int, av.Packet]], wanted: Container[int]
    ) -> Iterator[tuple[int, av.Packet, bool]]:
        """Yield each numbered packet, with whether it is known that no wanted or later picture depends on it."""
        held: list[tuple[int, av.Packet, _Picture | None]] = []
        for number, packet in packets:
            held.append((number, packet, None if self._is_lost else self._picture_in(packet)))
            if self._is_lost or number in wanted or len(held) == MAX_PACKETS_AHEAD:
                yield from _marked_for_last(held)
                held = []
        yield from _marked_for_last(held)

    def _picture_in(self, packet: av.Packet) -> _Picture | None:
        """Return the picture in a packet, or None unless it is just one, whose header is understood."""
        self._is_lost |= packet.has_sidedata("new_extradata")
        pictures = []
        for unit in self._parameter_sets.units(bytes(packet)):
            if len(unit) < 3 or unit[0] >> 1 >= _FIRST_NON_PICTURE_TYPE:
                self._note(unit)
            elif unit[2] >> 7:  # a picture's first slice
                pictures.append(self._picture_of(unit))
        return pictures[0] if len(pictures) == 1 and not self._is_lost else None

    def _note(self, unit: bytes) -> None:
        """Take what slice headers depend on from a unit, if it is a parameter set of the base layer."""
        if len(unit) < 3 or unit[0] not in (_SPS << 1, _PPS << 1) or unit[1] >> 3:
            return
        bits = _Bits(unit[:_PARAMETER_SET_BYTES])
        try:
            if unit[0] >> 1 == _SPS:
                sps, order_bits = _read_sps(bits)
                self._order_bits[sps] = order_bits
            else:
                pps, sps = bits.golomb(), bits.golomb()
                _, has_output_flag, extra_bits = map(bits.fixed, (1, 1, 3))
                self._slice_layouts[pps] = sps, has_output_flag, extra_bits
        except ValueError:
            self._is_lost = True

    def _picture_of(self, unit: bytes) -> _Picture | None:
        kind, bits = unit[0] >> 1, _Bits(unit[:_SLICE_HEADER_BYTES])
        is_random_access = kind >= _FIRST_RANDOM_ACCESS_TYPE
        if kind in _IDR_TYPES:
            return _Picture(0, set(), is_random_access)
        with suppress(ValueError, KeyError):
            bits.fixed(1 + is_random_access)
            sps, has_output_flag, extra_bits = self._slice_layouts[bits.golomb()]
            order_bits = self._order_bits[sps]
            bits.fixed(extra_bits)
            bits.golomb()  # the slice's type
            bits.fixed(has_output_flag)
            order, takes_set_from_sps = bits.fixed(order_bits), bits.fixed()
            if takes_set_from_sps:
                return None
            references = set()
            for direction, count in ((-1, bits.golomb()), (1, bits.golomb())):
                other = order
                for _ in range(count):
                    other += direction * (bits.golomb() + 1)
                    bits.fixed()  # whether this picture uses it, or only keeps it for later ones
                    references.add(other % (1 << order_bits))
            return _Picture(order, references, is_random_access)
        return None


def _marked_for_last(held: list[tuple[int, av.Packet, _Picture | None]]) -> Iterator[tuple[int, av.Packet, bool]]:
    """Mark the packets that the last one does not depend on. One that is not understood depends on all before it."""
    marked: list[tuple[int, av.Packet, bool]] = []
    needed, needs_all = set[int](), False
    for number, packet, picture in reversed(held):
        needs_all |= picture is None
        is_needed = needs_all or not marked
        if picture is not None and (is_needed or picture.is_random_access or picture.order in needed):
            is_needed = True
            needed |= picture.references
        marked.append((number, packet, not is_needed))
    return reversed(marked)


def _read_sps(bits: _Bits) -> tuple[int, int]:
    """Return an SPS's id, and how many bits of the order count a slice header has.

    Raise ValueError if the stream may refer to pictures in other ways than by a list in each slice header.
    """
    _, higher_layers, _, _ = map(bits.fixed, (4, 3, 1, _PROFILE_BITS + _LEVEL_BITS))
    if higher_layers:
        flags = [(bits.fixed(), bits.fixed()) for _ in range(8)][:higher_layers]
        bits.fixed(sum(_PROFILE_BITS * has_profile + _LEVEL_BITS * has_level for has_profile, has_level in flags))
    sps = bits.golomb()
    has_separate_planes = bits.golomb() == 3 and bits.fixed()
    bits.skip_golombs(2)  # the size
    bits.skip_golombs(4 * bits.fixed() + 2)  # the crop, and the bit depths
    order_bits = bits.golomb() + 4
    bits.skip_golombs(3 * (1 + higher_layers * bits.fixed()) + 6)  # the buffers' and the blocks' sizes
    if bits.fixed() and bits.fixed():
        _skip_scaling_lists(bits)
    bits.fixed(2)
    # PCM's fields, reference picture sets, or long-term references.
    if has_separate_planes or bits.fixed() or bits.golomb() or bits.fixed():
        raise ValueError("these are not followed")
    return sps, order_bits


def _skip_scaling_lists(bits: _Bits) -> None:
    # Blocks of 16 and 32 pixels have 64 values, and one more for the mean.
    for values in [16] * 6 + [64] * 6 + [65] * 8:
        bits.skip_golombs(values if bits.fixed() else 1)
