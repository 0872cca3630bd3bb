"""A file's whole time, for the steps that need no picture. It is read from the packets, and not from a header."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import av
import numpy as np

from framebank.errors import VideoError
from framebank.pipeline.decode.container import MediaFile, SoundFile, Video, demuxed, sound_tracks
from framebank.pipeline.decode.packets.scan import TRUNCATED
from framebank.pipeline.decode.packets.truncation import Ending, sound_is_truncated
from framebank.pipeline.decode.timeline import (
    SPLICE_SECONDS,
    SPLICED_FORMATS,
    NeedsCounting,
    Timeline,
    check_duration,
    read_timeline,
)
from framebank.pipeline.store.format.entries import WHOLE

JITTER_SECONDS = 0.1
"""Timestamps are rounded or estimated, so a smaller gap or overlap is none. The ffmpeg command draws the same line."""
# Ogg files can be joined too, and a radio stream begins a new one for each title.
_JOINABLE_FORMATS = (*SPLICED_FORMATS, "ogg")


@dataclass(frozen=True)
class SoundTimeline(Timeline):
    """Runs from 0 to the end of the sound or of the pictures, whichever is later. Each second stands for a frame."""

    pictured: tuple[float, float] | None = None
    """When the pictures begin and end, if there are any that can be used."""
    is_spliced: bool = False
    """Whether jumps of the file's clock are closed, so that its sound has to be followed from the start."""

    def shown_seconds(self, start: float, end: float) -> float:
        """Count only the time with a picture, if there is any, so that all of a video's features have one duration."""
        first, last = self.pictured or (0.0, 0.0)
        return max(0.0, float(min(end, last) - max(start, first))) or super().shown_seconds(start, end)


class _Extent(NamedTuple):
    """When a stream's packets begin and end, in seconds on the file's clock."""

    start: float
    end: float
    has_jumps: bool
    ending: Ending | None
    """None if there is no packet, or the last was not reached."""


def read_sound_timeline(
    media: MediaFile, clip: tuple[float, float] = WHOLE, pictures: Timeline | None = None
) -> SoundTimeline:
    """Read the time of a newly opened file, or of a video whose `pictures` are known, at least to the clip's end."""
    if isinstance(media, SoundFile):
        return _of_sound_alone(media, clip[1])
    assert isinstance(media, Video)
    try:
        pictures = pictures or read_timeline(media, None if clip == WHOLE else [clip], may_count=False)
    except NeedsCounting:
        pass
    except (VideoError, av.FFmpegError):
        if not sound_tracks(media.container):
            raise
        with media.sound_alone() as sound:
            return _of_sound_alone(sound, clip[1])
    if pictures is None or pictures.packets is None:
        return _of_counted(media, pictures)
    end = pictures.duration if clip[1] <= pictures.duration else _end_from(media, pictures, clip[1])
    return _timeline(end, pictures.origin, (pictures.start, pictures.duration))


def _timeline(end: float, origin: float, pictured: tuple[float, float] | None, spliced: bool = False) -> SoundTimeline:
    check_duration(end)
    seconds = np.arange(max(math.ceil(end), 1), dtype=float)
    return SoundTimeline(seconds, end, np.zeros(1, int), None, origin, pictured, spliced)


def _of_sound_alone(sound: SoundFile, until: float) -> SoundTimeline:
    origin = _origin_of(sound)
    extent = _extent(sound.packets(), sound, origin, until)
    if extent.end <= 0:
        raise VideoError("its sound is empty; the file may be truncated")
    if extent.ending and sound_is_truncated(sound, extent.ending):
        raise VideoError(TRUNCATED)
    return _timeline(extent.end, origin, None, extent.has_jumps)


def _of_counted(video: Video, pictures: Timeline | None) -> SoundTimeline:
    """Go by the packets alone, so that the rows are the same whether or not another step has counted the frames."""
    video.reopen()
    origin = _origin_of(video)
    shown = _extent(video.packets(), video, origin)
    end = shown.end
    if sound_tracks(video.container):
        with video.sound_alone() as sound:
            end = max(end, _extent(sound.packets(), sound, origin).end)
    if not end:  # a bare stream's packets may have no times at all
        video.reopen()
        pictures = pictures or read_timeline(video)
    pictured = (pictures.start, pictures.duration) if pictures else (shown.start, shown.end)
    return _timeline(end or pictured[1], origin, pictured, video.format in SPLICED_FORMATS)


def _end_from(video: Video, pictures: Timeline, until: float) -> float:
    """Return when a video ends, reading only the sound from its last picture on."""
    if not sound_tracks(video.container):
        return pictures.duration
    with video.file.open_container() as container:
        if (before_end := pictures.times[-1] - SPLICE_SECONDS) > 0:
            with suppress(av.FFmpegError):
                container.seek(int((pictures.origin + before_end) * av.time_base))
        packets = demuxed(container, sound_tracks(container)[0])
        end = _extent(packets, video, pictures.origin, until).end
    video.file.check_reads()
    return max(end, pictures.duration)


def _origin_of(media: MediaFile) -> float:
    return (media.container.start_time or 0) / av.time_base


def _extent(packets: Iterable[av.Packet], media: MediaFile, origin: float, until: float = math.inf) -> _Extent:
    """Follow one stream's packets to their end, or to the first that ends after `until`."""
    start, end, expected, has_jumps = None, 0.0, None, False
    last, position, count, seconds_per_tick = None, 0, 0, 0.0
    may_jump = media.format in _JOINABLE_FORMATS
    for packet in packets:
        media.tick()
        if not packet.size:
            continue
        seconds_per_tick = seconds_per_tick or float(packet.time_base or 0)
        ticks = packet.pts if packet.dts is None else packet.dts
        seconds = (expected or 0.0) if ticks is None else ticks * seconds_per_tick - origin
        if may_jump and expected is not None and not -JITTER_SECONDS <= seconds - expected <= SPLICE_SECONDS:
            origin, seconds, has_jumps = origin + seconds - expected, expected, True
        start, expected = seconds if start is None else start, seconds + (packet.duration or 0) * seconds_per_tick
        if not packet.is_discard and (end := max(end, expected)) > until:
            return _Extent(start, end, has_jumps, None)
        last, position, count = packet, packet.pos or position, count + 1
    ending = None if last is None else Ending(last, position, (last.pts or 0) + (last.duration or 0), count - 1)
    return _Extent(start or 0.0, end, has_jumps, ending)
