"""Checking both ends of an MPEG transport stream, for a cut and for a video that goes on in another programme."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from framebank.pipeline.decode.packets.file import VideoFile

_SYNC, _NULL_PID, _PACKET_BYTES = 0x47, 0x1FFF, 188
# Plain, with Blu-ray's time code before each packet, and with error correction after it.
_STRIDES = (188, 192, 204)
_STARTS_PAYLOAD, _HAS_ADAPTATION_FIELD = 0x40, 0x20
_PACKETS_PER_READ = 4096
_SECTOR_BYTES = 512
# M2TS is written in aligned units of 32 packets, and null packets fill up the last one.
_M2TS_STRIDE, _ALIGNED_UNIT_BYTES = 192, 32 * 192
_LONG_PADDING_BYTES = 1 << 14
# How far from an end of the video another stream is looked for: 6 MB.
_NEARBY_PACKETS = 32768
# Streams that run side by side end a few frames apart.
_STRAY_FRAMES = 4


class TransportEnding(NamedTuple):
    """What the last packets of a transport stream say about a cut."""

    is_cut: bool
    is_in_doubt: bool
    """Whether other bytes follow a frame that may be unfinished, so that only decoding it can tell."""


class TransportStream:
    """Reads the packets of a transport stream, whichever of the three packet sizes it has.

    `position` is where FFmpeg says that some packet lies, which is up to 16 bytes before that packet's sync byte.
    """

    def __init__(self, file: VideoFile, position: int) -> None:
        self._file = file
        margin = min(position, 4 * max(_STRIDES))
        near = file.read(position - margin, 10 * max(_STRIDES))

        def share_in_sync(layout: tuple[int, int]) -> float:
            stride, offset = layout
            column = near[(margin + offset) % stride :: stride]
            return column.count(_SYNC) / max(len(column), 1)

        layouts = [(stride, offset) for stride in _STRIDES for offset in (0, stride - _PACKET_BYTES)]
        self._stride, self._offset = max(layouts, key=share_in_sync)

    def has_other_video(self, first_position: int, last_position: int) -> bool:
        """Tell whether another video stream ends before this one begins, or begins after it ends."""
        reach = _NEARBY_PACKETS * self._stride
        first_sync, last_sync = first_position + self._offset, last_position + self._offset
        before_first = (max(first_sync - reach, first_sync % self._stride), first_sync)
        from_first = (first_sync, first_sync + reach)
        up_to_last = (max(last_sync - reach, last_sync % self._stride), last_sync + self._stride)
        after_last = (last_sync + self._stride, last_sync + reach)
        for outside, inside in ((before_first, from_first), (after_last, up_to_last)):
            pids = {pid for pid, frames in self._video_frames(*outside).items() if frames > _STRAY_FRAMES}
            if pids and pids - self._video_frames(*inside).keys():
                return True
        return False

    def ending(self, last_position: int) -> TransportEnding:
        """Follow the packets from the video's last frame on, and judge how they end."""
        sync_position = last_position + self._offset
        video_pid = self._pid_at(sync_position)
        pids, last_video_packet, last_data_packet = {0}, b"", b""
        for packets in self._packets(sync_position, self._file.size):
            packet_pids = _pids(packets)
            pids.update(np.unique(packet_pids).tolist())
            video_packets, data_packets = packets[packet_pids == video_pid], packets[packet_pids != _NULL_PID]
            if len(video_packets):
                last_video_packet = video_packets[-1].tobytes()
            if len(data_packets):
                last_data_packet = data_packets[-1].tobytes()
            sync_position += len(packets) * self._stride
        rest = self._file.read(sync_position, _PACKET_BYTES)
        if not rest or not last_video_packet:
            ends_in_time_code = sync_position - self._offset < self._file.size <= sync_position
            return TransportEnding(is_cut=ends_in_time_code, is_in_doubt=False)
        if rest[0] == _SYNC:
            # A trailer can begin with the sync byte too, but hardly with a PID of this stream.
            pid = int.from_bytes(rest[1:3]) & _NULL_PID
            if pid != _NULL_PID and (len(rest) < 3 or pid in pids or pid in self._earlier_pids(sync_position)):
                return TransportEnding(is_cut=True, is_in_doubt=False)
        is_unfinished = not _is_filled_up(last_video_packet)
        ends_in_zeros = not any(last_data_packet[-4:])
        is_cut = not any(rest) and self._is_stopped_download(sync_position, is_unfinished, ends_in_zeros)
        return TransportEnding(is_cut, is_in_doubt=is_unfinished or ends_in_zeros)

    def _is_stopped_download(self, missing_sync: int, is_unfinished: bool, ends_in_zeros: bool) -> bool:
        """Tell whether the zeros at `missing_sync`, where a packet is due, stand for lost packets and not padding.

        A download that stopped has the size of the whole stream, and padding reaches the end of a sector.
        """
        size = self._file.size
        has_stream_size = size % self._stride == 0
        if size % _SECTOR_BYTES != 0:
            has_many_zeros = size - missing_sync > _LONG_PADDING_BYTES
            return ends_in_zeros or (has_stream_size and (is_unfinished or has_many_zeros))
        # An M2TS file's size is a multiple of both packet and sector, so the place where the packets end has to decide.
        has_units = self._stride == _M2TS_STRIDE and size % _ALIGNED_UNIT_BYTES == 0
        ends_within_unit = has_units and (missing_sync - self._offset) % _ALIGNED_UNIT_BYTES != 0
        ends_on_filler = has_units and self._pid_at(missing_sync - self._stride) == _NULL_PID
        ends_within_frame = is_unfinished and not ends_on_filler
        return has_stream_size and (ends_in_zeros or ends_within_unit or ends_within_frame)

    def _pid_at(self, sync_position: int) -> int:
        return self._file.number(sync_position + 1, 2) & _NULL_PID

    def _earlier_pids(self, sync_position: int) -> set[int]:
        """Return the PIDs of the packets shortly before a position."""
        start = max(sync_position - _PACKETS_PER_READ * self._stride, sync_position % self._stride)
        return {pid for packets in self._packets(start, sync_position) for pid in _pids(packets).tolist()}

    def _packets(self, start: int, end: int) -> Iterator[np.ndarray]:
        """Yield blocks of whole packets, one a row, up to the first packet that is out of sync."""
        for block_start in range(start, end, _PACKETS_PER_READ * self._stride):
            data = self._file.read(block_start, min(_PACKETS_PER_READ * self._stride, end - block_start))
            data += bytes(self._stride - _PACKET_BYTES)
            count = len(data) // self._stride
            packets = np.frombuffer(data, np.uint8, count * self._stride).reshape(count, self._stride)
            in_sync = np.logical_and.accumulate(packets[:, 0] == _SYNC)
            yield packets[in_sync, :_PACKET_BYTES]
            if not in_sync.all():
                return

    def _video_frames(self, start: int, end: int) -> Counter[int]:
        """Count the video PES packets that begin on each PID between two positions."""
        counts: Counter[int] = Counter()
        for packets in self._packets(start, min(end, self._file.size)):
            for packet in map(bytes, packets[packets[:, 1] & _STARTS_PAYLOAD > 0]):
                payload = packet[5 + packet[4] :] if packet[3] & _HAS_ADAPTATION_FIELD else packet[4:]
                # These sixteen PES stream ids are video.
                if b"\0\0\1\xe0" <= payload[:4] <= b"\0\0\1\xef":
                    counts[int.from_bytes(packet[1:3]) & _NULL_PID] += 1
        return counts


def _is_filled_up(packet: bytes) -> bool:
    """Tell whether a packet's adaptation field holds stuffing.

    A frame's last packet has stuffing, unless the frame happens to fit.
    """
    if not packet[3] & _HAS_ADAPTATION_FIELD:
        return False
    length, flags = packet[4:6]
    has_clock_reference = flags & 0x10
    return length == 0 or flags == 0 or length > (7 if has_clock_reference else 1)


def _pids(packets: np.ndarray) -> np.ndarray:
    """Return each packet's PID, which is the low 13 bits of its second and third bytes."""
    return (packets[:, 1].astype(int) << 8 | packets[:, 2]) & _NULL_PID
