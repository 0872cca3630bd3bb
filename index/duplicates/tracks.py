"""A video's rows in the form in which they are compared with another's."""

import functools
from collections.abc import Iterator

import numpy as np

from framebank.pipeline.encoders import vector_dim
from framebank.pipeline.store.entries import Rows
from framebank.pipeline.store.feature import Feature

REACH = 3
"""Steps over several rows stand out more from noise, and agree also where a copy's rows are of other frames."""
# A shorter step between unit-length rows (a cosine above 0.995) is mostly a codec's noise, and counts for less.
_FULL_STEP = 0.1
_SCENE_COSINE = 0.85
_SCENE_ROWS_AT_ONCE = 256


class Track:
    """One video as unit-length rows, at most one a second. `number` is its number in its feature."""

    def __init__(self, number: int, video: str, rows: Rows, dim: int) -> None:
        self.number, self.video = number, video
        count = len(rows.start)
        self.is_timed = rows.has_times
        # Rows of unknown time count as a second each.
        start, end = (rows.start, rows.end) if self.is_timed else (np.arange(count), np.arange(count) + 1.0)
        vectors = rows.features.reshape(count, -1, dim).sum(1, dtype=np.float32)
        firsts = np.flatnonzero(np.diff((start + end) // 2, prepend=-np.inf))
        if len(firsts) < count:
            vectors = np.add.reduceat(_shortened(vectors), firsts)
            start, end = start[firsts], np.maximum.reduceat(end, firsts)
        self.vectors, self.start, self.end = _shortened(vectors), start, end
        self.middles = (start + end) / 2
        self.seconds = float(end[-1] - start[0])

    @functools.cached_property
    def steps(self) -> np.ndarray:
        """The direction from each row to the next. It has length 1, or less where the picture hardly changes."""
        return _shortened(self.vectors[1:] - self.vectors[:-1], _FULL_STEP)

    def long_steps(self, rows: np.ndarray) -> np.ndarray:
        """Return for each of these rows but the last its steps to the next `REACH` of them, as one vector."""
        is_whole = len(rows) == len(self.vectors) and (rows == np.arange(len(rows))).all()
        return self._all_long_steps if is_whole else _long_steps(self.vectors[rows])

    @functools.cached_property
    def _all_long_steps(self) -> np.ndarray:
        return _long_steps(self.vectors)

    def rows_nearest(self, times: np.ndarray) -> np.ndarray:
        """Return for each time the row whose middle is nearest."""
        return np.searchsorted((self.middles[1:] + self.middles[:-1]) / 2, times)

    def scenes(self) -> tuple[np.ndarray, np.ndarray]:
        """Gather rows that look alike into scenes, and return the first row and the mean direction of each."""
        first_rows, sums = [], []
        for first in range(0, len(self.vectors), _SCENE_ROWS_AT_ONCE):
            vectors = self.vectors[first : first + _SCENE_ROWS_AT_ONCE]
            is_alike, is_free = vectors @ vectors.T >= _SCENE_COSINE, np.ones(len(vectors), bool)
            for row in range(len(vectors)):
                if is_free[row]:
                    first_rows.append(first + row)
                    sums.append((is_alike[row] & is_free) @ vectors)
                    is_free &= ~is_alike[row]
        return np.array(first_rows), _shortened(np.array(sums))


def _long_steps(vectors: np.ndarray) -> np.ndarray:
    targets = np.minimum(np.add.outer(np.arange(len(vectors) - 1), np.arange(1, REACH + 1)), len(vectors) - 1)
    steps = (vectors[targets] - vectors[:-1, None]).reshape(-1, vectors.shape[1])
    return _shortened(steps, _FULL_STEP).reshape(-1, REACH * vectors.shape[1]) * REACH**-0.5


def tracks_of(feature: Feature, numbers: np.ndarray) -> Iterator[list[Track]]:
    """Yield the videos with these numbers, in batches of a size to hold in memory."""
    dim = vector_dim(feature)
    for group in feature.in_disk_order(numbers):
        videos = zip(group.tolist(), feature.read(group), strict=True)
        if tracks := [Track(number, *video, dim) for number, video in videos if video]:
            yield tracks


def _shortened(vectors: np.ndarray, least_divisor: float = 1e-12) -> np.ndarray:
    """Divide each vector by its length, or by `least_divisor` if that is more."""
    return vectors / np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), least_divisor)[:, None]
