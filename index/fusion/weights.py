"""Learning late fusion's weights from judgments: a ranking loss, and then a search on infAP itself."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from framebank.index.evaluation.infap import DEPTH, InferredAp
from framebank.index.fusion.fusing import fused, with_bonuses
from framebank.index.scoring.checks import DEFAULT_WORD_WEIGHT
from framebank.pipeline.formats.trec import Judgment

_EPOCHS = 100
_MAX_PAIRS_PER_TOPIC = 10_000
# Of those that do equally well, the first is taken.
_WORD_WEIGHTS = (DEFAULT_WORD_WEIGHT, 0.5, 2.0, 0.25, 4.0, 0.1, 8.0, 0.0)


class Scored(NamedTuple):
    """One topic's candidates, with the score that each scorer of the fusion gives them."""

    ids: list[str]
    """The candidates' ids, in sorted order."""
    scores: np.ndarray
    """The scores as scorers x candidates, with -inf for what a feature or head lacks."""
    evidence: np.ndarray
    """That of each candidate's words."""

    def final(self, weights: np.ndarray, word_weight: float) -> np.ndarray:
        """Return the fused scores with the words' bonus, as a search gives them."""
        scores = fused(self.scores, weights)
        if word_weight and self.evidence.any():
            return with_bonuses(scores, self.evidence[None], np.array([word_weight]))
        return scores

    def ranking(self, weights: np.ndarray, word_weight: float = 0) -> list[str]:
        """Return the ids by fused score, best first, as deep as infAP looks. Ties go to the higher id."""
        best_first = np.argsort(self.final(weights, word_weight), kind="stable")[::-1]
        return [self.ids[position] for position in best_first[:DEPTH]]


def learned_weights(
    topics: Sequence[tuple[Scored, Mapping[str, Judgment]]], word_weight: float | None = 0
) -> tuple[np.ndarray, float, dict[str, float]]:
    """Learn the scorers' weights, and then that of words if it is None.

    Return the first, adding up to 1, the second, and the mean infAP after each stage.
    """
    measures = [(scored, InferredAp(judgments)) for scored, judgments in topics]

    def infap(weights: np.ndarray, of_words: float = word_weight or 0) -> float:
        return float(np.mean([measure(scored.ranking(weights, of_words)) for scored, measure in measures]))

    scorer_count = len(topics[0][0].scores)
    weights = _fit_by_ranking_loss(topics, scorer_count)
    infap_by_stage = {"best single": max(map(infap, np.eye(scorer_count))), "equal": infap(np.ones(scorer_count))}
    best_infap = infap_by_stage["ranking loss"] = infap(weights)
    # infAP has no gradient, so try 0, 0.1, ... 1 for one weight at a time and keep what helps.
    for scorer in range(scorer_count):
        for weight in np.arange(11) / 10:
            trial_weights = np.where(np.arange(scorer_count) == scorer, weight, weights)
            if trial_weights.any() and (trial_infap := infap(trial_weights)) > best_infap:
                weights, best_infap = trial_weights, trial_infap
    weights, infap_by_stage["search"] = weights / weights.sum(), best_infap
    if word_weight is None:
        word_weight = max(_WORD_WEIGHTS, key=lambda trial: infap(weights, trial))
        infap_by_stage["words"] = infap(weights, word_weight)
    return weights, word_weight, infap_by_stage


def _fit_by_ranking_loss(topics: Sequence[tuple[Scored, Mapping[str, Judgment]]], scorer_count: int) -> np.ndarray:
    """Fit weights that score relevant items above irrelevant ones. The largest weight returned is 1."""
    random, score_gaps = np.random.default_rng(0), []
    for scored, judgments in topics:
        # The grade -1 marks an unjudged item, which is in no pair. Nor is an item that a scorer lacks.
        grades = np.array([judgments[item].grade if item in judgments else -1 for item in scored.ids])
        grades[np.isinf(scored.scores).any(0)] = -1
        relevant, irrelevant = np.flatnonzero(grades > 0), np.flatnonzero(grades == 0)
        if pair_count := len(relevant) * len(irrelevant):
            pairs = random.choice(pair_count, min(pair_count, _MAX_PAIRS_PER_TOPIC), replace=False)
            relevant_picks, irrelevant_picks = np.divmod(pairs, len(irrelevant))
            relevant_scores = scored.scores[:, relevant[relevant_picks]]
            irrelevant_scores = scored.scores[:, irrelevant[irrelevant_picks]]
            score_gaps.append(torch.from_numpy(irrelevant_scores - relevant_scores))
    weights = torch.full((scorer_count,), 1 / scorer_count, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.Adam([weights], lr=0.2, weight_decay=1e-3)
    for _ in range(_EPOCHS if score_gaps else 0):
        optimiser.zero_grad()
        torch.stack([F.softplus(weights @ gap).mean() for gap in score_gaps]).mean().backward()
        optimiser.step()
        weights.data.clamp_(min=0)
    fitted = weights.detach().numpy()
    return fitted / fitted.max() if fitted.any() else np.ones(scorer_count)
