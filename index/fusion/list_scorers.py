"""Scorers of a fusion whose scores were made elsewhere, in any unit: by a run file, words, or a user's scorer."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from framebank.index.scoring.hits import Hit, Matches


class ListScorer:
    """A `GroupScorer` that has a list of scores for each query.

    It proposes all of a query's `proposals` at any depth. `names_of` gives the keys of some matches in `scores`.
    """

    def __init__(
        self,
        proposals: Sequence[Matches],
        scores: Sequence[Mapping[Any, float]],
        names_of: Callable[[Matches], np.ndarray],
    ) -> None:
        self._proposals, self._scores, self._names_of = proposals, scores, names_of

    def best(self, depth: int) -> list[Matches]:
        return self.rescored(self._proposals)

    def rescored(self, candidates: Sequence[Matches]) -> list[Matches]:
        """An item that is not listed gets 0, since it did not match. -inf would say that it is not extracted yet."""
        return [
            matches._replace(scores=np.array([scores.get(name, 0.0) for name in self._names_of(matches)], float))
            for scores, matches in zip(self._scores, candidates, strict=True)
        ]


class RunScorer(ListScorer):
    """A run's scores for some topics, by the ids of videos or shots. They are scaled to 0 to 1 per topic.

    It proposes all of its items that are `wanted`, as shots of the videos that `video_of` gives, or else as videos.
    """

    def __init__(
        self, topics: Sequence[Mapping[str, float]], wanted: Container[str], video_of: Mapping[str, str]
    ) -> None:
        proposals = []
        for scores in topics:
            items = [item for item in scores if item in wanted]
            videos = [video_of.get(item, item) for item in items]
            shots = [None if item == video else item for item, video in zip(items, videos, strict=True)]
            proposals.append(Matches.named(videos, shots))
        super().__init__(proposals, list(map(scaled, topics)), lambda matches: matches.ids)


class WordScorer(ListScorer):
    """The evidence of words for some queries, as hits. It is not scaled, so a query's best may be worth little."""

    def __init__(self, evidence: Sequence[Sequence[Hit]]) -> None:
        proposals = list(map(Matches.of, evidence))
        scores = [dict(zip(matches.keys.tolist(), matches.scores.tolist(), strict=True)) for matches in proposals]
        super().__init__(proposals, scores, lambda matches: matches.keys)


def scaled(scores: Mapping[Any, float]) -> dict[Any, float]:
    """Return `min_max_scaled` scores under the same keys."""
    return dict(zip(scores, min_max_scaled(np.fromiter(scores.values(), float)), strict=True))


def min_max_scaled(scores: np.ndarray) -> np.ndarray:
    """Scale scores to the range 0 to 1. If all are equal, all become 0."""
    return (scores - scores.min()) / (np.ptp(scores) or 1) if len(scores) else scores
