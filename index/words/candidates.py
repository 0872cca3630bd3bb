"""Asking tantivy for the documents that may match a query, best first.

A query is searched in *passes*, each with a bound on its scores, and a pass is run only if those before it leave room
for its matches. tantivy's points for a document are never below its true ones.
"""

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from tantivy import Occur, Query

from framebank.index.words.matching import COUNTED, EXACT, NEAR, PARTIAL, Matcher
from framebank.index.words.part import (
    EARLY,
    EARLY_SHARE,
    RUN_OVER_TERMS,
    Part,
    having,
    having_all,
    having_any,
    in_videos,
    pair,
)
from framebank.index.words.query import Word

_GROWTH = 8
# tantivy takes as long to allow this many records as Python takes to drop one hit.
_RECORDS_PER_HIT = 50


class Pass(NamedTuple):
    query: Query
    grade: tuple[float, float]
    points: int
    """The most that a document can get."""
    frequency: int = 0
    """About how many documents match, if that is known."""


class Scope:
    """The videos of a part that a search may find."""

    def __init__(self, part: Part, is_allowed: np.ndarray) -> None:
        self.part, self.is_allowed = part, is_allowed.tobytes()
        self.records = int(part.record_counts[is_allowed].sum())
        self.share = self.records / max(len(part.starts), 1)
        self._videos = np.flatnonzero(is_allowed)
        self._query: Query | None = None

    def narrowed(self, query: Query, limit: int) -> tuple[Query, int]:
        """Return a query and a limit that give about `limit` hits in the scope, with others if that is quicker."""
        if self.share == 1:
            return query, limit
        if limit / self.share - limit < len(self._videos) + self.records / _RECORDS_PER_HIT:
            return query, int(limit / self.share)
        self._query = self._query or _worth(in_videos(self._videos.tolist()), 0)
        return having_all([query, self._query]), limit


def exact_pass(matcher: Matcher) -> Pass | None:
    """Return the pass for all words as typed, unless one of them is nowhere."""
    words, links = matcher.query.words, matcher.query.links
    if not (frequency := min(matcher.frequencies)):
        return None
    clauses = [_as_typed(word, _field(matcher)) for word in words]
    if len(words) == 1 and len(words[0].terms) > 1:
        clauses.append(having("own", words[0].terms[0]))
    query = _with_extras(_worth(having_all(clauses), sum(matcher.exact_points)), _links(matcher, links))
    return Pass(query, EXACT, matcher.full_points, frequency)


def inexact_passes(matcher: Matcher) -> Iterator[Pass]:
    """Yield the passes for all words in any spelling, and then for fewer words, with falling bounds.

    A match of fewer words has one of the rarest, so there is a pass for each of those, without the rarer ones.
    """
    words, links, field = matcher.query.words, matcher.query.links, _field(matcher)
    present, bonuses = [], []
    for word, exact, near in zip(words, matcher.exact_points, matcher.near_points, strict=True):
        if matcher.near.keys().isdisjoint(word.terms):
            present.append(_worth(_as_typed(word, field), exact))
        else:
            present.append(_worth(_in_any_spelling(word, matcher.near, field), near))
            bonuses.append(_worth(_as_typed(word, field), exact - near))
    if bonuses:
        yield Pass(_with_extras(having_all(present), bonuses + _links(matcher, links)), NEAR, matcher.full_points)
    quoted = [present[n] for n, word in enumerate(words) if word.is_quoted]
    plain = sorted((n for n, word in enumerate(words) if not word.is_quoted), key=lambda n: -matcher.exact_points[n])
    spare, points = len(words) - matcher.query.needed, matcher.full_points
    for rank, lead in enumerate(plain[: spare + 1] if spare else ()):
        rest = [present[n] for n in plain[rank + 1 :]]
        required = [(Occur.Must, query) for query in (present[lead], *quoted, *(rest if rank == spare else ()))]
        query = Query.boolean_query(required + [(Occur.MustNot, present[n]) for n in plain[:rank]])
        extras = (rest if rank < spare else []) + bonuses + _links(matcher, links)
        yield Pass(_with_extras(query, extras), PARTIAL, points)
        points -= matcher.exact_points[lead]
        if len(words[lead].terms) == 1:
            kept = [link for link in links if words[lead].terms[0] not in link]
            points, links = points - matcher.link_points * (len(links) - len(kept)), kept


def candidates(
    matcher: Matcher, asked: Pass, scope: Scope, limit: int, finished: Collection[int]
) -> Iterator[tuple[float, int]]:
    """Yield bounds on scores, each with a document, or with -1 before tantivy is asked for more. Documents recur.

    `finished` are the part's videos of which no more is wanted, and it may grow meanwhile.
    """
    part, is_allowed, needed = scope.part, scope.is_allowed, matcher.query.needed
    videos = part.videos
    # If enough early documents have all points, no later one can come before them.
    is_early = asked.frequency * scope.share > 2 * EARLY_SHARE * limit
    while True:
        query = having_all([asked.query, _EARLY]) if is_early else asked.query
        if finished:
            query = Query.boolean_query([(Occur.Must, query), (Occur.MustNot, in_videos(list(finished)))])
        query, most = scope.narrowed(query, limit)
        hits = part.best(query, most)
        for points, hit in hits:
            if is_early and points < asked.points:
                break
            if points % COUNTED >= needed and is_allowed[videos[document := hit.doc]]:
                yield matcher.score(asked.grade, points), document
        if is_early:
            is_early = False
        elif len(hits) < most:
            return
        else:
            yield matcher.score(asked.grade, hits[-1][0]), -1
            limit *= _GROWTH


def _field(matcher: Matcher) -> str:
    return "own" if len(matcher.query.terms) == 1 else "window"


def _as_typed(word: Word, field: str) -> Query:
    if len(word.terms) == 1:
        return having(field, word.terms[0])
    return having_all([having("pairs", pair(two)) for two in itertools.pairwise(word.terms[: RUN_OVER_TERMS + 1])])


def _in_any_spelling(word: Word, near: dict[str, set[str]], field: str) -> Query:
    terms = word.terms[: RUN_OVER_TERMS + 1]
    pairs = [two for two in itertools.pairwise(terms) if near.keys().isdisjoint(two)]
    others = set(terms).difference(*pairs)
    spelt = [having_any(field, [term, *near.get(term, ())]) for term in others]
    return having_all([having("pairs", pair(two)) for two in pairs] + spelt)


def _links(matcher: Matcher, links: list[tuple[str, str]]) -> list[Query]:
    return [_worth(having("pairs", pair(link)), matcher.link_points) for link in links]


def _with_extras(query: Query, extras: list[Query]) -> Query:
    """Add the points of optional queries. tantivy skips through a single one, but reads a union of them in full."""
    for extra in extras:
        query = Query.boolean_query([(Occur.Must, query), (Occur.Should, extra)])
    return query


_worth = Query.const_score_query
_EARLY = _worth(EARLY, 0)
