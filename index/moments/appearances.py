"""Finding every appearance of a text in videos, without a head."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from framebank.index.moments.loops import peaks
from framebank.index.moments.segments import SLIVER_SECONDS, Segmenter, TimeSteps
from framebank.index.scoring.rule import BEST_ROW_WEIGHT
from framebank.index.scoring.timelines import Timelines

# A neighbour joins a segment if it is lower by at most this share of the segment's height above the video's mean.
_JOINED_WITHIN = 0.35
# Heights are counted from this far above the mean, since what stands out less is noise.
_LOWEST_HEIGHT = 0.015
_MAX_LAPSE_SECONDS = 6
# The cosine distance between two rows from which there may be a cut between them.
_CUT_CHANGE = 0.25
# A neighbour that is lower by at most this share of a score's size continues it, and loses `_CONTINUATION_LOSS`.
_CONTINUES_WITHIN = 0.1
_CONTINUATION_LOSS = 0.25
_LEAST_SIZE = 0.25
# Rows are stored in fp16 and decoded from lossy video, so a still picture's scores differ by about this much.
_SAME_SCORE = 5e-4


class Moments(NamedTuple):
    """Spans of one video in seconds, with their scores."""

    start: np.ndarray
    end: np.ndarray
    scores: np.ndarray

    def take(self, which: np.ndarray | slice) -> "Moments":
        return Moments(self.start[which], self.end[which], self.scores[which])


def appearances(timelines: Timelines) -> list[tuple[Moments, ...]]:
    """Divide videos whose rows have times into moments. Return each video's for each query, in the order of time.

    A moment scores a blend of its best row and the mean of its rows, so never more than the video's best row.
    """
    if not timelines.videos:
        return []
    memo = {} if timelines.memo is None else timelines.memo
    if "segmenter" not in memo:
        memo["segmenter"] = Segmenter(timelines)
    return list(zip(*(_moments(memo["segmenter"], scores) for scores in timelines.scores), strict=True))


def _moments(segmenter: Segmenter, row_scores: np.ndarray) -> list[Moments]:
    """Return each video's moments for a query that has these scores for the rows."""
    steps, scores = segmenter.steps, segmenter.steps.means(row_scores)
    seconds, weighted = steps.seconds, scores * steps.seconds

    def means_from(firsts: np.ndarray) -> np.ndarray:
        return np.add.reduceat(weighted, firsts) / np.add.reduceat(seconds, firsts)

    firsts, video_means = segmenter.cuts(scores), steps.per_step(means_from(steps.bounds[:-1]))
    levels = means_from(firsts)
    owners = _peaks(levels, _JOINED_WITHIN * (levels - video_means[firsts] - _LOWEST_HEIGHT), steps.after_gap[firsts])
    firsts = firsts[np.append(True, owners[1:] != owners[:-1])]
    firsts = _without_lapses(steps, segmenter.changes, firsts, means_from(firsts) - video_means[firsts])

    means = means_from(firsts)
    best = np.maximum(means, np.maximum.reduceat(np.where(seconds < SLIVER_SECONDS, -np.inf, scores), firsts))
    ends = steps.end[np.append(firsts[1:], len(seconds)) - 1]
    moments = Moments(steps.start[firsts], ends, BEST_ROW_WEIGHT * best + (1 - BEST_ROW_WEIGHT) * means)
    has_length = moments.end > moments.start
    moments, bounds = moments.take(has_length), firsts[has_length].searchsorted(steps.bounds)
    return [moments.take(slice(*of_video)) for of_video in itertools.pairwise(bounds.tolist())]


def _without_lapses(steps: TimeSteps, step_changes: np.ndarray, firsts: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Join two good segments and a short, weaker one between them, if the three are one shot.

    A model can lose sight of what is still there, as when it turns away. `heights` are scores less the video's mean.
    """
    # The change at each segment's start. Only the segments that have one on each side can be lapses.
    changes = np.where(steps.after_gap[firsts], np.inf, step_changes[firsts])
    inner = np.maximum(changes[1:-1], changes[2:])
    # The first and last step of a video are no sign of a cut.
    changes = np.append(changes, 0)
    changes[firsts.searchsorted(steps.bounds)] = 0
    outer, starts = np.maximum(changes[:-3], changes[3:]), steps.start[firsts]
    is_lapse = np.minimum(heights[:-2], heights[2:]) > np.maximum(heights[1:-1], 0)
    is_lapse &= starts[2:] - starts[1:-1] <= _MAX_LAPSE_SECONDS
    is_lapse &= (inner < _CUT_CHANGE) & (outer > np.maximum(2 * inner, _CUT_CHANGE))
    is_kept = np.ones(len(firsts), bool)
    is_kept[1:-1] &= ~is_lapse
    is_kept[2:] &= ~is_lapse
    return firsts[is_kept]


def once_each(moments: Moments) -> Moments:
    """Lower the score of each moment that only continues a better one.

    A video that matches throughout has no background to tell an appearance from, and is divided all the same. Its
    best moment then stands for it, and its other moments do not crowd out other videos.
    """
    after_gap, sizes = moments.start > np.append(np.inf, moments.end)[:-1] + SLIVER_SECONDS, size_of(moments.scores)
    continues = _peaks(moments.scores, _CONTINUES_WITHIN * sizes, after_gap) != np.arange(len(sizes))
    return moments._replace(scores=moments.scores - _CONTINUATION_LOSS * sizes * continues)


def size_of(scores: float | np.ndarray) -> Any:
    """Return a score's size for relative tolerances. It has a floor, as a good penalised score can be 0 or less."""
    return np.maximum(scores, _LEAST_SIZE)


def _peaks(values: np.ndarray, tolerances: np.ndarray, after_gap: np.ndarray) -> np.ndarray:
    """Return the position of each value's peak. A peak takes the values that are lower by at most its tolerance."""
    return peaks(values, values - np.maximum(tolerances, _SAME_SCORE), after_gap)
