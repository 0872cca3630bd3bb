"""Telling which moments of a video match a query, where the user gives no threshold and no count."""

import heapq
import math

import numpy as np

from framebank.heads.moments.spans import suppressed
from framebank.index.moments.appearances import Moments, appearances, size_of
from framebank.index.moments.segments import SLIVER_SECONDS
from framebank.index.moments.sequences import sequences
from framebank.index.scoring.hits import Hit
from framebank.index.scoring.timelines import Timelines

# A moment matches if it is below the video's best by at most this share of the way down to the video's mean.
_SHARE_OF_HEIGHT = 0.25
# In a video that matches throughout, best and mean are close, so a moment may always be this share of the best lower.
_SHARE_OF_SIZE = 0.04
_MAX_MOMENTS = 1000


def matching_moments(timelines: Timelines, within: float = math.inf) -> dict[str, list[Hit]]:
    """Return each video's matching moments in the order of time, for one query or for a sequence of texts.

    A video is taken to match, so its best moment is among them. There are none if its rows have no times.
    """
    hits, timed = {video: list[Hit]() for video in timelines.videos}, timelines.only(timelines.have_times)
    means = np.add.reduceat(timed.scores.mean(0, float), timed.bounds[:-1]) / np.diff(timed.bounds)
    for video, clauses, mean in zip(timed.videos, appearances(timed), means.tolist(), strict=True):
        if len(clauses) > 1:
            hits[video] = _best_in_order(_near_the_best(video, sequences(clauses, within), mean))
        else:
            hits[video] = _best_in_order(_joined(_near_the_best(video, clauses[0], mean)))
    return hits


def matching_head_moments(hits: list[Hit]) -> list[Hit]:
    """Return the matching ones of a moment head's hits in one video, which may overlap and score from 0 up."""
    if not hits:
        return []
    spans, scores = np.array([(hit.start, hit.end) for hit in hits]), np.array([hit.score for hit in hits])
    kept = np.array(suppressed(spans, scores, 0, len(hits)))
    return _best_in_order(_near_the_best(hits[0].video, Moments(spans[kept, 0], spans[kept, 1], scores[kept]), 0))


def _near_the_best(video: str, moments: Moments, mean: float) -> list[Hit]:
    best = moments.scores.max(initial=-1)
    near = moments.take(moments.scores >= best - max(_SHARE_OF_HEIGHT * (best - mean), _SHARE_OF_SIZE * size_of(best)))
    columns = (column.tolist() for column in near)
    return [Hit(score, video, video, start, end) for start, end, score in zip(*columns, strict=True)]


def _joined(hits: list[Hit]) -> list[Hit]:
    """Make one hit of those that touch, with the score of the best. They must be in the order of time."""
    joined: list[Hit] = []
    for hit in hits:
        if joined and hit.start <= joined[-1].end + SLIVER_SECONDS:
            earlier = joined.pop()
            hit = hit._replace(score=max(earlier.score, hit.score), start=earlier.start)
        joined.append(hit)
    return joined


def _best_in_order(hits: list[Hit]) -> list[Hit]:
    return sorted(heapq.nlargest(_MAX_MOMENTS, hits), key=lambda hit: hit.start)
