"""A video's rows with their times, and the ways in which a moment head cuts and pools them."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from framebank.errors import FramebankError
from framebank.pipeline.store.format.entries import Rows
from framebank.spelling import option


class TimedRows(NamedTuple):
    """A video's rows, with the second at which each starts and ends."""

    rows: torch.Tensor
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, rows: Rows, dim: int, duration: float | None = None) -> "TimedRows":
        """Take stored rows up to `duration` seconds, if that is given. Rows with unknown times share it equally."""
        embeddings = torch.from_numpy(rows.features).float().view(len(rows.start), -1, dim).mean(1)
        if not rows.has_times:
            if duration is None:
                raise FramebankError(f"the times of its rows are unknown; import them with {option('fps')}")
            return cls.equally_spaced(embeddings, 0.0, duration)
        end = min(float(rows.end[-1]), duration if duration and duration > rows.start[0] else math.inf)
        count = max(1, int((rows.start < end).sum()))
        return cls(
            embeddings[:count], rows.start[:count].astype(float), np.r_[rows.end[: count - 1], end].clip(max=end)
        )

    @classmethod
    def equally_spaced(cls, rows: torch.Tensor, start: float, end: float) -> "TimedRows":
        """Give rows equal spans from `start` to `end`."""
        return cls.between(rows, np.linspace(start, end, len(rows) + 1))

    @classmethod
    def between(cls, rows: torch.Tensor, edges: np.ndarray) -> "TimedRows":
        """Give each row the span from one edge to the next."""
        return cls(rows, edges[:-1], edges[1:])

    @property
    def start(self) -> float:
        return float(self.starts[0])

    @property
    def end(self) -> float:
        return float(self.ends[-1])

    @property
    def edges(self) -> np.ndarray:
        """The times at which one row gives way to the next, with both ends. Rows that overlap meet halfway."""
        meetings = (self.starts[1:] + np.maximum(self.ends[:-1], self.starts[1:])) / 2
        return np.maximum.accumulate(np.r_[self.start, meetings, self.end])

    def take(self, first: int, stop: int) -> "TimedRows":
        return TimedRows(self.rows[first:stop], self.starts[first:stop], self.ends[first:stop])

    def evenly(self) -> "TimedRows":
        """Treat the rows as being of one length, as MMN's code does, even if the last one is short."""
        rows, gaps_seconds = self.rows, np.diff(self.starts)
        if len(gaps_seconds) and np.ptp(gaps_seconds) > 0.01 * gaps_seconds.mean():
            # The rows are unevenly spaced, so each point of a finer, even grid takes the row that it falls in.
            timestamps = self.start + (np.arange(4 * len(rows)) + 0.5) * (self.end - self.start) / (4 * len(rows))
            rows = rows[self.starts.searchsorted(timestamps, "right") - 1]
        return TimedRows.equally_spaced(rows, self.start, self.end)

    def pooled(self, count: int) -> torch.Tensor:
        """Average the normalised rows into `count` equal spans, each row by the time that it has in the span."""
        return self._means(np.linspace(self.start, self.end, count + 1))

    def coarsened(self, max_rows: int) -> "TimedRows":
        """Normalise the rows, and average neighbours so that at most `max_rows` are left."""
        edges = self.edges
        if len(self.rows) <= max_rows:
            return TimedRows.between(F.normalize(self.rows), edges)
        edges = edges[np.linspace(0, len(self.rows), max_rows + 1).round().astype(int)]
        return TimedRows.between(F.normalize(self._means(edges)), edges)

    def _means(self, bounds: np.ndarray) -> torch.Tensor:
        edges = self.edges
        overlaps = np.minimum(bounds[1:, None], edges[1:]) - np.maximum(bounds[:-1, None], edges[:-1])
        return F.normalize(torch.from_numpy(overlaps.clip(0)).float(), p=1) @ F.normalize(self.rows)

    def windows(self, seconds: float) -> "list[TimedRows]":
        """Cut the rows into windows of about `seconds` that overlap by half. The last window ends with the last row."""
        row_count = len(self.rows)
        window_rows = min(row_count, max(2, round(seconds * row_count / (self.end - self.start))))
        firsts = sorted({*range(0, row_count - window_rows, max(1, window_rows // 2)), row_count - window_rows})
        return [self.take(first, first + window_rows) for first in firsts]
