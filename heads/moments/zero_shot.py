"""Moments without a head: the spans whose rows stand out most by their similarity to the text."""

import numpy as np

_GROWTH = 1.25
# Shorter spans are mostly noise, unless the video is as short itself.
_MIN_SECONDS = 4


def standing(cosines: np.ndarray, first: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """Of ranges of rows: their sum above the video's median over the root of their length, in standard deviations.

    It peaks where a range covers a plateau exactly.
    """
    sums = np.append(0, np.cumsum(cosines - np.median(cosines), dtype=float))
    return (sums[stop] - sums[first]) / np.sqrt(np.maximum(stop - first, 1)) / (cosines.std() + 1e-6)


def candidates(cosines: np.ndarray, start: float, end: float) -> tuple[np.ndarray, np.ndarray]:
    """Spans in seconds, and scores up to 1, for rows that are evenly spread.

    Long spans are tried at long strides, so the work grows with the rows and no faster.
    """
    count, step = len(cosines), (end - start) / len(cosines)
    shortest = int(np.clip(round(min(_MIN_SECONDS, (end - start) / 4) / (step or 1)), 1, count))
    lengths = np.unique(np.round(shortest * _GROWTH ** np.arange(1 + np.log(count / shortest) / np.log(_GROWTH))))
    spans = []
    for length in np.minimum(lengths, count).astype(int):
        firsts = np.union1d(np.arange(0, count - length, max(1, length // 8)), count - length)
        spans.append(np.c_[firsts, firsts + length])
    first, stop = np.concatenate(spans).T
    scores = standing(cosines, first, stop)
    return start + step * np.c_[first, stop], (scores - scores.min() + 1e-9) / (np.ptp(scores) + 1e-9)
