"""Cutting a video into segments in which neither the picture nor its match with a text changes much.

The cuts are those with the least total cost, found by dynamic programming (optimal partitioning). A segment costs the
squared deviation of its rows from their mean, plus a price for its length. docs/locate.md says which data chose the
weights.
"""

from typing import NamedTuple

import numpy as np
import torch

from framebank.index.scoring.vectors import unit_length
from framebank.pipeline.store.entries import Rows

SLIVER_SECONDS = 0.25
"""Nothing shorter is a segment, or counts as a segment's best step."""
_STEP_SECONDS = 0.5
# Some tables end a shot where its last frame begins. A longer gap is a shot that was left out.
_BETWEEN_SHOTS_SECONDS = 0.05
_MAX_SEGMENT_STEPS = 48
_STEPS_AT_ONCE = 96
_PICTURE_WEIGHT = 6.0
_SCORE_WEIGHT = 0.15
# Scores are measured against their own noise, which is taken to be at least this.
_MIN_SCORE_NOISE = 0.01
_NOISE_SAMPLES = 256
# Where nothing changes, these give segments of about 8 s.
_SHORTNESS_PRICE, _LENGTH_PRICE = 18.0, 0.055


class Steps(NamedTuple):
    """A video's rows on a time line, without overlap. Rows at a high rate are grouped into steps of half a second."""

    first_rows: np.ndarray
    start: np.ndarray
    end: np.ndarray
    row_seconds: np.ndarray
    after_gap: np.ndarray
    """Whether time without rows comes before each step, as where shots are left out."""

    @classmethod
    def of(cls, rows: Rows) -> "Steps":
        start, end = rows.start.astype(float), rows.end.astype(float)
        # Rows that overlap, as a segment model's do, meet halfway.
        meetings = (end[:-1] + start[1:]) / 2
        start[1:], end[:-1] = np.maximum(start[1:], meetings), np.minimum(end[:-1], meetings)
        start, end = np.maximum.accumulate(np.c_[start, end].ravel()).reshape(-1, 2).T
        gaps = np.append(0, start[1:] - end[:-1])
        after_gap = gaps > _STEP_SECONDS
        begins_step = (np.diff(start // _STEP_SECONDS, prepend=-np.inf) > 0) | (end - start >= SLIVER_SECONDS)
        if rows.shots is not None:
            # No step holds rows of two shots, and the sliver that ends a shot cannot go to a hit in the next.
            begins_shot = np.append(True, np.not_equal(rows.shots[1:], rows.shots[:-1]))
            is_last_sliver = np.roll(begins_shot, -1) & (end - start < SLIVER_SECONDS)
            begins_step = begins_shot | (begins_step & ~is_last_sliver)
            after_gap |= begins_shot & (gaps > _BETWEEN_SHOTS_SECONDS)
        firsts = np.flatnonzero(begins_step)
        lasts = np.append(firsts[1:], len(start)) - 1
        return cls(firsts, start[firsts], end[lasts], np.maximum(end - start, 1e-6), after_gap[firsts])

    @property
    def seconds(self) -> np.ndarray:
        return np.add.reduceat(self.row_seconds, self.first_rows)

    def means(self, row_values: np.ndarray) -> np.ndarray:
        """Return each step's mean of a value per row, weighted by time."""
        return np.add.reduceat(row_values * self.row_seconds, self.first_rows) / self.seconds


def segment_bounds(features: np.ndarray, steps: Steps, scores: np.ndarray) -> np.ndarray:
    """Return the first step of each segment, followed by the number of steps. `scores` has one for each step."""
    count, seconds, gaps_before = len(scores), steps.seconds, np.cumsum(steps.after_gap)
    picture_noise, score_noise = _noise(features, steps, scores)
    scaled_scores = scores * _SCORE_WEIGHT**0.5 / np.hypot(score_noise, _MIN_SCORE_NOISE)
    least_cost, last_cut = np.zeros(count + 1), np.zeros(count + 1, int)
    for first_stop in range(1, count + 1, _STEPS_AT_ONCE):
        low, high = max(0, first_stop - _MAX_SEGMENT_STEPS), min(count, first_stop + _STEPS_AT_ONCE - 1)
        pictures = unit_length(features[steps.first_rows[low:high]])
        points = np.c_[_PICTURE_WEIGHT**0.5 * pictures, scaled_scores[low:high]]
        # A cut always removes some noise, so it has to pay for that.
        costs = _segment_costs(points, seconds[low:high]) + _PICTURE_WEIGHT * picture_noise
        costs[gaps_before[low:high, None] != gaps_before[low:high]] = np.inf
        for stop in range(first_stop, high + 1):
            earliest = max(0, stop - _MAX_SEGMENT_STEPS)
            totals = least_cost[earliest:stop] + costs[stop - 1 - low, earliest - low : stop - low]
            best = totals.argmin()
            least_cost[stop], last_cut[stop] = totals[best], earliest + best
    bounds = [count]
    while bounds[-1]:
        bounds.append(last_cut[bounds[-1]])
    return np.array(bounds[::-1])


def picture_changes(features: np.ndarray, steps: Steps, at: np.ndarray) -> np.ndarray:
    """Return the cosine distance between each of these steps and the one before it."""
    changes = np.empty(len(at))
    for first in range(0, len(at), _STEPS_AT_ONCE):
        group = slice(first, first + _STEPS_AT_ONCE)
        before, after = (unit_length(features[steps.first_rows[at[group] - back]]) for back in (1, 0))
        changes[group] = 1 - (before * after).sum(1)
    return changes


def _segment_costs(points: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Return the cost of every run of steps, by its last step and its first."""

    def over_runs(values: np.ndarray) -> np.ndarray:
        totals = np.cumsum(values)
        return totals[:, None] - (totals - values)

    # Torch multiplies, since NumPy's threads cannot be limited.
    centred = torch.from_numpy(points - points.mean(0)).float()
    products = (centred @ centred.T).numpy() * np.outer(seconds, seconds)
    # The squared length of a run's weighted sum is the sum of a square of `products`, read off a summed-area table.
    areas = np.pad(products.cumsum(0).cumsum(1), (1, 0))
    squared_sums = areas.diagonal()[1:, None] + areas.diagonal()[:-1] - 2 * areas[1:, :-1]
    lengths = np.maximum(over_runs(seconds), 1e-6)
    deviations = over_runs(products.diagonal() / seconds) - squared_sums / lengths
    prices = _SHORTNESS_PRICE / lengths + _LENGTH_PRICE * lengths**2
    return deviations + np.where(lengths < SLIVER_SECONDS, 1e6, prices)


def _noise(features: np.ndarray, steps: Steps, scores: np.ndarray) -> tuple[float, float]:
    """Estimate the variance of the picture and the standard deviation of the score where nothing happens.

    Both come from the lower quartile of the differences between neighbours, which cuts do not reach.
    """
    if len(scores) < 2:
        return 0.0, 0.0
    sample = np.arange(0, len(scores) - 1, 1 + len(scores) // _NOISE_SAMPLES)
    picture, score = (
        float(np.quantile(differences, 0.25, method="lower"))
        for differences in (picture_changes(features, steps, sample + 1), np.abs(np.diff(scores)))
    )
    # That quartile is 0.45 standard deviations for normal noise.
    return picture, score / 0.45
