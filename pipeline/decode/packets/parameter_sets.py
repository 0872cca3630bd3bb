"""The settings of H.264 and HEVC, which a stream may change once and not repeat at later keyframes."""

from collections.abc import Iterator

import av
from av.video.codeccontext import VideoCodecContext

_START_CODE = b"\0\0\1"
# Parameter sets stand at the front of a packet, after at most a few short messages.
_FRONT_BYTES = 4096
_HEVC_SET_TYPES = (32, 33, 34)  # VPS, SPS, PPS
_H264_SET_TYPES = (7, 8)  # SPS, PPS
_H264_IDR_TYPE = 5
_HVCC_ARRAYS_AT = 23


class ParameterSets:
    """Follows a stream's keyframes in order, to learn at which of them decoding can begin."""

    def __init__(self, codec: VideoCodecContext) -> None:
        self._is_hevc = codec.name == "hevc"
        self._applies = self._is_hevc or codec.name == "h264"
        self._in_header = codec.extradata or b""
        self.have_changed = False
        # MP4 and Matroska put a length before each unit, and their header says how long that is.
        length_field = 21 if self._is_hevc else 4
        has_lengths = len(self._in_header) > length_field and self._in_header[0] == 1
        self._length_bytes = (self._in_header[length_field] & 3) + 1 if has_lengths else 0

    def suffice_at(self, keyframe: av.Packet) -> bool:
        """Tell whether decoding can begin here: the keyframe brings its parameter sets, or the header's still hold."""
        if not self._applies:
            return True
        return self._note_sets_in(keyframe) or not self.have_changed

    def follow(self, packet: av.Packet) -> None:
        """Note whether any packet, keyframe or not, brings settings that differ from the header's."""
        if self._applies:
            self._note_sets_in(packet)
        self.have_changed = self.have_changed or packet.has_sidedata("new_extradata")

    def is_idr(self, keyframe: av.Packet) -> bool:
        """Tell whether this is an IDR frame of H.264, which makes a decoder forget all earlier frames."""
        is_h264 = self._applies and not self._is_hevc
        return is_h264 and any(unit[0] & 31 == _H264_IDR_TYPE for unit in self.units(_front(keyframe)) if unit)

    def _note_sets_in(self, packet: av.Packet) -> bool:
        """Compare the packet's parameter sets with the header's, and return whether it has any."""
        parameter_sets = list(self._sets_in(_front(packet)))
        self.have_changed = self.have_changed or any(unit not in self._in_header for unit in parameter_sets)
        return bool(parameter_sets)

    def _sets_in(self, data: bytes) -> Iterator[bytes]:
        """Yield the NAL units that are parameter sets, without trailing zeros."""
        for unit in filter(None, self.units(data)):
            # HEVC keeps the unit's type above the lowest bit of the first byte, H.264 in its low five bits.
            is_parameter_set = unit[0] >> 1 in _HEVC_SET_TYPES if self._is_hevc else unit[0] & 31 in _H264_SET_TYPES
            if is_parameter_set:
                yield unit.rstrip(b"\0")

    def header_units(self) -> Iterator[bytes]:
        """Yield the NAL units in the header of an HEVC stream. An hvcC record has them in arrays, each of one type."""
        header, position = self._in_header, _HVCC_ARRAYS_AT
        if not self._length_bytes:
            yield from self.units(header)
            return
        while position + 3 <= len(header):
            count, position = int.from_bytes(header[position + 1 : position + 3]), position + 3
            for _ in range(count):
                start = position + 2
                position = start + int.from_bytes(header[position:start])
                yield header[start:position]

    def units(self, data: bytes) -> Iterator[bytes]:
        """Split a packet into NAL units, by start codes or by their lengths."""
        if not self._length_bytes:
            yield from data.split(_START_CODE)[1:]
            return
        end = 0
        while (start := end + self._length_bytes) < len(data):
            end = start + int.from_bytes(data[end:start])
            yield data[start:end]


def _front(packet: av.Packet) -> bytes:
    return bytes(memoryview(packet)[:_FRONT_BYTES])
