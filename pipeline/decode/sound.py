"""A file's sound, unbroken and on the clock of its pictures."""

import itertools
import math
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Discard

from framebank.pipeline.decode.container import MediaFile, demuxed, sound_tracks
from framebank.pipeline.decode.opening import AnyMedia
from framebank.pipeline.decode.sound_timeline import JITTER_SECONDS, SoundTimeline
from framebank.pipeline.decode.timeline import SPLICE_SECONDS, SPLICED_FORMATS, Timeline

SAMPLE_RATE = 48_000
# One packet of AAC.
BLOCK_SAMPLES = 1024
# A seek can land late. It is then repeated from further ahead.
_NEAR_LEAD_SECONDS, _FAR_LEAD_SECONDS = 1, 15
# A resampler needs some sound before a span for its first samples to be right.
_SETTLING_SECONDS = 0.05
# To seek in these exactly, FFmpeg reads every packet up to that time.
_FORMATS_WITHOUT_INDEX = ("mp3", "aac")

_TimedFrame = tuple[float, av.AudioFrame]


class _Format(NamedTuple):
    """What sound is resampled to."""

    sample_format: str
    layout: str
    sample_rate: int
    dtype: type[np.generic] = np.float32

    def silence(self) -> np.ndarray:
        return np.zeros((av.AudioLayout(self.layout).nb_channels, BLOCK_SAMPLES), self.dtype)


_STEREO = _Format("fltp", "stereo", SAMPLE_RATE)


def has_sound(video: AnyMedia) -> bool:
    return isinstance(video, MediaFile) and bool(sound_tracks(video.container))


def can_seek_sound(video: AnyMedia, timeline: Timeline) -> bool:
    """Tell whether sound can be read from any time on, without all that is before it."""
    if not isinstance(video, MediaFile):
        return True
    return not (_closes_jumps(video, timeline) or (video.is_remote and video.format in _FORMATS_WITHOUT_INDEX))


def _closes_jumps(video: MediaFile, timeline: Timeline) -> bool:
    """Tell whether a timeline closes the jumps of a broadcast's clock, so that sound is followed from the start."""
    if isinstance(timeline, SoundTimeline):
        return timeline.is_spliced
    return timeline.packets is None and video.format in SPLICED_FORMATS


def sound_blocks(video: AnyMedia, timeline: Timeline, start: float) -> Iterator[np.ndarray]:
    """Yield float32 (2, `BLOCK_SAMPLES`) blocks from `start` seconds on, without end. What is missing is silent.

    It does not disturb the reading of the video's pictures.
    """
    return _blocks(_timed_frames(video, timeline, start), start, _STEREO)


def mono_spans(
    video: AnyMedia, timeline: Timeline, start: np.ndarray, end: np.ndarray, sample_rate: int
) -> Generator[np.ndarray, None, None]:
    """Yield the float32 mono samples of each span, decoding in one pass for as long as the spans are in order.

    Each span is placed by the timestamps at its own start, so it does not depend on where a job began or resumed.
    """
    # FFmpeg keeps a mix of channels within full scale only for integers, which is also how speech models read sound.
    mono, lead = _Format("s16p", "mono", sample_rate, np.int16), math.ceil(_SETTLING_SECONDS * sample_rate)
    frames: Iterator[_TimedFrame] = iter(())
    held: list[_TimedFrame] = []
    last_begin = math.inf
    for span_start, span_end in zip(start.tolist(), end.tolist(), strict=True):
        begin, stop = span_start - lead / sample_rate, lead + round((span_end - span_start) * sample_rate)
        if begin < last_begin:
            frames, held = _timed_frames(video, timeline, begin), []
        held, last_begin = [timed for timed in held if _reaches(timed, begin)], begin
        span, filled = np.zeros(stop, np.float32), 0
        for (samples,) in _with_gaps_filled(_replayed(held, frames, begin), begin, mono):
            span[filled : filled + len(samples)] = samples[: stop - filled]
            if (filled := filled + len(samples)) >= stop:
                break
        yield span[lead:] / (1 << 15)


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
        # Damaged sound can decode to infinities, which an encoder refuses.
        waiting = np.concatenate([waiting, np.nan_to_num(samples).clip(-1, 1)], axis=1)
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
        if resampler and abs(gap) <= JITTER_SECONDS * wanted.sample_rate:
            gap = -still_to_skip
        for filled in range(0, gap, BLOCK_SAMPLES):
            yield silence[:, : gap - filled]
        given_count += max(gap, 0)
        # A broadcast changes between stereo and surround, and a resampler takes only what it began with.
        kind = frame.format.name, frame.layout.name, frame.sample_rate
        if resampler is None or kind != resampled_kind:
            resampler, resampled_kind = av.AudioResampler(*wanted[:3]), kind
        resampled = [output.to_ndarray() for output in resampler.resample(frame)]
        made = resampled[0] if len(resampled) == 1 else np.concatenate([silence[:, :0], *resampled], axis=1)
        samples = made[:, max(-gap, 0) :]
        given_count += samples.shape[1]
        # A resampler holds its last samples back, and those may still be from before the start.
        still_to_skip = 0 if given_count else max(-gap - made.shape[1], 0)
        yield samples


def _timed_frames(video: AnyMedia, timeline: Timeline, start: float) -> Iterator[_TimedFrame]:
    """Yield decoded sound from some time before `start`, each frame after its time on the file's clock."""
    if not (isinstance(video, MediaFile) and has_sound(video)):
        return
    closes_jumps = _closes_jumps(video, timeline)
    origin, expected = timeline.origin, None
    for frame in _frames_from(video, origin + start, () if closes_jumps else _leads_before(start)):
        seconds = (expected or 0.0) if frame.time is None else frame.time - origin
        if closes_jumps and expected is not None and not -JITTER_SECONDS <= seconds - expected <= SPLICE_SECONDS:
            origin, seconds = origin + seconds - expected, expected
        expected = seconds + frame.samples / frame.sample_rate
        yield seconds, frame


def _leads_before(start: float) -> tuple[int, ...]:
    return tuple(lead for lead in (_NEAR_LEAD_SECONDS, _FAR_LEAD_SECONDS) if lead < start)


def _frames_from(video: MediaFile, timestamp: float, leads: tuple[int, ...]) -> Iterator[av.AudioFrame]:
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


def _decoded(video: MediaFile, container: InputContainer) -> Iterator[av.AudioFrame]:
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
