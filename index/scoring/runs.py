"""Maxima and sums over runs of an array's rows, which may overlap and differ in length.

NumPy's `reduceat` takes one column at a time, and is five times slower. Here runs of like lengths are padded to one
length by repeating their last row, and reduced together.
"""

from collections.abc import Callable

import numpy as np


class Runs:
    """Run n is the `counts[n]` rows from `firsts[n]` on. None is empty, and `firsts` rises."""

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

    def best_rows(self, values: np.ndarray, runs: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return, for each pair of a run and a column, the first row at which the run has its maximum."""
        best = self.firsts[runs]
        for pairs, rows in [] if self.are_single else _padded(best, self.counts[runs]):
            best[pairs] += values.ravel().take(rows * values.shape[1] + columns[pairs]).argmax(0)
        return best

    def _reduced(self, values: np.ndarray, *reductions: Callable[..., np.ndarray]) -> list[np.ndarray]:
        if self.are_single:
            return [values if len(values) == len(self.firsts) else values[self.firsts]] * len(reductions)
        results = np.empty((len(reductions), len(self.firsts), values.shape[1]), values.dtype)
        for runs, rows in self._padded:
            padded = values.take(rows, 0)
            for result, reduction in zip(results, reductions, strict=True):
                result[runs] = reduction(padded, self.counts[runs])
        return list(results)


def _maxima(padded: np.ndarray, _counts: np.ndarray) -> np.ndarray:
    return padded.max(0)


def _sums(padded: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The padding is overwritten with zeros."""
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
        (runs, firsts[runs] + np.minimum(np.arange(counts[runs].max(initial=1))[:, None], counts[runs] - 1))
        for runs in groups
    ]
