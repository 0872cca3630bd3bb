"""Where sound has speech and where it pauses. Positions and lengths are in the voice detector's frames."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from framebank.extractors.speech.voice_detector import FRAME_SAMPLES, SAMPLE_RATE, voice_detector

FRAME_SECONDS = FRAME_SAMPLES / SAMPLE_RATE
# Speech needs one frame above the first probability, and lasts while the frames are above the second.
_SURE, _LIKELY = 0.5, 0.35
_SHORTEST_SPEECH_SECONDS = 0.15
# Less than this much speech, with as much of none around it, is a bark or a knock unless the detector is certain.
_LONE_SECONDS, _CERTAIN = 1.0, 0.95
# The detector misses speech that is far below its usual level. So sound whose loudest frame nearby is under -40 dB is
# raised to that, by at most 30 dB.
_LEAST_LOUDNESS, _MOST_GAIN, _NEARBY_SECONDS = 0.01, 30, 1.5
# Pauses between clauses, between sentences and between speakers or topics.
_PAUSE_SCALES_SECONDS = (0.2, 1, 3)


def frames_in(seconds: float) -> int:
    return round(seconds / FRAME_SECONDS)


def runs_of(is_set: np.ndarray, bridged: int = 0) -> np.ndarray:
    """Return the first and the stop of each run of true values. Gaps shorter than `bridged` end no run."""
    edges = np.flatnonzero(np.diff(is_set, prepend=False, append=False))
    is_kept = np.ones(len(edges), bool)
    is_kept[1:-1] = np.repeat(edges[2::2] - edges[1:-1:2] >= bridged, 2)
    return edges[is_kept].reshape(-1, 2)


class Frames(NamedTuple):
    """Sound in frames, each with the probability that it is speech."""

    samples: np.ndarray
    """Frames x samples."""
    probabilities: np.ndarray

    @classmethod
    def of(cls, sound: np.ndarray) -> "Frames":
        samples = np.pad(sound, (0, -len(sound) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES)
        if len(samples):
            loudest = _loudest_nearby(samples.std(axis=1))
            samples *= (_LEAST_LOUDNESS / loudest.clip(_LEAST_LOUDNESS / _MOST_GAIN, _LEAST_LOUDNESS))[:, None]
        return cls(samples, voice_detector().probabilities(samples.ravel()))

    def speech(self) -> np.ndarray:
        """Return whether each frame is speech."""
        is_speech = np.zeros(len(self.samples), bool)
        for first, stop in runs_of(self.probabilities >= _LIKELY):
            is_long = stop - first >= frames_in(_SHORTEST_SPEECH_SECONDS)
            is_speech[first:stop] = is_long and self.probabilities[first:stop].max() >= _SURE
        for first, stop in runs_of(is_speech, lone := frames_in(_LONE_SECONDS)):
            if is_speech[first:stop].sum() < lone and self.probabilities[first:stop].max() < _CERTAIN:
                is_speech[first:stop] = False
        return is_speech

    def cut_costs(self) -> np.ndarray:
        """Return how bad a cut at each frame is: least in a long pause or, where there is none, at a quiet place."""
        loudness = self.samples.std(axis=1)
        in_speech = sum(_smoothed(self.probabilities, seconds) for seconds in _PAUSE_SCALES_SECONDS)
        return in_speech + np.sqrt(
            _smoothed(loudness, 0.1) / np.maximum(_loudest_nearby(loudness), loudness.mean() + 1e-9)
        )


def _loudest_nearby(loudness: np.ndarray) -> np.ndarray:
    reach = frames_in(_NEARBY_SECONDS)
    return sliding_window_view(np.pad(loudness, reach), 2 * reach + 1).max(axis=1)


def _smoothed(values: np.ndarray, seconds: float) -> np.ndarray:
    """Return weighted means over this time. The largest value stands for the unknown beyond the ends."""
    reach = frames_in(seconds / 2)
    weights = np.bartlett(2 * reach + 3)[1:-1]
    return np.convolve(np.pad(values, reach, "maximum"), weights / weights.sum(), "valid")
