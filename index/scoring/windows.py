"""The window table: everything that scoring needs about some videos' rows and that does not depend on the query.

The cosine of a query with the mean of unit-length rows is the sum of its cosines with them, over the length of their
sum. So one number stands for a window's mean, and a search reads nothing but the rows themselves.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from framebank.pipeline.sequences import bounds_of
from framebank.pipeline.store.blocks import runs

CELL_SECONDS = 16
# A last row that is shorter than this share of the one before is reported together with it.
_SLIVER = 0.25


@dataclasses.dataclass(frozen=True, eq=False)
class WindowTable:
    """Videos, their units, and the units' windows and rows, each numbered in that order.

    No array refers to a position, so tables can be cut and joined. `windowing` says what units and windows are.
    """

    versions: np.ndarray
    """Per video, as `Feature.versions`."""
    video_units: np.ndarray
    unit_rows: np.ndarray
    unit_windows: np.ndarray
    unit_scales: np.ndarray
    """1 over the length of the sum of the unit's unit-length rows. `window_scales` is the same for a window."""
    shot_digests: np.ndarray
    """Per unit, the digest of its shot's id, or 0."""
    shot_lengths: np.ndarray
    shot_text: np.ndarray
    """The bytes of all shots' ids, each followed by a zero. `shot_lengths` counts each unit's."""
    window_offsets: np.ndarray
    """The number of the window's first row within its unit."""
    window_rows: np.ndarray
    window_scales: np.ndarray
    window_penalties: np.ndarray
    row_scales: np.ndarray
    """1 over the length of each of a row's vectors and, if it has several, of the sum of them at unit length."""
    row_penalties: np.ndarray
    row_checks: np.ndarray
    start: np.ndarray
    end: np.ndarray

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @classmethod
    def joined(cls, tables: "Sequence[WindowTable]") -> "WindowTable":
        if len(tables) == 1:
            return tables[0]
        return cls(*map(np.concatenate, zip(*(table.arrays.values() for table in tables), strict=True)))

    def take(self, videos: np.ndarray) -> "WindowTable":
        """Return the table of the videos at these ascending positions."""
        if len(videos) == len(self.versions):
            return self
        units = self.units_of(videos)
        windows, rows = self.windows_of(units), runs(self.unit_row_bounds[units], self.unit_rows[units])
        positions = {"versions": videos, "video": videos, "unit": units, "shot": units, "window": windows}
        arrays = {name: values[positions.get(name.split("_")[0], rows)] for name, values in self._by_item().items()}
        return WindowTable(**arrays, shot_text=self._text_of(units))

    def _by_item(self) -> dict[str, np.ndarray]:
        """Return the arrays with a value per video, unit, window or row, as their names begin. Times are per row."""
        return {name: values for name, values in self.arrays.items() if name != "shot_text"}

    @cached_property
    def video_unit_bounds(self) -> np.ndarray:
        """Video n has the units from `bounds[n]` up to `bounds[n + 1]`. The other bounds are alike."""
        return bounds_of(self.video_units)

    @cached_property
    def unit_row_bounds(self) -> np.ndarray:
        return bounds_of(self.unit_rows)

    @cached_property
    def unit_window_bounds(self) -> np.ndarray:
        return bounds_of(self.unit_windows)

    @cached_property
    def video_row_bounds(self) -> np.ndarray:
        return self.unit_row_bounds[self.video_unit_bounds]

    @cached_property
    def window_firsts(self) -> np.ndarray:
        """Each window's first row."""
        return self.unit_row_bounds[self.unit_of_window] + self.window_offsets

    @cached_property
    def unit_of_window(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.unit_windows), dtype=np.int32), self.unit_windows)

    @cached_property
    def video_of_unit(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.video_units), dtype=np.int32), self.video_units)

    def units_of(self, videos: np.ndarray) -> np.ndarray:
        return runs(self.video_unit_bounds[videos], self.video_units[videos])

    def windows_of(self, units: np.ndarray) -> np.ndarray:
        return runs(self.unit_window_bounds[units], self.unit_windows[units])

    @cached_property
    def by_unit(self) -> "WindowTable":
        """The same table, with each whole unit as one window that has no penalty."""
        ones, zeros = np.ones_like(self.unit_windows), np.zeros_like(self.unit_windows)
        windows = {"window_offsets": zeros, "window_rows": self.unit_rows, "window_scales": self.unit_scales}
        return dataclasses.replace(self, unit_windows=ones, window_penalties=zeros.astype(np.float32), **windows)

    @cached_property
    def by_row(self) -> "WindowTable":
        """The same table, with each row as a window."""
        ones = np.ones(len(self.start), np.int32)
        offsets = runs(np.zeros_like(self.unit_rows), self.unit_rows)
        windows = {"window_offsets": offsets, "window_rows": ones, "window_scales": ones.astype(np.float32)}
        return dataclasses.replace(self, unit_windows=self.unit_rows, window_penalties=self.row_penalties, **windows)

    @cached_property
    def by_peak(self) -> "WindowTable":
        """The same table for scoring by best rows alone, where a window's penalty is just the mean of its rows'."""
        sums = Runs(self.window_firsts, self.window_rows).sums(self.row_penalties[:, None])[:, 0]
        return dataclasses.replace(self, window_penalties=sums / self.window_rows.astype(np.float32))

    def shots_of(self, units: np.ndarray) -> np.ndarray:
        """Return the units' shot ids, or a None for each where there are no shots."""
        if not len(self.shot_text):
            return np.full(len(units), None)
        return np.array(self._text_of(units).tobytes().decode("utf-8", "surrogateescape").split("\0")[:-1], object)

    def spans(self, units: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the starts and ends of hits in these units: all of a shot of up to 32 s, or else the given row."""
        start, end, firsts, lasts = (
            self.start,
            self.end,
            self.unit_row_bounds[units],
            self.unit_row_bounds[units + 1] - 1,
        )
        before = np.maximum(rows - 1, firsts)
        is_sliver = (rows == lasts) & (end[rows] - start[rows] < _SLIVER * (end[before] - start[before]))
        is_whole = bool(len(self.shot_text)) & ~(end[lasts] - start[firsts] > 2 * CELL_SECONDS)
        return start[np.where(is_whole, firsts, rows - is_sliver)], end[np.where(is_whole, lasts, rows)]

    @cached_property
    def _text_bounds(self) -> np.ndarray:
        return bounds_of(self.shot_lengths)

    def _text_of(self, units: np.ndarray) -> np.ndarray:
        return self.shot_text[runs(self._text_bounds[units], self.shot_lengths[units])]


class Runs:
    """Maxima and sums over runs of an array's rows, which may overlap and differ in length.

    Run n is the `counts[n]` rows from `firsts[n]` on. No run is empty, and `firsts` rises. NumPy's `reduceat` takes one
    column at a time, and is five times slower. Here runs of like lengths are padded to one length by repeating their
    last row, and reduced together.
    """

    def __init__(self, firsts: np.ndarray, counts: np.ndarray) -> None:
        self.firsts, self.counts = firsts, counts
        self.are_single = bool(counts.max(initial=1) == 1)
        self._padded = [] if self.are_single else _padded(firsts, counts)

    @classmethod
    def between(cls, bounds: np.ndarray) -> "Runs":
        """Return the runs from each of `bounds` up to the next."""
        return cls(bounds[:-1], np.diff(bounds))

    def maxima(self, values: np.ndarray) -> np.ndarray:
        """Return the maximum of each run of `values`, which are rows x columns, as runs x columns."""
        return self._reduced(values, _maxima)[0]

    def sums(self, values: np.ndarray) -> np.ndarray:
        return self._reduced(values, _sums)[0]

    def maxima_and_sums(self, values: np.ndarray) -> list[np.ndarray]:
        return self._reduced(values, _maxima, _sums)

    def best_rows(self, values: np.ndarray, numbers: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return, for each pair of a run and a column, the first row at which the run has its maximum."""
        best = self.firsts[numbers]
        for pairs, rows in [] if self.are_single else _padded(best, self.counts[numbers]):
            best[pairs] += values.ravel().take(rows * values.shape[1] + columns[pairs]).argmax(0)
        return best

    def _reduced(self, values: np.ndarray, *reductions: Callable[..., np.ndarray]) -> list[np.ndarray]:
        if self.are_single:
            return [values if len(values) == len(self.firsts) else values[self.firsts]] * len(reductions)
        results = np.empty((len(reductions), len(self.firsts), values.shape[1]), values.dtype)
        for numbers, rows in self._padded:
            padded = values.take(rows, 0)
            for result, reduction in zip(results, reductions, strict=True):
                result[numbers] = reduction(padded, self.counts[numbers])
        return list(results)


def _maxima(padded: np.ndarray, _counts: np.ndarray) -> np.ndarray:
    return padded.max(0)


def _sums(padded: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Sum each run, after overwriting its padding with zeros."""
    shortest = counts.min()
    padded[shortest:] *= (np.arange(shortest, len(padded))[:, None] < counts)[:, :, None]
    return padded.sum(0)


def _padded(firsts: np.ndarray, counts: np.ndarray) -> list[tuple[np.ndarray | slice, np.ndarray]]:
    """Group runs so that padding at most doubles them. Return each group's runs, and its rows as length x runs."""
    groups: list[np.ndarray | slice] = [slice(None)]
    if len(counts) * int(counts.max(initial=0)) > 2 * counts.sum():
        octaves = np.frexp(counts - 1)[1]
        groups = [np.flatnonzero(octaves == octave) for octave in np.flatnonzero(np.bincount(octaves))]
    return [
        (numbers, firsts[numbers] + np.minimum(np.arange(counts[numbers].max(initial=1))[:, None], counts[numbers] - 1))
        for numbers in groups
    ]
