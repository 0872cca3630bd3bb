"""The one loop of fusion and reranking. It takes any scorers: features, heads and run files alike."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from framebank.index.fusion.fusing import fused
from framebank.index.scoring.hits import Matches
from framebank.index.search.reranking import RERANK_DEPTH, rescored


class Scorer(Protocol):
    """Scores videos or shots for a group of queries. Each method returns the matches of each query."""

    def best(self, depth: int) -> list[Matches]:
        """Return the `depth` best, and any that tie with the last."""

    def rescored(self, candidates: Sequence[Matches]) -> list[Matches]:
        """Return the candidates in their order, with this scorer's scores and spans. What it lacks gets -inf."""


class Candidates(NamedTuple):
    """One query's candidates, and what each scorer makes of them. The arrays are scorers x candidates."""

    items: Matches
    scores: np.ndarray
    start: np.ndarray
    end: np.ndarray
    ceilings: np.ndarray
    """Per member, a score that nothing else exceeds."""

    def has_the_best(self, weights: np.ndarray, top: int) -> bool:
        """Tell whether nothing else can be among the `top` best by fused score, if all members have the same items.

        This is the stopping rule of Fagin's threshold algorithm.
        """
        return int((fused(self.scores, weights) > weights @ self.ceilings).sum()) >= top


def candidates_of(members: Sequence[Scorer], depth: int, later: Sequence[Scorer] = ()) -> list[Candidates]:
    """Gather each member's `depth` best for each query, and have all members and the `later` scorers score them all."""
    results = []
    for proposals in zip(*(member.best(depth) for member in members), strict=True):
        proposed = Matches.joined(proposals)
        _, firsts, columns = np.unique(proposed.keys, return_index=True, return_inverse=True)
        values = np.full((3, len(members) + len(later), len(firsts)), np.nan)
        proposers = np.repeat(np.arange(len(members)), [len(own.scores) for own in proposals])
        values[:, proposers, columns] = proposed.scores, proposed.start, proposed.end
        scores, start, end = values
        ceilings = np.array([own.scores.min(initial=np.inf) for own in proposals])
        results.append(Candidates(proposed.take(firsts), scores, start, end, ceilings))
    for number, scorer in enumerate([*members, *later]):
        unscored = [np.flatnonzero(np.isnan(own.scores[number])) for own in results]
        if any(map(len, unscored)):
            answers = scorer.rescored([own.items.take(columns) for own, columns in zip(results, unscored, strict=True)])
            for (_, scores, start, end, _), columns, found in zip(results, unscored, answers, strict=True):
                scores[number, columns], start[number, columns], end[number, columns] = (
                    found.scores,
                    found.start,
                    found.end,
                )
    return results


def final_scores(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fuse one query's scores, which are scorers x items. A last scorer that has no weight is the reranker."""
    first = fused(scores[: len(weights)], weights)
    return rescored(first[None], scores[-1:], RERANK_DEPTH)[0] if len(scores) > len(weights) else first
