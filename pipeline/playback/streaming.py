"""Converting a video for a browser as it plays: HTTP Live Streaming (RFC 8216), with segments made on demand.

A segment has a fixed place in the video, and the same timestamps whichever segment the conversion began with.
"""

import io
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import av
import numpy as np

from framebank.pipeline.decode.container import SoundFile, Video
from framebank.pipeline.decode.opening import AnyMedia, reading_media, timeline_of, whole_timeline_of
from framebank.pipeline.decode.packets.remote_excerpts import is_worth_excerpting
from framebank.pipeline.decode.sound import BLOCK_SAMPLES, SAMPLE_RATE, has_sound, sound_blocks, sound_tracks
from framebank.pipeline.decode.timeline import Timeline
from framebank.pipeline.playback.continuity import with_whole_counter_cycles
from framebank.pipeline.playback.encoding import (
    TICKS_PER_SECOND,
    aac_packets,
    add_aac,
    add_h264,
    h264_packets,
)
from framebank.pipeline.playback.previews import preview_timeline
from framebank.pipeline.playback.shrinking import shrunk_frames
from framebank.pipeline.sources.source import Source
from framebank.pipeline.store.format.entries import WHOLE

SEGMENT_SECONDS = 4
# A shorter remainder at the end is added to the segment before it.
_SHORTEST_SEGMENT_SECONDS = 1
# Browsers take a long wait between two frames for a gap, so slower videos have their frames repeated.
_LOWEST_RATE, _HIGHEST_RATE = 10, 30
_H264_OPTIONS = {"preset": "ultrafast", "crf": "26", "threads": "1"}
SEGMENTS_PER_EXCERPT = 8
"""The timeline of a large remote file is read for this many segments at a time."""
# An AAC packet overlaps its neighbours. A segment is encoded with this many of them on each side, or it would click.
_MARGIN_BLOCKS = 2
_LATE_START_SECONDS = 0.1
# Each container's media type, and the sound in it that browsers play. With other sound they play it silently.
_BROWSER_CONTAINERS = {
    "mov": ("video/mp4", ("aac", "mp3", "opus", "flac")),
    "matroska": ("video/webm", ("aac", "opus", "vorbis")),
}
# MP3 and raw AAC have no index, so a browser's seek in them can land seconds away from the words.
_BROWSER_SOUND_FILES = {
    "mov": ("audio/mp4", ("aac", "opus", "flac")),
    "flac": ("audio/flac", ("flac",)),
    "wav": ("audio/wav", ("pcm_s16le", "pcm_s24le", "pcm_f32le")),
}


@dataclass(frozen=True)
class Playback:
    """How a browser can play a video or a sound file."""

    duration: float
    media_type: str | None
    """This is set only if a browser may be able to play the file itself, with its sound and on the store's clock."""
    rate: int
    """The frame rate of the segments."""
    timeline: Timeline | None
    """The `preview_timeline`, or None if reading all of it would mean downloading the file."""
    has_picture: bool = True

    @classmethod
    def of(cls, source: Source, with_all_sound: bool = False) -> "Playback":
        """Read a file's times. `with_all_sound` holds the last picture for as long as the sound goes on."""
        with reading_media(source) as video:
            if isinstance(video, SoundFile):
                timeline = timeline_of(video)
                return cls(timeline.duration, _browser_sound_type(video, timeline), _LOWEST_RATE, timeline, False)
            timeline = preview_timeline(video, [(math.inf, math.inf)])
            whole = whole_timeline_of(video, WHOLE, timeline) if with_all_sound and has_sound(video) else timeline
            is_excerpt = isinstance(video, Video) and is_worth_excerpting(video)
            media_type = _browser_media_type(video, timeline) if isinstance(video, Video) else None
        duration = max(timeline.duration, whole.duration)
        return cls(duration, media_type, _rate_for(timeline), None if is_excerpt else timeline)

    @property
    def segment_count(self) -> int:
        return max(0, math.floor((self.duration - _SHORTEST_SEGMENT_SECONDS) / SEGMENT_SECONDS)) + 1

    def first_frame_of(self, segment: int) -> int:
        """Return the number of a segment's first converted frame. For one past the last, that is the count of all."""
        return (
            segment * SEGMENT_SECONDS * self.rate
            if segment < self.segment_count
            else max(1, round(self.duration * self.rate))
        )

    def first_block_of(self, segment: int) -> int:
        """Return the number of a segment's first block of sound. For one past the last, that is the count of all."""
        return -(-self.first_frame_of(segment) * SAMPLE_RATE // (self.rate * BLOCK_SAMPLES))

    def playlist(self, address_of: Callable[[int], str]) -> str:
        """Return the playlist of all segments, given the address for a segment's number."""
        longest = SEGMENT_SECONDS + _SHORTEST_SEGMENT_SECONDS
        lines = ["#EXTM3U", "#EXT-X-VERSION:3", "#EXT-X-PLAYLIST-TYPE:VOD", f"#EXT-X-TARGETDURATION:{longest}"]
        for segment in range(self.segment_count):
            seconds = (self.first_frame_of(segment + 1) - self.first_frame_of(segment)) / self.rate
            lines += [f"#EXTINF:{seconds:.4f},", address_of(segment)]
        return "\n".join([*lines, "#EXT-X-ENDLIST", ""])


def _browser_media_type(video: Video, timeline: Timeline) -> str | None:
    media_type, playable_sound = _BROWSER_CONTAINERS.get(video.format, (None, ()))
    # Browsers differ in which track they take, in how they count a late start, and in whether they crop.
    codecs = (track.codec_context.codec.canonical_name for track in sound_tracks(video.container))
    has_playable_tracks = len(video.container.streams.video) == 1 and all(name in playable_sound for name in codecs)
    starts_at_zero = max(abs(timeline.origin), timeline.start) < _LATE_START_SECONDS
    is_as_stored = video.file.path is not None and not any(video.crop)
    return media_type if has_playable_tracks and starts_at_zero and is_as_stored else None


def _browser_sound_type(sound: SoundFile, timeline: Timeline) -> str | None:
    media_type, codecs = _BROWSER_SOUND_FILES.get(sound.format, (None, ()))
    is_playable = len(sound.container.streams.audio) == 1 and sound.stream.codec_context.codec.canonical_name in codecs
    is_as_stored = sound.file.path is not None and not sound.has_pictures
    return media_type if is_playable and is_as_stored and abs(timeline.origin) < _LATE_START_SECONDS else None


def _rate_for(timeline: Timeline) -> int:
    """Return the video's usual rate, or a whole fraction or multiple of it, which keeps motion even."""
    frame_seconds = float(np.median(np.diff(timeline.times, append=timeline.duration)))
    rate = max(1, round(1 / max(frame_seconds, 1e-3)))
    # Matroska's times are whole milliseconds, which makes 60 frames a second look like 59 or 63.
    divisor = math.ceil(rate / (1.1 * _HIGHEST_RATE))
    return min(_HIGHEST_RATE, round(rate / divisor) * math.ceil(_LOWEST_RATE / rate))


def segments_from(source: Source, playback: Playback, first: int) -> Generator[bytes, None, None]:
    """Yield the segments from number `first` on, as MPEG-TS. The decoder goes on from one to the next."""
    at_once = playback.segment_count if playback.timeline else SEGMENTS_PER_EXCERPT
    for start in range(first, playback.segment_count, at_once):
        with reading_media(source) as video:
            yield from _segments(video, playback, start, min(start + at_once, playback.segment_count))


def _segments(video: AnyMedia, playback: Playback, first: int, stop: int) -> Iterator[bytes]:
    """Yield the segments with numbers from `first` up to `stop`."""
    frames: Iterator[av.VideoFrame] = iter(())
    if isinstance(video, SoundFile):
        timeline = playback.timeline or timeline_of(video)
    else:
        middles = (np.arange(playback.first_frame_of(first), playback.first_frame_of(stop)) + 0.5) / playback.rate
        timeline = playback.timeline or preview_timeline(video, [(middles[0], middles[-1])])
        wanted, repeats = np.unique(timeline.frames_at(middles), return_counts=True)
        converted = shrunk_frames(video, timeline, wanted)
        frames = itertools.chain.from_iterable(map(itertools.repeat, converted, repeats))
    sound_start = (playback.first_block_of(first) - _MARGIN_BLOCKS) * BLOCK_SAMPLES / SAMPLE_RATE
    all_blocks, blocks = sound_blocks(video, timeline, sound_start), list[np.ndarray]()
    is_audible = has_sound(video)
    for segment in range(first, stop):
        if is_audible:
            count = playback.first_block_of(segment + 1) - playback.first_block_of(segment) + 2 * _MARGIN_BLOCKS
            blocks = blocks[-2 * _MARGIN_BLOCKS :]
            blocks += itertools.islice(all_blocks, count - len(blocks))
        yield _encoded(playback, segment, frames, blocks)


def _encoded(playback: Playback, segment: int, frames: Iterator[av.VideoFrame], blocks: list[np.ndarray]) -> bytes:
    """Encode a segment from the next of `frames` and from its `blocks` of sound with their margins, if it has those."""
    first_frame, first_block = playback.first_frame_of(segment), playback.first_block_of(segment)
    data = io.BytesIO()
    with av.open(data, "w", "mpegts", {"mpegts_copyts": "1"}) as target:
        frame = next(frames) if playback.has_picture else None
        pictures = None if frame is None else add_h264(target, frame, playback.rate, _H264_OPTIONS)
        if blocks:
            segment_samples = range(first_block * BLOCK_SAMPLES, playback.first_block_of(segment + 1) * BLOCK_SAMPLES)
            packets = aac_packets(add_aac(target), blocks, first_block - _MARGIN_BLOCKS)
            target.mux([packet for packet in packets if packet.pts in segment_samples])
        if frame is not None and pictures is not None:
            for number in range(first_frame, playback.first_frame_of(segment + 1)):
                frame = frame if number == first_frame else next(frames)
                target.mux(h264_packets(pictures, frame, round(number * TICKS_PER_SECOND / playback.rate)))
            target.mux(pictures.encode())
    return with_whole_counter_cycles(data.getvalue())
