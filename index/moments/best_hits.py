"""Collecting a query's best moments as hits."""

import heapq
from collections.abc import Mapping

from framebank.index.moments.appearances import Moments
from framebank.index.moments.query import MomentQuery
from framebank.index.scoring.hits import Hit, Passage, contenders
from framebank.pipeline.store.format.entries import Rows

# A hit that reaches fewer seconds into a shot holds no frame of it.
_ROUNDING = 0.001


class BestHits:
    """The best hits so far for a query."""

    def __init__(self, query: MomentQuery) -> None:
        self.query = query
        self._heap: list[Hit] = []
        self.untimed: set[str] = set()
        """The videos that were passed over because the times of their rows are unknown."""

    @property
    def score_to_reach(self) -> float:
        return self._heap[0].score if len(self._heap) == self.query.top else self.query.min_score

    def add(
        self,
        video: str,
        rows: Rows,
        moments: Moments,
        passages: Mapping[float, tuple[Passage, ...] | None] | None = None,
    ) -> None:
        """Keep those of a video's moments that are among the best. A hit names its shots, if there are any.

        `passages` has those of each moment, by its start.
        """
        moments = moments.take(moments.scores >= self.score_to_reach)
        moments = moments.take(contenders(moments.scores, self.query.top))
        for start, end, score in zip(*(column.tolist() for column in moments), strict=True):
            hit = Hit(score, video, video, start, end)
            if rows.shots is not None:
                middle_row = max(0, int(rows.start.searchsorted((start + end) / 2)) - 1)
                spanned = slice(rows.end.searchsorted(start + _ROUNDING), rows.start.searchsorted(end - _ROUNDING))
                shots = tuple(dict.fromkeys(rows.shots[spanned].tolist()))
                hit = hit._replace(id=rows.shots[middle_row], is_shot=True, shots=shots if len(shots) > 1 else None)
            self.keep(hit._replace(passages=passages[start]) if passages else hit)

    def keep(self, hit: Hit) -> None:
        """Keep a hit if it is among the best."""
        if hit.score >= self.score_to_reach:
            (heapq.heappush if len(self._heap) < self.query.top else heapq.heappushpop)(self._heap, hit)

    def ranked(self) -> list[Hit]:
        return sorted(self._heap, reverse=True)
