"""The driver's end of an index on Ray. It knows which videos are indexed, and nothing of their rows."""

import numpy as np

from framebank.index.ann.files import Contents, Effort, Manifest
from framebank.index.ann.searcher import BaseSearcher, live_numbers
from framebank.index.scoring.exact import Hit, merged_hits
from framebank.index.scoring.selection import Selection
from framebank.jobs.spread.placement import PartsUnavailable
from framebank.jobs.spread.shares import Shares
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.paths import StorePath


class SpreadSearcher(BaseSearcher):
    """Asks the actors that hold the parts, and merges their hits."""

    def __init__(
        self, shares: Shares, folder: StorePath, manifest: Manifest, feature: Feature, videos: Contents, vectors: int
    ) -> None:
        numbers = live_numbers(videos, feature)
        super().__init__(manifest, feature, np.unique(numbers[numbers >= 0]), vectors)
        self._shares, self._folder, self._videos = shares, folder, videos

    @classmethod
    def loaded(cls, shares: Shares, folder: StorePath, manifest: Manifest, feature: Feature) -> "SpreadSearcher":
        """Have the parts loaded, and learn which videos they hold."""
        videos, vectors = zip(*shares.ask(folder, manifest, feature, "holdings"), strict=True)
        return cls(shares, folder, manifest, feature, Contents.joined(list(videos)), sum(vectors))

    def following(self, feature: Feature) -> "SpreadSearcher":
        """The actors learn of the snapshot with the next query, so that this cannot fail."""
        return SpreadSearcher(self._shares, self._folder, self.manifest, feature, self._videos, self.vectors)

    def indexed_hits(
        self, queries: np.ndarray, kind: str, top: int, effort: Effort, selection: Selection | None = None
    ) -> list[list[Hit]]:
        request = queries, kind, top, effort, selection
        answers = self._shares.ask(self._folder, self.manifest, self.feature, "hits", *request)
        hits, video_counts = zip(*answers, strict=True)
        # A node falls back on the shards that it finds if the driver's have been compacted away.
        if sum(video_counts) != len(self.indexed):
            raise PartsUnavailable(
                f"{self.feature.folder}: the nodes see {sum(video_counts):,} of its {len(self.indexed):,} indexed "
                "videos. If it has just been compacted, try again"
            )
        return merged_hits(hits, top)
