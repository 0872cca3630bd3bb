"""The driver's end of an index on Ray. It knows which videos are indexed, and nothing of their rows."""

from typing import Self

import numpy as np

from framebank.index.ann.description import IndexDescription, SearchParameters
from framebank.index.ann.searcher import BaseSearcher
from framebank.index.scoring.exact import SelectedUnits
from framebank.index.scoring.hits import Matches, merged
from framebank.index.scoring.rule import Rule
from framebank.jobs.ray_index.placement import SubindexUnavailable
from framebank.jobs.ray_index.shares import Shares
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.feature import Feature


class RaySearcher(BaseSearcher):
    """Asks the actors that hold the sub-indexes, and merges their matches."""

    def __init__(
        self, shares: Shares, folder: StorePath, description: IndexDescription, feature: Feature, versions: np.ndarray
    ) -> None:
        super().__init__(description, feature, versions)
        self._shares, self._folder, self._versions = shares, folder, versions

    @classmethod
    def loaded(
        cls, shares: Shares, folder: StorePath, description: IndexDescription, feature: Feature
    ) -> "RaySearcher":
        """Have the sub-indexes loaded, and learn which videos they hold."""
        versions = np.concatenate([np.zeros(0, int), *shares.ask(folder, description, feature, "versions")])
        return cls(shares, folder, description, feature, versions)

    def following(self, feature: Feature) -> Self:
        """Tell no actor of the new snapshot yet, so that this cannot fail. The next query carries it."""
        return type(self)(self._shares, self._folder, self.description, feature, self._versions)

    def best(
        self,
        queries: np.ndarray,
        rule: Rule,
        top: int,
        parameters: SearchParameters | None,
        selection: SelectedUnits | None = None,
    ) -> list[Matches]:
        request = queries, self._shares.shared(rule), top, parameters, selection and self._shares.shared(selection)
        answers = self._shares.ask(self._folder, self.description, self.feature, "best", *request)
        # A node falls back on the shards that it finds if the driver's have been compacted away.
        if (seen := sum(count for _, count in answers)) != len(self.indexed):
            raise SubindexUnavailable(
                f"{self.feature.folder}: the nodes see {seen:,} of its {len(self.indexed):,} indexed "
                "videos. If it has just been compacted, try again"
            )
        return merged([[Matches.joined([])] * len(queries), *(found for found, _ in answers)], top)
