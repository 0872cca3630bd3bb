"""Excerpts of remote videos: only the packets around some times, so that a long file need not be downloaded."""

import itertools
import math
from collections.abc import Iterator, Sequence

import av
from av.video.frame import PictureType

from framebank.pipeline.decode.container import Video

Spans = Sequence[tuple[float, float]]
"""Starts and ends in seconds on the file's clock. An infinite time stands for the video's end."""

_INDEXED_FORMATS = ("mov", "matroska")
READ_WHOLE_BYTES = 1 << 20
"""A remote file of up to this size is read whole, since seeks would save nothing."""
# The careful way of decoding (see frames.py) begins a second, and a few frames, before a wanted frame.
_LEAD_SECONDS = 2
# After this many later packets in a row, no frame from before a time can follow: H.264 reorders at most 16.
_PAST_REORDERING = 20
_ROUGHLY_SECONDS = 1


class NeedsEveryPacket(Exception):
    """An excerpt might not give the frames that reading the whole video gives."""


def is_worth_excerpting(video: Video) -> bool:
    is_indexed = video.format in _INDEXED_FORMATS and video.can_skip_packets
    return video.is_remote and is_indexed and video.file.size > READ_WHOLE_BYTES


class Excerpt:
    """The first packets of a newly opened video, which set its clock, and those that the spans depend on."""

    def __init__(self, video: Video, spans: Spans) -> None:
        self.gaps: list[int] = []
        """The numbers, among the packets with data, of those that were reached by a seek. Each is a keyframe."""
        self._video = video
        self._spans = sorted(spans)
        self._packets = video.packets()
        self._count = 0
        self._last_pts = self._last_keyframe_pts = self._end = -math.inf
        self._has_ended = False

    @property
    def is_whole(self) -> bool:
        """Tell whether the excerpt has turned out to hold every packet."""
        return self._has_ended and not self.gaps

    def packets(self) -> Iterator[av.Packet]:
        """Yield the packets in decoding order, or raise `NeedsEveryPacket`."""
        container, tick = self._video.container, self._video.seconds_per_tick
        zero = math.inf if container.start_time is None else container.start_time / av.time_base
        for packet in self._read_past(-math.inf):
            zero = zero if packet.is_discard else min(zero, (packet.pts or 0) * tick)
            yield packet
        for start, stop in self._spans:
            start = min(zero + start, self._stated_end())
            if not self._has_ended and start - _LEAD_SECONDS > self._end:
                self._jump_before(start)
            if not self._has_ended:
                yield from self._read_past(zero + stop)
        # Only a scan of the whole file tells one that is cut from one whose header overstates its length.
        ends_early = self._video.ended_on_error or self._end < self._stated_end() - _ROUGHLY_SECONDS
        if self._has_ended and self.gaps and ends_early:
            raise NeedsEveryPacket

    def _stated_end(self) -> float:
        stream, duration = self._video.stream, self._video.container.duration
        if stream.duration:
            return ((stream.start_time or 0) + stream.duration) * self._video.seconds_per_tick
        return duration / av.time_base if duration else math.inf

    def _read_past(self, seconds: float) -> Iterator[av.Packet]:
        """Yield packets until every frame up to a timestamp, in seconds, has come."""
        later_in_a_row, tick = 0, self._video.seconds_per_tick
        for packet in self._packets:
            if packet.pts is None or packet.is_corrupt:
                raise NeedsEveryPacket
            self._count += packet.size > 0
            self._last_pts, self._end = packet.pts, max(self._end, (packet.pts + (packet.duration or 0)) * tick)
            self._last_keyframe_pts = packet.pts if packet.is_keyframe else self._last_keyframe_pts
            later_in_a_row = later_in_a_row + 1 if packet.pts * tick > seconds and not packet.is_discard else 0
            yield packet
            if later_in_a_row == _PAST_REORDERING:
                return
        self._has_ended = True

    def _jump_before(self, seconds: float) -> None:
        """Go on from a keyframe before a timestamp, in seconds, unless that keyframe has been read already."""
        video = self._video
        try:
            video.container.seek(int((seconds - _LEAD_SECONDS) / video.seconds_per_tick), stream=video.stream)
        except (av.FFmpegError, OverflowError) as error:
            raise NeedsEveryPacket from error
        packets = video.packets()
        first = next(packets, None)
        if first is None or first.pts is None or not first.is_keyframe or first.pts * video.seconds_per_tick > seconds:
            raise NeedsEveryPacket
        self._packets = itertools.chain([first], packets)
        if first.pts <= self._last_keyframe_pts:
            if not any(packet.pts == self._last_pts for packet in self._packets):
                raise NeedsEveryPacket
        elif self._decodes_alone(first):
            self.gaps.append(self._count)
        else:
            raise NeedsEveryPacket

    def _decodes_alone(self, packet: av.Packet) -> bool:
        """Tell whether a packet is a true keyframe. A container can mark any packet as one."""
        codec = self._video.codec
        try:
            frames = [*codec.decode(packet), *codec.decode(None)]
        except av.FFmpegError:
            return False
        finally:
            codec.flush_buffers()
        return any(frame.pict_type == PictureType.I and not frame.is_corrupt for frame in frames)
