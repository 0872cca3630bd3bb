"""Writing a span of a video as an MP4 that any player shows as the models saw it."""

import itertools
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import OutputContainer

from framebank.errors import VideoError, cause_of
from framebank.pipeline.decode.container import SoundFile
from framebank.pipeline.decode.opening import (
    AnyMedia,
    AnyVideo,
    open_media,
    pictures_of,
    timeline_of,
    whole_timeline_of,
)
from framebank.pipeline.decode.pictures.picture import pyav_pictures
from framebank.pipeline.decode.sound import BLOCK_SAMPLES, SAMPLE_RATE, has_sound, sound_blocks
from framebank.pipeline.decode.timeline import Timeline
from framebank.pipeline.limits import MAX_SIDE
from framebank.pipeline.playback.encoding import (
    TICKS_PER_SECOND,
    YuvConverter,
    aac_packets,
    add_aac,
    add_h264,
    h264_packets,
)
from framebank.pipeline.sources.source import Source
from framebank.system.atomic import published

# A table of shots may round a frame's time to the millisecond, and so may the video's container.
_ROUNDING_SECONDS = 0.001
# A hit in a still image has no length, so its clip is given this one.
_STILL_SECONDS = 1 / 30
# No B-frames: an MP4 stores durations in decoding order, so reordered frames would get each other's durations.
_H264_OPTIONS = {"crf": "18", "preset": "veryfast", "threads": "auto", "bf": "0"}


def write_clip(source: Source | str, start: float, end: float, out: Path) -> None:
    """Write each frame that is on screen from `start` until `end`, in seconds, once, as H.264 with AAC.

    A sound file's clip has no picture, and one of the sound after a video's last picture shows that picture.
    """
    try:
        with published(out) as temporary, open_media(source) as video:
            timeline = whole = timeline_of(video, [(start, end)])
            if start >= timeline.duration and has_sound(video) and not isinstance(video, SoundFile):
                whole = whole_timeline_of(video, (start, end), timeline)
            if start >= whole.duration:
                raise VideoError(f"it ends at {whole.duration:.2f} s")
            end = min(end, whole.duration)
            with av.open(str(temporary.absolute()), "w", "mp4", {"movflags": "faststart"}) as target:
                if isinstance(video, SoundFile):
                    _write_sound(video, timeline, start, end - start, add_aac(target), target)
                else:
                    _write(video, timeline, start, end, target)
    except (VideoError, av.FFmpegError) as error:
        raise VideoError(f"{source}: {cause_of(error)}") from error


def _write(video: AnyVideo, timeline: Timeline, start: float, end: float, target: OutputContainer) -> None:
    """Encode the pictures, and then the sound, between two times into `target`."""
    start, end = (_without_rounding(timeline, seconds) for seconds in (start, end))
    first = int(timeline.frames_at(start))
    wanted = np.arange(first, max(first + 1, int(timeline.times.searchsorted(end))))
    seconds = end - start if end > start else _STILL_SECONDS
    # The first picture is shown from tick 0: it is on screen at `start`, or fills the time until the pictures begin.
    ticks = np.round(np.r_[0, timeline.times[wanted[1:]] - start, seconds] * TICKS_PER_SECOND).astype(int)
    # Frames of a damaged file can share a time, and those of an MP4 cannot.
    ticks = np.maximum.accumulate(ticks - np.arange(len(ticks))) + np.arange(len(ticks))
    durations = dict(zip(ticks[:-1].tolist(), np.diff(ticks).tolist(), strict=True))

    frames = map(YuvConverter(MAX_SIDE).from_picture, pictures_of(video, timeline, wanted, pyav_pictures))
    first_frame = next(frames)
    rate = Fraction(len(wanted) * TICKS_PER_SECOND, int(ticks[-1])).limit_denominator(1001)
    pictures = add_h264(target, first_frame, max(rate, Fraction(1)), _H264_OPTIONS)
    sound = add_aac(target) if has_sound(video) else None

    def mux_pictures(packets: list[av.Packet]) -> None:
        for packet in packets:
            assert packet.pts is not None
            packet.duration = durations[packet.pts]
            target.mux(packet)

    for tick, frame in zip(durations, itertools.chain([first_frame], frames), strict=True):
        mux_pictures(h264_packets(pictures, frame, tick))
    mux_pictures(pictures.encode())
    if sound:
        _write_sound(video, timeline, start, seconds, sound, target)


def _write_sound(
    media: AnyMedia, timeline: Timeline, start: float, seconds: float, sound: AudioStream, target: OutputContainer
) -> None:
    samples_left = range(max(1, round(seconds * SAMPLE_RATE)), 0, -BLOCK_SAMPLES)
    blocks = zip(samples_left, sound_blocks(media, timeline, start), strict=False)
    for packet in aac_packets(sound, (block[:, :count] for count, block in blocks)):
        target.mux(packet)


def _without_rounding(timeline: Timeline, seconds: float) -> float:
    """Return the time at which a frame appears if `seconds` is that time but for rounding, and else `seconds`."""
    nearest = float(timeline.times[np.abs(timeline.times - seconds).argmin()])
    return nearest if abs(nearest - seconds) < _ROUNDING_SECONDS else seconds
