"""The videos and shots that a search is narrowed to."""

from collections.abc import Iterator, Set
from dataclasses import dataclass

import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.entries import digest
from framebank.pipeline.store.feature import Feature, some_of
from framebank.pipeline.store.ranges import Ranges, row_keys
from framebank.pipeline.store.videos import digests_of


@dataclass(frozen=True, eq=False)
class Selection:
    """Some of a feature's videos and shots, in a form that an index can test without reading any id."""

    origins: np.ndarray
    """The videos that are selected whole."""
    shots: frozenset[str]
    shot_origins: np.ndarray
    shot_rows: np.ndarray
    """For each row of `shots`, its video and its number within that."""
    share: float
    """Of the feature's rows."""
    key: int
    """A digest of what is selected."""

    @classmethod
    def of(cls, feature: Feature, ids: Set[str]) -> "Selection":
        """Look up these video and shot ids, and raise if any is not stored."""
        names, stored_digests = np.array(list(ids), object), feature.id_digests()
        digests = digests_of(names)
        numbers = np.flatnonzero(np.isin(stored_digests, digests))
        shots = frozenset(names[~np.isin(digests, stored_digests[numbers])])
        videos, rows, stored_shots = numbers[:0], numbers[:0], set[str]()
        if shots and feature.spec.shots:
            try:
                videos, rows, stored_shots = Ranges(feature).rows_of_shots(shots)
            except FileNotFoundError:  # a compaction has replaced a shard
                return cls.of(feature.reopened(), ids)
        if missing := shots - stored_shots:
            raise FramebankError(f"{feature.folder}: lacks {some_of(missing)}")
        origins, shot_origins = feature.origins[numbers], feature.origins[videos]
        share = min(1.0, (feature.row_counts[numbers].sum() + len(rows)) / max(feature.row_count, 1))
        key = digest(np.concatenate([origins, shot_origins, rows]).data, seed=len(origins))
        return cls(origins, shots, shot_origins, rows, float(share), key)

    def holds(self, feature: Feature, videos: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Tell for each video's number, and the number of a row within it, whether that row is selected."""
        is_held = np.isin(feature.origins, self.origins)[videos]
        if self.shots:
            selected = row_keys(feature.numbers_of_origins(self.shot_origins), self.shot_rows)
            is_held |= np.isin(row_keys(videos, rows), selected)
        return is_held

    def blocks(self, feature: Feature, videos: np.ndarray) -> Iterator[Block]:
        """Yield what is selected of the videos with these numbers."""
        is_whole = np.isin(feature.origins[videos], self.origins)
        yield from feature.blocks_of(videos[is_whole])
        for block in feature.blocks_of(videos[~is_whole & np.isin(feature.origins[videos], self.shot_origins)]):
            if kept := [unit for unit, shot in enumerate(block.ids) if shot in self.shots]:
                yield block.take(np.array(kept))
