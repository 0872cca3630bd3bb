"""What the page shows of a search: the hits, each video's matching moments, and which picture stands for each.

`results` queues its work. All else here runs in the service's thread.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from framebank.errors import UsageError
from framebank.index.moments.choosing import batches
from framebank.index.moments.matching import matching_head_moments, matching_moments
from framebank.index.moments.query import MomentQuery
from framebank.index.scoring.hits import Hit
from framebank.index.search.ranking import Ranker
from framebank.index.search.spaces import Like, Query, Space, kind_of
from framebank.index.search.word_ranking import WordRanker
from framebank.jobs.server.media import version_of
from framebank.jobs.server.service import RankingChoice, Service
from framebank.jobs.server.word_places import MAX_PLACES, WordPlaces
from framebank.pipeline.filters.conditions import equality
from framebank.pipeline.filters.where_syntax import quoted
from framebank.pipeline.formats.metadata_cells import values_in
from framebank.pipeline.sources.stored import newest_place
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.transcripts import SAID
from framebank.pipeline.store.video_ids import digests_of

# Playback opens at a hit's start if the first frame that the model saw of it follows within this time.
_LEAD_SECONDS = 1.0
_HEAD_CANDIDATES = 100
ROWS_A_TURN = 30_000
"""How many rows are searched for moments before other requests get a turn. It takes about as long as a search."""
_KEPT_VERSIONS = 10_000
_QUOTED_CHARACTERS = 40
# A longer value is a description, which no other video shares.
_MAX_FILTER_CHARACTERS = 200
# A sequence scores near its weakest clause, and most clauses that are there reach this; see docs/results.md.
_WEAK_SEQUENCE_SCORE = 0.1


class PageQuery(NamedTuple):
    """A query with all that the page can add to it."""

    query: Query | None
    """None if only words are asked for."""
    choice: RankingChoice
    then: tuple[str, ...] = ()
    within: float | None = None

    @property
    def clauses(self) -> list[Query]:
        """What is asked of the picture."""
        return list(self.then) if self.query is None else [self.query, *self.then]

    @property
    def plain_text(self) -> str | None:
        """The query if it is one text, whose own words may count."""
        return self.query if isinstance(self.query, str) and not self.then else None

    def for_locating(self, top: int, min_score: float | None = None) -> MomentQuery:
        if not (self.query is None or isinstance(self.query, str)):
            raise UsageError("moments and sequences are found for texts only")
        wording = self.choice.asked._asdict()
        return MomentQuery.of(self.query, self.then, top, min_score, self.within, words=self.choice.words, **wording)


def results(service: Service, asked: PageQuery, as_moments: bool, top: int) -> "Future[dict[str, Any]]":
    """Queue a query. Its result has the hits with what a card needs, and the features that were used."""
    choice = asked.choice

    def located() -> dict[str, Any]:
        hits = service.located(choice, asked.for_locating(top + 1))
        locator = service.locator(choice)
        space = locator.space if locator.has_pictures else None
        notes = [*_notes_on_moments(asked, hits), *_notes_on_words(service, asked, locator.features)]
        return _as_results(service, asked, hits, top, space, None, notes)

    def ranked(hits: list[Hit]) -> dict[str, Any]:
        ranker, others = service.ranker(choice), [hit for hit in hits if not _is_the_query(hit, asked.query)]
        notes = [*_notes_on_reranker(service, asked, ranker), *_notes_on_words(service, asked, ranker.features)]
        space = ranker.spaces[0][0] if ranker.spaces else None
        return _as_results(service, asked, others, top, space, ranker.reranker, notes)

    # One hit beyond `top` tells whether there are more. In a search, another makes up for the query's own video.
    if as_moments or asked.then or service.is_moment_head(choice.head):
        return service.call(located)
    return service.search(choice, asked.query, top + 2, ranked)


def _as_results(
    service: Service,
    asked: PageQuery,
    hits: list[Hit],
    top: int,
    space: Space | None,
    reranker: Space | None,
    notes: Iterable[str],
) -> dict[str, Any]:
    spaces = [each for each in (reranker, space) if each]
    frame_spaces = [space.frame_space for space in spaces]
    # A head that could not be brought up to date still ranks videos that are gone.
    videos = _videos(service, asked, frame_spaces, list({hit.video for hit in hits}))
    hits = [hit for hit in hits if hit.video in videos]
    return {
        "hits": [videos[hit.video].card(hit, bool(asked.then)) | {"cells": _cells(hit)} for hit in hits[:top]],
        "more": len(hits) > top,
        "model": None if asked.choice.head else space and space.name,
        "rerank": reranker and reranker.name,
        "notes": [*_notes_on_texts(asked, spaces), *notes],
    }


def _cells(hit: Hit) -> list[dict[str, Any]]:
    """Return each column of a hit with how a test of it starts, and its values with the test that finds each."""

    def with_test(column: str, value: str) -> dict[str, str | None]:
        is_short = len(column) + len(value) <= _MAX_FILTER_CHARACTERS
        return {"text": value, "test": equality(column, value) if is_short else None}

    return [
        {
            "column": column,
            "test_start": equality(column, "").removesuffix(quoted("")),
            "values": [with_test(column, value) for value in values_in(cell) if value],
        }
        for column, cell in (hit.metadata or {}).items()
    ]


def _notes_on_texts(asked: PageQuery, spaces: Sequence[Space]) -> Iterator[str]:
    """Yield a sentence on each text that was not read whole."""
    for text in (clause for clause in asked.clauses if isinstance(clause, str)):
        read = min((space.part_read(text) for space in spaces if space.has_text_side), key=len, default=text)
        if len(read) < len(text.rstrip()):
            yield f"The text is too long for the model, which read only up to “…{read[-_QUOTED_CHARACTERS:]}”."


def _notes_on_moments(asked: PageQuery, hits: list[Hit]) -> Iterator[str]:
    """Yield a sentence on what a search for moments left out, and on sequences that are only the least bad."""
    if asked.choice.rerank:
        yield "The reranker was left out: moments are not reranked."
    if asked.then and hits and hits[0].score < _WEAK_SEQUENCE_SCORE:
        yield "The best sequence is a weak match. Perhaps no video shows these parts in this order."


def _notes_on_words(service: Service, asked: PageQuery, features: Sequence[Feature]) -> Iterator[str]:
    """Yield a sentence on the videos that have not been read for the kinds of words that are asked for."""
    if not (words := asked.choice.asked):
        return
    searched = [feature for feature in features if not feature.spec.has_words]
    places = service.library.words.among(service.served.ids_in(features, asked.choice.where), searched)
    if unread := [
        f"the {kind if kind in SAID else 'text on screen'} of {count:,} {'video' if count == 1 else 'videos'}"
        for kind, count in places.unread.items()
        if count and (words.said if kind in SAID else words.written)
    ]:
        yield f"Not extracted yet, and so not searched: {' and '.join(unread)}."


def _notes_on_reranker(service: Service, asked: PageQuery, ranker: Ranker | WordRanker) -> Iterator[str]:
    """Yield a sentence if the chosen reranker did not rerank all videos."""
    if not asked.choice.rerank:
        return
    if not (ranker.reranker and asked.query is not None and _can_encode(ranker.reranker, asked.query)):
        yield "The reranker was left out: it has no rows to go by for this search."
        return
    ids = service.served.ids_in(ranker.features[:1], asked.choice.where)
    lacked, searched = _count_lacked(ranker.features[0], ids, ranker.reranker.feature)
    if lacked:
        yield f"The reranker lacks {lacked:,} of the {searched:,} videos, which are ranked without it."


@functools.lru_cache(1)
def _count_lacked(searched: Feature, ids: frozenset[str] | None, other: Feature) -> tuple[int, int]:
    """Return how many of a feature's videos, or of `ids`, another feature lacks, and how many there are."""
    digests = searched.id_digests() if ids is None else digests_of(ids)
    return int(np.isin(digests, other.id_digests(), invert=True).sum()), len(digests)


class MomentFinder:
    """Finds a query's matching moments in a few videos at a time, and encodes the query only once."""

    def __init__(self, service: Service, asked: PageQuery) -> None:
        self.service, self._asked = service, asked
        self._embedded_in = functools.cache(lambda space: service.embedded(space, asked.clauses))

    def find(self, videos: Sequence[str]) -> list[dict[str, Any] | None]:
        """Return the first few videos with their moments, and None for one that is not served or cannot match."""
        service, asked = self.service, self._asked
        spaces = _frame_spaces(service, asked.clauses[0], asked.choice) if asked.clauses else []
        has_head = service.is_moment_head(asked.choice.head)
        digests, row_counts = digests_of(videos), np.zeros(len(videos), int)
        for space in reversed(spaces):
            numbers = space.feature.numbers_of_ids(digests)
            row_counts[numbers >= 0] = space.feature.row_counts[numbers[numbers >= 0]]
        count = 1 if has_head else 1 + int(np.cumsum(row_counts).searchsorted(ROWS_A_TURN))
        videos, hits = videos[:count], dict[str, list[Hit]]()
        served = list(filter(service.served.has, videos))
        for space, held in _by_space(spaces, served):
            if has_head:
                query = replace(asked.for_locating(_HEAD_CANDIDATES), word_weight=0)
                hits[held[0]] = matching_head_moments(service.locator(asked.choice).find(query, held[0]))
            else:
                hits |= self._in_space(space, held, row_counts[[videos.index(video) for video in held]])
        if not asked.then:
            hits |= self._words_in([video for video in served if video not in hits]).alone()
        found = _videos(service, asked, spaces, list(hits))
        return [found[name].with_moments(hits[name], bool(asked.then)) if name in found else None for name in videos]

    def _in_space(self, space: Space, videos: list[str], row_counts: np.ndarray) -> dict[str, list[Hit]]:
        asked, words, hits = self._asked, self._words_in(videos), dict[str, list[Hit]]()
        if asked.choice.asked:
            if not all(isinstance(clause, str) for clause in asked.clauses):
                return words.alone()
            query = asked.for_locating(MAX_PLACES * len(videos))
            return {video: [] for video in videos} | words.scored(space, self._embedded_in(space), query)
        within = asked.for_locating(1).within if asked.then else math.inf
        for batch in batches(row_counts):
            hits |= matching_moments(space.timelines(self._embedded_in(space), videos[batch]), within)
        return words.added_to(hits, space, self._embedded_in(space))

    def _words_in(self, videos: list[str]) -> WordPlaces:
        return WordPlaces(self.service, self._asked.plain_text, self._asked.choice, videos)


def _by_space(spaces: Sequence[Space], videos: Sequence[str]) -> Iterator[tuple[Space, list[str]]]:
    """Yield each space with the videos that it has and no earlier space has, if there are any."""
    for space in spaces:
        is_held = space.feature.numbers_of_ids(digests_of(videos)) >= 0
        if is_held.any():
            yield space, list(itertools.compress(videos, is_held))
        videos = list(itertools.compress(videos, ~is_held))


def timeline_space(service: Service, query: Query, choice: RankingChoice, video: str) -> Space:
    """Return the space in which a video's matching moments are found."""
    service.served.check(video)
    for space in _frame_spaces(service, query, choice):
        if video in space.feature:
            return space
    raise UsageError(f"the chosen feature has no rows of {video!r} that this query can be compared with")


def _frame_spaces(service: Service, query: Query, choice: RankingChoice) -> list[Space]:
    """Return the spaces whose rows can say where in a video a match is: the reranker's, and then the first stage's."""
    service.check_query(query)
    if service.is_moment_head(choice.head):
        return [service.locator(choice).space]
    ranker = service.ranker(choice)
    stages = ranker.reranker, *(space for space, _ in ranker.spaces[:1])
    spaces = [space.frame_space for space in stages if space]
    return [space for space in spaces if _can_encode(space, query)]


def _can_encode(space: Space, query: Query) -> bool:
    if isinstance(query, Like):
        return bool(space.feature.videos_of([query.id]))
    return space.has_text_side or not isinstance(query, str)


def _is_the_query(hit: Hit, query: Query | None) -> bool:
    """Tell whether a hit is the stored video that is asked with, or its shot at that time."""
    if not isinstance(query, Like):
        return False
    return hit.id == query.id or (hit.video == query.id and hit.start <= (query.time or 0) <= hit.end)


def _videos(service: Service, asked: PageQuery, spaces: Sequence[Space], names: list[str]) -> "dict[str, _VideoTimes]":
    """Return those of the videos that a space or the words have, with the times of their rows in the first space."""
    videos, content = {}, tuple(service.library.store.content_features)
    of_words = tuple(feature for feature in content if feature.spec.has_words)
    searched = tuple(space.feature for space in spaces if asked.clauses)
    version_of_rows = _versions_of_rows(content, searched + (of_words if asked.choice.asked or not searched else ()))
    kind = kind_of(asked.clauses[0]) if asked.clauses else "text"
    for space, held in _by_space(spaces, names):
        is_by_keyframes = space.feature.spec.sampling.kind == "keyframes"
        for name, start, end in space.despite_compaction(functools.partial(_times, space, kind, held)):
            videos[name] = _VideoTimes(
                name, version_of_rows(name), start, end, start if is_by_keyframes else (start + end) / 2
            )
    for name in (name for name in names if name not in videos):
        numbered = ((feature, feature.number_of(name)) for feature in of_words)
        entries = [feature.entries[feature.first_entries[number]] for feature, number in numbered if number is not None]
        if entries:
            duration = np.nan_to_num([entry["duration"] for entry in entries]).max(keepdims=True)
            has_rows = any(name in feature for feature in service.library.store.features)
            videos[name] = _VideoTimes(name, version_of_rows(name), np.zeros(1), duration, np.zeros(0), has_rows)
    return videos


def _times(space: Space, kind: str, videos: list[str]) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Return each stored video with the starts and ends of its rows. The window table has them, so no row is read."""
    numbers = space.feature.numbers_of_ids(digests_of(videos))
    if not (scanner := space.scanner(space.rule(kind, "row"), lambda _: numbers)):
        return []
    table, positions = scanner.table, scanner.positions[numbers[numbers >= 0]]
    spans = map(slice, table.video_row_bounds[positions].tolist(), table.video_row_bounds[positions + 1].tolist())
    stored = itertools.compress(videos, numbers >= 0)
    return [(video, table.start[rows], table.end[rows]) for video, rows in zip(stored, spans, strict=True)]


class _VideoTimes(NamedTuple):
    """One video's version, the spans of its rows, and the time of the frame that each row was made from.

    A video of which only the words are searched has one span, and no frame that was seen.
    """

    id: str
    version: str | None
    start: np.ndarray
    end: np.ndarray
    seen_times: np.ndarray
    has_rows: bool = True
    """Whether it is in any feature, so that more like it can be found."""

    def card(self, hit: Hit, is_sequence: bool) -> dict[str, Any]:
        """Return a hit as JSON, with the video's version, the time of its thumbnail and the time to play it from."""
        seen = self.seen_times[(self.seen_times >= hit.start) & (self.seen_times < hit.end)].tolist()
        start = 0 if math.isnan(hit.start) else hit.start
        seen = seen or [start]
        # The middle of a sequence may lie between its clauses.
        shown_at = seen[0 if is_sequence else (len(seen) - 1) // 2]
        opens_at = start if seen[0] - start <= _LEAD_SECONDS else seen[0]
        if passage := next((each for each in hit.passages or () if each.start <= hit.end and start <= each.end), None):
            opens_at = start if is_sequence else max(start, passage.start)
            # The frame must show a line that is written, which that of a row need not.
            if not (passage.kind in SAID and len(self.seen_times)):
                shown_at = (max(start, passage.start) + min(hit.end, passage.end)) / 2
        return hit.to_json() | {
            "has_rows": self.has_rows,
            "version": self.version,
            "shown_at": round(shown_at, 6),
            "opens_at": round(opens_at, 6),
        }

    def with_moments(self, hits: list[Hit], is_sequence: bool) -> dict[str, Any]:
        """Return the video as JSON, with these moments and the span that has rows."""
        # Words can come before the first picture, and after the last.
        start, end = np.append(self.start, [hit.start for hit in hits]), np.append(self.end, [hit.end for hit in hits])
        span = {"start": float(np.nanmin(start)), "end": float(np.nanmax(end))} if hits else {}
        cards = [self.card(hit, is_sequence) for hit in hits]
        return {"video": self.id, "version": self.version, "moments": cards, "scored": len(self.seen_times) > 0} | span


@functools.lru_cache(2)
def _versions_of_rows(all_features: tuple[Feature, ...], features: tuple[Feature, ...]) -> Callable[[str], str | None]:
    """Return `_version_of_rows` for these snapshots, remembering its recent answers."""
    return functools.lru_cache(_KEPT_VERSIONS)(functools.partial(_version_of_rows, all_features, features))


def _version_of_rows(all_features: Sequence[Feature], features: Sequence[Feature], video: str) -> str | None:
    """Return the version of the file that the video's rows in `features` were made from, if its file is known.

    Until a job that replaces a video ends, the features that it does not fill keep their rows of the old content.
    """
    newest = newest_place(all_features, video)
    if newest is None:
        return None
    for feature in (feature for feature in features if [feature] != list(all_features)):
        extracted = (newest_place([feature], video) or newest).state
        # A sampled fingerprint and a full one differ for the same content too.
        is_comparable = extracted.sampled == newest.state.sampled
        if extracted.size != newest.state.size or (is_comparable and extracted.fingerprint != newest.state.fingerprint):
            return version_of(extracted)
    return version_of(newest.state)
