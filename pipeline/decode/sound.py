"""A video's sound, unbroken and on the clock of its pictures."""

import itertools
import math
from collections.abc import Generator, Iterable, Iterator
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
# A resampler needs some sound before a span for its first samples to be right.
_SETTLING_SECONDS = 0.05

_TimedFrame = tuple[float, av.AudioFrame]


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
    return _blocks(_timed_frames(video, timeline, start), start, _STEREO)


def mono_spans(
    video: AnyVideo, timeline: Timeline, start: np.ndarray, end: np.ndarray, sample_rate: int
) -> Generator[np.ndarray, None, None]:
    """Yield the float32 mono samples of each span, decoding in one pass for as long as the spans are in order.

    Each span is placed by the timestamps at its own start, so it does not depend on where a job began or resumed.
    """
    # FFmpeg keeps a mix of channels within full scale only for integers, which is also how speech models read sound.
    mono, lead = _Format("s16p", "mono", sample_rate, 1 << 15), math.ceil(_SETTLING_SECONDS * sample_rate)
    frames: Iterator[_TimedFrame] = iter(())
    held: list[_TimedFrame] = []
    last_begin = math.inf
    for span_start, span_end in zip(start.tolist(), end.tolist(), strict=True):
        begin, stop = span_start - lead / sample_rate, lead + round((span_end - span_start) * sample_rate)
        if begin < last_begin:
            frames, held = _timed_frames(video, timeline, begin), []
        held, last_begin = [timed for timed in held if _reaches(timed, begin)], begin
        blocks = _blocks(_replayed(held, frames, begin), begin, mono)
        yield np.concatenate(list(itertools.islice(blocks, math.ceil(stop / BLOCK_SAMPLES))), axis=1)[0, lead:stop]


def _replayed(held: list[_TimedFrame], frames: Iterator[_TimedFrame], start: float) -> Iterator[_TimedFrame]:
    """Yield the frames that are held and then new ones, which are added to them, since the next span may need them."""
    yield from held
    for timed in frames:
        if _reaches(timed, start):
            held.append(timed)
            yield timed


def _reaches(timed: _TimedFrame, start: float) -> bool:
    seconds, frame = timed
    return seconds + frame.samples / frame.sample_rate > start


def _blocks(frames: Iterable[_TimedFrame], start: float, wanted: _Format) -> Iterator[np.ndarray]:
    silence = wanted.silence()
    waiting = silence[:, :0]
    for samples in _with_gaps_filled(frames, start, wanted):
        waiting = np.concatenate([waiting, samples], axis=1)
        while waiting.shape[1] >= BLOCK_SAMPLES:
            yield waiting[:, :BLOCK_SAMPLES]
            waiting = waiting[:, BLOCK_SAMPLES:]
    yield np.concatenate([waiting, silence], axis=1)[:, :BLOCK_SAMPLES]
    yield from itertools.repeat(silence)


def _with_gaps_filled(frames: Iterable[_TimedFrame], start: float, wanted: _Format) -> Iterator[np.ndarray]:
    """Yield samples from `start` on, with silence for what is missing and without what overlaps."""
    silence, given_count, still_to_skip, resampler, resampled_kind = wanted.silence(), 0, 0, None, None
    for seconds, frame in (timed for timed in frames if _reaches(timed, start)):
        gap = round((seconds - start) * wanted.sample_rate) - given_count
        if resampler and abs(gap) <= _JITTER_SECONDS * wanted.sample_rate:
            gap = -still_to_skip
        for filled in range(0, gap, BLOCK_SAMPLES):
            yield silence[:, : gap - filled]
        given_count += max(gap, 0)
        # A broadcast changes between stereo and surround, and a resampler takes only what it began with.
        kind = frame.format.name, frame.layout.name, frame.sample_rate
        if resampler is None or kind != resampled_kind:
            resampler, resampled_kind = av.AudioResampler(*wanted[:3]), kind
        resampled = [output.to_ndarray() for output in resampler.resample(frame)]
        made = np.concatenate([silence[:, :0], *resampled], axis=1)
        samples = made[:, max(-gap, 0) :] / wanted.full_scale
        given_count += samples.shape[1]
        # A resampler holds its last samples back, and those may still be from before the start.
        still_to_skip = 0 if given_count else max(-gap - made.shape[1], 0)
        # Damaged sound can decode to infinities, which an encoder refuses.
        yield np.nan_to_num(samples).clip(-1, 1)


def _timed_frames(video: AnyVideo, timeline: Timeline, start: float) -> Iterator[_TimedFrame]:
    """Yield decoded sound from some time before `start`, each frame after its time on the file's clock."""
    if not (isinstance(video, Video) and has_sound(video)):
        return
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
