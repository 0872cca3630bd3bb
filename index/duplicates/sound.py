"""Telling whether one video's sound is in another's. Waves are compared, which codecs keep and a new take does not."""

import itertools
from collections.abc import Iterator

import numpy as np

from framebank.pipeline.decode.opening import AnyVideo
from framebank.pipeline.decode.sound import SAMPLE_RATE, has_sound, sound_blocks
from framebank.pipeline.decode.timeline import Timeline

# Encoders delay sound, and pictures that stand still cannot say exactly how two videos line up.
_MOST_LAG_SAMPLES = SAMPLE_RATE // 2
# A mean of this many samples keeps what is below about 2 kHz. Above that, thrifty codecs keep only the loudness.
_SMOOTHED_SAMPLES = 12
_STRETCH_SAMPLES = SAMPLE_RATE // 4
# Mean squares. Silence is below -60 dB of full scale.
_SILENCE = 1e-6
_QUIET_SHARE = 0.02
_MOST_ERROR_SHARE, _MOST_ERROR_SHARE_OF_NOISE, _MOST_LEVEL_ERROR_SHARE = 0.1, 0.7, 0.03
_BAND_EDGES_HERTZ = np.geomspace(100, 4000, 24)


class _SoundReader:
    """Reads a video's sound as mono, in stretches that begin ever later. Before time 0 it is silent."""

    def __init__(self, video: AnyVideo, timeline: Timeline, start: float) -> None:
        silence = itertools.repeat(np.zeros((2, SAMPLE_RATE), np.float32))
        self._blocks = sound_blocks(video, timeline, max(0, start)) if has_sound(video) else silence
        self._samples = np.zeros(round(max(0, -start) * SAMPLE_RATE), np.float32)
        self._first = 0

    def read(self, first: int, stop: int) -> np.ndarray:
        blocks, reached = [self._samples], self._first + len(self._samples)
        while reached < stop + _SMOOTHED_SAMPLES:
            blocks.append(next(self._blocks).mean(0))
            reached += len(blocks[-1])
        self._samples, self._first = np.concatenate(blocks)[first - self._first :], first
        sums = np.cumsum(self._samples[: stop - first + _SMOOTHED_SAMPLES], dtype=float)
        return (sums[_SMOOTHED_SAMPLES:] - sums[:-_SMOOTHED_SAMPLES]) / _SMOOTHED_SAMPLES


def sound_is_held(
    video: tuple[AnyVideo, Timeline],
    holder: tuple[AnyVideo, Timeline],
    bounds: np.ndarray,
    offset: float,
    may_be_muted: bool,
) -> Iterator[bool]:
    """Yield for the span between each two `bounds` whether the holder has the video's sound, `offset` seconds later.

    Unless `may_be_muted`, silence is held only by silence.
    """
    reader = _SoundReader(*video, bounds[0])
    other = _SoundReader(*holder, bounds[0] + offset - _MOST_LAG_SAMPLES / SAMPLE_RATE)
    samples = np.rint((bounds - bounds[0]) * SAMPLE_RATE).astype(int).tolist()
    for start, end in itertools.pairwise(samples):
        steps = np.linspace(start, end, max(1, round((end - start) / SAMPLE_RATE)) + 1).astype(int).tolist()
        verdicts = [
            _is_within(reader.read(first, stop), other.read(first, stop + 2 * _MOST_LAG_SAMPLES), may_be_muted)
            for first, stop in itertools.pairwise(steps)
        ]
        yield all(verdicts)


def _is_within(wave: np.ndarray, longer: np.ndarray, may_be_muted: bool) -> bool:
    """Tell whether some stretch of `longer` is `wave`, at any volume."""
    if not len(wave):
        return True
    energies = np.append(0, np.cumsum(longer**2))
    energies = energies[len(wave) :] - energies[: -len(wave)]
    if (power := np.mean(wave**2)) <= _SILENCE:
        return may_be_muted or energies.min() / len(wave) <= 10 * _SILENCE
    size = 1 << len(longer).bit_length()
    products = np.fft.irfft(np.fft.rfft(longer, size) * np.fft.rfft(wave, size).conj())[: len(energies)]
    energies += _SILENCE * len(wave) / 100
    lag = np.argmax(products**2 / energies)
    held = longer[lag : lag + len(wave)] * np.copysign(np.sqrt(power * len(wave) / energies[lag]), products[lag])
    count = max(1, len(wave) // _STRETCH_SAMPLES)
    stretches = zip(np.array_split(wave, count), np.array_split(held, count), strict=True)
    return all(_is_same(stretch, held_stretch, _QUIET_SHARE * power + _SILENCE) for stretch, held_stretch in stretches)


def _is_same(wave: np.ndarray, other: np.ndarray, inaudible: float) -> bool:
    """Tell whether two waves nearly agree. A codec may replace noise by other noise, but keeps each band's level."""
    power, error = np.mean(wave**2), np.mean((wave - other) ** 2) - inaudible
    if error <= _MOST_ERROR_SHARE * power:
        return True
    bands = np.digitize(np.fft.rfftfreq(len(wave), 1 / SAMPLE_RATE), _BAND_EDGES_HERTZ)
    levels, other_levels = (np.bincount(bands, np.abs(np.fft.rfft(side)) ** 2) ** 0.5 for side in (wave, other))
    has_same_levels = np.sum((levels - other_levels) ** 2) <= _MOST_LEVEL_ERROR_SHARE * np.sum(levels**2)
    return bool(has_same_levels and error <= _MOST_ERROR_SHARE_OF_NOISE * power)
