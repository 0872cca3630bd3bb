"""Reaching any packet of a video. FFmpeg's seeks are approximate, so each is checked against the table."""

from collections.abc import Iterator

import av
import numpy as np

from framebank.errors import VideoError
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.timeline import PacketTable

# Over fewer bytes than this, reading on is as quick as a seek.
_READ_THROUGH_BYTES = 1 << 19


class PacketCursor:
    """Fetches packets by their number in the table, by seeking or by reading on, whichever is quicker."""

    def __init__(self, video: Video, table: PacketTable) -> None:
        self._video = video
        self._table = table
        self._packets: Iterator[av.Packet] = iter(())
        self._next_number = len(table.pts)
        # A container delivers a palette only once, so only opening the file again brings it back.
        self._can_seek = video.can_skip_packets

    def read(self, first: int, last: int) -> Iterator[tuple[int, av.Packet]]:
        """Yield packets `first` to `last`, inclusive, with their numbers."""
        for number in range(first, last + 1):
            yield number, self._packet(number)

    def _packet(self, number: int) -> av.Packet:
        """Fetch one packet, reading again from the start of the file if nothing quicker finds it."""
        packet = None
        is_past_gap = any(self._next_number <= gap <= number for gap in self._table.gaps)
        is_near = number == self._next_number or (number > self._next_number and not self._worth_seeking(number))
        if is_near and not is_past_gap:
            packet = self._read_on(number)
        elif self._can_seek:
            packet = self._seek(number)
        if packet is None:
            # One miss at the very start says nothing about the rest of the file.
            self._can_seek &= number == 0
            self._video.reopen()
            self._start_reading()
            self._next_number = 0
            # An excerpt skips packets, so its packets cannot be found by counting from the start.
            matches = (packet for packet in self._packets if self._matches_table(packet, number))
            packet = next(matches, None) if self._table.gaps else self._read_on(number)
        if packet is None:
            raise VideoError("the file changed while it was being read")
        self._next_number = number + 1
        return packet

    def _worth_seeking(self, number: int) -> bool:
        return self._can_seek and self._table.sizes[self._next_number : number].sum() > _READ_THROUGH_BYTES

    def _start_reading(self) -> None:
        self._packets = (packet for packet in self._video.packets() if packet.size)

    def _read_on(self, number: int) -> av.Packet | None:
        """Read forward to a packet. Return None if it is not the one that the table describes."""
        for current_number, packet in enumerate(self._packets, start=self._next_number):
            if current_number == number:
                return packet if self._matches_table(packet, number) else None
        return None

    def _seek(self, number: int) -> av.Packet | None:
        """Seek to a packet. Return None if no seek lands at or before it."""
        table = self._table
        earlier_entries = table.entries[: np.searchsorted(table.entries, number)]
        # Some containers index by presentation time, some by decoding time, and some land late.
        # The last resorts are the two entry points before the packet, the nearer one first.
        for timestamp in (table.pts[number], table.dts[number], *table.dts[earlier_entries[:-3:-1]]):
            try:
                self._video.container.seek(int(timestamp), stream=self._video.stream)
            except av.FFmpegError:
                return None
            self._start_reading()
            for packet in self._packets:
                if self._matches_table(packet, number):
                    return packet
                if packet.dts is not None and packet.dts > table.pts[number]:
                    break
        return None

    def _matches_table(self, packet: av.Packet, number: int) -> bool:
        return bool(packet.pts == self._table.pts[number] and packet.size == self._table.sizes[number])
