"""Writing a part of a video as an MP4 that any player shows as the models saw it."""

import itertools
import os
from pathlib import Path

import av
import numpy as np

from framebank.errors import FramebankError, UsageError, VideoError, cause_of
from framebank.pipeline.atomic import published
from framebank.pipeline.decode.decoders import pyav_pictures
from framebank.pipeline.decode.encoding import (
    TICKS_PER_SECOND,
    aac_packets,
    add_aac,
    add_h264,
    h264_packets,
    yuv_frames,
)
from framebank.pipeline.decode.opening import AnyVideo, open_video, pictures_of, timeline_of
from framebank.pipeline.decode.sound import BLOCK_SAMPLES, SAMPLE_RATE, has_sound, sound_blocks
from framebank.pipeline.decode.timeline import Timeline
from framebank.pipeline.sources.source import Source

_MAX_FRAMES_PER_SECOND = 60
# Frames keep their own times. This is how long the last one is shown.
_NOMINAL_RATE = 30
_H264_OPTIONS = {"crf": "18", "preset": "veryfast", "threads": "auto"}


def check_clip_path(out: Path) -> None:
    """Refuse a name that is taken, or is not an MP4's."""
    if out.suffix.lower() != ".mp4":
        raise UsageError(f"{out}: a clip is written as MP4, so its name must end in .mp4")
    if os.path.lexists(out):
        raise FramebankError(f"{out}: exists; remove it, or choose another name")


def write_clip(source: Source | str, start: float, end: float, out: Path) -> None:
    """Write the video from `start` to `end`, in seconds, as H.264 and AAC."""
    check_clip_path(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        with published(out) as temporary, open_video(source) as video:
            timeline = timeline_of(video, [(start, end)])
            if start >= timeline.duration:
                raise VideoError(f"it ends at {timeline.duration:.2f} s")
            with av.open(str(temporary.absolute()), "w", "mp4", {"movflags": "faststart"}) as target:
                _write(video, timeline, start, min(end, timeline.duration), target)
    except (VideoError, av.FFmpegError) as error:
        raise VideoError(f"{source}: {cause_of(error)}") from error


def _write(video: AnyVideo, timeline: Timeline, start: float, end: float, target: av.container.OutputContainer) -> None:
    """Encode the pictures, and then the sound, between two times into `target`."""
    # The hit of a still has no length.
    times = [start, *np.arange(start, end, 1 / _MAX_FRAMES_PER_SECOND)]
    wanted = np.unique(timeline.frames_at(times))
    ticks = np.round((timeline.times[wanted] - start) * TICKS_PER_SECOND).astype(int).tolist()
    frames = yuv_frames(pictures_of(video, timeline, wanted, pyav_pictures))
    frame = next(frames)
    pictures = add_h264(target, frame, _NOMINAL_RATE, _H264_OPTIONS)
    sound = add_aac(target) if has_sound(video) else None
    ticks[0] = 0  # the first picture is on screen already, or fills the wait where the sound begins first
    target.mux(h264_packets(pictures, frame, 0))
    for tick, frame in zip(ticks[1:], frames, strict=True):
        target.mux(h264_packets(pictures, frame, tick))
    # Once more at the end, since a frame may be on screen for long.
    last_tick = round((end - start - 1 / _NOMINAL_RATE) * TICKS_PER_SECOND)
    if last_tick > ticks[-1]:
        target.mux(h264_packets(pictures, frame, last_tick))
    target.mux(pictures.encode())
    if sound:
        block_count = max(1, round((end - start) * SAMPLE_RATE / BLOCK_SAMPLES))
        for packet in aac_packets(sound, itertools.islice(sound_blocks(video, timeline, start), block_count)):
            target.mux(packet)
