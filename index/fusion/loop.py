"""The one loop of fusion and reranking. It takes any scorers: features, heads, run files and users' alike."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from framebank.index.fusion.fusing import fused, rescored, with_bonuses
from framebank.index.scoring.checks import RERANK_DEPTH
from framebank.index.scoring.hits import Matches


class GroupScorer(Protocol):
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
    """Per scorer that proposes, a score that no item outside the candidates exceeds."""

    def has_the_best(self, weights: np.ndarray, top: int) -> bool:
        """Tell whether nothing else can be among the `top` best by the fused score of the first scorers.

        Those are the scorers that `weights` covers, and they must all have the same items. This is the stopping rule
        of Fagin's threshold algorithm.
        """
        scores, ceilings = self.scores[: len(weights)], self.ceilings[: len(weights)]
        return int((fused(scores, weights) > weights @ ceilings).sum()) >= top


def candidates_of(proposers: Sequence[GroupScorer], depth: int, later: Sequence[GroupScorer] = ()) -> list[Candidates]:
    """Gather each proposer's `depth` best for each query, and have all proposers and `later` scorers score them all."""
    results = []
    for proposals in zip(*(proposer.best(depth) for proposer in proposers), strict=True):
        proposed = Matches.joined(proposals)
        _, firsts, columns = np.unique(proposed.keys, return_index=True, return_inverse=True)
        values = np.full((3, len(proposers) + len(later), len(firsts)), np.nan)
        proposed_by = np.repeat(np.arange(len(proposers)), [len(matches.scores) for matches in proposals])
        values[:, proposed_by, columns] = proposed.scores, proposed.start, proposed.end
        scores, start, end = values
        ceilings = np.array([matches.scores.min(initial=np.inf) for matches in proposals])
        results.append(Candidates(proposed.take(firsts), scores, start, end, ceilings))
    for number, scorer in enumerate([*proposers, *later]):
        unscored = [np.flatnonzero(np.isnan(candidates.scores[number])) for candidates in results]
        if any(map(len, unscored)):
            asked = [candidates.items.take(columns) for candidates, columns in zip(results, unscored, strict=True)]
            answers = scorer.rescored(asked)
            for (_, scores, start, end, _), columns, found in zip(results, unscored, answers, strict=True):
                scores[number, columns] = found.scores
                start[number, columns], end[number, columns] = found.start, found.end
    return results


def final_scores(
    scores: np.ndarray, weights: np.ndarray, bonus_weights: np.ndarray, word_weight: float = 0
) -> np.ndarray:
    """Fuse and rerank one query's scores, which are scorers x items.

    The models come first, one for each of `weights`, and then users' scorers, one for each of `bonus_weights`, and
    then the words if they have a weight. A last scorer that has none is the reranker. It sees only pictures, so the
    words' bonus is added after it.
    """
    first, weighted = fused(scores[: len(weights)], weights), len(weights) + len(bonus_weights)
    if len(bonus_weights):
        first = with_bonuses(first, scores[len(weights) : weighted], bonus_weights)
    if len(scores) > weighted + bool(word_weight):
        first = rescored(first[None], scores[-1:], RERANK_DEPTH)[0]
    return with_bonuses(first, scores[weighted][None], np.array([word_weight])) if word_weight else first
