"""Finding the least effort at which an index finds what exact search does."""

import math

import numpy as np

from framebank.index.ann.files import Effort
from framebank.index.ann.searcher import TUNED_TOP, Searcher
from framebank.index.scoring.hits import Hit

# Above the 0.99 that is aimed at, since real queries differ from any sample.
TARGET_RECALL = 0.995
_FIRST_CANDIDATES = 2 * TUNED_TOP
_MAX_CANDIDATES = 200 * TUNED_TOP
_STEP = 1.25
_LISTS_WITHIN = 1.1
_NOT_WORTH_CANDIDATES = 0.001


def recall(approximate: list[list[Hit]], truth: list[list[Hit]]) -> float:
    """Return the mean share of the true hits that was found. A hit that ties with the last true one counts."""
    pairs = zip(approximate, truth, strict=True)
    return float(
        np.mean(
            [sum(hit.score >= true_hits[-1].score - 1e-6 for hit in hits) / len(true_hits) for hits, true_hits in pairs]
        )
    )


def tuned(searcher: Searcher, queries: np.ndarray, kind: str, truth: list[list[Hit]]) -> Effort:
    """Find the least effort that reaches the target recall.

    The candidates are raised first, with every list visited, and then the lists are lowered. Each of the two may cost
    half of the allowed loss. One odd query can double the candidates, so those that add next to nothing then go again.
    """
    index = searcher.index

    def measured(lists: int, candidates: int) -> Effort:
        hits = searcher.indexed_hits(queries, kind, TUNED_TOP, Effort(lists, candidates, 0))
        return Effort(lists, candidates, round(recall(hits, truth), 4))

    best = measured(index.lists, _FIRST_CANDIDATES)
    while best.recall < (1 + TARGET_RECALL) / 2 and best.candidates < min(_MAX_CANDIDATES, index.vectors):
        best = measured(index.lists, round(best.candidates * _STEP))
    too_few = 0
    while best.lists > max(too_few + 1, _LISTS_WITHIN * too_few):
        tried = measured(max(too_few + 1, math.isqrt(too_few * best.lists), best.lists // 4), best.candidates)
        best, too_few = (tried, too_few) if tried.recall >= TARGET_RECALL else (best, tried.lists)
    least_recall = best.recall - _NOT_WORTH_CANDIDATES
    while (fewer := round(best.candidates / _STEP)) >= _FIRST_CANDIDATES:
        if (tried := measured(best.lists, fewer)).recall < least_recall:
            break
        best = tried
    return best
