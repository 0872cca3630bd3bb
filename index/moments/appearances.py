"""Finding every appearance of a text in one video, without a head."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from framebank.index.moments.segments import SLIVER_SECONDS, Steps, picture_changes, segment_bounds
from framebank.index.scoring.rule import BEST_ROW_WEIGHT
from framebank.index.scoring.threads import one_torch_thread
from framebank.pipeline.store.entries import Rows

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

    def take(self, which: np.ndarray) -> "Moments":
        return Moments(self.start[which], self.end[which], self.scores[which])


@one_torch_thread()
def appearances(rows: Rows, scores: np.ndarray) -> Moments:
    """Divide a video into moments for a text, in the order of time. `scores` are the text's row scores.

    A moment scores a blend of its best row and the mean of its rows, so never more than the video's best row.
    """
    steps = Steps.of(rows)
    step_scores, seconds = steps.means(scores), steps.seconds

    def means_from(firsts: np.ndarray) -> np.ndarray:
        return np.add.reduceat(step_scores * seconds, firsts) / np.add.reduceat(seconds, firsts)

    firsts = segment_bounds(rows.features, steps, step_scores)[:-1]
    video_mean = np.average(step_scores, weights=seconds)
    peaks = _peaks(
        means_from(firsts),
        steps.after_gap[firsts],
        lambda level: _JOINED_WITHIN * (level - video_mean - _LOWEST_HEIGHT),
    )
    firsts = firsts[np.diff(peaks, prepend=-1) != 0]
    firsts = _without_lapses(rows, steps, firsts, means_from(firsts) - video_mean)

    means = means_from(firsts)
    best = np.maximum(means, np.maximum.reduceat(np.where(seconds < SLIVER_SECONDS, -np.inf, step_scores), firsts))
    ends = steps.end[np.append(firsts[1:], len(seconds)) - 1]
    moments = Moments(steps.start[firsts], ends, BEST_ROW_WEIGHT * best + (1 - BEST_ROW_WEIGHT) * means)
    return moments.take(moments.end > moments.start)


def _without_lapses(rows: Rows, steps: Steps, firsts: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Join two good segments and a short, weaker one between them, if the three are one shot.

    A model can lose sight of what is still there, as when it turns away. `heights` are scores less the video's mean.
    """
    # The change at each segment's start, and at the video's end. The ends of the video say nothing.
    changes = np.pad(picture_changes(rows.features, steps, firsts[1:]), 1)
    changes[:-1][steps.after_gap[firsts]] = np.inf
    middles = np.arange(1, len(firsts) - 1)
    sides = np.minimum(heights[middles - 1], heights[middles + 1])
    inner = np.maximum(changes[middles], changes[middles + 1])
    outer = np.maximum(changes[middles - 1], changes[middles + 2])
    is_short = steps.start[firsts[middles + 1]] - steps.start[firsts[middles]] <= _MAX_LAPSE_SECONDS
    is_one_shot = (inner < _CUT_CHANGE) & (outer > np.maximum(2 * inner, _CUT_CHANGE))
    lapses = middles[(sides > np.maximum(heights[middles], 0)) & is_short & is_one_shot]
    return np.delete(firsts, np.append(lapses, lapses + 1))


def once_each(moments: Moments) -> Moments:
    """Lower the score of each moment that only continues a better one.

    A video that matches throughout has no background to tell an appearance from, and is divided all the same. Its
    best part then stands for it, and its other parts do not crowd out other videos.
    """
    after_gap = np.append(False, moments.start[1:] > moments.end[:-1] + SLIVER_SECONDS)
    peaks = _peaks(moments.scores, after_gap, lambda score: _CONTINUES_WITHIN * size_of(score))
    losses = np.where(peaks == np.arange(len(peaks)), 0, _CONTINUATION_LOSS * size_of(moments.scores))
    return moments._replace(scores=moments.scores - losses)


def size_of(scores: float | np.ndarray) -> Any:
    """Return what to take a share of, for a score. With its penalty, even a good one can be near 0 or below it."""
    return np.maximum(scores, _LEAST_SIZE)


def _peaks(values: np.ndarray, after_gap: np.ndarray, tolerance: Callable[[float], float]) -> np.ndarray:
    """Return for each value the position of the peak that it belongs to.

    From the highest down, a value that is still free becomes a peak. It takes the free values on both sides, up to a
    gap or to one that is lower by more than its `tolerance`.
    """
    peaks, heights, gaps = [-1] * len(values), values.tolist(), after_gap.tolist()
    for peak in np.argsort(-values, kind="stable").tolist():
        if peaks[peak] >= 0:
            continue
        peaks[peak], lowest = peak, heights[peak] - max(tolerance(heights[peak]), _SAME_SCORE)
        for direction in (-1, 1):
            at = peak + direction
            while 0 <= at < len(peaks) and peaks[at] < 0 and heights[at] >= lowest and not gaps[at + (direction < 0)]:
                peaks[at] = peak
                at += direction
    return np.array(peaks, int)
