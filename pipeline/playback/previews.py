"""Pictures for people to look at, which may be made in quicker ways than those for models.

An AVI with B-frames has no presentation times, so its exact timeline takes decoding all of it, and each frame is found
by counting from the start. That timeline gives a frame the decoding time of the packet that releases it. So a preview
goes by those times, which need no decoding and can be sought.
"""

import itertools
from collections import deque
from collections.abc import Iterator

import av
import numpy as np
from av.video.frame import VideoFrame

from framebank.errors import VideoError
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.frames import MAX_HELD_BACK, Shown, decode_frames, is_true_keyframe
from framebank.pipeline.decode.opening import AnyVideo, timeline_of
from framebank.pipeline.decode.packets.remote_excerpts import Spans
from framebank.pipeline.decode.packets.scan import scan_packets
from framebank.pipeline.decode.pictures.picture import Picture, PictureMaker
from framebank.pipeline.decode.timeline import EPSILON, Timeline, decode_packet, is_avi_with_b_frames

_DECODER_THREADS = 4


def preview_timeline(video: AnyVideo, spans: Spans) -> Timeline:
    """Return a newly opened video's timeline for `previews`. `spans` are those of `read_timeline`."""
    if not (isinstance(video, Video) and is_avi_with_b_frames(video)):
        return timeline_of(video, spans)
    packets = scan_packets(video)
    origin = (video.container.start_time or 0) / av.time_base
    times = packets.dts * video.seconds_per_tick - origin
    frame_seconds = np.median(np.diff(times)) if len(times) > 1 else video.seconds_per_tick
    # The frames that the decoder still holds come after the last packet.
    times = np.append(times, times[-1] + frame_seconds * np.arange(1, video.codec.reorder_depth + 1))
    return Timeline(times, float(times[-1] + frame_seconds), packets.entries, None, origin)


def previews(video: AnyVideo, timeline: Timeline, wanted: np.ndarray, side: int) -> Iterator[Picture]:
    """Yield the frames numbered `wanted` in a `preview_timeline`. A longer side may be shrunk to `side` pixels."""
    if not isinstance(video, Video):
        return video.pictures(wanted)
    make_picture = PictureMaker(video.crop, side)
    return (make_picture(shown, video.pixel_aspect) for shown in preview_frames(video, timeline, wanted))


def preview_frames(video: Video, timeline: Timeline, wanted: np.ndarray) -> Iterator[Shown]:
    """Yield the frames numbered `wanted` in a `preview_timeline`, as they are decoded."""
    decode = _by_decoding_time if is_avi_with_b_frames(video) else decode_frames
    # A decoder with threads releases frames later, which does no harm only if they are found by presentation time.
    if len(wanted) > 1 and timeline.packets is not None and not video.codec.is_open:
        video.codec.thread_count, video.codec.thread_type = _DECODER_THREADS, "AUTO"
    return decode(video, timeline, wanted)


def _by_decoding_time(video: Video, timeline: Timeline, wanted: np.ndarray) -> Iterator[Shown]:
    """Yield for each wanted time of the timeline the latest frame that has been released by then."""
    entry = int(timeline.keyframes[timeline.keyframes <= wanted[0] - MAX_HELD_BACK].max(initial=0))
    released = _released_frames(video, timeline, entry)
    if entry:
        released = itertools.dropwhile(lambda timed: not is_true_keyframe(timed[1]), released)
    targets, latest = deque(timeline.times[wanted].tolist()), None
    for seconds, frame in released:
        while targets and targets[0] < seconds - EPSILON:
            targets.popleft()
            yield Shown(None, latest or frame, None)
        if not targets:
            return
        latest = frame
    if latest is None:
        raise VideoError("no frame of the video can be decoded there")
    yield from [Shown(None, latest, None)] * len(targets)


def _released_frames(video: Video, timeline: Timeline, entry: int) -> Iterator[tuple[float, VideoFrame]]:
    """Decode from the packet numbered `entry` on, and yield pairs of a frame's release time and the frame."""
    video.reopen()
    video.codec.flush_buffers()
    if entry:
        # The first packet may hold settings that later ones leave out.
        decode_packet(video, next(packet for packet in video.packets() if packet.size))
        video.codec.flush_buffers()
        entry_dts = round((timeline.origin + timeline.times[entry]) / video.seconds_per_tick)
        video.container.seek(entry_dts, stream=video.stream)
    seconds = 0.0
    for packet in video.packets():
        if packet.size:
            seconds = (packet.dts or 0) * video.seconds_per_tick - timeline.origin
            yield from ((seconds, frame) for frame in decode_packet(video, packet) or ())
    later_times = timeline.times[timeline.times > seconds + EPSILON].tolist()
    yield from zip(later_times, decode_packet(video, None) or (), strict=False)
