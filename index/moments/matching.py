"""Telling which moments of a video match a query, where the user gives no threshold and no count."""

import math

import numpy as np

from framebank.heads.moments.spans import suppressed
from framebank.index.moments.appearances import Moments, appearances, size_of
from framebank.index.moments.segments import SLIVER_SECONDS
from framebank.index.moments.sequences import sequences
from framebank.index.scoring.hits import Hit
from framebank.index.search.spaces import Embedded, Space

# A moment matches if it is below the video's best by at most this share of the way down to the video's mean.
_SHARE_OF_HEIGHT = 0.25
# In a video that matches throughout there is no such way, so it may always be lower by this share of the best's size.
_SHARE_OF_SIZE = 0.04
_MAX_MOMENTS = 1000


def matching_moments(space: Space, parts: Embedded, video: str, within: float = math.inf) -> list[Hit]:
    """Return a video's matching moments in the order of time, for one query or for a sequence of texts.

    The video is taken to match, so its best moment is among them. There are none if its rows have no times.
    """
    rows, scores = space.timeline(parts, video)
    if not rows.has_times:
        return []
    of_parts = [appearances(rows, part_scores) for part_scores in scores]
    if len(of_parts) > 1:
        moments = _near_the_best(sequences(of_parts, within), scores.mean())
    else:
        moments = _neighbours_joined(_near_the_best(of_parts[0], scores.mean()))
    return _as_hits(video, moments)


def matching_head_moments(hits: list[Hit]) -> list[Hit]:
    """Do the same with a moment head's hits in one video, which may overlap, and whose scores begin at 0."""
    if not hits:
        return []
    spans, scores = np.array([(hit.start, hit.end) for hit in hits]), np.array([hit.score for hit in hits])
    kept = np.array(suppressed(spans, scores, 0, len(hits)))
    return _as_hits(hits[0].video, _near_the_best(Moments(spans[kept, 0], spans[kept, 1], scores[kept]), 0))


def _near_the_best(moments: Moments, mean: float) -> Moments:
    best = moments.scores.max(initial=-1)
    return moments.take(moments.scores >= best - max(_SHARE_OF_HEIGHT * (best - mean), _SHARE_OF_SIZE * size_of(best)))


def _neighbours_joined(moments: Moments) -> Moments:
    """Make one moment of those that touch, with the score of the best. They must be in the order of time."""
    firsts = np.flatnonzero(moments.start > np.append(-np.inf, moments.end[:-1]) + SLIVER_SECONDS)
    ends, scores = np.maximum.reduceat(moments.end, firsts), np.maximum.reduceat(moments.scores, firsts)
    return Moments(moments.start[firsts], ends, scores)


def _as_hits(video: str, moments: Moments) -> list[Hit]:
    moments = moments.take(np.argsort(-moments.scores)[:_MAX_MOMENTS])
    columns = (column.tolist() for column in moments.take(np.argsort(moments.start)))
    return [Hit(score, video, video, start, end) for start, end, score in zip(*columns, strict=True)]
