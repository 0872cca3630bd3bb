"""Asking tantivy for the documents that may match a query, best first.

A query is searched in *passes*, each with a bound on its scores, and a pass is run only if those before it leave room
for its matches. tantivy's points for a document are never below its true ones.
"""

import itertools
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from tantivy import Occur, Query

from framebank.index.words.matching import COUNTED, EXACT, LEAST_WEIGHT, NEAR, PARTIAL, Matcher
from framebank.index.words.part import (
    EARLY,
    EARLY_SHARE,
    RUN_OVER_TERMS,
    Part,
    either,
    having,
    having_all,
    having_any,
    in_videos,
    pair,
)
from framebank.index.words.query import Word

_GROWTH = 8
# Where more words may be missing, few documents have enough, and one pass that counts them is quicker than many.
MOST_SPARE_WORDS = 4
COMMON_RECORDS = 3000
"""For a word in more records, matches that have a link are asked for before the others."""
# tantivy's time to allow a video, and a record, in units of the time that Python takes to drop a hit.
_VIDEO_COST, _RECORD_COST = 4, 0.02


class Pass(NamedTuple):
    make_query: Callable[[], Query]
    grade: tuple[float, float]
    points: int
    """The most that a document can earn."""
    frequency: int = 0
    """About how many documents match, if that is known."""
    least_words: int = 0
    """How many words a document needs, if not the query's `needed`."""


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
        if limit / self.share - limit < _VIDEO_COST * len(self._videos) + _RECORD_COST * self.records:
            return query, int(limit / self.share)
        self._query = self._query or _worth(in_videos(self._videos.tolist()), 0)
        return having_all([query, self._query]), limit


def exact_pass(matcher: Matcher) -> Pass | None:
    """Return the pass for all words as typed, unless one of them is nowhere."""

    def make_query() -> Query:
        required = having_all([_as_typed(word, _field(matcher)) for word in matcher.query.words])
        return _with_extras(_worth(required, sum(matcher.exact_points)), _links(matcher, matcher.query.links))

    frequency = min(matcher.frequencies)
    return Pass(make_query, EXACT, matcher.full_points, frequency) if frequency else None


class _Clauses(NamedTuple):
    """What to ask for a word."""

    present: Query
    """It matches in any spelling, for no points."""
    scoring: list[Query]


def inexact_passes(matcher: Matcher) -> Iterator[Pass]:
    """Yield the passes for all words in any spelling, and for fewer words.

    A match of most words has one of the rarest, so there is a pass for each of those, without the rarer ones.
    """
    words, links, spare = matcher.query.words, matcher.query.links, len(matcher.query.words) - matcher.query.needed
    is_weighed = not matcher.query.is_description
    has_minor_words = is_weighed and len(matcher.key_words) < matcher.query.needed
    if not (spare or matcher.near or has_minor_words):
        return
    clauses = [_clauses_of(matcher, number) for number in range(len(words))]

    def query_of(required: list[int], absent: list[int], links: list[tuple[str, str]], also: Query | None) -> Query:
        musts = [(Occur.Must, query) for query in (*(clauses[n].present for n in required), also) if query]
        query = Query.boolean_query(musts + [(Occur.MustNot, clauses[n].present) for n in absent])
        certain = [n for n in required if len(clauses[n].scoring) == 1]
        extras = [extra for n in set(range(len(words))).difference(certain, absent) for extra in clauses[n].scoring]
        points = sum([matcher.exact_points[n] for n in certain])
        return _with_extras(_worth(query, points), extras + _links(matcher, links))

    points, numbers = matcher.full_points, list(range(len(words)))
    if matcher.near:
        respelt = _having_spellings("window", set[str]().union(*matcher.near.values()))
        is_whole = max([len(word.terms) for word in words]) <= RUN_OVER_TERMS + 1
        yield Pass(partial(query_of, numbers, [], links, respelt if is_whole else None), NEAR, points)
    if has_minor_words:
        keys = sorted(matcher.key_words)
        yield Pass(partial(query_of, keys, [], links, None), PARTIAL, points, least_words=len(keys))
    quoted = [n for n in numbers if words[n].is_quoted]
    plain = sorted((n for n in numbers if not words[n].is_quoted), key=lambda n: -matcher.exact_points[n])
    if spare > MOST_SPARE_WORDS and is_weighed:
        most = Query.boolean_query([(Occur.Should, clauses[n].present) for n in plain], len(plain) - spare)
        yield Pass(partial(query_of, quoted, [], links, most), PARTIAL, points)
        return
    for rank, lead in enumerate(plain[: spare + 1] if spare else ()):
        if is_weighed and sum([matcher.weights[n] for n in quoted + plain[rank:]]) < LEAST_WEIGHT:
            return
        asking = partial(query_of, quoted + (plain[rank:] if rank == spare else [lead]), plain[:rank])
        if links and matcher.frequencies[lead] > COMMON_RECORDS:
            # Pairs are much rarer than their terms, and the matches that have one are often enough.
            yield Pass(partial(asking, links, having_any("pairs", list(map(pair, links)))), PARTIAL, points)
            yield Pass(partial(asking, [], None), PARTIAL, points - matcher.link_points * len(links))
        else:
            yield Pass(partial(asking, links, None), PARTIAL, points)
        points -= matcher.exact_points[lead]
        if len(words[lead].terms) == 1:
            kept = [link for link in links if words[lead].terms[0] not in link]
            points, links = points - matcher.link_points * (len(links) - len(kept)), kept


def _clauses_of(matcher: Matcher, number: int) -> _Clauses:
    word, field, near = matcher.query.words[number], _field(matcher), matcher.near
    typed, exact_points, near_points = _as_typed(word, field), matcher.exact_points[number], matcher.near_points[number]
    if near.keys().isdisjoint(word.terms):
        return _Clauses(typed, [_worth(typed, exact_points)])
    if len(word.terms) > 1:
        present = _in_any_spelling(word, near, field)
        return _Clauses(present, [_worth(present, near_points), _worth(typed, exact_points - near_points)])
    # A window with two spellings gets the points of both, which is rare, and quicker than their union.
    others = _having_spellings(field, near[word.terms[0]])
    return _Clauses(either([typed, others]), [_worth(typed, exact_points), _worth(others, near_points)])


def candidates(
    matcher: Matcher, asked: Pass, whole: Query, scope: Scope, limit: int, finished: Collection[int]
) -> Iterator[tuple[float, int]]:
    """Yield bounds on scores, each with a document. Documents recur.

    Before tantivy is asked for more, its last document comes inverted, as `~document`.
    `finished` are the part's videos of which no more is wanted, and it may grow meanwhile.
    """
    part, is_allowed, needed = scope.part, scope.is_allowed, asked.least_words or matcher.query.needed
    videos = part.videos
    # If enough early documents have all points, no later one can come before them.
    is_early = asked.frequency * scope.share > 2 * EARLY_SHARE * limit
    while True:
        query = having_all([whole, _EARLY]) if is_early else whole
        if finished:
            query = Query.boolean_query([(Occur.Must, query), (Occur.MustNot, in_videos(list(finished)))])
        query, most = scope.narrowed(query, limit)
        hits = part.best(query, most)
        for points, hit in hits:
            if is_early and points < asked.points:
                break
            if is_allowed[videos[document := hit.doc]] and points % COUNTED >= needed:
                yield matcher.score(asked.grade, points), document
        if len(hits) == most and not (is_early and points < asked.points):
            yield matcher.score(asked.grade, points), ~document
            limit *= _GROWTH
        elif is_early:
            is_early = False
        else:
            return


def _field(matcher: Matcher) -> str:
    return "own" if matcher.is_one_word else "window"


def _as_typed(word: Word, field: str) -> Query:
    if len(word.terms) == 1:
        return having(field, word.terms[0])
    return having_all(_pairs(word, field, ()))


def _having_spellings(field: str, spellings: Collection[str]) -> Query:
    terms = [spelling for spelling in spellings if " " not in spelling]
    compounds = [_as_typed(Word(tuple(spelling.split()), 0), field) for spelling in spellings if " " in spelling]
    return either([having_any(field, terms), *compounds] if terms else compounds)


def _in_any_spelling(word: Word, near: dict[str, set[str]], field: str) -> Query:
    terms = enumerate(word.terms[: RUN_OVER_TERMS + 1])
    spelt = [_having_spellings("window" if n else field, [term, *near.get(term, ())]) for n, term in terms]
    return having_all(spelt + _pairs(word, field, near))


def _pairs(word: Word, field: str, left_out: Collection[str]) -> list[Query]:
    """Ask for those pairs of a word's terms that any window has in whose record the word begins."""
    return [
        having("own" if field == "own" and not n else "pairs", pair(two))
        for n, two in enumerate(itertools.pairwise(word.terms[: RUN_OVER_TERMS + 1]))
        if two[0] not in left_out and two[1] not in left_out
    ]


def _links(matcher: Matcher, links: list[tuple[str, str]]) -> list[Query]:
    return [_worth(having("pairs", pair(link)), matcher.link_points) for link in links]


def _with_extras(query: Query, extras: list[Query]) -> Query:
    """Add the points of optional queries. tantivy skips through a single one, but reads a union of them in full."""
    for extra in extras:
        query = Query.boolean_query([(Occur.Must, query), (Occur.Should, extra)])
    return query


_worth = Query.const_score_query
_EARLY = _worth(EARLY, 0)
