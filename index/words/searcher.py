"""Finding words in a store's transcripts."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from framebank.index.scoring.hits import Passage
from framebank.index.words.candidates import Pass, Scope, candidates, exact_pass, inexact_passes
from framebank.index.words.matching import NEAR, Matcher, Place
from framebank.index.words.part import Part
from framebank.index.words.part_files import PartFiles, UsedPart
from framebank.index.words.query import WordQuery
from framebank.index.words.spellings import near_terms
from framebank.pipeline.store.spec import COLUMNS, REMOVALS
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.transcripts import SAID, Transcripts
from framebank.pipeline.store.video_ids import digests_of

_KEPT_FILTERS = 8


class WordMatch(NamedTuple):
    """A place in a video that has a query's words."""

    video: str
    score: float
    """Above 0 and at most 1, and comparable between queries and kinds. All words, in a row and as typed, give most."""
    share: float
    """The share of the query that is there, with each word weighted by its rarity."""
    rarity: float
    """The sum of the matched words' inverse document frequencies, which says how unlikely the match is by chance."""
    start: float
    end: float
    """When the matched words are said or shown, which in speech is often less than the passage's span."""
    passage: Passage


class WordSearcher:
    """Searches the words of a store's present snapshot. It brings its derived index up to date by itself."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._labels: object = None
        self._features: list[object] = []
        self._transcripts: Transcripts | None = None
        self._used: dict[str, list[UsedPart]] = {}
        """By kind, for this snapshot."""
        self._known: dict[str, list[Part]] = {}
        """By folder, the parts that were last used."""
        self._scopes: dict[tuple[tuple[str, ...], int], tuple[object, list[Part], list[Scope]]] = {}

    def find(
        self,
        words: str,
        kinds: Sequence[str],
        top: int,
        videos: Collection[str] | None = None,
        *,
        one_per_video: bool = False,
        is_description: bool = False,
    ) -> list[WordMatch]:
        """Return the `top` best places in records of these `kinds`, in `videos` or all, best first and each once.

        With `one_per_video` they are the best places of the `top` best videos. A text that `is_description` is a plain
        search's: any of its words may match, and nothing in it is refused.
        """
        query = WordQuery.of(words, is_description)
        if not query.words or top < 1:
            return []
        if self._store.all_labels is not self._labels:  # which each refresh replaces
            self._follow_store()
        parts, scopes = self._parts_and_scopes(tuple(kinds), videos)
        return _Search(Matcher(query, parts), parts, scopes, top, one_per_video).run() if scopes else []

    def _follow_store(self) -> None:
        store = self._store
        specs = {name: label.spec for name, label in store.all_labels.items()}
        # The columns say which videos are one, and so whose shots are removed.
        deciding = (REMOVALS, COLUMNS) if REMOVALS in specs.values() else ()
        features: list[object] = [store[name] for name, spec in specs.items() if spec.has_words or spec in deciding]
        if features != self._features or not all(part.is_intact() for parts in self._known.values() for part in parts):
            self._transcripts, self._used, self._scopes = None, {}, {}
            self._known = {name: parts for name, parts in self._known.items() if name in specs}
        self._labels, self._features = store.all_labels, features

    def _parts_and_scopes(
        self, kinds: tuple[str, ...], videos: Collection[str] | None
    ) -> tuple[list[Part], list[Scope]]:
        """Return all parts of these kinds, which decide how rare a word is, and the scopes of those with `videos`."""
        if kept := self._scopes.get((kinds, id(videos))):
            return kept[1:]
        used = [found for kind in dict.fromkeys(kinds) for found in self._used_parts(kind)]
        digests = None if videos is None else digests_of(videos)
        scopes = [
            Scope(part, counts if digests is None else counts & np.isin(part.id_digests, digests))
            for part, counts in used
        ]
        found = [part for part, _ in used], [scope for scope in scopes if scope.records]
        if videos is None or isinstance(videos, frozenset):
            if len(self._scopes) >= _KEPT_FILTERS:
                del self._scopes[next(iter(self._scopes))]
            self._scopes[kinds, id(videos)] = videos, *found  # `videos` is kept so that its id stays its own
        return found

    def _used_parts(self, kind: str) -> list[UsedPart]:
        if kind not in self._used:
            transcripts = self._transcripts = self._transcripts or Transcripts(self._store)
            used = []
            for folder in (folder for folder in transcripts.folders if folder.kind == kind):
                found = PartFiles(transcripts, folder).covering(self._known.get(folder.feature.name, ()))
                self._known[folder.feature.name] = [part for part, _ in found]
                used += found
            self._used[kind] = used
        return self._used[kind]


class _Search:
    """One search. Passes, candidates and places wait in one queue, so nothing is worked out that cannot be a result.

    Of equal matches the one comes first whose record begins earlier, and then the one with the lower video id.
    """

    def __init__(self, matcher: Matcher, parts: list[Part], scopes: list[Scope], top: int, one_per_video: bool) -> None:
        self._matcher, self._parts, self._scopes = matcher, parts, scopes
        self._top, self._one_per_video = top, one_per_video
        # A match of several words is also in the window of the record before it.
        self._limit = min(top * min(len(matcher.query.words), 3) + 2, max(len(part.starts) for part in parts) + 1)
        self._queue: list[tuple[Any, ...]] = []
        self._serials = itertools.count()
        self._seen: set[tuple[Part, int]] = set()
        self._finished: dict[Part, set[int]] = defaultdict(set)
        self._matches: list[WordMatch] = []
        self._taken: dict[str, list[tuple[Part, Place, float, float]]] = {}

    def run(self) -> list[WordMatch]:
        queue = self._queue
        if first := exact_pass(self._matcher):
            self._begin(first)
        self._wait(sum(NEAR), self._begin_inexact_passes)
        while queue and len(self._matches) < self._top:
            entry = heapq.heappop(queue)
            entry[-2](*entry[-1])
        return self._matches

    def _wait(self, bound: float, action: Any, *arguments: Any) -> None:
        """Queue what may bring matches with scores up to `bound`."""
        heapq.heappush(self._queue, (-bound, -math.inf, "", "", 0, next(self._serials), action, arguments))

    def _begin_inexact_passes(self) -> None:
        if not self._matcher.query.is_description:
            self._matcher.near = near_terms(self._matcher.query, self._parts)
        self._queue_next_pass(inexact_passes(self._matcher))

    def _queue_next_pass(self, passes: Iterator[Pass]) -> None:
        if following := next(passes, None):
            self._wait(self._matcher.score(following.grade, following.points), self._begin, following, passes)

    def _begin(self, asked: Pass, later: Iterator[Pass] | None = None) -> None:
        for scope in self._scopes:
            self._advance(scope.part, candidates(self._matcher, asked, scope, self._limit, self._finished[scope.part]))
        if later:
            self._queue_next_pass(later)

    def _advance(self, part: Part, stream: Iterator[tuple[float, int]]) -> None:
        """Queue a stream's next new candidate."""
        for bound, document in stream:
            if document < 0:
                self._wait(bound, self._advance, part, stream)
                return
            if (part, document) not in self._seen:
                video = part.id_of(part.videos[document])
                if not (self._one_per_video and video in self._taken):
                    order = -bound, part.starts[document], video, part.kind, document
                    heapq.heappush(self._queue, (*order, next(self._serials), self._judge, (part, order, stream)))
                    return
                self._finished[part].add(part.videos[document])

    def _judge(self, part: Part, order: tuple[Any, ...], stream: Iterator[tuple[float, int]]) -> None:
        document = order[-1]
        if (part, document) not in self._seen and (place := self._matcher.place(part, document)):
            if place.score == -order[0]:
                self._take(part, order[2], place)
            else:
                entry = -place.score, *order[1:], next(self._serials), self._take, (part, order[2], place)
                heapq.heappush(self._queue, entry)
        self._seen.add((part, document))
        if len(self._matches) < self._top:
            self._advance(part, stream)

    def _take(self, part: Part, video: str, place: Place) -> None:
        """Add a place to the results, unless a better one is the same place."""
        taken = self._taken.setdefault(video, [])
        if taken and self._one_per_video:
            return
        match = WordMatch(
            video, place.score, *self._matcher.share_and_rarity(place), *self._matcher.passage(part, place)
        )
        for other_part, other, start, end in taken:
            if other_part is part and part.tracks[other.records[0]] == part.tracks[place.records[0]]:
                if len(place.spans) > 1 and not set(other.records).isdisjoint(place.records):
                    return
            # Subtitles repeat the speech, and each other.
            elif part.kind in SAID and other_part.kind in SAID and match.start < end and start < match.end:
                return
        taken.append((part, place, match.start, match.end))
        self._matches.append(match)
