"""The loops of dividing videos that NumPy cannot vectorise. loops.c runs them ten times as fast, where it is built."""

import importlib
from typing import Any

import numpy as np

from framebank.index.scoring.vectors import unit_length

kernel: Any
try:
    kernel = importlib.import_module("framebank.index.moments._loops")
except ImportError:
    kernel = None

_ROWS_AT_ONCE = 256


def neighbour_cosines(features: np.ndarray, numbers: np.ndarray, lags: int) -> np.ndarray:
    """Return, as lags x numbers, the cosine of each of these rows with itself, the one before, and so on, or 0."""
    cosines = np.zeros((lags, len(numbers)), np.float32)
    if kernel:
        kernel.neighbour_cosines(np.ascontiguousarray(features, np.float16), numbers, cosines, features.shape[1], lags)
        return cosines
    for first in range(0, len(numbers), _ROWS_AT_ONCE):
        low, stop = max(0, first - lags), first + _ROWS_AT_ONCE
        vectors = unit_length(features[numbers[low:stop]])
        for lag in range(min(lags, len(vectors))):
            cosines[lag, low + lag : stop] = np.vecdot(vectors[lag:], vectors[: len(vectors) - lag])
    return cosines


def cheapest_cuts(costs: np.ndarray, after_gap: np.ndarray) -> np.ndarray:
    """Return the first step of each segment of the division with the least total cost, in which each gap is a cut.

    `costs[n, step]` is the float32 cost of the segment of n + 1 steps that ends with that step.
    """
    count = len(after_gap)
    least, lengths, is_cut = np.zeros(count), np.zeros(count, np.int64), np.zeros(count, bool)
    if kernel:
        kernel.cheapest_cuts(costs, after_gap, least, lengths, is_cut)
        return np.flatnonzero(is_cut)
    first, total = 0, 0.0
    for last, (begins, ending_here) in enumerate(zip(after_gap.tolist(), costs[::-1].T, strict=True)):
        # Totals begin anew after a gap, so that a video's cuts do not depend on the videos before it.
        first, least[last] = (last, 0) if begins else (first, total)
        reach = min(last - first + 1, len(ending_here))
        totals = least[last + 1 - reach : last + 1] + ending_here[-reach:]
        best = totals.argmin()
        total, lengths[last] = totals[best], reach - best
    while count:
        count -= lengths[count - 1]
        is_cut[count] = True
    return np.flatnonzero(is_cut)


def peaks(values: np.ndarray, lowest: np.ndarray, after_gap: np.ndarray) -> np.ndarray:
    """Return for each float64 value the position of the peak that it belongs to.

    From the highest down, a value that is still free becomes a peak. It takes the free values on both sides, up to a
    gap or to one that is below the peak's `lowest`.
    """
    order, owners = np.argsort(-values, kind="stable"), np.full(len(values), -1)
    if kernel:
        kernel.peaks(values, lowest, after_gap, order, owners)
        return owners
    owner, heights, limits, gaps = (array.tolist() for array in (owners, values, lowest, after_gap))
    for peak in order.tolist():
        if owner[peak] >= 0:
            continue
        owner[peak] = peak
        for direction in (-1, 1):
            at, back = peak + direction, direction < 0
            while 0 <= at < len(owner) and owner[at] < 0 and heights[at] >= limits[peak] and not gaps[at + back]:
                owner[at] = peak
                at += direction
    return np.array(owner, int)
