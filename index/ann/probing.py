"""Getting candidates from one sub-index: which lists to visit, with or without a filter."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import faiss
import numpy as np

from framebank.index.ann.devices import Visit
from framebank.index.ann.subindex import Subindex
from framebank.index.ann.vectors import first_windows, last_windows, video_bounds
from framebank.index.scoring.windows import WindowTable
from framebank.pipeline.store.blocks import runs

# The best vectors are a list's outliers, so a list is ranked by its centroid's score plus so many standard deviations.
_OPTIMISM = 3
# The lists that are visited hold at least this many vectors per candidate.
_VISITED_PER_CANDIDATE = 8


class FoundVectors(NamedTuple):
    """One query's candidates in a table, with their approximate scores."""

    scores: np.ndarray
    ids: np.ndarray
    """Each vector's id in its sub-index."""
    places: np.ndarray
    """Their rows, or their windows if the index has no vector per row."""
    lasts: np.ndarray
    """The later window of a row that is in two."""

    def take(self, which: np.ndarray) -> "FoundVectors":
        return FoundVectors(*(column[which] for column in self))

    def firsts(self, table: WindowTable, per_row: bool) -> np.ndarray:
        """Return the earlier of the one or two windows that each candidate is in."""
        return first_windows(table, self.places, self.lasts) if per_row else self.lasts


class Ranked(NamedTuple):
    """One query's candidates from all sub-indexes, compared by their approximate scores."""

    candidates: FoundVectors
    below_unit: np.ndarray
    """How far each scores below the best of its unit."""
    units: int
    cutoff: float
    """The score of the last unit that would be a hit, or -inf if there are too few."""


def ranked(table: WindowTable, by_subindex: Sequence[FoundVectors], top: int) -> Ranked:
    """Join and compare one query's candidates for `top` hits."""
    candidates = (
        FoundVectors(*map(np.concatenate, zip(*by_subindex, strict=True))) if len(by_subindex) > 1 else by_subindex[0]
    )
    # All vectors of a unit are in one sub-index, where their ids follow one another.
    units = table.unit_of_window[candidates.lasts]
    is_first = np.append(True, units[1:] != units[:-1])[: len(units)]
    best = np.maximum.reduceat(candidates.scores, np.flatnonzero(is_first))
    cutoff = float(np.partition(best, -top)[-top]) if len(best) >= top else -math.inf
    return Ranked(candidates, best[np.cumsum(is_first) - 1] - candidates.scores, len(best), cutoff)


class Probe:
    """The vectors of one sub-index that a search may find.

    `positions` has the position in the table of each video of the sub-index, or -1 if it is gone or unwanted. With a
    filter, `is_wanted` tells for each of the table's rows, or else windows, whether the filter keeps it.
    """

    def __init__(
        self, subindex: Subindex, table: WindowTable, per_row: bool, positions: np.ndarray, is_wanted: np.ndarray | None
    ) -> None:
        self.subindex, self._table, self._per_row, self._is_there = subindex, table, per_row, positions >= 0
        firsts, counts = video_bounds(table, per_row)[positions], subindex.contents.counts
        self._shifts = firsts - subindex.video_bounds[:-1]
        self.vectors = self._searched = int(counts[self._is_there].sum())
        """The number of vectors that may be found."""
        self._selector, self._sizes = None, subindex.sizes
        if is_wanted is None:
            # A GPU takes no selector, so removed videos are made up for by more candidates.
            self._searched = len(subindex.contents.lists)
            return
        is_kept = np.repeat(self._is_there, counts)
        is_kept[is_kept] = is_wanted[runs(firsts[self._is_there], counts[self._is_there])]
        self._selector = faiss.IDSelectorBitmap(np.packbits(is_kept, bitorder="little"))
        self._sizes = np.bincount(subindex.contents.lists[is_kept], minlength=len(subindex.sizes))
        self.vectors = self._searched = int(self._sizes.sum())

    @functools.cached_property
    def _headroom(self) -> np.ndarray:
        """Per list, how far its best vectors may score above its centroid. Their sum ranks the list."""
        return np.where(self._sizes, _OPTIMISM * self.subindex.deviations, -np.inf)

    def list_ranks(self, list_scores: np.ndarray, candidates: FoundVectors) -> np.ndarray:
        """Return for each of a query's candidates how many lists it visits before that one's."""
        return np.argsort(np.argsort(-(list_scores + self._headroom)))[self.subindex.contents.lists[candidates.ids]]

    def candidates(
        self, queries: np.ndarray, list_scores: np.ndarray, lists: int, count: int
    ) -> list[tuple[FoundVectors, float]]:
        """Return each query's best `count` vectors in about so many lists, and the most that the rest score."""
        asked = min(math.ceil(count * self._searched / self.vectors), self._searched)
        share = min(1.0, max(lists / len(self._sizes), _VISITED_PER_CANDIDATE * asked / self._searched))
        found = []
        for scores, ids in zip(*self._search(queries, list_scores, asked, share), strict=True):
            ceiling = float(scores[-1]) if ids[-1] >= 0 and asked < self._searched else -math.inf
            # In the order of the ids, the lookups read neighbouring memory. Missing results have the id -1.
            order = np.argsort(ids)[np.count_nonzero(ids < 0) :]
            videos = self.subindex.video_bounds.searchsorted(ids[order], "right") - 1
            order, videos = order[self._is_there[videos]], videos[self._is_there[videos]]
            places = ids[order] + self._shifts[videos]
            lasts = last_windows(self._table, places) if self._per_row else places
            found.append((FoundVectors(scores[order], ids[order], places, lasts), ceiling))
        return found

    def _search(
        self, queries: np.ndarray, list_scores: np.ndarray, count: int, share: float
    ) -> tuple[np.ndarray, np.ndarray]:
        promises, faiss_index = list_scores + self._headroom, self.subindex.faiss_index
        if self._selector is None:
            visited = math.ceil(share * list_scores.shape[1])
            lists = np.argpartition(promises, -visited)[:, -visited:]
            # With the best lists first, few later vectors get into the results only to be pushed out again.
            lists = np.take_along_axis(lists, np.argsort(-np.take_along_axis(promises, lists, 1)), 1)
            return faiss_index.search(Visit(queries, lists, np.take_along_axis(list_scores, lists, 1)), count)
        # What a filter keeps may all be far from the query, so the lists are counted by the wanted vectors in them.
        found = []
        for query, scores, lists in zip(queries, list_scores, np.argsort(-promises), strict=True):
            lists = lists[: np.cumsum(self._sizes[lists]).searchsorted(share * self.vectors) + 1]
            found.append(
                faiss_index.search(Visit(query[None], lists[None], scores[None, lists]), count, self._selector)
            )
        all_scores, all_ids = map(np.concatenate, zip(*found, strict=True))
        return all_scores, all_ids
