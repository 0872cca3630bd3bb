"""When each frame is on screen. Headers are often wrong, so this is read from the packets themselves."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace

import av
import numpy as np
from av.video.frame import VideoFrame
from numpy.typing import ArrayLike

from framebank.errors import VideoError
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.packets.remote_excerpts import Excerpt, NeedsEveryPacket, Spans, is_worth_excerpting
from framebank.pipeline.decode.packets.scan import MISSING_TIMESTAMP, scan_packets
from framebank.pipeline.limits import MAX_HOURS

# In seconds. A time that is this little before a frame's start counts as its start, to allow for rounding.
EPSILON = 1e-6
# A player hides a shorter loss by holding the last frame, and so does framebank. A longer loss fails the video.
MAX_LOST_SECONDS = 1.0
_DEFAULT_FRAME_SECONDS = 1 / 25
# In a broadcast stream a longer jump is a splice, not a pause; the ffmpeg command draws the same line.
SPLICE_SECONDS = 10
SPLICED_FORMATS = ("mpegts", "mpeg")
_FORMATS_WITHOUT_DURATIONS = ("flv", "asf")
# These keep only decoding times. The presentation times that PyAV makes up for them can be a frame off.
_FORMATS_WITHOUT_PTS = ("avi", "asf")
# For these codecs FFmpeg works out the presentation times from the frames' types.
_CODECS_WITH_KNOWN_ORDER = ("mpeg1video", "mpeg2video")


class NeedsCounting(Exception):
    """A video's packets do not identify its frames, so all would have to be decoded."""


@dataclass(frozen=True)
class PacketTable:
    """The packets in decoding order. It exists only if their timestamps identify the frames."""

    pts: np.ndarray
    dts: np.ndarray
    sizes: np.ndarray
    entries: np.ndarray
    """The packets at which decoding can begin."""
    idr_entries: np.ndarray
    """Those of them that are IDR frames of H.264, to which a decoder can jump without a flush."""
    of_frame: np.ndarray
    """The packet of each frame of the timeline."""
    gaps: tuple[int, ...] = ()
    """In an excerpt, the packets that follow a stretch of the file that was skipped."""

    def entry_for(self, frames: np.ndarray) -> np.ndarray:
        """Return, for each frame, the packet at which decoding must begin.

        In an open GOP a frame shown before its keyframe needs the keyframe before that.
        """
        packets = self.of_frame[frames]
        by_position = np.searchsorted(self.entries, packets, "right")
        by_time = np.searchsorted(np.maximum.accumulate(self.pts[self.entries]), self.pts[packets], "right")
        return np.concatenate([[0], self.entries])[np.minimum(by_position, by_time)]


@dataclass(frozen=True)
class Timeline:
    """Says when each frame of a video is on screen, and which packet holds it."""

    times: np.ndarray
    """When each frame appears, in seconds on the file's clock, whose 0 is where its first stream begins."""
    duration: float
    """When the last frame leaves the screen, on the same clock."""
    keyframes: np.ndarray
    packets: PacketTable | None
    """None if frames can be found only by counting them from the start."""
    origin: float = 0.0
    """The container's timestamp of time 0, in seconds."""

    @property
    def start(self) -> float:
        """Return when the first frame appears, in seconds."""
        return float(self.times[0])

    def shown_seconds(self, start: float, end: float) -> float:
        """Return for how many seconds there is a picture between two times."""
        return max(0.0, float(min(end, self.duration) - max(start, self.start)))

    def frames_at(self, times: ArrayLike) -> np.ndarray:
        """Return the number of the frame on screen at each time, or 0 for a time before the first frame."""
        return np.maximum(np.searchsorted(self.times, np.add(times, EPSILON), "right") - 1, 0)


def read_timeline(video: Video, spans: Spans | None = None, may_count: bool = True) -> Timeline:
    """Read every packet of a newly opened video. Frames are decoded only if the packets do not tell.

    With `spans`, the timeline of a remote file may be right only within them, and may end soon after the last.
    Unless it `may_count` the frames, it raises `NeedsCounting` where it would have to.
    """
    if spans is not None and is_worth_excerpting(video):
        try:
            return _timeline_of(video, Excerpt(video, spans))
        except NeedsEveryPacket:
            video.reopen()
    return _timeline_of(video, None, may_count)


def _timeline_of(video: Video, excerpt: Excerpt | None, may_count: bool = True) -> Timeline:
    file_start = video.container.start_time
    pts, dts, sizes, durations, is_key, is_hidden, held_until, entries, idr_entries = scan_packets(video, excerpt)
    spliced = _is_spliced(video, dts)
    if spliced or not _timestamps_identify_frames(video, pts):
        if excerpt is not None:
            raise NeedsEveryPacket
        if not may_count:
            raise NeedsCounting
        return _on_file_clock(_count_frames(video, spliced), file_start)

    order = np.argsort(pts, kind="stable")
    order = order[~is_hidden[order]]
    if order[0] != 0 or not is_key[0]:
        order = order[pts[order] >= _first_decoded_pts(video)]
    shown_at_dts = (
        video.format in _FORMATS_WITHOUT_PTS and not video.codec.has_b_frames and MISSING_TIMESTAMP not in dts
    )
    timestamps = (dts if shown_at_dts else pts)[order]
    times = (timestamps - timestamps[0]) * video.seconds_per_tick
    last_frame_seconds = _last_frame_seconds(video, times, durations[order[-1]])
    if held_until > pts[order[-1]]:
        last_frame_seconds = max(last_frame_seconds, (held_until - pts[order[-1]]) * video.seconds_per_tick)
    dts = np.where(dts == MISSING_TIMESTAMP, pts, dts)
    table = PacketTable(
        pts, dts, sizes.astype(np.int32), entries, idr_entries, order, tuple(excerpt.gaps if excerpt else ())
    )
    origin = float(timestamps[0] * video.seconds_per_tick)
    timeline = Timeline(times, float(times[-1] + last_frame_seconds), np.flatnonzero(is_key[order]), table, origin)
    return _on_file_clock(timeline, file_start)


def all_frames(video: Video) -> Iterator[VideoFrame]:
    """Yield every frame that decodes, from the start. Like a player, it passes over a damaged packet."""
    for frames in _decode_all(video):
        yield from frames or ()


def _decode_all(video: Video) -> Iterator[list[VideoFrame] | None]:
    """Yield each packet's frames from the start, or None for a damaged packet."""
    video.reopen()
    video.codec.flush_buffers()
    for packet in video.packets():
        if packet.size:
            yield decode_packet(video, packet)
    yield decode_packet(video, None)


def decode_packet(video: Video, packet: av.Packet | None) -> list[VideoFrame] | None:
    """Return the frames that a packet releases, or None if it is damaged. Passing None drains the decoder."""
    try:
        return video.codec.decode(packet)
    except (av.error.InvalidDataError, av.error.PermissionError):  # older decoders return -1, "EPERM"
        return None


def is_avi_with_b_frames(video: Video) -> bool:
    """Tell whether a video is an AVI whose packets do not say in which order their frames are shown."""
    return video.format == "avi" and bool(video.codec.has_b_frames) and video.codec.name not in _CODECS_WITH_KNOWN_ORDER


def _is_spliced(video: Video, dts: np.ndarray) -> bool:
    """Tell whether a broadcast stream's clock jumps, as where two recordings were joined."""
    steps = np.diff(dts[dts != MISSING_TIMESTAMP]) * video.seconds_per_tick
    return video.format in SPLICED_FORMATS and bool(((steps < 0) | (steps > SPLICE_SECONDS)).any())


def _timestamps_identify_frames(video: Video, pts: np.ndarray) -> bool:
    """Tell whether each packet has a distinct presentation timestamp that can be trusted."""
    if (pts == MISSING_TIMESTAMP).any() or len(np.unique(pts)) < len(pts):
        return False
    if len(pts) > 2 and np.ptp(pts[:-1]) * video.seconds_per_tick < EPSILON * len(pts):
        return False  # a bare stream's packets, merely numbered
    if not video.codec.has_b_frames or video.codec.name in _CODECS_WITH_KNOWN_ORDER:
        return True
    # Some containers keep only the decoding order, and FFmpeg then makes presentation times up.
    return video.format != "avi" and bool((np.diff(pts) < 0).any())


def _first_decoded_pts(video: Video) -> int:
    """Return the presentation timestamp of the first frame that decodes."""
    for frame in all_frames(video):
        return frame.pts or 0
    raise VideoError("no frame of the video can be decoded")


def _last_frame_seconds(video: Video, times: np.ndarray, stated_ticks: int) -> float:
    """Return how long the last frame is shown: as stated if that is reliable, else as long as a typical frame."""
    if stated_ticks > 0 and (video.format not in _FORMATS_WITHOUT_DURATIONS or len(times) == 1):
        return float(stated_ticks * video.seconds_per_tick)
    return float(np.median(np.diff(times))) if len(times) > 1 else _DEFAULT_FRAME_SECONDS


def _count_frames(video: Video, spliced: bool) -> Timeline:
    """Build the timeline by decoding every frame, for a video whose packets do not identify its frames."""
    values = array("d")
    by_dts = video.format in _FORMATS_WITHOUT_PTS and video.codec.name not in _CODECS_WITH_KNOWN_ORDER
    lost_in_a_row = lost_before_last_frames = 0
    for frames in _decode_all(video):
        if frames:
            lost_in_a_row, lost_before_last_frames = 0, lost_in_a_row
        lost_in_a_row += frames is None
        for frame in frames or ():
            timestamp = frame.dts if by_dts else frame.pts
            values.extend((np.nan if timestamp is None else timestamp, frame.duration or 0, frame.key_frame))
    if not values:
        raise VideoError("no frame of the video can be decoded")
    timestamps, durations, is_key = np.frombuffer(values).reshape(-1, 3).T
    if not spliced and not np.isnan(timestamps).any():
        timestamps = np.sort(timestamps)
    step_seconds = np.diff(timestamps) * video.seconds_per_tick
    is_plausible = (step_seconds >= 0) & (step_seconds <= (SPLICE_SECONDS if spliced else np.inf))
    if 2 * (step_seconds[is_plausible] > EPSILON).sum() > len(step_seconds):
        step_seconds[~is_plausible] = np.median(step_seconds[is_plausible & (step_seconds > 0)])
        times = np.concatenate([[0], np.cumsum(step_seconds)])
        last_frame_seconds = _last_frame_seconds(video, times, int(durations[-1]))
    else:
        rate = float(video.codec.framerate or video.stream.average_rate or 0)
        last_frame_seconds = 1 / rate if 0 < rate <= 240 else _DEFAULT_FRAME_SECONDS
        times = np.arange(len(timestamps)) * last_frame_seconds
    # The frames that a decoder holds back come out after the last packet, and so after a loss at the end.
    lost_at_end = lost_in_a_row + (lost_before_last_frames if frames else 0)
    if lost_at_end > 2 and lost_at_end * (times[-1] + last_frame_seconds) / len(times) > MAX_LOST_SECONDS:
        raise VideoError(f"the video is damaged, or changes its codec: its last {lost_at_end} frames do not decode")
    origin = float(
        ((video.stream.start_time or 0) if np.isnan(timestamps[0]) else timestamps[0]) * video.seconds_per_tick
    )
    return Timeline(times, float(times[-1] + last_frame_seconds), np.flatnonzero(is_key), None, origin)


def _on_file_clock(timeline: Timeline, file_start_microseconds: int | None) -> Timeline:
    """Move time 0 from the first picture to the start of the file's first stream."""
    file_start = timeline.origin if file_start_microseconds is None else file_start_microseconds / av.time_base
    if timeline.origin - file_start > EPSILON:
        delay = round(timeline.origin - file_start, 6)
        timeline = replace(
            timeline, times=timeline.times + delay, duration=timeline.duration + delay, origin=file_start
        )
    check_duration(timeline.duration)
    return timeline


def check_duration(seconds: float) -> None:
    """Raise `VideoError` if a video of this length is past the limit."""
    if seconds > MAX_HOURS * 3600:
        raise VideoError(f"the video lasts {seconds / 3600:,.0f} hours; the limit is {MAX_HOURS}")
