"""A step of speech whose right answers are known: each word is a number, which a whistle above the voice gives away."""

import itertools
import time
from dataclasses import dataclass

import numpy as np

from framebank.extractors.speech.whisper import Segment
from framebank.pipeline.steps.hearing import hearing
from framebank.pipeline.steps.step import Step
from framebank.pipeline.store.spec import FeatureSpec, Sampling

RATE = 16_000
WORD_SECONDS, GAP_SECONDS = 0.4, 0.1
ROW_SECONDS = 40
NUMBERS = 50
_FRAME, _LOWEST_HERTZ = 320, 5400


def counting(voice, phrases, seconds):
    """`phrases` are each a start and a count of words, under which a real `voice` goes on without a pause.

    Return the sound, and each word with its start.
    """
    frames = voice[: len(voice) // _FRAME * _FRAME].reshape(-1, _FRAME)
    spectrum = np.fft.rfft(frames[frames.std(1) > 0.1 * voice.std()].ravel())
    spectrum[len(spectrum) * 2 * (_LOWEST_HERTZ - 200) // RATE :] = 0
    voice, times = np.fft.irfft(spectrum), np.arange(round(WORD_SECONDS * RATE)) / RATE
    sound, words = np.zeros(round(seconds * RATE), np.float32), []
    for start, count in phrases:
        starts = start + (WORD_SECONDS + GAP_SECONDS) * np.arange(count)
        firsts = (starts * RATE).round().astype(int)
        span = np.arange(firsts[0], firsts[-1] + len(times))
        sound[span] = voice.take(span, mode="wrap")
        for at, first in zip(starts, firsts, strict=True):
            hertz = _LOWEST_HERTZ + RATE / _FRAME * (number := len(words) % NUMBERS)
            sound[first : first + len(times)] += 0.01 * np.sin(2 * np.pi * hertz * times)
            words.append((f"{number:02}", at))
    return sound, words


@dataclass
class Counter:
    """Hears a window as one segment, with a full stop at each pause. A word that was cut short gets a dash."""

    seconds_per_batch: float = 0
    batch_size: int = 2
    precision = "fp32"

    def transcribe(self, windows):
        time.sleep(self.seconds_per_batch)
        return [self._segments(window) for window in windows]

    def _segments(self, window):
        lowest = _LOWEST_HERTZ * _FRAME // RATE
        spectra = np.abs(np.fft.rfft(window.reshape(-1, _FRAME) * np.hanning(_FRAME)))[:, lowest : lowest + NUMBERS]
        numbers = np.where(spectra.max(1) > 0.5, spectra.argmax(1), -1)
        words = []
        for number, frames in itertools.groupby(numbers):
            if (length := len(list(frames))) > 2 and number >= 0:
                words.append(f"{number:02}" + "-" * (length < 18))
            elif length > 25 and words:
                words[-1] += "."
        first, last = np.flatnonzero(numbers >= 0)[[0, -1]] * _FRAME / RATE if words else (0, 0)
        return [Segment(first, last, " ".join(words), 0.9, "en")] if words else []


@dataclass
class Counting(Step):
    seconds_per_batch: float = 0
    batch_size: int = 2
    spec = FeatureSpec("counter", "", Sampling("fps", 1 / ROW_SECONDS), step="speech", row_type="records")

    def load(self, device):
        return hearing(Counter(self.seconds_per_batch, self.batch_size))

    def needs_picture(self):
        return False
