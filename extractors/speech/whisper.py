"""Transcribing windows of speech with a Whisper model."""

from typing import NamedTuple

import numpy as np
import torch

from framebank.errors import UsageError
from framebank.extractors.base import loading
from framebank.extractors.linear import int16
from framebank.extractors.speech.beams import Search, run_searches
from framebank.extractors.speech.network import Decoder, Decoding, Encoder, Layers
from framebank.extractors.speech.spectrogram import SAMPLE_RATE, Spectrogram
from framebank.extractors.speech.vocabulary import Vocabulary
from framebank.extractors.speech.whisper_models import SpeechCheckpoint
from framebank.extractors.weights.state import TensorReader, read_state, renamed
from framebank.spelling import option

_GPU_BATCH = 32


class Segment(NamedTuple):
    """Words that were heard, with their times in seconds of the window."""

    start: float
    end: float
    text: str
    score: float
    """The geometric mean of the tokens' probabilities."""
    language: str


class Whisper:
    """A loaded Whisper model, which several threads may use at once. With no `language`, each window's is found."""

    def __init__(
        self, checkpoint: SpeechCheckpoint, device: torch.device, precision: str = "auto", language: str | None = None
    ) -> None:
        checkpoint.check_language(language)
        self.precision = _chosen_precision(precision, device)
        self.batch_size = _GPU_BATCH if device.type == "cuda" else checkpoint.shape.cpu_batch_size
        self._language, self._shape = language, checkpoint.shape
        with loading(checkpoint.name, checkpoint.weights[0]):
            tensors = TensorReader(renamed(read_state(checkpoint.weights), [(r"^model\.", "")]))
            layers = Layers(tensors, self.precision, device)
            self.vocabulary = Vocabulary(checkpoint.vocabulary, self._shape.tokens)
            self.spectrogram = Spectrogram(self._shape.mels, device)
            self.encoder, self.decoder = Encoder(layers, self._shape), Decoder(layers, self._shape)
            tensors.check_all_read()

    @torch.inference_mode()
    def transcribe(self, windows: np.ndarray) -> list[list[Segment]]:
        """Return the segments of each window, which is 30 s of float32 at 16 kHz, padded with zeros."""
        if not len(windows):
            return []
        vocabulary, decoder, rows = self.vocabulary, self.decoder, list(range(len(windows)))
        decoding = Decoding(decoder, [decoder.listen(self.encoder(self.spectrogram(window))) for window in windows])
        states = decoding.step([vocabulary.start] * len(rows), rows)
        codes = list(vocabulary.languages)
        best = decoder.logits(states)[:, list(vocabulary.languages.values())].argmax(1).tolist()
        languages = [self._language or codes[at] for at in best]
        if vocabulary.is_multilingual:
            decoding.step([vocabulary.languages[code] for code in languages], rows)
            states = decoding.step([vocabulary.transcribe] * len(rows), rows)
        searches = [Search(vocabulary, self._shape.longest_text // 2) for _ in rows]
        run_searches(searches, decoder.logits(states), lambda *step: decoder.logits(decoding.step(*step)))
        results = []
        for window, search, language in zip(windows, searches, languages, strict=True):
            beam, seconds = search.best(), len(np.trim_zeros(window, "b")) / SAMPLE_RATE
            segments, start, words = [], 0.0, []
            for token in beam.tokens:
                if token < vocabulary.end:
                    words.append(token)
                    continue
                time = (token - vocabulary.first_timestamp) / 50 if token >= vocabulary.first_timestamp else seconds
                if (text := vocabulary.text_of(words).strip()) and start < seconds:
                    segments.append(Segment(start, min(time, seconds), text, float(np.exp(beam.mean)), language))
                start, words = time if token != vocabulary.no_timestamps else 0.0, []
            results.append(segments)
        return results


def _chosen_precision(precision: str, device: torch.device) -> str:
    """Return the precision that runs. There is no int8 path, and int16 stands in for it."""
    if precision in ("auto", "int8"):
        if device.type == "cpu":
            return "int16" if int16.instruction_set() else "fp32"
        return "fp16" if device.type == "cuda" else "fp32"
    if precision == "int16" and (
        obstacle := int16.missing_reason() if device.type == "cpu" else "int16 runs on CPUs only"
    ):
        raise UsageError(f"{option('precision', 'int16')}: {obstacle}")
    return precision
