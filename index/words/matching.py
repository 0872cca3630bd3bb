"""How well the words around one record match a query, and where exactly they are.

A match earns points for each word, by its rarity, and for each link. Points are whole numbers, so that tantivy, which
adds them up as 32-bit floats, orders documents exactly as this module does.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from framebank.index.scoring.hits import Passage
from framebank.index.words.part import RUN_OVER_TERMS, Part, pair
from framebank.index.words.query import Word, WordQuery
from framebank.index.words.terms import is_unspaced, spans_of, terms_of

EXACT, NEAR, PARTIAL = (0.5, 0.5), (0.6, 0.2), (0.0, 0.6)
"""The grades: all words as typed, all words but some spelt otherwise, and most words.

Each is a score and what a full set of points adds to that. All words earn 60% of the points, so no grades overlap.
"""
COUNTED = 64
"""Points modulo this are the number of words that earned them."""

_STEPS = 4096
_NEAR_TENTHS = 7
_LEAD_SECONDS = 0.3

Span = tuple[int, int]


class Place(NamedTuple):
    """A match that begins in a record."""

    score: float
    records: list[int]
    """The documents that it runs through."""
    bounds: list[int]
    """Where the terms of each of those begin, and where the last ones end."""
    spans: list[list[Span]]
    """For each of the query's words, the terms that match it."""
    are_exact: list[bool]


class Matcher:
    """A query with its words' weights in some parts. `near` has the other spellings of each term."""

    def __init__(self, query: WordQuery, parts: Sequence[Part]) -> None:
        self.query, self.near = query, dict[str, set[str]]()
        records = sum(len(part.starts) for part in parts)
        self.frequencies, self.rarities = list[int](), list[float]()
        """For each word, about how many records have it, and its inverse document frequency."""
        for word in query.words:
            field, terms = "own", word.terms
            if is_run := len(terms) > 1 and is_unspaced(terms[0]):
                field, terms = "pairs", tuple(map(pair, itertools.pairwise(terms)))
            counts = [sum([part.count(field, term) for part in parts]) for term in terms]
            rarities = [math.log((records + 1) / (min(count, records) + 0.5)) for count in counts]
            self.frequencies.append(min(counts))
            self.rarities.append(max(rarities) if is_run else sum(rarities))
        self._rarity = sum(self.rarities)
        steps = [round(_STEPS * rarity / self._rarity) + 1 for rarity in self.rarities]
        self.exact_points = [10 * step * COUNTED + 1 for step in steps]
        self.near_points = [_NEAR_TENTHS * step * COUNTED + 1 for step in steps]
        self.link_points = sum(steps) * 20 // (3 * len(query.links)) * COUNTED if query.links else 0
        self.full_points = sum(self.exact_points) + len(query.links) * self.link_points
        self._is_one_word = len(query.words) == 1 and not query.links
        self._longest = max(len(word.terms) for word in query.words)

    def score(self, grade: tuple[float, float], points: float) -> float:
        return grade[0] + grade[1] * (points / self.full_points)

    def place(self, part: Part, document: int) -> Place | None:
        """Return the best match that needs a record, in as few of the following records as it can do with."""
        terms = terms_of(part.text(document))
        own, records, bounds = len(terms), [document], [0, len(terms)]
        window = own + RUN_OVER_TERMS
        # A phrase that begins in the record may go on beyond the window.
        wanted = own + self._longest - 1 if self._is_one_word else max(window, own + self._longest - 1)
        while len(terms) < wanted and (following := part.successors[records[-1]]) >= 0:
            terms += terms_of(part.text(following))
            records.append(following)
            bounds.append(len(terms))
        if self._is_one_word:
            return self._place_of_one_word(terms, records, bounds)
        found = [self._spans(word, terms, own, window) for word in self.query.words]
        links = [
            [(n, n + 2) for n in _positions(terms, first, min(window, len(terms)) - 1) if terms[n + 1] == second]
            for first, second in self.query.links
            if first in terms and second in terms
        ]
        best = None
        for count, stop in enumerate(bounds[1:], 1):
            score = self._score_between(found, links, 0, stop)
            if score > (best.score if best else 0) and (
                count == 1 or score > self._score_between(found, links, own, stop)
            ):
                exact = [[span for span in spans if span[1] <= stop] for spans, _ in found]
                spans = [e or [span for span in n if span[1] <= stop] for e, (_, n) in zip(exact, found, strict=True)]
                best = Place(score, records[:count], bounds[: count + 1], spans, list(map(bool, exact)))
        return best

    def _place_of_one_word(self, terms: list[str], records: list[int], bounds: list[int]) -> Place | None:
        exact, near = self._spans(self.query.words[0], terms, bounds[1], 0)
        if not (spans := exact or near):
            return None
        count = bisect.bisect_left(bounds, spans[-1][1])
        score = 1.0 if exact else self.score(NEAR, self.near_points[0])
        return Place(score, records[:count], bounds[: count + 1], [spans], [bool(exact)])

    def _spans(self, word: Word, terms: list[str], own: int, window: int) -> tuple[list[Span], list[Span]]:
        """Return where a word is as typed, and where otherwise. It begins in the record, or lies in the window."""
        first, length, near = word.terms[0], len(word.terms), []
        starts = _positions(terms, first, max(own, window - length + 1)) if first in terms else []
        exact = [(n, n + length) for n in starts if length == 1 or tuple(terms[n : n + length]) == word.terms]
        if self.near:
            if (others := self.near.get(first)) and not others.isdisjoint(terms):
                starts = [n for n, term in enumerate(terms) if term == first or term in others]
            ends = ((n, self._end_of_near(word, terms, n)) for n in starts)
            near = [(n, end) for n, end in ends if end and (n < own or end <= window)]
        return exact, near

    def _end_of_near(self, word: Word, terms: list[str], position: int) -> int:
        """Return where a word ends whose first term is near the one at `position`, or 0 if the others do not follow."""
        for previous, term in itertools.pairwise(word.terms):
            others = self.near.get(term, ())
            if terms[position] not in others or previous + term not in terms[position]:  # else a space was lost
                position += 1
                if position == len(terms) or not (terms[position] == term or terms[position] in others):
                    return 0
        return position + 1

    def _score_between(
        self, found: list[tuple[list[Span], list[Span]]], links: list[list[Span]], first: int, stop: int
    ) -> float:
        points, grade = 0, EXACT
        for number, (exact, near) in enumerate(found):
            if exact and _has_between(exact, first, stop):
                points += self.exact_points[number]
            elif near and _has_between(near, first, stop):
                points += self.near_points[number]
                grade = NEAR if grade is EXACT else grade
            elif self.query.words[number].is_quoted:
                return 0
            else:
                grade = PARTIAL
        if points % COUNTED < self.query.needed:
            return 0
        return self.score(grade, points + self.link_points * sum([_has_between(at, first, stop) for at in links]))

    def share_and_rarity(self, place: Place) -> tuple[float, float]:
        if all(place.are_exact):
            return 1.0, self._rarity
        matched = zip(self.rarities, place.spans, place.are_exact, strict=True)
        rarity = sum(rarity * (1 if is_exact else _NEAR_TENTHS / 10) for rarity, spans, is_exact in matched if spans)
        return rarity / self._rarity, rarity

    def passage(self, part: Part, place: Place) -> tuple[float, float, Passage]:
        """Return when a place's words are said or shown, and its text with marks on them."""
        spans = place.spans[0] if self._is_one_word else self._closest_together(place)
        positions = sorted({n for first, stop in spans for n in range(first, stop)})
        texts, marks, times, offset = [], list[Span](), [], 0
        for document, first, stop in zip(place.records, place.bounds, place.bounds[1:], strict=False):
            text, start, end = part.text(document), part.starts[document], part.ends[document]
            if found := spans_of(text, [n - first for n in positions if first <= n < stop]):
                if part.kind == "speech":
                    pace, said = (end - start) / len(text), start
                    start = max(start, said + pace * found[0][0] - _LEAD_SECONDS)
                    end = min(end, said + pace * found[-1][1] + _LEAD_SECONDS)
                times.append((start, end))
            for left, right in found:
                # The letters of a script without spaces get one mark.
                is_adjacent = marks and marks[-1][1] >= offset + left
                marks.append((marks.pop()[0] if is_adjacent else offset + left, offset + right))
            texts.append(text)
            offset += len(text) + 1
        start, end = times[0][0], times[-1][1]
        if len(times) > 1 and part.kind == "screen" and times[-1][0] < (first_end := min(end for _, end in times)):
            start, end = times[-1][0], first_end  # while all lines are shown
        last_end = max([part.ends[document] for document in place.records])
        return start, end, Passage(part.kind, part.starts[place.records[0]], last_end, " ".join(texts), tuple(marks))

    def _closest_together(self, place: Place) -> list[Span]:
        """Choose for each typed word the span that best fits with the others' into the typed order."""
        numbers = {word.terms: number for number, word in enumerate(self.query.words)}
        typed = [(word.position, n) for word in self.query.typed if place.spans[n := numbers[word.terms]]]
        votes: dict[int, int] = {}
        for position, number in typed:
            for first, _ in place.spans[number]:
                votes[first - position] = votes.get(first - position, 0) + self.exact_points[number]
        shift = max(votes, key=votes.__getitem__)
        return [min(place.spans[n], key=lambda span: abs(span[0] - position - shift)) for position, n in typed]


def _positions(terms: list[str], term: str, stop: int) -> list[int]:
    positions, position = [], -1
    for _ in range(terms.count(term)):
        if (position := terms.index(term, position + 1)) < stop:
            positions.append(position)
    return positions


def _has_between(spans: list[Span], first: int, stop: int) -> bool:
    for left, right in spans:  # noqa: SIM110, as `any` takes three times as long
        if first <= left and right <= stop:
            return True
    return False
