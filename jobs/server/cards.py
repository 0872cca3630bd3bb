"""What the page shows of a search: the hits, each video's matching moments, and which picture stands for each.

Everything here runs in the service's thread.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from framebank.errors import UsageError
from framebank.index.moments.matching import matching_head_moments, matching_moments
from framebank.index.moments.query import MomentQuery
from framebank.index.scoring.exact import Hit
from framebank.index.search.spaces import Like, Query, Space
from framebank.jobs.server.media import version_of
from framebank.jobs.server.service import RankingChoice, Service
from framebank.pipeline.sources.stored import newest_place
from framebank.pipeline.store.feature import Feature

# Playback opens at a hit's start if the first frame that the model saw of it follows within this time.
_LEAD_SECONDS = 1.0
_HEAD_CANDIDATES = 100


class PageQuery(NamedTuple):
    """A query with all that the page can add to it."""

    query: Query
    choice: RankingChoice
    then: tuple[str, ...] = ()
    within: float | None = None

    @property
    def parts(self) -> list[Query]:
        return [self.query, *self.then]

    def for_locating(self, top: int) -> MomentQuery:
        if not isinstance(self.query, str):
            raise UsageError("moments and sequences are found for texts only")
        return MomentQuery.of(self.query, self.then, top, None, self.within)


def results(service: Service, asked: PageQuery, as_moments: bool, top: int) -> dict[str, Any]:
    """Search or locate, and return the hits with what a card needs, and the choices as they were applied."""
    choice = asked.choice
    if as_moments or asked.then or service.is_moment_head(choice.head):
        spaces, reranker = [service.locator(choice).space], None
        hits = service.located(choice, asked.for_locating(top + 1))
    else:
        ranker = service.ranker(choice)
        spaces, reranker = [space for space, _ in ranker.members], ranker.reranker
        hits = service.ranked(choice, [asked.query], top + 2)[0]
        hits = [hit for hit in hits if not _is_the_query(hit, asked.query)]
    all_spaces = [*filter(None, [reranker]), *spaces]
    features = [space.frame_space.feature for space in all_spaces]
    videos = {video: _Video(service, features, video) for video in {hit.video for hit in hits[:top]}}
    texts = [part for part in asked.parts if isinstance(part, str)]
    parts_read = {text: min((space.part_read(text) for space in all_spaces), key=len) for text in texts}
    return {
        "hits": [videos[hit.video].card(hit, bool(asked.then)) for hit in hits[:top]],
        "more": len(hits) > top,
        "model": None if choice.head else spaces[0].name,
        "rerank": reranker and reranker.name,
        "cut_texts": [read for text, read in parts_read.items() if len(read) < len(text.rstrip())],
    }


def moments(service: Service, asked: PageQuery, videos: Sequence[str]) -> list[dict[str, Any]]:
    """Return the matching moments of those of the videos that are offered, and that have rows to tell by."""
    service.check_query(asked.query)
    space = frame_space(service, asked.choice)
    if isinstance(asked.query, str) and not space.has_text_side:
        return []
    within = asked.for_locating(1).within if asked.then else math.inf
    videos = [video for video in videos if service.offer.has(video) and video in space.feature]
    if service.is_moment_head(asked.choice.head):
        locator, query = service.locator(asked.choice), asked.for_locating(_HEAD_CANDIDATES)
        found = [matching_head_moments(locator.find(query, video)) for video in videos]
    else:
        parts = space.encode(asked.parts)
        found = [matching_moments(space, parts, video, within) for video in videos]
    return [
        _Video(service, [space.feature], video).with_moments(hits, bool(asked.then))
        for video, hits in zip(videos, found, strict=True)
    ]


def frame_space(service: Service, choice: RankingChoice) -> Space:
    """Return the space whose rows say where in a video a match is: the reranker's, or else the ranking's own."""
    if service.is_moment_head(choice.head):
        return service.locator(choice).space
    ranker = service.ranker(choice)
    return (ranker.reranker or ranker.members[0][0]).frame_space


def _is_the_query(hit: Hit, query: Query) -> bool:
    """Tell whether a hit is the stored video that is asked with, or its shot at that time."""
    if not isinstance(query, Like):
        return False
    return hit.id == query.id or (hit.video == query.id and hit.start <= (query.time or 0) <= hit.end)


class _Video:
    """One video's version and the times of its rows, from the first of `features` that has it."""

    def __init__(self, service: Service, features: Sequence[Feature], video: str) -> None:
        self._video = video
        self._version = _version_of_rows(service.library.store.features, features, video)
        feature = next(feature for feature in features if video in feature)
        _, self._start, self._end, _ = feature[video]
        is_by_keyframes = feature.spec.sampling.kind == "keyframes"
        self._seen_times = self._start if is_by_keyframes else (self._start + self._end) / 2

    def card(self, hit: Hit, is_sequence: bool) -> dict[str, Any]:
        """Return a hit as JSON, with the video's version, the time of its thumbnail and the time to play it from."""
        seen = self._seen_times[(self._seen_times >= hit.start) & (self._seen_times < hit.end)].tolist()
        start = 0 if math.isnan(hit.start) else hit.start
        seen = seen or [start]
        # The middle of a sequence may lie between its parts.
        shown_at = seen[0 if is_sequence else (len(seen) - 1) // 2]
        opens_at = start if seen[0] - start <= _LEAD_SECONDS else seen[0]
        return hit.to_json() | {
            "version": self._version,
            "shown_at": round(shown_at, 6),
            "opens_at": round(opens_at, 6),
        }

    def with_moments(self, hits: list[Hit], is_sequence: bool) -> dict[str, Any]:
        """Return the video as JSON, with these moments and the span that has rows."""
        span = {"start": float(self._start.min()), "end": float(self._end.max())} if hits else {}
        cards = [self.card(hit, is_sequence) for hit in hits]
        return {"video": self._video, "version": self._version, "moments": cards} | span


def _version_of_rows(all_features: Sequence[Feature], features: Sequence[Feature], video: str) -> str | None:
    """Return the version of the file that the video's rows in `features` were made from, if its file is known.

    Until a job that replaces a video ends, the features that it does not fill keep their rows of the old content.
    """
    newest = newest_place(all_features, video)
    if newest is None:
        return None
    for feature in features:
        own = (newest_place([feature], video) or newest).state
        # A sampled fingerprint and a full one differ for the same content too.
        is_comparable = own.sampled == newest.state.sampled
        if own.size != newest.state.size or (is_comparable and own.fingerprint != newest.state.fingerprint):
            return version_of(own)
    return version_of(newest.state)
