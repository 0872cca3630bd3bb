"""A video's sound, unbroken and on the clock of its pictures."""

import itertools
import math
from collections.abc import Generator, Iterator
from typing import NamedTuple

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


class _Format(NamedTuple):
    """What sound is resampled to. Samples are then divided by `full_scale`."""

    sample_format: str
    layout: str
    sample_rate: int
    full_scale: int = 1

    def silence(self) -> np.ndarray:
        return np.zeros((av.AudioLayout(self.layout).nb_channels, BLOCK_SAMPLES), np.float32)


_STEREO = _Format("fltp", "stereo", SAMPLE_RATE)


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
    return _blocks(video, timeline, start, _STEREO)


def mono_spans(
    video: AnyVideo, timeline: Timeline, start: np.ndarray, end: np.ndarray, sample_rate: int
) -> Generator[np.ndarray, None, None]:
    """Yield the float32 mono samples of each span, in one pass for as long as each span begins after the last."""
    # FFmpeg keeps a mix of channels within full scale only for integers, which is also how speech models read sound.
    mono = _Format("s16p", "mono", sample_rate, 1 << 15)
    blocks: Iterator[np.ndarray] = iter(())
    origin, position, waiting = math.inf, 0, np.zeros(0, np.float32)
    for span_start, span_end in zip(start.tolist(), end.tolist(), strict=True):
        if span_start < origin or round((span_start - origin) * sample_rate) < position:
            blocks, origin, position, waiting = _blocks(video, timeline, span_start, mono), span_start, 0, waiting[:0]
        first, stop = (round((seconds - origin) * sample_rate) for seconds in (span_start, span_end))
        while position + len(waiting) < first:
            position, waiting = position + len(waiting), next(blocks)[0]
        more = itertools.islice(blocks, max(0, math.ceil((stop - position - len(waiting)) / BLOCK_SAMPLES)))
        samples = np.concatenate([waiting, *(block[0] for block in more)])
        yield samples[first - position : stop - position]
        position, waiting = stop, samples[stop - position :]


def _blocks(video: AnyVideo, timeline: Timeline, start: float, wanted: _Format) -> Iterator[np.ndarray]:
    silence = wanted.silence()
    waiting = silence[:, :0]
    for samples in (
        _with_gaps_filled(video, timeline, start, wanted) if isinstance(video, Video) and has_sound(video) else ()
    ):
        waiting = np.concatenate([waiting, samples], axis=1)
        while waiting.shape[1] >= BLOCK_SAMPLES:
            yield waiting[:, :BLOCK_SAMPLES]
            waiting = waiting[:, BLOCK_SAMPLES:]
    yield np.concatenate([waiting, silence], axis=1)[:, :BLOCK_SAMPLES]
    yield from itertools.repeat(silence)


def _with_gaps_filled(video: Video, timeline: Timeline, start: float, wanted: _Format) -> Iterator[np.ndarray]:
    """Yield samples from `start` on, with silence for what is missing and without what overlaps."""
    silence, given_count, resampler, resampled_kind = wanted.silence(), 0, None, None
    for seconds, frame in _timed_frames(video, timeline, start):
        if seconds + frame.samples / frame.sample_rate <= start:
            continue
        gap = round((seconds - start) * wanted.sample_rate) - given_count
        if given_count and abs(gap) <= _JITTER_SECONDS * wanted.sample_rate:
            gap = 0
        for filled in range(0, gap, BLOCK_SAMPLES):
            yield silence[:, : gap - filled]
        given_count += max(gap, 0)
        # A broadcast changes between stereo and surround, and a resampler takes only what it began with.
        kind = frame.format.name, frame.layout.name, frame.sample_rate
        if resampler is None or kind != resampled_kind:
            resampler, resampled_kind = av.AudioResampler(*wanted[:3]), kind
        resampled = [output.to_ndarray() for output in resampler.resample(frame)]
        samples = np.concatenate([silence[:, :0], *resampled], axis=1)[:, max(-gap, 0) :] / wanted.full_scale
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
        video.tick()
        video.file.check_reads()
        try:
            frames = track.codec_context.decode(packet)
        except av.FFmpegError:
            continue
        yield from (frame for frame in frames if frame.sample_rate)
    video.file.check_reads()
