"""Some videos' rows with their scores over time, which is what moments are found in."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.sequences import bounds_of
from framebank.pipeline.store.format.entries import Rows
from framebank.pipeline.store.row_reader import PickedRows, RowSet

KEPT_ROWS = 500_000
"""A long-lived process keeps the memos of so many rows. A memo takes about 150 bytes a row."""
_ROWS_WORTH_KEEPING = 1000


class Timelines(NamedTuple):
    """Videos side by side, so that short ones share the cost of each call to NumPy."""

    videos: list[str]
    bounds: np.ndarray
    """Video n has the rows from `bounds[n]` up to `bounds[n + 1]`, which are at least one."""
    features: PickedRows
    start: np.ndarray
    end: np.ndarray
    shots: np.ndarray | None
    scores: np.ndarray
    """Queries x rows: each cosine, less the row's penalty for a text."""
    memo: dict[str, Any] | None = None
    """A cache for what callers work out from these rows. It is there if the next query on them will get it too."""

    @classmethod
    def of(cls, videos: Sequence[tuple[str, Rows, np.ndarray]]) -> "Timelines":
        """Join videos that are in memory, each given as its id, its rows and their scores."""
        names, all_rows, scores = (list(column) for column in zip(*videos, strict=True))
        bounds, rows = np.cumsum([0, *(len(video_rows.start) for video_rows in all_rows)]), Rows.joined(all_rows)
        return cls(
            names, bounds, PickedRows.of(rows.features), rows.start, rows.end, rows.shots, np.concatenate(scores, 1)
        )

    @classmethod
    def empty(cls, queries: int) -> "Timelines":
        times = np.zeros(0)
        return cls([], np.zeros(1, int), PickedRows.of(np.zeros((0, 0))), times, times, None, np.zeros((queries, 0)))

    @property
    def have_times(self) -> np.ndarray:
        """Per video, whether every row's span is known."""
        return ~np.isnan(np.add.reduceat(self.start + self.end, self.bounds[:-1]))

    def number_of(self, video: str) -> int:
        """Return the position of a video that was asked for, and raise if it was not stored."""
        if video not in self.videos:
            raise FramebankError(f"the store has no video {video!r}")
        return self.videos.index(video)

    def rows_of(self, video: int) -> Rows:
        features, start, end, shots = self._take(slice(self.bounds[video], self.bounds[video + 1]))
        return Rows(features.rows(), start, end, shots)

    def only(self, is_kept: np.ndarray) -> "Timelines":
        """Return the videos for which the mask is true."""
        if is_kept.all():
            return self
        counts, videos = np.diff(self.bounds), [self.videos[number] for number in np.flatnonzero(is_kept)]
        rows, bounds = np.repeat(is_kept, counts), bounds_of(counts[is_kept])
        return Timelines(videos, bounds, *self._take(rows), self.scores[:, rows])

    def _take(self, rows: slice | np.ndarray) -> tuple[PickedRows, np.ndarray, np.ndarray, np.ndarray | None]:
        features = self.features._replace(numbers=self.features.numbers[rows])
        return features, self.start[rows], self.end[rows], None if self.shots is None else self.shots[rows]


class RecentVideos:
    """Keeps the checked rows and the memos of the long videos of one window table that were read last."""

    def __init__(self, is_long_lived: bool) -> None:
        self._room = KEPT_ROWS if is_long_lived else 0
        self._kept: dict[tuple[int, int], tuple[RowSet, dict[str, Any]]] = {}

    def rows(
        self, rows: np.ndarray, video_count: int, read: Callable[[np.ndarray], RowSet]
    ) -> tuple[RowSet, dict[str, Any] | None]:
        """Return these ascending rows of the table, and their memo if they are kept."""
        key = int(rows[0]), len(rows)
        if video_count > 1 or not _ROWS_WORTH_KEEPING <= len(rows) <= self._room or rows[-1] - rows[0] >= len(rows):
            return read(rows), None
        self._kept[key] = self._kept.pop(key) if key in self._kept else (read(rows), {})
        while sum(count for _, count in self._kept) > self._room:
            del self._kept[next(iter(self._kept))]
        return self._kept[key]
