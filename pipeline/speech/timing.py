"""Turning the segments that a recogniser heard in a window into records, on the row's clock.

A recogniser's times are rough, and its segments run across pauses, while the voice detector knows when each phrase
begins. So the words are laid out along the window's speech, and divided at its pauses. A *place* counts the seconds of
speech from the window's start, and so stands still in a pause.
"""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import regex

from framebank.extractors.speech.whisper import Segment
from framebank.pipeline.speech.pauses import FRAME_SECONDS, frames_in
from framebank.pipeline.speech.windows import Window
from framebank.pipeline.store.format.entries import Record

PAUSE_SECONDS = 0.5
"""A pause of this length ends a phrase, and no record runs across it."""
LONGEST_SECONDS = 8
"""A record that would last longer is divided or, if it is one word, cut."""

# Chinese and Japanese have no spaces, so there each character counts as a word, with the punctuation after it.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
_WORD = regex.compile(
    rf"[\p{{P}}\s]*(?:[{_UNSPACED}][\p{{P}}\p{{Lm}}\p{{M}}]*|[^\s{_UNSPACED}]+)(?:\s+\p{{P}}+(?!\S))*\s*"
)
# A break's appeal is how many seconds from a pause it may be, and still be likelier than a plain space right at it.
_AFTER_SEGMENT, _AFTER_SENTENCE, _AFTER_CLAUSE, _WITHIN_UNSPACED = 1.0, 0.9, 0.6, -0.5
_APPEAL_BY_ENDING = (
    (regex.compile(r"\b\p{Lu}[bcdfghjklmnpqrstvwxz]{0,2}\.\s$"), 0.0),  # "Mr." or an initial
    (regex.compile(r"\p{Sentence_Terminal}\p{P}*\s*$"), _AFTER_SENTENCE),
    (regex.compile(r"\p{P}\s*$"), _AFTER_CLAUSE),
    (regex.compile(r"\s$"), 0.0),
)
# A phrase is more often a short word than a noise.
_WITHOUT_WORDS = 0.3
# A pause of this length within a phrase begins a record if a break appeals there.
_BREATH_SECONDS = 0.15


class _Word(NamedTuple):
    text: str
    """With the space after it."""
    place: float
    segment: Segment
    begins_segment: bool
    appeal_of_text: float

    @property
    def appeal(self) -> float:
        """Return the appeal of a break before this word."""
        return _AFTER_SEGMENT if self.begins_segment else self.appeal_of_text


def records_of(segments: Sequence[Segment], window: Window) -> list[Record]:
    """Return records that hold each word of the segments once, and lie within the window's phrases."""
    spoken = np.flatnonzero(window.is_speech)
    if not (len(spoken) and (words := list(_words(segments, spoken)))):
        return []
    # The end of the words is a break too, which can leave a last phrase without any.
    places = np.array([*(word.place for word in words), _place_of(segments[-1].end, spoken)])
    appeals = np.array([*(word.appeal for word in words), _AFTER_SEGMENT])

    records: list[Record] = []
    first_word, row_frames = 0, window.row_frames[spoken]
    pauses = np.flatnonzero(np.diff(row_frames) > frames_in(PAUSE_SECONDS)) + 1
    for first, stop in itertools.pairwise([0, *pauses.tolist(), len(spoken)]):
        costs = np.abs(places[first_word:] - stop * FRAME_SECONDS) - appeals[first_word:]
        costs[0] += _WITHOUT_WORDS
        stop_word = first_word + int(costs.argmin()) if stop < len(spoken) else len(words)
        if own := words[first_word:stop_word]:
            own_places = _stretched(own, places[stop_word], first * FRAME_SECONDS, stop * FRAME_SECONDS)
            records += _phrase_records(own, own_places - first * FRAME_SECONDS, row_frames[first:stop])
        first_word = stop_word
    return records


def _place_of(seconds: float, spoken: np.ndarray) -> float:
    return int(spoken.searchsorted(seconds / FRAME_SECONDS - 0.5)) * FRAME_SECONDS


def _words(segments: Sequence[Segment], spoken: np.ndarray) -> Iterator[_Word]:
    """Spread each segment's words over its speech, by their lengths."""
    appeal = 0.0
    for segment in segments:
        start, end, text = _place_of(segment.start, spoken), _place_of(segment.end, spoken), segment.text.strip() + " "
        for match in _WORD.finditer(text):
            place = start + (end - start) * match.start() / len(text)
            yield _Word(match[0], place, segment, not match.start(), appeal)
            appeal = next((value for ending, value in _APPEAL_BY_ENDING if ending.search(match[0])), _WITHIN_UNSPACED)


def _stretched(words: list[_Word], end_place: float, first_place: float, last_place: float) -> np.ndarray:
    """Return the places of a phrase's words once they fill it. Those that begin a segment stay where they are."""
    fixed = [word.place for word in words[1:] if word.begins_segment]
    knots = np.maximum.accumulate([words[0].place, *fixed, end_place])
    return np.interp([word.place for word in words], knots, [first_place, *fixed, last_place])


def _phrase_records(words: list[_Word], places: np.ndarray, row_frames: np.ndarray) -> Iterator[Record]:
    """Yield the records of a phrase, whose speech is in these frames. The places count from its start."""
    times, gaps = row_frames * FRAME_SECONDS, np.diff(row_frames, prepend=row_frames[0]) - 1
    edges = np.interp(places, np.arange(len(times)) * FRAME_SECONDS, times)
    breaks = {at for at in range(1, len(words)) if _begins_record(words[at], words[at - 1])}
    appeals = np.array([-np.inf, *(word.appeal for word in words[1:])])
    for frame in sorted(np.flatnonzero(gaps >= frames_in(_BREATH_SECONDS)), key=lambda frame: -gaps[frame]):
        costs = np.abs(places - frame * FRAME_SECONDS) - appeals
        if costs[at := int(costs.argmin())] < 0:
            breaks.add(at)
            edges[at], appeals[at] = times[frame], -np.inf
    edges = np.maximum.accumulate([times[0], *edges[1:], times[-1] + FRAME_SECONDS]).round(3)
    for whole in itertools.pairwise([0, *sorted(breaks), len(words)]):
        for first, stop in _short_spans(words, edges, *whole):
            text = "".join(word.text for word in words[first:stop]).strip()
            score = round(statistics.fmean(word.segment.score for word in words[first:stop]), 3)
            start, end = edges[[first, stop]].tolist()
            yield Record(start, min(end, start + LONGEST_SECONDS), text, score, words[first].segment.language)


def _begins_record(word: _Word, before: _Word) -> bool:
    """A recogniser also ends segments within a clause, where a break would hide a quoted phrase from a search."""
    least_appeal = _AFTER_CLAUSE if word.begins_segment else _AFTER_SENTENCE
    return word.appeal_of_text >= least_appeal or word.segment.language != before.segment.language


def _short_spans(words: list[_Word], edges: np.ndarray, first: int, stop: int) -> list[tuple[int, int]]:
    """Halve a span of words, at punctuation if there is any near its middle, until its parts are short enough."""
    seconds, middle = edges[stop] - edges[first], (edges[first] + edges[stop]) / 2
    if seconds <= LONGEST_SECONDS or stop - first == 1:
        return [(first, stop)]
    cut = min(range(first + 1, stop), key=lambda at: 2 * abs(edges[at] - middle) / seconds - words[at].appeal_of_text)
    return _short_spans(words, edges, first, cut) + _short_spans(words, edges, cut, stop)
