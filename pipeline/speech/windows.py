"""Windows: at most 30 s of speech without its long pauses, which is what a recogniser hears at once."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from framebank.extractors.speech.voice_detector import FRAME_SAMPLES, SAMPLE_RATE
from framebank.pipeline.speech.pauses import Frames, frames_in, runs_of

WINDOW_SECONDS = 30
WINDOW_SAMPLES = WINDOW_SECONDS * SAMPLE_RATE
_WINDOW_FRAMES = WINDOW_SAMPLES // FRAME_SAMPLES
INPUT_LENGTH = WINDOW_SAMPLES + 2 * _WINDOW_FRAMES
# The detector misses the soft beginnings and ends of words, and now and then a word or two.
_MARGIN_SECONDS, _SHORTEST_CUT_SECONDS = 0.35, 1.2
# Whisper tends to drop the beginning of a sentence that a window ends in. So a window ends in the best pause of its
# last seconds, of which the earliest must be better by this cost.
_CHOICE_SECONDS, _EARLY_COST = 14, 0.4


class Window(NamedTuple):
    """A window's map: for each of its frames, the number of that frame in the row, and whether it is speech."""

    row_frames: np.ndarray
    is_speech: np.ndarray

    def as_input(self, samples: np.ndarray) -> np.ndarray:
        """Return the window's samples with the map after them, which so goes wherever a batch's inputs go."""
        values = np.zeros(INPUT_LENGTH, np.float32)
        values[: samples.size] = samples.ravel()
        values[WINDOW_SAMPLES:].reshape(2, -1)[:, : len(samples)] = self
        return values

    @classmethod
    def after_samples(cls, values: np.ndarray) -> "Window":
        """Read the map from what follows the samples in an input."""
        row_frames, is_speech = values.reshape(2, -1)
        return cls(row_frames.astype(int), is_speech.astype(bool))


def windows_of(frames: Frames, first_frame: int) -> list[np.ndarray]:
    """Return the inputs that hold all the speech in some frames, which begin at `first_frame` of their row."""
    is_speech, margin = frames.speech(), frames_in(_MARGIN_SECONDS)
    is_heard = np.zeros_like(is_speech)
    for first, stop in runs_of(is_speech, frames_in(_SHORTEST_CUT_SECONDS)):
        is_heard[max(0, first - margin) : stop + margin] = True
    shares = (share for share in _shares(frames, np.flatnonzero(is_heard)) if is_speech[share].any())
    return [Window(first_frame + share, is_speech[share]).as_input(frames.samples[share]) for share in shares]


def _shares(frames: Frames, positions: np.ndarray) -> Iterator[np.ndarray]:
    """Divide the positions of the frames that are to be heard among windows."""
    if len(positions) > _WINDOW_FRAMES:
        costs, choice = frames.cut_costs(), frames_in(_CHOICE_SECONDS)
        while len(positions) > _WINDOW_FRAMES:
            first = _WINDOW_FRAMES - choice
            cut = first + int((costs[positions[first:_WINDOW_FRAMES]] + np.linspace(_EARLY_COST, 0, choice)).argmin())
            yield positions[:cut]
            positions = positions[cut:]
    yield positions
