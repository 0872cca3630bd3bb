"""Turning the segments that a recogniser heard in a window into records, on the row's clock.

A recogniser's times are rough, and its segments run across pauses, while the voice detector knows when each phrase
begins. So the words are laid out along the window's speech, and divided at its pauses. A *place* counts the seconds of
speech from the window's start, and so stands still in a pause.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import regex

from framebank.extractors.speech.whisper import Segment
from framebank.pipeline.speech.pauses import FRAME_SECONDS, PAUSE_SECONDS, frames_in, runs_of
from framebank.pipeline.speech.windows import Window
from framebank.pipeline.store.format.entries import Record

LONGEST_SECONDS = 8
"""A record that would last longer is divided, if it has several words."""

# Chinese and Japanese have no spaces, so there each character counts as a word, with the punctuation after it.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
_WORD = regex.compile(
    rf"[\p{{P}}\s]*(?:[{_UNSPACED}][\p{{P}}\p{{Lm}}\p{{M}}]*|[^\s{_UNSPACED}]+)(?:\s+\p{{P}}+(?!\S))*\s*"
)
# How many seconds from a pause a break may be, and still be likelier than a plain space right at it.
_AFTER_SEGMENT = 1.0
_AFTER_TEXT = (
    (regex.compile(r"\p{Sentence_Terminal}\p{P}*\s*$"), 0.9),
    (regex.compile(r"\p{P}\s*$"), 0.6),
    (regex.compile(r"\s$"), 0.0),
)
_WITHIN_UNSPACED = -0.5


class _Word(NamedTuple):
    text: str
    """With the space after it."""
    place: float
    segment: Segment
    appeal: float
    """How likely a break before it is."""


def records_of(segments: Sequence[Segment], window: Window) -> list[Record]:
    """Return records that hold each word of the segments once, and lie within the window's phrases."""
    phrases = runs_of(window.is_speech, frames_in(PAUSE_SECONDS))
    if not len(phrases):
        return []
    spoken = np.flatnonzero(window.is_speech)
    words = list(_words(segments, (spoken + 0.5) * FRAME_SECONDS))
    # The end of the words is a break too, which leaves a last phrase that was only noise without any.
    last_place = _place_of(segments[-1].end, (spoken + 0.5) * FRAME_SECONDS) if words else 0
    places = np.array([*(word.place for word in words), last_place])
    appeals = np.array([*(word.appeal for word in words), _AFTER_SEGMENT])

    records, first_word = [], 0
    for first, stop in spoken.searchsorted(phrases).tolist():
        costs = np.abs(places[first_word:] - stop * FRAME_SECONDS) - appeals[first_word:]
        stop_word = first_word + int(costs.argmin()) if stop < len(spoken) else len(words)
        times = window.row_frames[spoken[first:stop]] * FRAME_SECONDS
        records += _phrase_records(words[first_word:stop_word], times, first * FRAME_SECONDS)
        first_word = stop_word
    return records


def _place_of(seconds: float, spoken_times: np.ndarray) -> float:
    return int(spoken_times.searchsorted(seconds)) * FRAME_SECONDS


def _words(segments: Sequence[Segment], spoken_times: np.ndarray) -> Iterator[_Word]:
    """Spread each segment's words over its speech, by their lengths."""
    for segment in segments:
        start, end = (_place_of(seconds, spoken_times) for seconds in (segment.start, segment.end))
        text, appeal = segment.text.strip() + " ", _AFTER_SEGMENT
        for match in _WORD.finditer(text):
            yield _Word(match[0], start + (end - start) * match.start() / len(text), segment, appeal)
            appeal = next((value for ending, value in _AFTER_TEXT if ending.search(match[0])), _WITHIN_UNSPACED)


def _phrase_records(words: list[_Word], times: np.ndarray, first_place: float) -> Iterator[Record]:
    """Yield the records of a phrase, whose frames of speech have these times."""
    if not words:
        return
    inner = np.interp([word.place for word in words[1:]], first_place + np.arange(len(times)) * FRAME_SECONDS, times)
    edges = np.maximum.accumulate([times[0], *inner, times[-1] + FRAME_SECONDS])
    breaks = [number for number in range(1, len(words)) if words[number].segment is not words[number - 1].segment]
    for whole in itertools.pairwise([0, *breaks, len(words)]):
        for first, stop in _short_spans(words, edges, *whole):
            text, segment = "".join(word.text for word in words[first:stop]).strip(), words[first].segment
            score = segment.score if math.isfinite(segment.score) else None
            yield Record(float(edges[first]), float(edges[stop]), text, score, segment.language)


def _short_spans(words: list[_Word], edges: np.ndarray, first: int, stop: int) -> list[tuple[int, int]]:
    """Halve a span of words, at punctuation if there is any near its middle, until its parts are short enough."""
    seconds, middle = edges[stop] - edges[first], (edges[first] + edges[stop]) / 2
    if seconds <= LONGEST_SECONDS or stop - first == 1:
        return [(first, stop)]
    cut = min(range(first + 1, stop), key=lambda at: 2 * abs(edges[at] - middle) / seconds - words[at].appeal)
    return _short_spans(words, edges, first, cut) + _short_spans(words, edges, cut, stop)
