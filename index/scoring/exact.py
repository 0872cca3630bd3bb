"""Exact search: every row is scored, one block at a time."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from framebank.index.scoring.bank import Bank
from framebank.index.scoring.windows import Scores, Windows, unit_length
from framebank.pipeline.store.blocks import Block

# Queries are scored in groups, so that at most this many row scores are in memory.
_SCORES_AT_ONCE = 1 << 24


class Hit(NamedTuple):
    """A video or shot that matches a query, with the span of the match in seconds (NaN if unknown).

    Hits compare by score and then by id, so `sorted(hits, reverse=True)` ranks them.
    """

    score: float
    id: str
    """The id of the shot if the feature has shots, and otherwise that of the video."""
    video: str
    start: float
    end: float
    is_shot: bool = False
    metadata: dict[str, str] | None = None
    """The video's columns, if it has any."""
    shots: tuple[str, ...] | None = None
    """All the shots that a moment spans, if they are several. `id` is then the one at its middle."""

    def __hash__(self) -> int:
        return hash((self.score, *self.key, self.start, self.end))

    @property
    def shot_text(self) -> str:
        """Return the hit's cell in a table's column of shots: its shot, or the first and last of several."""
        if self.shots:
            return f"{self.shots[0]} to {self.shots[-1]}"
        return self.id if self.is_shot else ""

    @property
    def key(self) -> "Key":
        return self.id, self.video

    def to_json(self) -> dict[str, Any]:
        """Return the hit as JSON values, with None for an unknown time."""
        start, end = (None if math.isnan(seconds) else round(seconds, 6) for seconds in (self.start, self.end))
        values: dict[str, Any] = {"video": self.video, "score": self.score, "start": start, "end": end}
        values |= {"shot": self.id} if self.is_shot else {}
        values |= {"shots": list(self.shots)} if self.shots else {}
        return values | ({"metadata": self.metadata} if self.metadata else {})


Key = tuple[str, str]
"""A hit's id and its video's id. Both are needed, because shots of different videos can share an id."""


def contenders(scores: np.ndarray, top: int) -> np.ndarray:
    """Return the positions of the `top` highest scores, and of all that tie with the lowest of them."""
    cutoff = np.partition(scores, -top)[-top] if len(scores) > top else -np.inf
    return np.flatnonzero(scores >= cutoff)


def merged_hits(searches: Iterable[list[list[Hit]]], top: int) -> list[list[Hit]]:
    """Return each query's `top` best hits, best first, given its hits in each of several searches."""
    return [sorted(itertools.chain(*hits), reverse=True)[:top] for hits in zip(*searches, strict=True)]


def _groups(block: Block, queries: np.ndarray) -> list[slice]:
    """Divide the queries into groups to score a block for at once."""
    size = max(1, _SCORES_AT_ONCE * queries.shape[1] // block.rows.features.size)
    return [slice(first, first + size) for first in range(0, len(queries), size)]


def scored(block: Block, queries: np.ndarray, pool: str, bank: Bank | None = None) -> Iterator[tuple[int, Scores]]:
    """Score a block for one group of queries at a time, and yield each group's first query number and scores."""
    windows, unit_queries = Windows(block, pool, queries.shape[1], bank), unit_length(queries)
    for group in _groups(block, queries):
        yield group.start, windows.score(unit_queries[group])


def best_hits(
    blocks: Iterable[Block], queries: np.ndarray, top: int, pool: str, bank: Bank | None = None
) -> list[list[Hit]]:
    """Return each query's `top` best hits in the blocks, best first."""
    # Each query has a min-heap of its best hits so far, so heap[0] is the hit to beat.
    heaps: list[list[Hit]] = [[] for _ in queries]
    unit_queries = unit_length(queries)
    for block in blocks:
        windows, is_shot = Windows(block, pool, queries.shape[1], bank), block.rows.shots is not None
        for group in _groups(block, queries):
            to_beat = np.array([heap[0].score if len(heap) == top else -np.inf for heap in heaps[group]])
            scores = windows.score_best(unit_queries[group], top, to_beat)
            for query, (heap, unit_scores) in enumerate(zip(heaps[group], scores.of_units, strict=True)):
                units = np.flatnonzero(unit_scores >= to_beat[query])
                for unit in units[contenders(unit_scores[units], top)]:
                    start, end = scores.span(query, int(unit))
                    hit = Hit(float(unit_scores[unit]), block.ids[unit], block.videos[unit], start, end, is_shot)
                    if len(heap) < top:
                        heapq.heappush(heap, hit)
                    else:
                        heapq.heappushpop(heap, hit)
    return [sorted(heap, reverse=True) for heap in heaps]


def score_table(
    blocks: Iterable[Block], queries: np.ndarray, ids: Sequence[str | Key], pool: str, bank: Bank | None = None
) -> np.ndarray:
    """Return the scores as queries x ids, with -inf for an id that is in no block.

    An id that stands for several shots, as a video's does, gets the score of the best one.
    """
    column_of = {name: column for column, name in enumerate(ids)}
    table = np.full((len(queries), len(ids)), -np.inf, np.float32)
    by_key = bool(ids) and isinstance(ids[0], tuple)
    for block in blocks:
        column_unit_pairs = set()
        for unit, (unit_id, video) in enumerate(zip(block.ids, block.videos, strict=True)):
            # A shot counts both for its column and for its video's.
            names = ((unit_id, video), (video, video)) if by_key else (unit_id, video)
            for name in names:
                if name in column_of:
                    column_unit_pairs.add((column_of[name], unit))
        if not column_unit_pairs:
            continue
        # Sorting puts each column's units side by side, so that one reduceat finds the best of each.
        pair_columns, pair_units = np.array(sorted(column_unit_pairs), int).T
        columns, column_starts = np.unique(pair_columns, return_index=True)
        needed_units, needed_positions = np.unique(pair_units, return_inverse=True)
        needed_block = block if len(needed_units) == len(block.ids) else block.take(needed_units)
        for first_query, scores in scored(needed_block, queries, pool, bank):
            best_scores = np.maximum.reduceat(scores.of_units[:, needed_positions], column_starts, axis=1)
            query_rows = slice(first_query, first_query + len(best_scores))
            table[query_rows, columns] = np.maximum(table[query_rows, columns], best_scores)
    return table


def with_spans(
    blocks: Iterable[Block], queries: np.ndarray, hits: list[list[Hit]], pool: str, bank: Bank | None = None
) -> list[list[Hit]]:
    """Return the same hits, each with the span in which the blocks' rows match its query best."""
    places_by_key = defaultdict(list)
    for query, query_hits in enumerate(hits):
        for rank, hit in enumerate(query_hits):
            places_by_key[hit.key].append((query, rank))
    hits = [list(query_hits) for query_hits in hits]
    for block in blocks:
        for first_query, scores in scored(block, queries, pool, bank):
            for unit, key in enumerate(zip(block.ids, block.videos, strict=True)):
                for query, rank in places_by_key.get(key, ()):
                    if first_query <= query < first_query + len(scores.of_units):
                        start, end = scores.span(query - first_query, unit)
                        hits[query][rank] = hits[query][rank]._replace(start=start, end=end)
    return hits
