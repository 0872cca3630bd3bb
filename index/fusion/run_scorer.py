"""A run file as a member of a fusion."""

from collections.abc import Container, Mapping, Sequence

import numpy as np

from framebank.index.scoring.hits import Matches


class RunScorer:
    """A `Scorer` of some topics, given a run's scores for each. They are scaled to 0 to 1 per topic.

    It proposes all of its items that are `wanted`, as shots of the videos that `video_of` gives, or else as videos.
    """

    def __init__(
        self, topics: Sequence[Mapping[str, float]], wanted: Container[str], video_of: Mapping[str, str]
    ) -> None:
        self._topics = [dict(zip(own, min_max_scaled(np.fromiter(own.values(), float)), strict=True)) for own in topics]
        self._wanted, self._video_of = wanted, video_of

    def best(self, depth: int) -> list[Matches]:
        proposals = []
        for scores in self._topics:
            items = [item for item in scores if item in self._wanted]
            videos = [self._video_of.get(item, item) for item in items]
            shots = [None if item == video else item for item, video in zip(items, videos, strict=True)]
            proposals.append(Matches.named(videos, shots))
        return self.rescored(proposals)

    def rescored(self, candidates: Sequence[Matches]) -> list[Matches]:
        """A run is cut off at some depth, so it gives 0 to what it lacks."""
        return [
            own._replace(scores=np.array([scores.get(item, 0.0) for item in own.ids], float))
            for scores, own in zip(self._topics, candidates, strict=True)
        ]


def min_max_scaled(scores: np.ndarray) -> np.ndarray:
    """Scale scores to the range 0 to 1. If all are equal, all become 0."""
    return (scores - scores.min()) / (np.ptp(scores) or 1) if len(scores) else scores
