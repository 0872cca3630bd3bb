"""Getting candidates from one part of an index: which lists to visit, with or without a filter."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import faiss
import numpy as np

from framebank.index.ann.devices import Visit
from framebank.index.ann.subindex import Part
from framebank.index.ann.vectors import first_windows, last_windows, video_bounds
from framebank.index.scoring.windows import WindowTable
from framebank.pipeline.store.blocks import runs

# The best vectors are a list's outliers, so a list is ranked by its centroid's score plus so many of its spreads.
_OPTIMISM = 3
# The lists that are visited hold at least this many vectors per candidate.
_VISITED_PER_CANDIDATE = 8


class Candidates(NamedTuple):
    """One query's candidates in a table, with their approximate scores."""

    scores: np.ndarray
    ids: np.ndarray
    """In their parts."""
    places: np.ndarray
    """Their rows, or their windows if the index has no vector per row."""
    lasts: np.ndarray
    """The later window of a row that is in two."""

    def take(self, which: np.ndarray) -> "Candidates":
        return Candidates(*(column[which] for column in self))

    def firsts(self, table: WindowTable, per_row: bool) -> np.ndarray:
        """Return the earlier window of each."""
        return first_windows(table, self.places, self.lasts) if per_row else self.lasts


class Ranked(NamedTuple):
    """One query's candidates from all parts, and how they stand."""

    candidates: Candidates
    below_unit: np.ndarray
    """How far each scores below the best of its unit."""
    units: int
    cutoff: float
    """The score of the last unit that would be a hit, or -inf if there are too few."""


def ranked(table: WindowTable, by_part: Sequence[Candidates], top: int) -> Ranked:
    """Join and compare one query's candidates for `top` hits."""
    candidates = Candidates(*map(np.concatenate, zip(*by_part, strict=True))) if len(by_part) > 1 else by_part[0]
    # A unit is in one part, and there its vectors' ids follow one another.
    units = table.unit_of_window[candidates.lasts]
    is_first = np.append(True, units[1:] != units[:-1])[: len(units)]
    best = np.maximum.reduceat(candidates.scores, np.flatnonzero(is_first))
    cutoff = float(np.partition(best, -top)[-top]) if len(best) >= top else -math.inf
    return Ranked(candidates, best[np.cumsum(is_first) - 1] - candidates.scores, len(best), cutoff)


class Probe:
    """The vectors of one part that a search may find.

    `positions` has each of the part's videos' position in the table, or -1 if it is gone or unwanted. With a filter,
    `is_wanted` tells for each of the table's rows, or else windows, whether the filter keeps it.
    """

    def __init__(
        self, part: Part, table: WindowTable, per_row: bool, positions: np.ndarray, is_wanted: np.ndarray | None
    ) -> None:
        self.part, self._table, self._per_row, self._is_there = part, table, per_row, positions >= 0
        firsts, counts = video_bounds(table, per_row)[positions], part.contents.counts
        self._shifts = firsts - part.video_bounds[:-1]
        self.vectors = self._searched = int(counts[self._is_there].sum())
        """How many may be found."""
        self._selector, self._sizes = None, part.sizes
        if is_wanted is None:
            # A GPU takes no selector, so removed videos are made up for by more candidates.
            self._searched = len(part.contents.lists)
            return
        is_kept = np.repeat(self._is_there, counts)
        is_kept[is_kept] = is_wanted[runs(firsts[self._is_there], counts[self._is_there])]
        self._selector = faiss.IDSelectorBitmap(np.packbits(is_kept, bitorder="little"))
        self._sizes = np.bincount(part.contents.lists[is_kept], minlength=len(part.sizes))
        self.vectors = self._searched = int(self._sizes.sum())

    @functools.cached_property
    def _hopes(self) -> np.ndarray:
        """Lists are ranked by their promise, which is this plus their centroid's score."""
        return np.where(self._sizes, _OPTIMISM * self.part.spreads, -np.inf)

    def list_ranks(self, list_scores: np.ndarray, candidates: Candidates) -> np.ndarray:
        """Return for each of a query's candidates how many lists it visits before that one's."""
        return np.argsort(np.argsort(-(list_scores + self._hopes)))[self.part.contents.lists[candidates.ids]]

    def candidates(
        self, queries: np.ndarray, list_scores: np.ndarray, lists: int, count: int
    ) -> list[tuple[Candidates, float]]:
        """Return each query's best `count` vectors in about so many lists, and the most that the rest score."""
        asked = min(math.ceil(count * self._searched / self.vectors), self._searched)
        share = min(1.0, max(lists / len(self._sizes), _VISITED_PER_CANDIDATE * asked / self._searched))
        found = []
        for scores, ids in zip(*self._search(queries, list_scores, asked, share), strict=True):
            ceiling = float(scores[-1]) if ids[-1] >= 0 and asked < self._searched else -math.inf
            # In the order of the ids, the lookups read neighbouring memory. An id of -1 fills up.
            order = np.argsort(ids)[np.count_nonzero(ids < 0) :]
            videos = self.part.video_bounds.searchsorted(ids[order], "right") - 1
            order, videos = order[self._is_there[videos]], videos[self._is_there[videos]]
            places = ids[order] + self._shifts[videos]
            lasts = last_windows(self._table, places) if self._per_row else places
            found.append((Candidates(scores[order], ids[order], places, lasts), ceiling))
        return found

    def _search(
        self, queries: np.ndarray, list_scores: np.ndarray, count: int, share: float
    ) -> tuple[np.ndarray, np.ndarray]:
        promises, placed = list_scores + self._hopes, self.part.placed
        if self._selector is None:
            visited = math.ceil(share * list_scores.shape[1])
            lists = np.argpartition(promises, -visited)[:, -visited:]
            # With the best lists first, few later vectors get into the results only to be pushed out again.
            lists = np.take_along_axis(lists, np.argsort(-np.take_along_axis(promises, lists, 1)), 1)
            return placed.search(Visit(queries, lists, np.take_along_axis(list_scores, lists, 1)), count)
        # What a filter keeps may all be far from the query, so the lists are counted by the wanted vectors in them.
        found = []
        for query, scores, lists in zip(queries, list_scores, np.argsort(-promises), strict=True):
            lists = lists[: np.cumsum(self._sizes[lists]).searchsorted(share * self.vectors) + 1]
            found.append(placed.search(Visit(query[None], lists[None], scores[None, lists]), count, self._selector))
        all_scores, all_ids = map(np.concatenate, zip(*found, strict=True))
        return all_scores, all_ids
