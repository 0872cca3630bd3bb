"""The places where words are said or written, as hits in videos or shots. This module imports no torch."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from framebank.errors import FramebankError
from framebank.index.fusion.evidence import LEAST_EVIDENCE, evidence_of
from framebank.index.scoring.hits import Hit
from framebank.index.search.asked_words import AskedWords
from framebank.index.search.shot_spans import GAP_SECONDS, ShotSpans, shot_spans
from framebank.pipeline.store.feature import Feature, some_of
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.transcripts import SAID, WRITTEN, Transcripts
from framebank.pipeline.store.video_ids import digests_of
from framebank.spelling import option

if TYPE_CHECKING:
    from framebank.index.words.searcher import WordMatch, WordSearcher

log = logging.getLogger("framebank")

NEAR_SECONDS = 3.0
"""What is at most this far apart is at the same moment."""
FIRST_PLACES = 1000
"""Words with more places than these are common, and are looked for only in the videos that can still be hits."""
GROWTH = 4
"""A search that has not gone deep enough is repeated with so many times the depth."""
_FIRST_EVIDENCE = 16
# A line on screen is timed to about this, so it is not taken to be in a shot that it overlaps by less.
_SCREEN_SLACK_SECONDS = 1.0
_KEPT_SELECTIONS = 4


class Found(NamedTuple):
    """The best places of some words, as hits in whole videos."""

    places: list[Hit]
    ceiling: float
    """A score that no place which is left out exceeds. It is 0 if none is."""


class Words:
    """A store's words, for as long as a library lives. It is false while the store has no folder for any."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._places: dict[tuple[frozenset[str] | None, tuple[Feature, ...]], Places] = {}
        self._snapshot: list[Feature] = []

    def __bool__(self) -> bool:
        return any(label.spec.has_words for label in self.store.all_labels.values())

    @property
    def features(self) -> list[Feature]:
        return Transcripts(self.store).features

    @functools.cached_property
    def searcher(self) -> "WordSearcher":
        from framebank.index.words.searcher import WordSearcher

        return WordSearcher(self.store)

    def among(self, ids: Iterable[str] | None, searched: Sequence[Feature]) -> "Places":
        """Return the places in these videos and shots, or all. They are in shots if the `searched` features are."""
        if (snapshot := self.store.content_features) != self._snapshot:
            self._snapshot, self._places = snapshot, {}
        key = None if ids is None else frozenset(ids), tuple(searched)
        places = self._places.pop(key, None) or Places(self, *key)
        self._places = dict(list(self._places.items())[1 - _KEPT_SELECTIONS :]) | {key: places}
        return places


class Places:
    """Finds words in some videos and shots of one snapshot of a store."""

    def __init__(self, words: Words, ids: frozenset[str] | None, searched: Sequence[Feature]) -> None:
        self._searcher, self._store, self._ids = words.searcher, words.store, ids
        self._with_shots = [feature for feature in searched if feature.spec.shots]
        self._kinds = Transcripts(self._store).kinds
        self._warned_of: set[str] = set()
        self._videos: frozenset[str] | None = None
        self.ids_by_feature: list[frozenset[str] | None] = [None] * len(searched)
        """For each searched feature, those of the ids that it has, or None for all."""
        if ids is not None:
            video_of = {feature: feature.videos_of(ids) for feature in (*searched, *self._store.content_features)}
            if missing := ids.difference(*video_of.values()):
                raise FramebankError(f"{self._store.path}: lacks {some_of(missing)}")
            self._videos = frozenset().union(*(held.values() for held in video_of.values()))
            self.ids_by_feature = [frozenset(video_of[feature]) for feature in searched]

    def check(self, asked: AskedWords) -> None:
        """Raise if the store lacks a kind of text that is asked for, and warn once of the videos that lack it.

        A plain search asks for none, and takes all kinds.
        """
        for words, kinds in zip(asked, (SAID, WRITTEN), strict=True):
            if words is not None and not set(kinds) & set(self._kinds):
                how = " or ".join(f"{option('text')} {kind}" for kind in kinds)
                what = "speech or subtitles" if kinds is SAID else "text on screen"
                raise FramebankError(f"{self._store.path}: has no {what}; extract with {how}")
        for kind, count in self.unread.items():
            is_searched = not asked or (asked.said if kind in SAID else asked.written) is not None
            if count and is_searched and kind not in self._warned_of:
                self._warned_of.add(kind)
                log.warning(
                    "%s: %s of the videos have not been extracted with %s yet, so those words are not searched",
                    self._store.path,
                    f"{count:,}",
                    f"{option('text')} {kind}",
                )

    @functools.cached_property
    def unread(self) -> dict[str, int]:
        """For each kind of text that the store has, how many of the videos have not been through its step."""
        features, counts = self._store.content_features, {}
        for kind in self._kinds:
            # A video that has only been listened to may be a sound file, which has no screen.
            others = (f for f in features if f.spec.step != kind and (kind in SAID or not f.spec.has_words))
            digests = np.concatenate([np.zeros(0, np.int64), *(feature.id_digests() for feature in others)])
            for feature in (feature for feature in features if feature.spec.step == kind and len(digests)):
                digests = digests[feature.numbers_of_ids(digests) < 0]
            if self._videos is not None and len(digests):
                digests = np.intersect1d(digests, digests_of(self._videos))
            counts[kind] = len(np.unique(digests))
        return counts

    def best(self, asked: AskedWords | str, top: int, every_place: bool = False, min_score: float = 0) -> list[Hit]:
        """Return the `top` best videos or shots, or with `every_place` moments, for words or for a plain text."""
        depth = min(top, FIRST_PLACES) if min_score > 0 else top
        while True:
            places, ceiling = self.found(asked, depth, one_per_video=not (every_place or self._with_shots))
            hits = self.as_moments(places) if every_place else best_of_each(self.in_units(places))
            hits = sorted((hit for hit in hits if hit.score >= max(ceiling, min_score)), key=by_rank)
            if len(hits) >= top or not ceiling or ceiling < min_score:
                return hits[:top]
            depth *= GROWTH

    def found(
        self, asked: AskedWords | str, depth: int, videos: Collection[str] | None = None, one_per_video: bool = False
    ) -> Found:
        """Return about the `depth` best places, in all selected videos or in some of them."""
        videos = self._videos if videos is None else videos
        if isinstance(asked, str):
            return _as_found(self._matches(asked, self._kinds, depth, videos, one_per_video, True), depth)
        sides = [(words, kinds) for words, kinds in zip(asked, (SAID, WRITTEN), strict=True) if words is not None]
        if len(sides) == 1:
            return _as_found(self._matches(*sides[0], depth, videos, one_per_video), depth)
        depth = max(depth, FIRST_PLACES)
        both = [_as_found(self._matches(*side, depth, videos), depth) for side in sides]
        # The side that has been found whole, if one has, says in which videos to look for all of the other.
        leading = int(both[1].ceiling < both[0].ceiling)
        best_other = max((place.score for place in both[1 - leading].places), default=0)
        ceiling = both[leading].ceiling and (both[leading].ceiling + best_other) / 2
        if both[1 - leading].ceiling:
            other = AskedWords(asked.said) if leading else AskedWords(None, asked.written)
            both[1 - leading] = Found(self.all_in(other, {place.video for place in both[leading].places}), 0)
        return Found(_together(both[0].places, both[1].places), ceiling)

    def all_in(self, asked: AskedWords, videos: Collection[str]) -> list[Hit]:
        """Return every place in some of the selected videos."""
        depth = FIRST_PLACES * GROWTH**2
        while (found := self.found(asked, depth, videos)).ceiling:
            depth *= GROWTH**2
        return found.places

    def evidence(
        self,
        text: str,
        best_by_picture: Callable[[], Collection[str]] | None = None,
        every_place: bool = False,
        least: float = LEAST_EVIDENCE,
    ) -> list[Hit]:
        """Return the videos or shots, or else the moments, whose words speak for a plain text, scored by how much.

        If they are more than `FIRST_PLACES`, so many of the best are returned, and those in the videos that
        `best_by_picture` gives.
        """

        def search(videos: Collection[str] | None) -> tuple[list[Hit], bool]:
            depth, one_per_video = _FIRST_EVIDENCE, not (every_place or self._with_shots)
            while True:
                matches = self._matches(text, self._kinds, depth, videos, one_per_video, True)
                records = self._searcher.record_count(self._kinds) if matches else 0
                places = [_as_hit(match, evidence_of(match, records)) for match in matches]
                is_cut = len(places) == depth and places[-1].score >= least
                if not is_cut or depth == FIRST_PLACES:
                    return [place for place in places if place.score >= least], is_cut
                depth = min(2 * GROWTH * depth, FIRST_PLACES)

        places, is_cut = search(self._videos)
        if is_cut and best_by_picture:
            places = list(dict.fromkeys(places + search(best_by_picture())[0]))
        return self.as_moments(places) if every_place else best_of_each(self.in_units(places))

    def shots_of(self, places: Sequence[Hit]) -> dict[str, ShotSpans]:
        """Return the shots of the places' videos, each from the first searched feature that has it."""
        shots: dict[str, ShotSpans] = {}
        for feature in self._with_shots:
            shots |= shot_spans(feature, {place.video for place in places} - shots.keys())
        return shots

    def has(self, hit: Hit) -> bool:
        """Tell whether a hit is in what is selected."""
        return self._ids is None or hit.video in self._ids or hit.id in self._ids

    def in_units(self, places: Sequence[Hit]) -> list[Hit]:
        """Return a hit for each selected shot or video that a place is in."""
        shots = self.shots_of(places)
        return [hit for place in places for hit in _in_shots(place, shots.get(place.video)) if self.has(hit)]

    def as_moments(self, places: Sequence[Hit]) -> list[Hit]:
        """Return the places that are in what is selected, each with its shots. None spans a shot that is not."""
        shots, moments = self.shots_of(places), []
        for place in places:
            stretches: list[list[Hit]] = []
            for part in filter(self.has, _in_shots(place, shots.get(place.video))):
                if not stretches or part.start - stretches[-1][-1].end > GAP_SECONDS:
                    stretches.append([])
                stretches[-1].append(part)
            for parts in stretches:
                spanned = tuple(part.id for part in parts) if len(parts) > 1 else None
                moments.append(parts[len(parts) // 2]._replace(start=parts[0].start, end=parts[-1].end, shots=spanned))
        return moments

    def _matches(
        self,
        words: str,
        kinds: Sequence[str],
        depth: int,
        videos: Collection[str] | None,
        one_per_video: bool = False,
        is_description: bool = False,
    ) -> "list[WordMatch]":
        if not kinds or (videos is not None and not videos):
            return []
        return self._searcher.find(
            words, kinds, depth, videos, one_per_video=one_per_video, is_description=is_description
        )


def by_rank(hit: Hit) -> float:
    """The key that sorts hits best first, and leaves equal ones in the order in which the word search gave them."""
    return -hit.score


def best_of_each(hits: Iterable[Hit]) -> list[Hit]:
    """Return the best hit of each video or shot, best first."""
    best: dict[tuple[str, str], Hit] = {}
    for hit in sorted(hits, key=by_rank):
        best.setdefault(hit.key, hit)
    return list(best.values())


def by_video(hits: Iterable[Hit]) -> dict[str, list[Hit]]:
    grouped = defaultdict(list)
    for hit in hits:
        grouped[hit.video].append(hit)
    return grouped


def _as_hit(match: "WordMatch", score: float) -> Hit:
    return Hit(score, match.video, match.video, match.start, match.end, passages=(match.passage,))


def _as_found(matches: "list[WordMatch]", depth: int) -> Found:
    return Found([_as_hit(match, match.score) for match in matches], matches[-1].score if len(matches) >= depth else 0)


def _together(said: list[Hit], written: list[Hit]) -> list[Hit]:
    """Return each said place that has a written one near it, with the best of those and the mean of the two scores."""
    places, written_by_video = [], by_video(written)
    for video, of_video in by_video(said).items():
        lines = sorted(written_by_video.get(video, ()), key=by_rank)
        start, end = np.array([(line.start, line.end) for line in lines]).reshape(-1, 2).T
        for place in of_video if lines else ():
            is_near = (start <= place.end + NEAR_SECONDS) & (end >= place.start - NEAR_SECONDS)
            if is_near.any():
                line = lines[is_near.argmax()]
                passages = (*(place.passages or ()), *(line.passages or ()))
                places.append(place._replace(score=(place.score + line.score) / 2, passages=passages))
    return places


def _in_shots(place: Hit, shots: ShotSpans | None) -> list[Hit]:
    """Return a place in the shot that has most of it or, if it is a line that stays on screen, in each of its shots.

    A place that is far from every shot stays one of the whole video.
    """
    if shots is None or not (overlaps := shots.overlaps(place.start, place.end)).max() >= -NEAR_SECONDS:
        return [place]
    stays = all(passage.kind in WRITTEN for passage in place.passages or ())
    is_in = stays & (overlaps >= np.minimum(_SCREEN_SLACK_SECONDS, shots.end - shots.start))
    is_in[overlaps.argmax()] = True
    if is_in.sum() == 1:
        first, last = shots.unbroken_around(int(overlaps.argmax()))
        if place.start < last and place.end > first:
            passages = tuple(p._replace(start=max(p.start, first), end=min(p.end, last)) for p in place.passages or ())
            place = place._replace(start=max(place.start, first), end=min(place.end, last), passages=passages)
        return [place._replace(id=shots.ids[is_in][0], is_shot=True)]
    return [
        place._replace(id=shot, is_shot=True, start=max(start, place.start), end=min(end, place.end))
        for shot, start, end in zip(*(column[is_in].tolist() for column in shots), strict=True)
    ]
