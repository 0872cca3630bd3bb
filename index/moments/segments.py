"""Cutting videos into segments in which neither the picture nor its match with a text changes much.

The cuts are those with the least total cost, found by dynamic programming (optimal partitioning). A segment costs the
squared deviation of its rows from their mean, plus a price for its length. docs/results.md says which data chose the
weights.
"""

import itertools
from typing import NamedTuple

import numpy as np

from framebank.index.moments.loops import cheapest_cuts, neighbour_cosines
from framebank.index.scoring.timelines import Timelines

SLIVER_SECONDS = 0.25
"""Nothing shorter is a segment, or counts as a segment's best step."""
_STEP_SECONDS = 0.5
# Some tables end a shot where its last frame begins. A longer gap is a shot that was left out.
_BETWEEN_SHOTS_SECONDS = 0.05
_MAX_SEGMENT_STEPS = 48
_PICTURE_WEIGHT = 6.0
_SCORE_WEIGHT = 0.15
# Scores are measured against their noise, which is taken to be at least this.
_MIN_SCORE_NOISE = 0.01
_NOISE_SAMPLES = 256
# Few videos' pictures have more noise than this. It only decides how many neighbours are compared at first.
_USUAL_PICTURE_NOISE = 0.2
# Where nothing changes, these give segments of about 8 s.
_SHORTNESS_PRICE, _LENGTH_PRICE = 18.0, 0.055
_SLIVER_PRICE = 1e6


class TimeSteps(NamedTuple):
    """Videos' rows on time lines, without overlap. Rows at a high rate are grouped into steps of half a second."""

    first_rows: np.ndarray
    start: np.ndarray
    end: np.ndarray
    seconds: np.ndarray
    row_seconds: np.ndarray
    after_gap: np.ndarray
    """Whether each step begins a video, or follows time without rows, as where shots are left out."""
    bounds: np.ndarray
    """Video n has the steps from `bounds[n]` up to `bounds[n + 1]`."""

    @classmethod
    def of(cls, timelines: Timelines) -> "TimeSteps":
        bounds, shots = timelines.bounds, timelines.shots
        begins_video, edges = np.zeros(bounds[-1], bool), np.stack([timelines.start, timelines.end], 1, dtype=float)
        begins_video[bounds[:-1]] = True
        start, end = edges.T
        # Rows that overlap, as a segment model's do, meet halfway.
        meetings = (end[:-1] + start[1:]) / 2
        np.maximum(start[1:], meetings, out=start[1:], where=~begins_video[1:])
        np.minimum(end[:-1], meetings, out=end[:-1], where=~begins_video[1:])
        for first, stop in itertools.pairwise(bounds.tolist()):
            np.maximum.accumulate(times_of_video := edges[first:stop].ravel(), out=times_of_video)
        gaps, is_sliver, ticks = np.zeros(len(start)), end - start < SLIVER_SECONDS, np.floor(start / _STEP_SECONDS)
        gaps[1:] = start[1:] - end[:-1]
        after_gap, begins_step = begins_video | (gaps > _STEP_SECONDS), begins_video | ~is_sliver
        begins_step[1:] |= ticks[1:] > ticks[:-1]
        if shots is not None:
            # No step holds rows of two shots, and the sliver that ends a shot cannot go to a hit in the next.
            begins_shot = begins_video | np.append(True, np.not_equal(shots[1:], shots[:-1]))
            begins_step = begins_shot | (begins_step & ~(np.append(begins_shot[1:], True) & is_sliver))
            after_gap |= begins_shot & (gaps > _BETWEEN_SHOTS_SECONDS)
        firsts, row_seconds = np.flatnonzero(begins_step), np.maximum(end - start, 1e-6)
        times = start[firsts], end[np.append(firsts[1:], len(start)) - 1], _sums(row_seconds, firsts)
        return cls(firsts, *times, row_seconds, after_gap[firsts], firsts.searchsorted(bounds))

    def means(self, row_values: np.ndarray) -> np.ndarray:
        """Return each step's mean of a value per row, weighted by time."""
        return _sums(row_values * self.row_seconds, self.first_rows) / self.seconds

    def per_step(self, video_values: np.ndarray) -> np.ndarray:
        """Return for each step the value of its video."""
        return np.repeat(video_values, self.bounds[1:] - self.bounds[:-1])


class Segmenter:
    """Cuts videos into segments for any text. What their pictures contribute is worked out once."""

    def __init__(self, timelines: Timelines) -> None:
        self.steps = steps = TimeSteps.of(timelines)
        matrix, numbers = timelines.features.matrix, timelines.features.numbers[steps.first_rows]
        lags = _longest_segment(steps, _USUAL_PICTURE_NOISE)
        cosines = neighbour_cosines(matrix, numbers, max(2, lags))
        self.changes = 1 - cosines[1]
        """The cosine distance between each step and the one before it."""
        noise = _lower_quartiles(self.changes, steps, _NOISE_SAMPLES)
        if noise.max() > _USUAL_PICTURE_NOISE and (lags := _longest_segment(steps, noise.max())) > len(cosines):
            cosines = neighbour_cosines(matrix, numbers, lags)
        # A cut always removes some noise, so it has to pay for that.
        self._cut_prices = steps.per_step(_PICTURE_WEIGHT * noise).astype(np.float32)
        self._seconds = _lagged(steps.seconds, lags)
        self._lengths = _running_sums(self._seconds.copy())
        # Row n has the squared distance of each step from the one n before it. A stored row of zeros has length 0.
        self._distances = _lagged(cosines[0], lags) + cosines[0]
        self._distances -= 2 * cosines[:lags]
        self._distances *= _PICTURE_WEIGHT

    def cuts(self, scores: np.ndarray) -> np.ndarray:
        """Return the first step of each segment. `scores` has one for each step."""
        steps, lengths = self.steps, self._lengths
        # The lower quartile of the differences of normal noise is 0.45 standard deviations.
        noise = _lower_quartiles(np.abs(scores - np.append(0, scores[:-1])), steps) / 0.45
        scaled = _lagged(scores * steps.per_step(_SCORE_WEIGHT**0.5 / np.hypot(noise, _MIN_SCORE_NOISE)), len(lengths))
        # A run's squared deviation is the sum of its pairs' squared distances, weighted by time, over its length.
        costs = scaled - scaled[0]
        costs *= costs
        costs += self._distances
        costs *= self._seconds
        costs[0] = 0
        costs = _running_sums(costs)
        costs *= self._seconds[0]
        for shorter, longer in itertools.pairwise(costs):
            longer[1:] += shorter[:-1]
        costs += _SHORTNESS_PRICE
        costs /= lengths
        costs += _LENGTH_PRICE * lengths * lengths
        costs += self._cut_prices
        costs[lengths < SLIVER_SECONDS] = _SLIVER_PRICE
        return cheapest_cuts(costs, steps.after_gap)


def _longest_segment(steps: TimeSteps, picture_noise: float) -> int:
    """Return the most steps that a segment can have.

    A cut never adds to the deviation. So no run is a segment if the prices alone make it cheaper to cut it in two.
    """
    most, elapsed = min(_MAX_SEGMENT_STEPS, int(np.diff(steps.bounds).max())), np.append(0, np.cumsum(steps.seconds))
    for half in range(1, most // 2 + 1):
        seconds = max(float((elapsed[half:] - elapsed[:-half]).min()), SLIVER_SECONDS)
        if 2 * _LENGTH_PRICE * seconds**2 > 1.5 * _SHORTNESS_PRICE / seconds + _PICTURE_WEIGHT * picture_noise:
            return 2 * half - 1
    return most


def _lower_quartiles(differences: np.ndarray, steps: TimeSteps, samples: int | None = None) -> np.ndarray:
    """Return each video's noise: the lower quartile of its steps' differences from the one before, which is no cut."""
    quartiles = np.zeros(len(steps.bounds) - 1)
    for video, (first, stop) in enumerate(itertools.pairwise(steps.bounds.tolist())):
        sample = differences[first + 1 : stop : 1 + (stop - first) // samples if samples else 1].copy()
        if len(sample):
            sample.partition(place := (len(sample) - 1) // 4)
            quartiles[video] = sample[place]
    return quartiles


def _lagged(values: np.ndarray, lags: int) -> np.ndarray:
    """Return a float32 view, whose row n has each value n places later, behind zeros."""
    padded = np.zeros(lags - 1 + len(values), np.float32)
    padded[lags - 1 :] = values
    return np.ndarray((lags, len(values)), np.float32, padded, 4 * (lags - 1), (-4, 4))


def _running_sums(values: np.ndarray) -> np.ndarray:
    """Add each row to the next, in place. NumPy's `cumsum` takes one column at a time, and is ten times slower."""
    for row, following in itertools.pairwise(values):
        following += row
    return values


def _sums(values: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    return values if len(firsts) == len(values) else np.add.reduceat(values, firsts)
