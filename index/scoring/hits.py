"""What a search finds: hits for users, and the same as arrays while they are being ranked."""

import functools
import gc
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from framebank.pipeline.store.video_ids import digests_of


class Passage(NamedTuple):
    """Words of a video that match a query: a record, or a few that follow each other."""

    kind: str
    """speech, subtitles or screen."""
    start: float
    end: float
    text: str
    marks: tuple[tuple[int, int], ...] = ()
    """Where in `text` each matched word begins and ends, in code points."""


class Hit(NamedTuple):
    """A video or shot that matches a query, with the span of the match in seconds (NaN if unknown).

    Hits compare by score and then by id, so `sorted(hits, reverse=True)` ranks them.
    """

    score: float
    id: str
    """The id of the shot if the feature has shots, and otherwise that of the video."""
    video: str
    start: float
    end: float
    is_shot: bool = False
    metadata: dict[str, str] | None = None
    """The video's columns, with the shot's own laid over them, if there are any."""
    shots: tuple[str, ...] | None = None
    """All the shots that a moment spans, if they are several. `id` is then the one at its middle."""
    passages: tuple[Passage, ...] | None = None
    """What is said or written there, if words have matched."""

    @classmethod
    def of(
        cls, video: str, score: float, start: float = math.nan, end: float = math.nan, shot: str | None = None
    ) -> "Hit":
        """Return a hit in a video, or in one of its shots, as a user's `Scorer` gives them."""
        return cls(score, video if shot is None else shot, video, start, end, shot is not None)

    def __hash__(self) -> int:
        return hash((self.score, *self.key, self.start, self.end))

    @property
    def text(self) -> str | None:
        """The text of the passages that matched, if any did."""
        return " | ".join(passage.text for passage in self.passages) if self.passages else None

    @property
    def shot_text(self) -> str:
        """Return the hit's cell in a table's column of shots: its shot, or the first and last of several."""
        if self.shots:
            return f"{self.shots[0]} to {self.shots[-1]}"
        return self.id if self.is_shot else ""

    @property
    def key(self) -> tuple[str, str]:
        """Both ids are needed, because shots of different videos can share an id."""
        return self.id, self.video

    def with_whole_sentences(self) -> "Hit":
        """Return the hit as it is cut out: with all of what is said in it, since a word's own time is an estimate."""
        said = [passage for passage in self.passages or () if passage.kind != "screen"]
        if not said:
            return self
        return self._replace(start=min(self.start, *(p.start for p in said)), end=max(self.end, *(p.end for p in said)))

    def to_json(self) -> dict[str, Any]:
        """Return the hit as JSON values, with None for an unknown time."""
        start, end = (None if math.isnan(seconds) else round(seconds, 6) for seconds in (self.start, self.end))
        values: dict[str, Any] = {"video": self.video, "score": self.score, "start": start, "end": end}
        values |= {"shot": self.id} if self.is_shot else {}
        values |= {"shots": list(self.shots)} if self.shots else {}
        if self.passages:
            values |= {"text": self.text, "passages": [passage._asdict() for passage in self.passages]}
        return values | ({"metadata": self.metadata} if self.metadata else {})


class Matches(NamedTuple):
    """One query's videos or shots in no order, with an array for each field of their hits.

    They refer to no snapshot or table, so those of any scorers, sub-indexes and machines can be joined.
    """

    scores: np.ndarray
    videos: np.ndarray
    shots: np.ndarray
    """The shots' ids. A whole video has None."""
    video_digests: np.ndarray
    shot_digests: np.ndarray
    """A whole video has 0."""
    start: np.ndarray
    end: np.ndarray

    @classmethod
    def named(cls, videos: Sequence[str], shots: Sequence[str | None]) -> "Matches":
        """Return these videos or shots, with no scores and no times yet."""
        scores, times = np.full(len(videos), -np.inf), np.full(len(videos), np.nan)
        shot_digests = digests_of(shot or "" for shot in shots) * np.fromiter(map(bool, shots), bool)
        names = np.array(videos, object), np.array(shots, object)
        return cls(scores, *names, digests_of(videos), shot_digests, times, times)

    @classmethod
    def of(cls, hits: Sequence[Hit]) -> "Matches":
        scores, start, end = np.array([(hit.score, hit.start, hit.end) for hit in hits], float).reshape(-1, 3).T
        named = cls.named([hit.video for hit in hits], [hit.id if hit.is_shot else None for hit in hits])
        return named._replace(scores=scores, start=start, end=end)

    @classmethod
    def joined(cls, lists: "Sequence[Matches]") -> "Matches":
        if len(lists) < 2:
            return lists[0] if lists else cls.named([], [])
        return cls(*map(np.concatenate, zip(*lists, strict=True)))

    @property
    def keys(self) -> np.ndarray:
        return unit_keys(self.video_digests, self.shot_digests)

    @property
    def ids(self) -> np.ndarray:
        """The id of each shot, or else of the video."""
        return np.where(self.shot_digests == 0, self.videos, self.shots)

    def take(self, which: np.ndarray | slice) -> "Matches":
        return Matches(*(column[which] for column in self))

    def split(self, counts: list[int]) -> "list[Matches]":
        """Cut the matches of several queries apart, given how many each has."""
        return [self.take(slice(*span)) for span in itertools.pairwise(itertools.accumulate(counts, initial=0))]

    def best(self, top: int) -> "Matches":
        """Return the `top` best, and all that tie with the last of them."""
        return self if len(self.scores) <= top else self.take(contenders(self.scores, top))

    def hits(self, top: int) -> list[Hit]:
        """Return the `top` best as hits, best first."""
        best = contenders(self.scores, top)
        ranked = self.take(best[np.argsort(-self.scores[best])])
        columns = ranked.scores, ranked.ids, ranked.videos, ranked.start, ranked.end, ranked.shot_digests != 0
        nothing = itertools.repeat(None)
        # `Hit(...)` runs Python code, which for a million hits takes as long as finding them.
        hits = list(map(_new_hit, zip(*(column.tolist() for column in columns), *[nothing] * 3, strict=False)))
        if (ranked.scores[1:] == ranked.scores[:-1]).any():
            hits.sort(reverse=True)
        return hits[:top]


_new_hit = functools.partial(tuple.__new__, Hit)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause Python's garbage collector while many hits are made. It would visit all of torch's objects many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def unit_keys(video_digests: np.ndarray, shot_digests: np.ndarray) -> np.ndarray:
    """Return a number for each video or shot that is the same in every feature. A video's is its digest."""
    # The factor keeps a shot apart from the one whose id and video's id are the other way round.
    return video_digests + 3 * shot_digests


def contenders(scores: np.ndarray, top: int) -> np.ndarray:
    """Return the positions of the `top` highest scores, and of all that tie with the lowest of them."""
    cutoff = np.partition(scores, -top)[-top] if len(scores) > top else -np.inf
    return np.flatnonzero(scores >= cutoff)


def merged(searches: Iterable[list[Matches]], top: int) -> list[Matches]:
    """Return each query's `top` best matches, given its matches in each of several searches of different videos."""
    return [Matches.joined(lists).best(top) for lists in zip(*searches, strict=True)]
