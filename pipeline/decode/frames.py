"""Decoding only what the wanted frames depend on.

The quick way enters at the last keyframe before a wanted frame, has the decoder drop unwanted frames that
no wanted one depends on, and stops at the last. It assumes one packet, one whole frame. When that
fails (interlacing, hidden frames, damage, a false keyframe) the rest of the video is read the careful way:
from some seconds (the lead) before each wanted frame to just after it, dropping nothing.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType, VideoFrame

from framebank.errors import VideoError
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.packets.hevc_references import HevcReferences
from framebank.pipeline.decode.seeking import PacketCursor
from framebank.pipeline.decode.timeline import MAX_LOST_SECONDS, PacketTable, Timeline, all_frames, decode_packet

# The careful way decodes this many more frames on each side. That is two whole ones even where each field is a packet.
_NEIGHBOURS = 4
# With these codecs the first packet is always decoded. It names the encoder, whose bugs FFmpeg works around, or holds
# tables that later packets leave out.
_PRIMED_CODECS = ("h264", "mpeg4", "mjpeg")
MAX_HELD_BACK = 16
"""H.264 lets a decoder hold back this many frames to put them in order."""


class Shown(NamedTuple):
    """A frame, with the neighbours that deinterlacing needs."""

    before: VideoFrame | None
    frame: VideoFrame
    after: VideoFrame | None


class NeedsLead(Exception):
    """Signals that a frame did not come out right, so decoding must begin further before it."""


def decode_frames(video: Video, timeline: Timeline, wanted: np.ndarray) -> Iterator[Shown]:
    """Yield the frames numbered `wanted`, which is sorted and has no repeats."""
    if timeline.packets is None:
        yield from _by_counting(video, wanted)
        return
    reader = FrameReader(video, timeline, timeline.packets)
    yielded_count, lead_seconds = 0, 0.0
    while yielded_count < len(wanted):
        try:
            for shown in reader.frames(wanted[yielded_count:], lead_seconds):
                yielded_count += 1
                yield shown
        except NeedsLead:
            lead_seconds = max(MAX_LOST_SECONDS, 4 * lead_seconds)


def _by_counting(video: Video, wanted: np.ndarray) -> Iterator[Shown]:
    """Decode the whole video from its start, and yield the wanted frames as they pass."""
    targets = deque(wanted.tolist())
    before = current = None
    # `number` is that of `current`, one behind the decoder, so that the frame after it is at hand.
    for number, frame in enumerate(itertools.chain(all_frames(video), [None]), start=-1):
        if targets and number == targets[0] and current is not None:
            yield Shown(before, current, frame)
            targets.popleft()
        if not targets:
            return
        before, current = current, frame
    raise VideoError("the file changed while it was being read")


class FrameReader:
    """Decodes wanted frames by their timestamps, reading only the packets that they depend on."""

    def __init__(
        self,
        video: Video,
        timeline: Timeline,
        table: PacketTable,
        on_packet: Callable[[av.Packet], None] = lambda _: None,
    ) -> None:
        self._video = video
        self._on_packet = on_packet
        self._timeline = timeline
        self._table = table
        self._cursor = PacketCursor(video, table)
        self._frame_pts = table.pts[table.of_frame]
        self._can_drop = _can_drop_unreferenced(video.codec)
        self._hevc_references = HevcReferences(video.codec) if video.codec.name == "hevc" else None
        self._primed = False

    def frames(self, wanted: np.ndarray, lead_seconds: float) -> Iterator[Shown]:
        """Yield the wanted frames: the quick way if `lead_seconds` is 0, and otherwise the careful way."""
        for first, last, frames in runs_of_packets(self._timeline, self._table, wanted, lead_seconds):
            target_pts = deque(self._frame_pts[frames].tolist())
            needed_packets = None if lead_seconds else set(self._table.of_frame[frames].tolist())
            before = current = None
            for frame in itertools.chain(self._decode(first, last, needed_packets), [None]):
                if lead_seconds and current is not None:
                    self._check_loss(current, frame, target_pts[0])
                while target_pts and (frame is None or frame.pts > target_pts[0]):
                    if current is None and lead_seconds and first == 0:
                        raise VideoError("the video is damaged: its first frames cannot be decoded")
                    if current is None or (
                        not lead_seconds and (current.pts != target_pts[0] or current.interlaced_frame)
                    ):
                        raise NeedsLead
                    yield Shown(before, current, frame)
                    target_pts.popleft()
                if not target_pts:
                    break
                # Only deinterlacing needs the frame before.
                before, current = current if lead_seconds else None, frame

    def _decode(self, first: int, last: int, needed_packets: set[int] | None) -> Iterator[VideoFrame]:
        """Decode packets `first` to `last`, and give their frames from the first true keyframe on."""
        if first > 0 and not self._primed and self._video.codec.name in _PRIMED_CODECS:
            deque(self._decode_packets(0, 0, None), maxlen=0)
        self._primed = True
        frames = self._decode_packets(first, last, needed_packets)
        if first > 0:
            frames = itertools.dropwhile(lambda frame: not is_true_keyframe(frame), frames)
        return (frame for frame in frames if frame.pts is not None)

    def _decode_packets(self, first: int, last: int, needed_packets: set[int] | None) -> Iterator[VideoFrame]:
        """Decode a stretch of packets afresh. Given `needed_packets`, other frames are dropped where they can be."""
        self._video.codec.flush_buffers()
        packets = self._cursor.read(first, last)
        marked: Iterator[tuple[int, av.Packet, bool]] = ((number, packet, False) for number, packet in packets)
        if self._hevc_references and needed_packets is not None:
            marked = self._hevc_references.marked(packets, needed_packets)
        for number, packet, is_needless in marked:
            self._on_packet(packet)
            if is_needless:
                # The decoder still reads the packet's parameter sets. If a damaged header misled us, FFmpeg gives no
                # frame that lacks a reference, and the careful way takes over.
                self._video.codec.skip_frame = "NONKEY"
            elif self._can_drop and needed_packets is not None and number not in needed_packets:
                self._video.codec.skip_frame = "NONREF"
            else:
                self._video.codec.skip_frame = "DEFAULT"
            frames = decode_packet(self._video, packet)
            if frames is None and needed_packets is not None:
                raise NeedsLead
            yield from frames or ()
        yield from decode_packet(self._video, None) or ()

    def _check_loss(self, current: VideoFrame, following: VideoFrame | None, target_pts: int) -> None:
        """Raise `VideoError` if too long a stretch is missing between two decoded frames."""
        first_lost = np.searchsorted(self._frame_pts, current.pts or 0, "right")
        resumes = np.searchsorted(self._frame_pts, target_pts + 1 if following is None else following.pts or 0)
        if resumes - first_lost > _NEIGHBOURS:
            start, end = self._timeline.times[[first_lost, resumes - 1]]
            if end - start > MAX_LOST_SECONDS:
                raise VideoError(f"the video is damaged: nothing decodes from {start:.1f} s to {end:.1f} s")


def runs_of_packets(
    timeline: Timeline, table: PacketTable, wanted: np.ndarray, lead_seconds: float
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield the first packet, last packet and wanted frames of each stretch that is decoded in one go."""
    if lead_seconds:
        earliest = timeline.frames_at(timeline.times[wanted] - lead_seconds) - _NEIGHBOURS
        first_packets = table.entry_for(np.maximum(earliest, 0))
        latest = np.minimum(wanted + _NEIGHBOURS, len(timeline.times) - 1)
        last_packets = np.maximum.accumulate(table.of_frame)[latest]
    else:
        first_packets, last_packets = table.entry_for(wanted), np.maximum.accumulate(table.of_frame[wanted])
    breaks = np.flatnonzero(first_packets[1:] > last_packets[:-1]) + 1
    for start, stop in itertools.pairwise([0, *breaks.tolist(), len(wanted)]):
        yield int(first_packets[start]), int(last_packets[stop - 1]), wanted[start:stop]


def is_true_keyframe(frame: VideoFrame) -> bool:
    """Tell whether decoding could begin at this frame. A container can mark any packet as a keyframe."""
    return frame.key_frame or frame.pict_type == PictureType.I


def _can_drop_unreferenced(codec: VideoCodecContext) -> bool:
    """Tell whether the codec reliably marks the frames that no other frame refers to."""
    if codec.name == "hevc":
        # HEVC's mark holds only within a temporal layer. The hvcC record says how many there are.
        record = codec.extradata or b""
        # The count is in bits 3 to 5 of byte 21.
        return len(record) > 21 and record[0] == 1 and (record[21] >> 3) & 7 == 1
    return codec.name in ("h264", "mpeg2video")
