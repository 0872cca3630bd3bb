"""Finding words in a store's transcripts."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from framebank.index.scoring.hits import Passage
from framebank.index.words.candidates import Pass, Scope, candidates, exact_pass, inexact_passes
from framebank.index.words.matching import NEAR, Matcher, Place
from framebank.index.words.part import Part
from framebank.index.words.part_files import PartFiles, UsedPart
from framebank.index.words.query import WordQuery
from framebank.index.words.spellings import near_terms, with_stored_plurals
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
    has_other_plurals: bool = False
    """Whether the match is that of a description with a singular for a plural, or the reverse."""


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
        parts, scopes = self._parts_and_scopes(tuple(kinds), videos)
        asked = with_stored_plurals(query, parts) if is_description else query
        matches = _Search(Matcher(asked, parts), scopes, top, one_per_video).run() if scopes else []
        return matches if asked is query else [match._replace(has_other_plurals=True) for match in matches]

    def record_count(self, kinds: Sequence[str]) -> int:
        """Return the number of records by which a word's rarity is measured."""
        return sum(len(part.starts) for part in self._parts_and_scopes(tuple(kinds), None)[0])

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
        if self._store.all_labels is not self._labels:  # which each refresh replaces
            self._follow_store()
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
    """Passes, candidates and places wait in one queue, so nothing is worked out that cannot be a result."""

    def __init__(self, matcher: Matcher, scopes: list[Scope], top: int, one_per_video: bool) -> None:
        self._matcher, self._scopes = matcher, scopes
        self._top, self._one_per_video = top, one_per_video
        # A match of several words is also in the window of the record before it.
        self._limit = min(top, sum([scope.records for scope in scopes])) * min(len(matcher.query.words), 3) + 2
        self._queue: list[tuple[float, tuple[Any, ...], int, Callable[..., None], tuple[Any, ...]]] = []
        self._serials = itertools.count()
        self._judged: dict[Part, set[int]] = defaultdict(set)
        self._finished: dict[Part, set[int]] = defaultdict(set)
        self._matches: list[WordMatch] = []
        self._taken_videos: set[str] = set()
        self._taken_records: dict[Part, set[int]] = defaultdict(set)
        self._said: dict[tuple[str, int], list[tuple[object, float, float]]] = defaultdict(list)
        """By video and minute, the track and times of each match in speech or subtitles."""
        self._may_repeat = not one_per_video and any(scope.part.kind == "subtitles" for scope in scopes)
        self._lowest_known = sum(NEAR)
        """Until other spellings are looked up, a lower score may not be a record's best."""

    def run(self) -> list[WordMatch]:
        queue, matches = self._queue, self._matches
        if first := exact_pass(self._matcher):
            self._begin(first)
        self._wait(sum(NEAR), (), self._queue_inexact_passes)
        while queue and len(matches) < self._top:
            _, _, _, action, arguments = heapq.heappop(queue)
            action(*arguments)
        queue.clear()  # which refers to this search
        return matches

    def _wait(self, bound: float, order: tuple[Any, ...], action: Callable[..., None], *arguments: Any) -> None:
        """Queue what may bring matches with scores up to `bound`, and then from this `tie_order` on."""
        heapq.heappush(self._queue, (-bound, order, next(self._serials), action, arguments))

    def _queue_inexact_passes(self) -> None:
        self._lowest_known = 0
        if not self._matcher.query.is_description:
            self._matcher.allow(near_terms(self._matcher.query, [scope.part for scope in self._scopes]))
        for asked in inexact_passes(self._matcher):
            self._wait(self._matcher.score(asked.grade, asked.points), (), self._begin, asked)

    def _begin(self, asked: Pass) -> None:
        query = asked.make_query()
        for scope in self._scopes:
            stream = candidates(self._matcher, asked, query, scope, self._limit, self._finished[scope.part])
            self._advance(scope.part, stream)

    def _advance(self, part: Part, stream: Iterator[tuple[float, int]]) -> None:
        """Queue a stream's next new candidate."""
        judged, finished = self._judged[part], self._finished[part]
        for bound, document in stream:
            if document < 0:
                self._wait(bound, part.tie_order(~document), self._advance, part, stream)
                return
            if document not in judged and not (finished and part.videos[document] in finished):
                order = part.tie_order(document)
                self._wait(bound, order, self._judge, part, bound, order, stream)
                return

    def _judge(self, part: Part, bound: float, order: tuple[Any, ...], stream: Iterator[tuple[float, int]]) -> None:
        _, video, _, _, document = order
        if self._one_per_video and video in self._taken_videos:
            self._finished[part].add(part.videos[document])
        elif document not in (judged := self._judged[part]):
            place = self._matcher.place(part, document)
            if (score := place.judgement.score if place else 0) >= self._lowest_known:
                judged.add(document)
                if place and score == bound:
                    self._take(part, video, place)
                elif place:
                    self._wait(score, order, self._take, part, video, place)
        self._advance(part, stream)

    def _take(self, part: Part, video: str, place: Place) -> None:
        """Add a place to the results, unless a better one is the same place."""
        if self._one_per_video and video in self._taken_videos:
            return
        if not (self._matcher.is_one_word or self._taken_records[part].isdisjoint(place.records)):
            return
        start, end, passage = self._matcher.passage(part, place)
        if self._may_repeat and part.kind in SAID and self._repeats(video, part, place.records[0], start, end):
            return
        self._taken_videos.add(video)
        self._taken_records[part].update(place.records)
        score, share, rarity, _ = place.judgement
        self._matches.append(WordMatch(video, score, share, rarity, start, end, passage))

    def _repeats(self, video: str, part: Part, document: int, start: float, end: float) -> bool:
        """Tell whether the speech or another track of subtitles has a match at this time, and else note this one."""
        track, first = (part.kind, part.tracks[document]), int(start // 60)
        minutes = [self._said[video, minute] for minute in range(first, min(int(end // 60), first + 60) + 1)]
        if any(other != track and start < ended and began < end for said in minutes for other, began, ended in said):
            return True
        for said in minutes:
            said.append((track, start, end))
        return False
