"""When each frame is on screen. Headers are often wrong, so this is read from the packets themselves."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import av
import numpy as np
from av.video.frame import VideoFrame
from numpy.typing import ArrayLike

from framebank.extractors.errors import VideoError
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.truncation import is_truncated
from framebank.pipeline.limits import MAX_FRAMES, MAX_HOURS

# A time that is a frame's start but for rounding belongs to that frame.
EPSILON = 1e-6
_MISSING = -(2**63)
_DEFAULT_FRAME_SECONDS = 1 / 25
# In a broadcast stream a longer jump is a splice, not a pause; the ffmpeg command draws the same line.
_SPLICE_SECONDS = 10
_SPLICED_FORMATS = ("mpegts", "mpeg")
_FORMATS_WITHOUT_DURATIONS = ("flv", "asf")
_TRUNCATED = "the file is truncated or damaged: it ends before its container says it should"


@dataclass(frozen=True)
class PacketTable:
    """The packets in decoding order. It exists only if their timestamps identify the frames."""

    pts: np.ndarray
    dts: np.ndarray
    sizes: np.ndarray
    entries: np.ndarray
    """The packets at which decoding can begin."""
    of_frame: np.ndarray
    """The packet of each frame of the timeline."""

    def entry_for(self, frames: np.ndarray) -> np.ndarray:
        """In an open GOP a frame shown before its keyframe needs the keyframe before that."""
        packets = self.of_frame[frames]
        by_position = np.searchsorted(self.entries, packets, "right")
        by_time = np.searchsorted(np.maximum.accumulate(self.pts[self.entries]), self.pts[packets], "right")
        return np.concatenate([[0], self.entries])[np.minimum(by_position, by_time)]


@dataclass(frozen=True)
class Timeline:
    times: np.ndarray
    """When each frame appears, in seconds from the first."""
    duration: float
    keyframes: np.ndarray
    packets: PacketTable | None
    """None if frames can be found only by counting them from the start."""

    def frames_at(self, times: ArrayLike) -> np.ndarray:
        return np.maximum(np.searchsorted(self.times, np.add(times, EPSILON), "right") - 1, 0)


def read_timeline(video: Video) -> Timeline:
    """Read every packet of a newly opened video. Frames are decoded only if the packets do not tell."""
    if is_truncated(video.path, video.format, video.tick):
        raise VideoError(_TRUNCATED)
    pts, dts, sizes, durations, is_key, is_hidden, reconfigures = _read_packets(video)
    repeats = sizes == 0
    held_until = (pts + durations)[repeats].max(initial=_MISSING)
    pts, dts, sizes, durations, is_key, is_hidden = (
        column[~repeats] for column in (pts, dts, sizes, durations, is_key, is_hidden)
    )
    if is_hidden.all():
        raise VideoError("the video stream has no frames")
    spliced = _is_spliced(video, dts)
    if spliced or not _stamps_name_frames(video, pts):
        return _checked(_count_frames(video, spliced))

    order = np.argsort(pts, kind="stable")
    order = order[~is_hidden[order]]
    if order[0] != 0 or not is_key[0]:
        order = order[pts[order] >= _first_shown(video)]
    times = (pts[order] - pts[order[0]]) * video.seconds_per_tick
    last = _last_frame_seconds(video, times, durations[order[-1]])
    if held_until > pts[order[-1]]:
        last = max(last, (held_until - pts[order[-1]]) * video.seconds_per_tick)
    entries = np.zeros(0, int) if reconfigures else np.flatnonzero(is_key)
    table = PacketTable(pts, np.where(dts == _MISSING, pts, dts), sizes.astype(np.int32), entries, order)
    return _checked(Timeline(times, float(times[-1] + last), np.flatnonzero(is_key[order]), table))


def all_frames(video: Video) -> Iterator[VideoFrame]:
    """Every frame that decodes, from the start. Like a player, it passes over a damaged packet."""
    video.reopen()
    video.codec.flush_buffers()
    for packet in video.packets():
        if packet.size:
            yield from decode_packet(video, packet) or ()
    yield from decode_packet(video, None) or ()


def decode_packet(video: Video, packet: av.Packet | None) -> list[VideoFrame] | None:
    """None if the packet is damaged."""
    try:
        return video.codec.decode(packet)
    except (av.error.InvalidDataError, av.error.PermissionError):  # older decoders return -1, "EPERM"
        return None


def _read_packets(
    video: Video,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, bool]:
    values = array("q")
    reconfigures, last = False, None
    for count, packet in enumerate(video.packets()):
        pts, dts, is_key = packet.pts, packet.dts, packet.is_keyframe
        pts, dts = _MISSING if pts is None else pts, _MISSING if dts is None else dts
        values.extend((pts, dts, packet.size, packet.duration or 0, is_key, packet.is_discard))
        # Codec settings that arrive once, mid-stream, would be lost by a seek.
        reconfigures |= is_key and count > 0 and packet.has_sidedata("new_extradata")
        last = packet if packet.size else last
        if count == MAX_FRAMES:
            raise VideoError(f"the video has more than {MAX_FRAMES:,} frames, which is the limit")
    if last is not None and _ends_badly(video, last):
        raise VideoError(_TRUNCATED)
    table = np.frombuffer(values, np.int64).reshape(-1, 6).T
    return table[0].copy(), table[1], table[2], table[3], table[4] > 0, table[5] > 0, reconfigures


def _ends_badly(video: Video, last: av.Packet) -> bool:
    is_blank = video.codec.name != "rawvideo" and last.size > 8 and not any(bytes(last))
    index, size = video.stream.index_entries, video.container.size or 0
    past_the_end = video.format == "mov" and len(index) > 0 and index[-1].pos + index[-1].size > size
    # In a transport stream the flag also marks a lost packet, which is no cut.
    return is_blank or past_the_end or (last.is_corrupt and video.format != "mpegts")


def _is_spliced(video: Video, dts: np.ndarray) -> bool:
    steps = np.diff(dts[dts != _MISSING]) * video.seconds_per_tick
    return video.format in _SPLICED_FORMATS and bool(((steps < 0) | (steps > _SPLICE_SECONDS)).any())


def _stamps_name_frames(video: Video, pts: np.ndarray) -> bool:
    if (pts == _MISSING).any() or len(np.unique(pts)) < len(pts):
        return False
    if not video.codec.has_b_frames or video.codec.name in ("mpeg1video", "mpeg2video"):
        return True
    # Some containers keep only the decoding order, and FFmpeg then makes presentation times up.
    return video.format != "avi" and bool((np.diff(pts) < 0).any())


def _first_shown(video: Video) -> int:
    for frame in all_frames(video):
        return frame.pts or 0
    raise VideoError("no frame of the video can be decoded")


def _last_frame_seconds(video: Video, times: np.ndarray, stated: int) -> float:
    if stated > 0 and (video.format not in _FORMATS_WITHOUT_DURATIONS or len(times) == 1):
        return float(stated * video.seconds_per_tick)
    return float(np.median(np.diff(times))) if len(times) > 1 else _DEFAULT_FRAME_SECONDS


def _count_frames(video: Video, spliced: bool) -> Timeline:
    values = array("d")
    for frame in all_frames(video):
        values.extend((np.nan if frame.pts is None else frame.pts, frame.duration or 0, frame.key_frame))
    if not values:
        raise VideoError("no frame of the video can be decoded")
    stamps, durations, is_key = np.frombuffer(values).reshape(-1, 3).T
    if not spliced and not np.isnan(stamps).any():
        stamps = np.sort(stamps)
    steps = np.diff(stamps) * video.seconds_per_tick
    sound = (steps >= 0) & (steps <= (_SPLICE_SECONDS if spliced else np.inf))
    if 2 * (steps[sound] > 0).sum() > len(steps):
        steps[~sound] = np.median(steps[sound & (steps > 0)])
        times = np.concatenate([[0], np.cumsum(steps)])
        last = _last_frame_seconds(video, times, int(durations[-1]))
    else:
        rate = float(video.codec.framerate or video.stream.average_rate or 0)
        last = 1 / rate if 0 < rate <= 240 else _DEFAULT_FRAME_SECONDS
        times = np.arange(len(stamps)) * last
    return Timeline(times, float(times[-1] + last), np.flatnonzero(is_key), None)


def _checked(timeline: Timeline) -> Timeline:
    if timeline.duration > MAX_HOURS * 3600:
        raise VideoError(f"the video lasts {timeline.duration / 3600:,.0f} hours; the limit is {MAX_HOURS}")
    return timeline
