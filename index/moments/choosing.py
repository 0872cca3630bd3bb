"""Choosing which videos of a store to divide into moments, so that most are passed over."""

from collections.abc import Iterable, Iterator

import numpy as np

from framebank.index.moments.best_hits import BestHits
from framebank.index.moments.sequences import soft_minimum
from framebank.index.scoring.timelines import Timelines
from framebank.index.search.spaces import Embedded, Space
from framebank.pipeline.store.feature import Feature

ROWS_AT_ONCE = 4096
"""So many rows stay in the processor's cache while they are divided."""
# Sums in another order differ by less.
_ROUNDING = 1e-6


def chosen_timelines(space: Space, texts: Embedded, ids: Iterable[str] | None, best: BestHits) -> Iterator[Timelines]:
    """Yield, a few at a time, the videos that can add to the best hits, of those in `ids` or of the store.

    The caller offers each one's moments before it asks for more. If `ids` names shots, the others are left out.
    """
    return _Chooser(space, texts, None if ids is None else frozenset(ids), best).by_best_rows()


class _Chooser:
    def __init__(self, space: Space, texts: Embedded, ids: frozenset[str] | None, best: BestHits) -> None:
        self._space, self._texts, self._ids, self._best = space, texts, ids, best
        self._selection = None if ids is None else space.selection(ids)
        self._chosen = set[str]()

    def by_best_rows(self) -> Iterator[Timelines]:
        """Score every row, and yield the videos whose best rows are good enough. No moment is missed."""
        space, selection, rule = self._space, self._selection, self._space.rule("text", "row")

        def scan() -> tuple[np.ndarray, np.ndarray]:
            scanner = space.scanner(rule, selection.videos if selection else None)
            nothing = np.zeros(0, int), np.zeros((1, 0))
            return scanner.video_scores(self._texts.vectors, rule, selection) if scanner else nothing

        numbers, best_rows = space.despite_compaction(scan)
        return self._highest_first(space.feature, numbers, soft_minimum(best_rows) + _ROUNDING)

    def _highest_first(self, feature: Feature, numbers: np.ndarray, ceilings: np.ndarray) -> Iterator[Timelines]:
        """Yield the videos with these numbers, as long as their ceilings are not below the score to reach."""
        while len(left := np.flatnonzero(ceilings >= self._best.score_to_reach)):
            numbers, ceilings = numbers[left], ceilings[left]
            count = min(len(left), max(2 * self._best.query.top, len(self._chosen)), ROWS_AT_ONCE)
            best = np.argpartition(-ceilings, count - 1)[:count]
            best = best[np.argsort(-ceilings[best])]
            best = best[: count_at_once(feature.row_counts[numbers[best]])]
            ceilings[best] = np.nan
            videos = [video for video in feature.ids_of(numbers[best]) if video and video not in self._chosen]
            self._chosen.update(videos)
            yield self._space.timelines(self._texts, videos, self._selection)


def count_at_once(row_counts: np.ndarray) -> int:
    """Return how many of the videos with so many rows to divide together, from the first on."""
    return max(1, int(np.cumsum(row_counts).searchsorted(ROWS_AT_ONCE, "right")))
