"""A video's sound, as unbroken stereo on the clock of its pictures."""

import itertools
from collections.abc import Iterator

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.stream import Discard, Disposition

from framebank.pipeline.decode.container import Video, demuxed
from framebank.pipeline.decode.opening import AnyVideo
from framebank.pipeline.decode.timeline import SPLICE_SECONDS, SPLICED_FORMATS, Timeline

SAMPLE_RATE = 48_000
# One packet of AAC.
BLOCK_SAMPLES = 1024
# Timestamps are rounded or estimated, so a smaller gap or overlap is none. The ffmpeg command draws the same line.
_JITTER_SECONDS = 0.1
# A seek can land late. It is then repeated from further ahead.
_NEAR_LEAD_SECONDS, _FAR_LEAD_SECONDS = 1, 15
_SILENCE = np.zeros((2, BLOCK_SAMPLES), np.float32)


def sound_tracks(container: InputContainer) -> list[AudioStream]:
    """Return the tracks that can be decoded, with the default one first."""
    tracks = [track for track in container.streams.audio if track.codec_context]
    return sorted(tracks, key=lambda track: not track.disposition & Disposition.default)


def has_sound(video: AnyVideo) -> bool:
    return isinstance(video, Video) and bool(sound_tracks(video.container))


def sound_blocks(video: AnyVideo, timeline: Timeline, start: float) -> Iterator[np.ndarray]:
    """Yield float32 (2, `BLOCK_SAMPLES`) blocks from `start` seconds on, without end. What is missing is silent.

    It does not disturb the reading of the video's pictures.
    """
    waiting = _SILENCE[:, :0]
    for samples in _with_gaps_filled(video, timeline, start) if isinstance(video, Video) else ():
        waiting = np.concatenate([waiting, samples], axis=1)
        while waiting.shape[1] >= BLOCK_SAMPLES:
            yield waiting[:, :BLOCK_SAMPLES]
            waiting = waiting[:, BLOCK_SAMPLES:]
    yield np.concatenate([waiting, _SILENCE], axis=1)[:, :BLOCK_SAMPLES]
    yield from itertools.repeat(_SILENCE)


def _with_gaps_filled(video: Video, timeline: Timeline, start: float) -> Iterator[np.ndarray]:
    """Yield stereo samples from `start` on, with silence for what is missing and without what overlaps."""
    given_count, resampler, resampled_kind = 0, None, None
    for seconds, frame in _timed_frames(video, timeline, start):
        if seconds + frame.samples / frame.sample_rate <= start:
            continue
        gap = round((seconds - start) * SAMPLE_RATE) - given_count
        if given_count and abs(gap) <= _JITTER_SECONDS * SAMPLE_RATE:
            gap = 0
        for filled in range(0, gap, BLOCK_SAMPLES):
            yield _SILENCE[:, : gap - filled]
        given_count += max(gap, 0)
        # A broadcast changes between stereo and surround, and a resampler takes only what it began with.
        kind = frame.format.name, frame.layout.name, frame.sample_rate
        if resampler is None or kind != resampled_kind:
            resampler, resampled_kind = av.AudioResampler("fltp", "stereo", SAMPLE_RATE), kind
        parts = [part.to_ndarray() for part in resampler.resample(frame)]
        samples = np.concatenate([_SILENCE[:, :0], *parts], axis=1)[:, max(-gap, 0) :]
        given_count += samples.shape[1]
        # Damaged sound can decode to infinities, which an encoder refuses.
        yield np.nan_to_num(samples).clip(-1, 1)


def _timed_frames(video: Video, timeline: Timeline, start: float) -> Iterator[tuple[float, av.AudioFrame]]:
    """Yield decoded sound from some time before `start`, each frame after its time on the file's clock."""
    # Such a timeline closes the jumps of a broadcast's clock, so the sound too must be followed from the start.
    closes_jumps = timeline.packets is None and video.format in SPLICED_FORMATS
    origin, expected = timeline.origin, None
    for frame in _frames_from(video, origin + start, () if closes_jumps else _leads_before(start)):
        seconds = (expected or 0.0) if frame.time is None else frame.time - origin
        if closes_jumps and expected is not None and not -_JITTER_SECONDS <= seconds - expected <= SPLICE_SECONDS:
            origin, seconds = origin + seconds - expected, expected
        expected = seconds + frame.samples / frame.sample_rate
        yield seconds, frame


def _leads_before(start: float) -> tuple[int, ...]:
    return tuple(lead for lead in (_NEAR_LEAD_SECONDS, _FAR_LEAD_SECONDS) if lead < start)


def _frames_from(video: Video, timestamp: float, leads: tuple[int, ...]) -> Iterator[av.AudioFrame]:
    """Yield decoded sound from the first seek ahead of a timestamp that lands before it, or from the file's start."""
    for lead in leads:
        with video.file.open_container() as container:
            try:
                container.seek(int((timestamp - lead) * av.time_base))
            except av.FFmpegError:
                break
            frames = _decoded(video, container)
            first = next(frames, None)
            if first is None and lead == _FAR_LEAD_SECONDS:
                return  # the sound has ended
            if first and first.time is not None and (first.time <= timestamp or lead == _FAR_LEAD_SECONDS):
                yield first
                yield from frames
                return
    with video.file.open_container() as container:
        yield from _decoded(video, container)


def _decoded(video: Video, container: InputContainer) -> Iterator[av.AudioFrame]:
    """Decode the main track from where the container stands.

    Like a player, it passes over a packet that does not decode. After a seek in an MPEG file, the first is such a one.
    """
    track = sound_tracks(container)[0]
    for other in container.streams:
        other.discard = Discard.default if other is track else Discard.all
    for packet in demuxed(container, track):
        video.file.check_reads()
        try:
            frames = track.codec_context.decode(packet)
        except av.FFmpegError:
            continue
        yield from (frame for frame in frames if frame.sample_rate)
    video.file.check_reads()
