"""Choosing the videos to leave out. Each must be *held* by videos that are kept, which have all that it shows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from framebank.pipeline.store.feature import Feature

Span = tuple[float, float]

# Another frame rate or container moves a video's ends by about a frame.
_MOST_MISSING_SECONDS, _MOST_MISSING_SHARE = 0.5, 0.1
# Lining rows up can be off by this many of them. Rows that are closer together count as a second apart.
_ROWS_OF_ERROR = 1.5


@dataclass(frozen=True, eq=False)
class StoredVideo:
    """A video that may have a copy. `span` is all of it, in seconds of its file, or in rows unless `is_timed`."""

    id: str
    feature: Feature
    number: int
    span: Span
    row_seconds: float
    is_timed: bool

    @property
    def seconds(self) -> float:
        return self.span[1] - self.span[0]


class CopyMatch(NamedTuple):
    """Says that `spans` of `video` are in `holder`, where they come `offset` seconds later."""

    video: StoredVideo
    holder: StoredVideo
    offset: float
    spans: tuple[Span, ...]

    @property
    def offset_error(self) -> float:
        """How far off an offset can be that was found from rows."""
        return _ROWS_OF_ERROR * max(1, self.video.row_seconds, self.holder.row_seconds)

    @property
    def overlap(self) -> Span:
        """The span of the video that meets the holder at this offset."""
        return intersection(self.video.span, shifted(self.holder.span, -self.offset))

    @property
    def possible_span(self) -> Span:
        """All that the holder may turn out to hold. Rows often show less of an edited copy than there is."""
        start, end = self.overlap
        if sum(last - first for first, last in self.spans) < (end - start) / 2:
            start, end = self.spans[0][0], self.spans[-1][1]
        return intersection(self.video.span, (start - self.offset_error, end + self.offset_error))

    def reversed(self) -> "CopyMatch":
        """Return the same match with the video and its holder exchanged."""
        return CopyMatch(
            self.holder, self.video, -self.offset, tuple(shifted(span, self.offset) for span in self.spans)
        )

    def followed_by(self, onward: "CopyMatch") -> "CopyMatch":
        """Return the match of this video with the holder's holder, given the match `onward` between those two."""
        start, end = shifted((onward.spans[0][0], onward.spans[-1][1]), -self.offset)
        spans = (intersection(span, (start, end)) for span in self.spans)
        return CopyMatch(self.video, onward.holder, self.offset + onward.offset, tuple(s for s in spans if s[0] < s[1]))


Confirm = Callable[[CopyMatch], CopyMatch | None]
"""Returns what really holds of a match that rows suggest, if anything does."""


def redundant_videos(
    videos: Sequence[StoredVideo], suggested: Iterable[CopyMatch], confirm: Confirm
) -> dict[StoredVideo, list[CopyMatch]]:
    """Return those of `videos` that can be left out, each with the matches that cover it.

    Of videos that hold each other the longest stays, and then the first by id. A holder that is not one of `videos`
    always stays.
    """
    choice = _Choice(suggested, confirm)
    best_first = sorted(videos, key=_rank)
    # First a video may rely only on better ones, which are settled. So a group of copies costs one comparison each.
    choice.unsettled = set(videos)
    for video in best_first:
        choice.unsettled.remove(video)
        choice.try_leaving_out(video)
    # What is left may be held by a later video, such as a sharper copy, or by several together.
    while sum(choice.try_leaving_out(video) for video in reversed(best_first) if video not in choice.held):
        pass
    return choice.held


class _Choice:
    """The videos that are left out so far. Each is confirmed against kept videos, never through a chain of copies."""

    def __init__(self, suggested: Iterable[CopyMatch], confirm: Confirm) -> None:
        self.held: dict[StoredVideo, list[CopyMatch]] = {}
        self.unsettled: set[StoredVideo] = set()
        self._confirm = confirm
        self._confirmed: dict[tuple[StoredVideo, StoredVideo], CopyMatch | None] = {}
        self._dependants: dict[StoredVideo, set[StoredVideo]] = defaultdict(set)
        self._suggested: dict[StoredVideo, list[CopyMatch]] = defaultdict(list)
        for match in suggested:
            self._suggested[match.video].append(match)

    def try_leaving_out(self, video: StoredVideo) -> bool:
        """Leave a video out, if other kept videos hold it and all that was left out on its account."""
        if not (matches := self._holding(video)):
            return False
        self.held[video] = matches
        changes = {video: matches}
        for dependant in sorted(self._dependants[video], key=_rank):
            if any(match.holder is video for match in self.held[dependant]):
                changes[dependant] = self._holding(dependant)
                if not changes[dependant]:
                    del self.held[video]
                    return False
        self.held |= changes
        for changed, matches in changes.items():
            for match in matches:
                self._dependants[match.holder].add(changed)
        return True

    def _holding(self, video: StoredVideo) -> list[CopyMatch]:
        """Return confirmed matches with kept videos that cover a video, or none as soon as they cannot."""
        candidates, confirmed = self._candidates(video), list[CopyMatch]()
        while not _covers(video, spans := [span for match in confirmed for span in match.spans]):
            if not _covers(video, [*spans, *(match.possible_span for match in candidates)]):
                return []
            match = candidates.pop(0)
            if _seconds_of([*spans, match.possible_span]) > _seconds_of(spans):
                if (key := (video, match.holder)) not in self._confirmed:
                    self._confirmed[key] = self._confirm(match)
                confirmed += filter(None, [self._confirmed[key]])
        return confirmed

    def _candidates(self, video: StoredVideo) -> list[CopyMatch]:
        """Return a match with each kept video that is paired with this one, or holds one that is. The longest lead."""
        direct = [*self.held.get(video, ()), *self._suggested[video]]
        indirect = [match.followed_by(onward) for match in direct for onward in self.held.get(match.holder, ())]
        by_holder: dict[StoredVideo, CopyMatch] = {}
        for match in (*direct, *sorted(indirect, key=lambda match: -_seconds_of(match.spans))):
            holder = match.holder
            if match.spans and holder is not video and holder not in self.held and holder not in self.unsettled:
                by_holder.setdefault(holder, match)
        return sorted(by_holder.values(), key=lambda m: (-round(_seconds_of([m.possible_span]), 1), _rank(m.holder)))


def intersection(span: Span, other: Span) -> Span:
    """Return what two spans share. If nothing, it does not end after its start."""
    return max(span[0], other[0]), min(span[1], other[1])


def shifted(span: Span, seconds: float) -> Span:
    return span[0] + seconds, span[1] + seconds


def _rank(video: StoredVideo) -> tuple[float, str]:
    return -round(video.seconds, 1), video.id


def _covers(video: StoredVideo, spans: Sequence[Span]) -> bool:
    missing = video.seconds - _seconds_of(intersection(span, video.span) for span in spans)
    return bool(spans) and missing <= min(_MOST_MISSING_SECONDS, _MOST_MISSING_SHARE * video.seconds)


def _seconds_of(spans: Iterable[Span]) -> float:
    """Return the length of the spans' union."""
    seconds, reached = 0.0, -float("inf")
    for start, end in sorted(spans):
        seconds += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return seconds
