"""Beam search under Whisper's rules for timestamps."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from framebank.extractors.speech.vocabulary import Vocabulary

BEAMS = 5
BEAM_MARGIN = 3.0
"""A beam is dropped once its log-probability is this far below the best, so that sure passages cost one beam."""
MERGING_TOKENS = 3
"""A beam is dropped once it ends with as many of the same tokens as a better one, since it would go on as that does."""
_LATEST_FIRST_TIMESTAMP = 50
# A model that gives timestamps less than this probability at the start of a text was tuned without them.
_LEAST_TIMESTAMP_SHARE = 1e-3
_LOOP_RATIO, _LOOP_CHECK_TOKENS = 2.4, 16
_REPEATED_TOKENS = 4
_CHUNK = 128


class Beam(NamedTuple):
    """A text so far."""

    tokens: tuple[int, ...] = ()
    scores: tuple[float, ...] = ()
    """Each token's log-probability."""
    total: float = 0.0
    latest: int = -1
    """Its last timestamp, in positions."""

    @property
    def mean(self) -> float:
        """Return the log-probability of a token, by which texts of different lengths are compared."""
        return self.total / max(1, len(self.tokens))


class Choices(NamedTuple):
    """The logits that matter of one beam's next token."""

    words: list[int]
    """The likeliest tokens of text, best first."""
    word_logits: list[float]
    all_words: float
    """The logarithm of the sum over all tokens of text."""
    end: float
    no_timestamps: float
    timestamps: np.ndarray


@dataclass
class Search:
    """The search for one window's text."""

    vocabulary: Vocabulary
    most_tokens: int
    must_reach: int = 0
    """A segment that opens before this position must be written. Whisper would leave the last for the next window."""
    forbids_repeats: bool = False
    live: list[Beam] = field(default_factory=lambda: [Beam()])
    finished: list[Beam] = field(default_factory=list)

    def best(self) -> Beam:
        """Return the likeliest text. It lacks the end token if it was cut off."""
        return max(self.finished, key=lambda beam: beam.mean, default=Beam())

    def advance(self, choices: Sequence[Choices]) -> list[int]:
        """Grow the live beams by a token, and return which of them each new live beam continues."""
        first_timestamp = self.vocabulary.first_timestamp
        candidates = [
            (beam.total + score, parent, token)
            for parent, beam in enumerate(self.live)
            for token, score in self._allowed(beam, choices[parent])
        ]
        candidates.sort(reverse=True)
        live: list[Beam] = []
        parents = []
        for total, parent, token in candidates:
            if len(live) == BEAMS or not total >= candidates[0][0] - BEAM_MARGIN:
                break
            old = self.live[parent]
            latest = token - first_timestamp if token >= first_timestamp else old.latest
            beam = Beam((*old.tokens, token), (*old.scores, total - old.total), total, latest)
            if token == self.vocabulary.end or len(beam.tokens) >= self.most_tokens:
                self.finished.append(beam)
            elif all(beam.tokens[-MERGING_TOKENS:] != better.tokens[-MERGING_TOKENS:] for better in live):
                live.append(beam)
                parents.append(parent)
        self.live = live if len(self.finished) < BEAMS else []
        if self.live and not self.forbids_repeats and self._has_looped(self.live[0]):
            self.finished, self.live = self.live[:1], []
        return parents[: len(self.live)]

    def _has_looped(self, beam: Beam) -> bool:
        """Look for a loop now and then, which would otherwise run on to the most tokens."""
        return len(beam.tokens) % _LOOP_CHECK_TOKENS == 0 and is_loop(self.vocabulary.text_of(beam.tokens))

    def _allowed(self, beam: Beam, choices: Choices) -> list[tuple[int, float]]:
        """Return the tokens that may follow, with their log-probabilities among those that may.

        A segment is a timestamp, text and a later timestamp. Only the likeliest timestamp is offered, since beams that
        differ by a fiftieth of a second would crowd out those that differ by a word.
        """
        vocabulary, tokens = self.vocabulary, beam.tokens
        first = vocabulary.first_timestamp
        if not tokens:
            everything = np.logaddexp.reduce([choices.all_words, choices.no_timestamps, _log_sum(choices.timestamps)])
            if _log_sum(choices.timestamps) - everything < math.log(_LEAST_TIMESTAMP_SHARE):
                return [(vocabulary.no_timestamps, 0.0)]
            times = choices.timestamps[: _LATEST_FIRST_TIMESTAMP + 1]
            return [(first + int(times.argmax()), float(times.max()) - _log_sum(times))]
        follows_timestamp = tokens[-1] >= first
        has_opened = follows_timestamp and (len(tokens) == 1 or tokens[-2] >= first)
        has_closed = follows_timestamp and not has_opened
        offers, total = [(vocabulary.end, choices.end)], choices.end
        if has_opened and len(tokens) > 1 and beam.latest < self.must_reach:
            offers, total = [], -math.inf
        if not has_closed:
            offers += zip(choices.words, choices.word_logits, strict=True)
            total = float(np.logaddexp(total, choices.all_words))
        earliest = beam.latest + (not has_closed)
        if beam.latest >= 0 and not has_opened and len(times := choices.timestamps[earliest:]):
            any_time = _log_sum(times)
            offer = (first + earliest + int(times.argmax()), float(times.max()))
            if any_time > max(logit for _, logit in offers):
                offers, total = [offer], any_time
            else:
                offers, total = [*offers, offer], float(np.logaddexp(total, any_time))
        repeats = self._repeats(tokens) if self.forbids_repeats else ()
        return [(token, logit - total) for token, logit in offers if token not in repeats]

    def _repeats(self, tokens: tuple[int, ...]) -> set[int]:
        """Return the tokens with which the text would end in a run that it already has."""
        words, before = [token for token in tokens if token < self.vocabulary.end], _REPEATED_TOKENS - 1
        return {words[at] for at in range(before, len(words)) if words[at - before : at] == words[-before:]}


def is_loop(text: str) -> bool:
    """Tell whether a text repeats itself more than speech does.

    Each character counts as one byte. In UTF-8, any Hindi or Thai would compress as well as a loop.
    """
    characters = text.encode("utf-32-le")[::4]
    return len(characters) > _LOOP_RATIO * len(zlib.compress(characters))


def _log_sum(logits: np.ndarray) -> float:
    largest = logits.max()
    return float(largest) + math.log(np.exp(logits - largest).sum())


def choices_of(logits: torch.Tensor, vocabulary: Vocabulary) -> list[Choices]:
    """Reduce each row of logits, on their device, to what the search reads. The logits are overwritten."""
    logits = logits.float()
    others = logits[:, vocabulary.end :].to("cpu", copy=True).numpy()
    logits[:, vocabulary.marks] = -1e4
    logits[:, vocabulary.end :] = -1e4
    # The best tokens lie in the chunks with the best maxima, and finding those is far quicker than ranking all.
    chunks = logits[:, : -(-vocabulary.end // _CHUNK) * _CHUNK].unflatten(1, (-1, _CHUNK))
    best_chunks = chunks.amax(2).topk(min(BEAMS, chunks.shape[1])).indices
    best, places = chunks.gather(1, best_chunks[..., None].expand(-1, -1, _CHUNK)).flatten(1).topk(BEAMS)
    words = best_chunks.gather(1, places // _CHUNK) * _CHUNK + places % _CHUNK
    sums = best[:, 0] - logits.softmax(1).gather(1, words[:, :1])[:, 0].log()
    timestamps = vocabulary.first_timestamp - vocabulary.end
    return [
        Choices(tokens, scores, total, float(row[0]), float(row[timestamps - 1]), row[timestamps:])
        for tokens, scores, total, row in zip(words.tolist(), best.tolist(), sums.tolist(), others, strict=True)
    ]


def run_searches(
    searches: Sequence[Search], logits: torch.Tensor, step: Callable[[list[int], list[int]], torch.Tensor]
) -> None:
    """Run the searches to their ends, from the logits of their first tokens. `step` takes tokens and parent rows."""
    while True:
        choices = choices_of(logits, searches[0].vocabulary)
        parents: list[int] = []
        first_row = 0
        for search in searches:
            if count := len(search.live):
                parents += [first_row + parent for parent in search.advance(choices[first_row : first_row + count])]
                first_row += count
        if not parents:
            return
        logits = step([beam.tokens[-1] for search in searches for beam in search.live], parents)
