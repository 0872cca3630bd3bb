"""Transcribing windows of speech with a Whisper model."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from framebank.errors import FramebankError, UsageError
from framebank.extractors.base import loading
from framebank.extractors.linear import int16
from framebank.extractors.speech.beams import Beam, Search, is_loop, run_searches
from framebank.extractors.speech.decoding import Decoding
from framebank.extractors.speech.language_changes import blocks_of, middle_pause, stretches_of
from framebank.extractors.speech.network import Decoder, Encoder, Layers
from framebank.extractors.speech.segments import Segment, is_made_up, segments_of
from framebank.extractors.speech.spectrogram import POSITION_SAMPLES, SAMPLE_RATE, Spectrogram
from framebank.extractors.speech.vocabulary import Vocabulary
from framebank.extractors.speech.whisper_models import POSITIONS, SpeechCheckpoint
from framebank.extractors.weights.state import TensorReader, read_state, renamed
from framebank.spelling import option

__all__ = ["Segment", "Whisper"]

_GPU_BATCH = 32
# Speech in the scripts that take the most tokens stays below this, so it ends only loops.
_TOKENS_A_SECOND, _SPARE_TOKENS = 25, 16
GAP_SECONDS = 1.0
"""A window is all speech, so this much of it without a segment was skipped, and is heard again on its own."""
_MOST_TRIES = 4
# Below this probability, a few seconds take the language of the sound around them.
_SURE_LANGUAGE = 0.7
ONE_LANGUAGE = 0.97
"""A model that cannot name a block's language hears a part in halves, if it gives no language this probability."""
_MOST_HALVINGS, _LEAST_HALVED_SECONDS = 2, 6
# Whisper takes some accents for another language, such as Welsh, and then writes nonsense with a low log-probability.
# The second likeliest language must do far better, since in a wrong language Whisper can also translate.
_POOR_MEAN, _GOOD_MEAN, _LEAST_DOUBTED_SECONDS = -1.0, -0.6, 3


class _Text(NamedTuple):
    """What one decoding of a part gave."""

    beam: Beam
    language: str
    no_speech: float
    """The probability that the part has no speech."""
    next_language: str


class _Part(NamedTuple):
    """Sound that is yet to be heard: a whole window, or some of it."""

    window: int
    first_sample: int
    sound: np.ndarray
    language: str | None = None
    """What the sound around it, or an earlier try, suggests."""
    tries: int = 0
    """How often this sound has been decoded already."""
    forbids_repeats: bool = False
    halvings: int = 0
    doubted: _Text | None = None
    """A poor text in another language. If set, `language` is the one to try instead."""

    @property
    def seconds(self) -> float:
        return len(self.sound) / SAMPLE_RATE

    @property
    def positions(self) -> int:
        return math.ceil(len(self.sound) / POSITION_SAMPLES)

    def between(self, first: int, stop: int) -> "_Part":
        return self._replace(first_sample=self.first_sample + first, sound=self.sound[first:stop])


class Whisper:
    """A loaded Whisper model, which several threads may use at once. With no `language`, each is found."""

    def __init__(
        self, checkpoint: SpeechCheckpoint, device: torch.device, precision: str = "auto", language: str | None = None
    ) -> None:
        checkpoint.check_language(language)
        shape = checkpoint.shape
        self.precision = _chosen_precision(precision, device)
        self.batch_size = shape.cpu_batch_size
        if device.type == "cuda":
            spare_bytes = torch.cuda.get_device_properties(device).total_memory // 4
            self.batch_size = max(1, min(_GPU_BATCH, spare_bytes // shape.window_bytes))
        self._name, self._codes = checkpoint.name, checkpoint.languages
        self._language = self._codes[0] if len(self._codes) == 1 else language
        self._has_local_states = shape.has_local_states
        self._most_tokens = shape.longest_text - 3
        with loading(checkpoint.name, checkpoint.weights[0]):
            tensors = TensorReader(renamed(read_state(checkpoint.weights), [(r"^model\.", "")]))
            layers = Layers(tensors, self.precision, device)
            self.vocabulary = Vocabulary(checkpoint.vocabulary, shape.tokens)
            self.spectrogram = Spectrogram(shape.mels, device)
            self.encoder = Encoder(layers, shape)
            self.decoder = Decoder(layers, shape, list(self.vocabulary.languages.values()))
            tensors.check_all_read()

    @torch.inference_mode()
    def transcribe(self, windows: np.ndarray) -> list[list[Segment]]:
        """Return the segments of each window, which is 30 s of float32 at 16 kHz, padded with zeros."""
        found: list[list[Segment]] = [[] for _ in windows]
        parts = [_Part(number, 0, _unpadded(window)) for number, window in enumerate(windows)]
        while parts := [part for part in parts if len(part.sound) >= POSITION_SAMPLES]:
            batch, parts = parts[: self.batch_size], parts[self.batch_size :]
            for part, segments in self._heard(batch, parts):
                offset = part.first_sample / SAMPLE_RATE
                found[part.window] += [
                    segment._replace(start=segment.start + offset, end=segment.end + offset)
                    for segment in segments
                    if segment.text
                ]
        return [sorted(segments) for segments in found]

    def _heard(self, parts: list[_Part], later: list[_Part]) -> Iterator[tuple[_Part, list[Segment]]]:
        """Yield parts with their segments, and add to `later` whatever must be heard again."""
        encoded = [
            self.encoder(self.spectrogram(part.sound), part.positions if self._has_local_states else POSITIONS)
            for part in parts
        ]
        decoding = Decoding(self.decoder, encoded)
        if self._language:
            stretches = [[part] for part in parts]
        else:
            stretches = (self._stretches if self._has_local_states else self._halves)(decoding, parts)
        later += [stretch for several in stretches if len(several) > 1 for stretch in several]
        if rows := [row for row, several in enumerate(stretches) if len(several) == 1]:
            for row, result in zip(rows, self._decoded(decoding, parts, rows), strict=True):
                yield parts[row], self._judged(parts[row], result, later)

    def _stretches(self, decoding: Decoding, parts: list[_Part]) -> list[list[_Part]]:
        """Divide each part whose language is not known yet where its language changes."""
        blocks = [[] if part.language else blocks_of(part.positions) for part in parts]
        by_part: list[list[np.ndarray]] = [[] for _ in parts]
        for number in range(max(map(len, blocks))):
            spans = {row: own[number] for row, own in enumerate(blocks) if len(own) > max(1, number)}
            if spans:
                for row, of_block in zip(spans, self._language_probabilities(decoding, spans), strict=True):
                    by_part[row].append(of_block)
        return [
            [
                part.between(first, stop)._replace(language=self._codes[language])
                for first, stop, language in stretches_of(np.stack(rows), own, part.sound)
            ]
            if rows
            else [part]
            for part, own, rows in zip(parts, blocks, by_part, strict=True)
        ]

    def _halves(self, decoding: Decoding, parts: list[_Part]) -> list[list[_Part]]:
        """Halve each part that may hold two languages."""
        halves, wholes = [], dict.fromkeys(range(len(parts)), slice(None))
        for part, probabilities in zip(parts, self._language_probabilities(decoding, wholes), strict=True):
            is_last = part.tries or part.halvings == _MOST_HALVINGS or part.seconds < _LEAST_HALVED_SECONDS
            if is_last or not probabilities.max() < ONE_LANGUAGE:
                halves.append([part])
                continue
            cut, language = middle_pause(part.sound), self._codes[probabilities.argmax()]
            whole = part._replace(language=language, halvings=part.halvings + 1)
            halves.append([whole.between(0, cut), whole.between(cut, len(part.sound))])
        return halves

    def _language_probabilities(self, decoding: Decoding, spans: dict[int, slice]) -> np.ndarray:
        """Return each language's probability in a span of positions, for each part that has one."""
        decoding.restart(spans)
        states = decoding.step([self.vocabulary.start] * len(spans), list(spans))
        return self.decoder.language_logits(states).float().softmax(1).cpu().numpy()

    def _decoded(self, decoding: Decoding, parts: list[_Part], rows: list[int]) -> Iterator[_Text]:
        """Return the best text of each of the parts in these rows."""
        vocabulary, to_logits = self.vocabulary, self.decoder.logits
        parts, same_rows = [parts[row] for row in rows], list(range(len(rows)))
        decoding.restart()
        logits = to_logits(decoding.step([vocabulary.start] * len(rows), rows))
        no_speech = logits.float().softmax(1)[:, vocabulary.no_speech].tolist()
        if any(map(math.isnan, no_speech)):
            raise FramebankError(f"{self._name} gives values that are not finite in {self.precision}")
        shares = logits[:, list(vocabulary.languages.values())].float().softmax(1).cpu()
        languages, next_languages = zip(*map(self._likeliest_two, parts, shares), strict=True)
        if vocabulary.is_multilingual:
            decoding.step([vocabulary.languages[code] for code in languages], same_rows)
            logits = to_logits(decoding.step([vocabulary.transcribe] * len(rows), same_rows))
        searches = [self._search(part) for part in parts]
        run_searches(searches, logits, lambda tokens, parents: to_logits(decoding.step(tokens, parents)))
        return map(_Text, [search.best() for search in searches], languages, no_speech, next_languages)

    def _likeliest_two(self, part: _Part, shares: torch.Tensor) -> tuple[str, str]:
        """Return the language in which to decode a part, and the likeliest other one."""
        if self._language:
            return self._language, ""
        first, second = (self._codes[at] for at in shares.topk(2).indices.tolist())
        if part.language and part.language != first and (part.doubted or shares.max() < _SURE_LANGUAGE):
            return part.language, first
        return first, second

    def _search(self, part: _Part) -> Search:
        most_tokens = min(self._most_tokens, _SPARE_TOKENS + int(_TOKENS_A_SECOND * part.seconds))
        must_reach = part.positions - round(GAP_SECONDS * SAMPLE_RATE / POSITION_SAMPLES)
        return Search(self.vocabulary, most_tokens, must_reach, part.forbids_repeats)

    def _judged(self, part: _Part, text: _Text, later: list[_Part]) -> list[Segment]:
        """Return the segments of a text that are to be kept, and add to `later` what must be heard again."""
        may_be_misnamed = text.next_language and part.seconds >= _LEAST_DOUBTED_SECONDS
        if part.doubted and (text.beam.mean < _GOOD_MEAN or is_loop(self.vocabulary.text_of(text.beam.tokens))):
            text = part.doubted
        elif may_be_misnamed and not part.doubted and text.beam.mean < _POOR_MEAN:
            later.append(part._replace(language=text.next_language, doubted=text))
            return []
        beam, language, no_speech, _ = text
        again = part._replace(language=language, tries=part.tries + 1, doubted=None)
        if is_made_up(beam, no_speech):
            return []
        if not part.forbids_repeats and is_loop(self.vocabulary.text_of(beam.tokens)):
            later.append(again._replace(forbids_repeats=True))
            return []
        segments = segments_of(beam, self.vocabulary, part.seconds, language)
        edges = [0, *itertools.chain.from_iterable(segment[:2] for segment in segments), part.seconds]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            if segments and end - start >= GAP_SECONDS and again.tries < _MOST_TRIES:
                later.append(again.between(round(start * SAMPLE_RATE), round(end * SAMPLE_RATE)))
        return segments


def _unpadded(window: np.ndarray) -> np.ndarray:
    sounds = window[::-1] != 0
    return window[: len(window) - int(sounds.argmax()) if sounds.any() else 0]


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
