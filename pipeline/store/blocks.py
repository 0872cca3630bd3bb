"""Blocks: the rows of many units at once."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from framebank.pipeline.sequences import bounds_of, run_bounds, taken
from framebank.pipeline.store.format.entries import Rows


@dataclass(frozen=True)
class Block:
    """Whole units, side by side. A unit is a shot if the feature has shots, and otherwise a video."""

    ids: list[str]
    videos: list[str]
    bounds: np.ndarray
    """Unit n has the rows from `bounds[n]` up to `bounds[n + 1]`."""
    rows: Rows

    @classmethod
    def of(cls, units: Sequence[tuple[str, str, Rows]]) -> "Block":
        """Join units, each given as its id, its video's id and its rows."""
        ids, videos, rows = (list(column) for column in zip(*units, strict=True))
        return cls(ids, videos, bounds_of(np.array([len(unit.start) for unit in rows])), Rows.joined(rows))

    @classmethod
    def of_videos(cls, videos: Sequence[tuple[str, Rows]]) -> "Block":
        """Join videos, each given as its id and its rows, and cut them into shots if they have any."""
        return cls.of([(name, name, rows) for name, rows in videos]).in_shots()

    def in_shots(self) -> "Block":
        """Cut a block of videos into their shots, if they have any."""
        if (shots := self.rows.shots) is None:
            return self
        is_bound = np.zeros(len(shots) + 1, bool)
        is_bound[run_bounds(shots)] = is_bound[self.bounds] = True
        bounds = np.flatnonzero(is_bound)
        videos = taken(self.videos, self.bounds.searchsorted(bounds[:-1], "right") - 1)
        return Block(shots[bounds[:-1]].tolist(), videos, bounds, self.rows)

    def take(self, units: np.ndarray) -> "Block":
        """Return a block of the units at these positions."""
        counts = np.diff(self.bounds)[units]
        ids, videos = (taken(names, units) for names in (self.ids, self.videos))
        return Block(ids, videos, bounds_of(counts), self.rows.take(runs(self.bounds[units], counts)))

    def pooled(self, pool: str) -> "Block":
        """Return a block with one float32 row per unit, the `mean` or `max` of its rows, which spans the unit."""
        firsts, values = self.bounds[:-1], self.rows.features.astype(np.float32, copy=False)
        is_pooled = len(firsts) == len(values)
        pooled = values.copy() if is_pooled else (np.maximum if pool == "max" else np.add).reduceat(values, firsts)
        if pool == "mean":
            pooled /= np.diff(self.bounds)[:, None]
        shots = None if self.rows.shots is None else self.rows.shots[firsts]
        rows = Rows(pooled, self.rows.start[firsts], self.rows.end[self.bounds[1:] - 1], shots)
        return Block(self.ids, self.videos, np.arange(len(self.bounds)), rows)

    def __iter__(self) -> Iterator[tuple[str, str, Rows]]:
        spans = itertools.pairwise(self.bounds.tolist())
        for unit, video, (first, stop) in zip(self.ids, self.videos, spans, strict=True):
            yield unit, video, self.rows.take(slice(first, stop))


def runs(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Concatenate `range(firsts[n], firsts[n] + counts[n])` for every n."""
    shifts = (firsts - (counts.cumsum() - counts)).repeat(counts)
    return np.arange(len(shifts)) + shifts
