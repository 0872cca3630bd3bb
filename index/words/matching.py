"""How well the words around one record match a query, and where exactly they are.

A match earns points for each word, by its rarity, and for each link. Points are whole numbers, so that tantivy, which
adds them up as 32-bit floats, orders documents exactly as this module does.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from framebank.index.scoring.hits import Passage
from framebank.index.words.part import RUN_OVER_TERMS, Part, pair
from framebank.index.words.query import COMMON_WORDS, WordQuery
from framebank.index.words.terms import is_unspaced, spans_of, terms_of
from framebank.pipeline.store.transcripts import WRITTEN

EXACT, NEAR, PARTIAL = (0.5, 0.5), (0.6, 0.2), (0.0, 0.6)
"""The grades: all words as typed, all words but some spelt otherwise, and fewer words.

Each is a score and what a full set of points adds to that. All words earn 60% of the points, so no grades overlap.
"""
COUNTED = 128
"""Points modulo this are the number of words that earned them."""
LEAST_WEIGHT = 0.2
"""Most of a query's words are a match if they have this share of its weight."""

_COMMON_WEIGHT = 0.1
# A key word has more than this share of the heaviest word's weight.
_KEY_WEIGHT = 0.25
_STEPS = 4096
_NEAR_TENTHS = 7
_LEAD_SECONDS = 0.7
# A word that is further from where the typed order puts it is a stray, and may be there by chance.
_MOST_SHIFT = 2

Find = tuple[int, int, int]
"""The position of a first term, that after a last one, and the bit of what stands there."""


class Judgement(NamedTuple):
    score: float
    share: float
    rarity: float
    bits: int
    """Those of the words that count: as typed where they are found so, and otherwise in another spelling."""


class Place(NamedTuple):
    """A match that begins in a record."""

    judgement: Judgement
    records: list[int]
    """The documents that it runs through."""
    texts: list[str]
    bounds: list[int]
    """Where the terms of each of those begin, and where the last ones end."""
    finds: list[Find]


class Matcher:
    """A query with its words' weights in some parts.

    What can be found has a bit: first each word as typed, then each word in another spelling, and then each link.
    """

    def __init__(self, query: WordQuery, parts: Sequence[Part]) -> None:
        self.query, self.near = query, dict[str, set[str]]()
        """The other spellings of terms, once `allow` has given them."""
        records = sum(len(part.starts) for part in parts)
        self.frequencies, self.rarities = list[int](), list[float]()
        """For each word, about how many records have it, and its inverse document frequency."""
        for word in query.words:
            is_run = len(word.terms) > 1 and is_unspaced(word.terms[0])
            terms = map(pair, itertools.pairwise(word.terms)) if is_run else word.terms
            counts = [sum([part.count("own", term) for part in parts]) for term in terms]
            rarities = [math.log((records + 1) / (min(count, records) + 0.5)) for count in counts]
            self.frequencies.append(min(counts))
            self.rarities.append(max(rarities) if is_run else sum(rarities))
        self._rarity = sum(self.rarities)
        steps = [round(_STEPS * rarity / self._rarity) + 1 for rarity in self.rarities]
        self.exact_points = [10 * step * COUNTED + 1 for step in steps]
        self.near_points = [_NEAR_TENTHS * step * COUNTED + 1 for step in steps]
        self.link_points = sum(steps) * 20 // (3 * len(query.links)) * COUNTED if query.links else 0
        self.full_points = sum(self.exact_points) + len(query.links) * self.link_points
        self.is_one_word = len(query.words) == 1 and not query.links
        self._longest = max([len(word.terms) for word in query.words])
        self._judgements: dict[int, Judgement] = {}
        self._beginning_with: dict[str, list[tuple[list[str], int]]] = {}
        """By term, what may begin with it: the terms that follow, and its bit."""
        for number, word in enumerate(query.words):
            self._expect(word.terms[0], word.terms[1:], number)
        for number, link in enumerate(query.links, 2 * len(query.words)):
            self._expect(link[0], link[1:], number)
        self._near_bits = ((1 << len(query.words)) - 1) << len(query.words)

    @functools.cached_property
    def weights(self) -> list[float]:
        """Each word's share of what the query says, which decides whether some of them are a match."""
        weights = [
            rarity * (_COMMON_WEIGHT if word.terms[0] in COMMON_WORDS and not word.terms[1:] else 1)
            for word, rarity in zip(self.query.words, self.rarities, strict=True)
        ]
        return [weight / sum(weights) for weight in weights]

    @functools.cached_property
    def key_words(self) -> set[int]:
        """The numbers of the words that are a match without the others."""
        least = _KEY_WEIGHT * max(self.weights)
        return {n for n, word in enumerate(self.query.words) if word.is_quoted or self.weights[n] > least}

    def allow(self, near: dict[str, set[str]]) -> None:
        """From now on, also find these other spellings of terms."""
        self.near = near
        for number, word in enumerate(self.query.words, len(self.query.words)):
            first, *rest = word.terms
            for term in () if near.keys().isdisjoint(word.terms) else (*near.get(first, ()), *[first] * bool(rest)):
                self._expect(term.partition(" ")[0], word.terms, number)

    def _expect(self, term: str, terms: Sequence[str], number: int) -> None:
        self._beginning_with.setdefault(term, []).append((list(terms), 1 << number))

    def score(self, grade: tuple[float, float], points: float) -> float:
        return grade[0] + grade[1] * (points / self.full_points)

    def place(self, part: Part, document: int) -> Place | None:
        """Return the best match that needs a record, in as few of the following records as it can do with."""
        texts = [part.text(document)]
        terms = terms_of(texts[0])
        own = len(terms)
        records, bounds, window = [document], [0, own], own if self.is_one_word else own + RUN_OVER_TERMS
        # A phrase that begins in the record may go on beyond the window.
        while (len(terms) < window or len(terms) < own + self._longest - 1) and part.successors[records[-1]] >= 0:
            records.append(part.successors[records[-1]])
            texts.append(part.text(records[-1]))
            terms += terms_of(texts[-1])
            bounds.append(len(terms))
        if not (finds := self._finds(terms, own, window)) or finds[0][0] >= own:
            return None
        best, count = _NO_MATCH, 0
        for number, stop in enumerate(bounds[1:], 1):
            bits = later_bits = 0
            for first, end, bit in finds:
                if end <= stop:
                    bits |= bit
                    later_bits |= bit if first >= own else 0
            judgement = self._judgements.get(bits) or self._judged(bits)
            if judgement.score > best.score and (not later_bits or judgement.score > self._judged(later_bits).score):
                best, count = judgement, number
        if self.is_one_word and len(records) > 1 and count:  # each of its occurrences is marked
            count = bisect.bisect_left(bounds, max([end for _, end, bit in finds if bit & best.bits]))
        return Place(best, records[:count], texts, bounds[: count + 1], finds) if count else None

    def _finds(self, terms: list[str], own: int, window: int) -> list[Find]:
        """Return all that begins among the `own` terms or lies in the window, in order."""
        finds, beginning_with = [], self._beginning_with
        for first, term in enumerate(terms):
            if term in beginning_with:
                for following, bit in beginning_with[term]:
                    if bit & self._near_bits:
                        end = self._end_of_near(following, terms, first)
                    elif terms[first + 1 : (end := first + 1 + len(following))] != following:
                        continue
                    if end and (first < own or end <= window):
                        finds.append((first, end, bit))
        return finds

    def _end_of_near(self, typed: list[str], terms: list[str], position: int) -> int:
        """Return where a word ends that begins at `position` in any spelling, or 0 if it is not there."""
        for previous, term in itertools.pairwise(["", *typed]):
            others = self.near.get(term, ())
            if previous and terms[position - 1] in others and previous + term in terms[position - 1]:
                continue  # a space was lost
            runs = map(str.split, (term, *others))
            if not (lengths := [len(run) for run in runs if terms[position : position + len(run)] == run]):
                return 0
            position += max(lengths)
        return position

    def _judged(self, bits: int) -> Judgement:
        if bits not in self._judgements:
            words, points, rarity, grade, counted = self.query.words, 0, 0.0, EXACT, 0
            for number, word in enumerate(words):
                if bit := bits & 1 << number:
                    points += self.exact_points[number]
                    rarity += self.rarities[number]
                elif bit := bits & 1 << number + len(words):
                    points += self.near_points[number]
                    rarity += self.rarities[number] * _NEAR_TENTHS / 10
                    grade = NEAR if grade is EXACT else grade
                elif word.is_quoted:
                    points = 0
                    break
                else:
                    grade = PARTIAL
                counted |= bit
            score = self.score(grade, points + self.link_points * (bits >> 2 * len(words)).bit_count())
            is_match = points > 0 and (grade is not PARTIAL or self._suffices(counted))
            share = 1.0 if grade is EXACT else rarity / self._rarity
            self._judgements[bits] = Judgement(score, share, rarity, counted) if is_match else _NO_MATCH
        return self._judgements[bits]

    def _suffices(self, bits: int) -> bool:
        """Tell whether some of the words are a match."""
        if self.query.is_description:
            return True
        count = len(self.query.words)
        found = {n for n in range(count) if (bits | bits >> count) & 1 << n}
        is_most = len(found) >= self.query.needed and sum([self.weights[n] for n in found]) >= LEAST_WEIGHT
        return is_most or found >= self.key_words

    def passage(self, part: Part, place: Place) -> tuple[float, float, Passage]:
        """Return when a place's words are said or shown, and its text with marks on them."""
        judgement, records, texts, bounds, finds = place
        finds = [find for find in finds if find[2] & judgement.bits and find[1] <= bounds[-1]]
        finds = finds if self.is_one_word else self._closest_together(finds)
        if len(finds) == 1:
            positions = list(range(*finds[0][:2]))
        else:
            positions = sorted({n for first, end, _ in finds for n in range(first, end)})
        marks: list[tuple[int, int]] = []
        start, end = 0.0, -math.inf
        offset, first_end, last_end = 0, math.inf, -math.inf
        for number, document in enumerate(records):
            text, first, began, ended = texts[number], bounds[number], part.starts[document], part.ends[document]
            inside = [n - first for n in positions if first <= n < bounds[number + 1]] if records[1:] else positions
            # Speech is taken to go through a record's letters at an even pace.
            pace = (ended - began) / len(text) if inside and part.kind == "speech" else 0
            for left, right in spans_of(text, inside):
                if not marks:
                    start = max(began, began + pace * left - _LEAD_SECONDS)
                end = max(end, ended)
                is_adjacent = marks and marks[-1][1] >= offset + left  # as letters without spaces are
                marks.append((marks.pop()[0] if is_adjacent else offset + left, offset + right))
            offset += len(text) + 1
            first_end, last_end = min(first_end, ended), max(last_end, ended)
        if part.kind in WRITTEN and began < first_end:
            start, end = began, first_end  # while all lines are shown
        whole = " ".join(texts[: len(records)])
        return start, end, Passage(part.kind, part.starts[records[0]], last_end, whole, tuple(marks))

    def _closest_together(self, finds: list[Find]) -> list[Find]:
        """Choose for each typed word the find that best fits the typed order.

        Strays before the others would make the place begin early, so only a rare word of a whole match may be one.
        """
        words, count = self.query.words, len(self.query.words)
        shifted, votes = [], dict[int, int]()
        for find in finds:
            number = (find[2].bit_length() - 1) % count
            for position in self.query.positions[number]:
                shifted.append((find[0] - position, position, find))
                votes[find[0] - position] = votes.get(find[0] - position, 0) + self.exact_points[number]
        best = max(votes, key=votes.__getitem__)
        by_distance = sorted([(abs(shift - best), position, find) for shift, position, find in shifted], reverse=True)
        chosen = {position: (find, distance) for distance, position, find in by_distance}.values()
        fitting = [find[0] for find, distance in chosen if distance <= _MOST_SHIFT]
        first, is_whole = min(fitting) if len(fitting) > 1 else 0, len({find[2] for find in finds}) == count
        return [
            find
            for find, _ in chosen
            if find[0] >= first or (is_whole and words[(find[2].bit_length() - 1) % count].terms[0] not in COMMON_WORDS)
        ]


_NO_MATCH = Judgement(0, 0, 0, 0)
