"""Videos' rows as tracks, the form in which two videos are compared."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import faiss
import numpy as np

from framebank.index.scoring.vectors import unit_length
from framebank.pipeline.queries.encoders import vector_dim
from framebank.pipeline.store.blocks import runs
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Rows
from framebank.system.threads import limit_faiss_threads

T = TypeVar("T")
# Vectors are worked on this many at a time, so that memory does not grow with a video's length.
_BLOCK_ROWS = 1024
FULL_STEP = 0.1
"""A shorter step between unit-length rows (a cosine above 0.995) is mostly a codec's noise, and counts for less."""
# A video with more rows is read alone. It stays in fp16, and is converted block by block whenever it is used.
_MOST_ROWS_IN_FP32 = 4096


class Tracks:
    """Some videos side by side, each as a *track* of unit-length rows, at most one a second.

    Track `n` has the rows from `bounds[n]` to `bounds[n + 1]`, and `numbers[n]` is its video's number in the feature.
    """

    def __init__(self, numbers: Sequence[int], videos: Sequence[tuple[str, Rows]], dim: int) -> None:
        self.numbers, self.ids, self._dim = np.array(numbers), [video for video, _ in videos], dim
        counts = np.array([len(rows.start) for _, rows in videos])
        features, start, end, _ = Rows.joined([rows._replace(shots=None) for _, rows in videos])
        video_firsts = np.cumsum(counts) - counts
        self.is_timed = ~np.logical_or.reduceat(np.isnan(start + end), video_firsts)
        # Rows of unknown time count as a second each.
        places, is_timed = runs(np.zeros_like(counts), counts), np.repeat(self.is_timed, counts)
        start, end = np.where(is_timed, start, places), np.where(is_timed, end, places + 1)
        firsts = np.flatnonzero((np.diff((start + end) // 2, prepend=0) != 0) | (places == 0))
        self.start, self.end = start[firsts], np.maximum.reduceat(end, firsts)
        self.middles = (self.start + self.end) / 2
        self.bounds = np.append(firsts.searchsorted(video_firsts), len(firsts))
        self.counts = np.diff(self.bounds)
        self.first_start, self.last_end = self.start[self.bounds[:-1]], self.end[self.bounds[1:] - 1]
        self.seconds, self.centres = self.last_end - self.first_start, (self.first_start + self.last_end) / 2
        self._is_converted = counts.max() <= _MOST_ROWS_IN_FP32
        is_plain = features.shape == (len(firsts), dim)
        if is_plain and not self._is_converted:
            self._vectors = features
        else:
            self._vectors = _means(features, firsts, dim, np.float32 if self._is_converted else np.float16)

    def __len__(self) -> int:
        return len(self.ids)

    def span(self, track: int) -> tuple[float, float]:
        """Return the seconds from a track's first row to its last."""
        return float(self.first_start[track]), float(self.last_end[track])

    def vectors(self, rows: slice | np.ndarray) -> np.ndarray:
        """Return a block of rows in fp32."""
        return self._vectors[rows] if self._is_converted else unit_length(_as_fp32(self._vectors[rows]))

    def table(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return an fp32 array that has these rows, and their places in it. It copies no more than it must."""
        if self._is_converted:
            return self._vectors, rows
        distinct, places = np.unique(rows, return_inverse=True)
        return self.vectors(distinct), places.reshape(rows.shape)

    @functools.cached_property
    def step_scales(self) -> np.ndarray:
        """Per row, the factor that scales the step to the next row to length 1, or less where little changes."""
        return 1 / np.maximum(self.step_lengths(), FULL_STEP)

    def step_lengths(self) -> np.ndarray:
        """Return how far each row is from the next. For the last row of a track, that means nothing."""
        lengths = np.zeros(len(self.start), np.float32)
        for block in blocks(0, len(lengths) - 1):
            vectors, rows = self.table(np.arange(block.start, block.stop + 1))
            lengths[block] = np.sqrt(squared_distances(vectors, rows[:-1], vectors, rows[1:]))
        return lengths

    def rows_from(self, tracks: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return for each track and time the first row whose middle is not before that time, or the track's bound."""
        return self._middle_keys.searchsorted(tracks + 1j * times)

    def rows_nearest(self, tracks: np.ndarray | int, times: np.ndarray) -> np.ndarray:
        """Return for each track and time the row whose middle is nearest."""
        return self._border_keys.searchsorted(tracks + 1j * times)

    def tracks_at(self, rows: np.ndarray) -> np.ndarray:
        """Return the track that each row is of."""
        return self.bounds.searchsorted(rows, "right") - 1

    @functools.cached_property
    def _middle_keys(self) -> np.ndarray:
        # NumPy orders complex numbers by their real parts first, so one search finds times in many tracks.
        return np.repeat(np.arange(len(self)), self.counts) + 1j * self.middles

    @functools.cached_property
    def _border_keys(self) -> np.ndarray:
        keys = self._middle_keys.copy()
        keys.imag[:-1] = (self.middles[1:] + self.middles[:-1]) / 2
        keys.imag[self.bounds[1:] - 1] = np.inf
        return keys


def from_tracks(feature: Feature, numbers: np.ndarray, work: Callable[[Tracks], Iterable[T]]) -> list[T]:
    """Return all that `work` gives for batches of these videos. Each batch is freed before the next is read."""
    limit_faiss_threads()
    dim, results = vector_dim(feature), list[T]()
    for group in feature.in_disk_order(numbers):
        is_long = feature.row_counts[group] > _MOST_ROWS_IN_FP32
        for batch in filter(len, (group[~is_long], *group[is_long, None])):
            if tracks := _read(feature, batch, dim):
                results += work(tracks)
            del tracks
    return results


def _read(feature: Feature, numbers: np.ndarray, dim: int) -> Tracks | None:
    videos = {number: video for number, video in zip(numbers.tolist(), feature.read(numbers), strict=True) if video}
    return Tracks(list(videos), list(videos.values()), dim) if videos else None


def blocks(first: int, stop: int, size: int = _BLOCK_ROWS) -> Iterator[slice]:
    """Cut a range into slices."""
    return (slice(begin, min(begin + size, stop)) for begin in range(first, stop, size))


def groups(counts: np.ndarray, size: int) -> Iterator[slice]:
    """Cut items into slices whose `counts` add up to about `size`, or to that of one large item."""
    cuts = np.flatnonzero(np.diff(np.cumsum(counts) // size, prepend=-1))
    return itertools.starmap(slice, itertools.pairwise([*cuts.tolist(), len(counts)]))


def _row_by_row(
    kernel: Callable[..., None], vectors: np.ndarray, rows: np.ndarray, others: np.ndarray, other_rows: np.ndarray
) -> np.ndarray:
    """Compare `vectors[rows]` with `others[other_rows]` without copying them. Both arrays are contiguous fp32."""
    rows, other_rows = (np.ascontiguousarray(side, np.int64) for side in np.broadcast_arrays(rows, other_rows))
    results = np.empty(rows.shape, np.float32)
    kernel(vectors.shape[1], rows.size, *map(faiss.swig_ptr, (vectors, rows, others, other_rows, results)))
    return results


inner_products = functools.partial(_row_by_row, faiss.pairwise_indexed_inner_product)
squared_distances = functools.partial(_row_by_row, faiss.pairwise_indexed_L2sqr)


def _means(features: np.ndarray, firsts: np.ndarray, dim: int, dtype: type) -> np.ndarray:
    """Return the mean direction of the stored rows from each of `firsts` to the next, and of the vectors in a row."""
    means: np.ndarray = np.empty((len(firsts), dim), dtype)
    counts = np.diff(firsts, append=len(features))
    for block in groups(counts, _BLOCK_ROWS):
        first = firsts[block.start]
        vectors = _as_fp32(features[first : first + counts[block].sum()])
        if vectors.shape[1] > dim:
            vectors = vectors.reshape(len(vectors), -1, dim).sum(1)
        if len(vectors) > block.stop - block.start:
            vectors = np.add.reduceat(unit_length(vectors), firsts[block] - first)
        means[block] = unit_length(vectors)
    return means


def _as_fp32(halves: np.ndarray) -> np.ndarray:
    """Convert rows of fp16, five times as fast as NumPy does."""
    quantizer = faiss.ScalarQuantizer(halves.shape[1], faiss.ScalarQuantizer.QT_fp16)
    return quantizer.decode(np.ascontiguousarray(halves, np.float16).view(np.uint8))
