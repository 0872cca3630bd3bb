"""The videos and shots that a search is narrowed to."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.store.feature import Feature, some_of
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.videos import digests_of


@dataclass(frozen=True, eq=False)
class Selection:
    """Some of a feature's videos and shots, in a form that means the same in every snapshot and on every machine."""

    origins: np.ndarray
    """The videos that are selected whole."""
    shots: np.ndarray
    """The digests of the selected shots' ids."""
    shot_origins: np.ndarray
    """The videos that have those shots."""
    share: float
    """Of the feature's rows."""
    key: int
    """A digest of what is selected."""

    @classmethod
    def of(cls, feature: Feature, ids: Collection[str]) -> "Selection":
        """Look up these video and shot ids, and raise if any is not stored."""
        names, digests = np.array(list(ids), object), digests_of(ids)
        order = np.argsort(digests)
        numbers = feature.numbers_of_ids(digests[order])
        shots, numbers = set(names[order[numbers < 0]]), numbers[numbers >= 0]
        videos, stored_shots = feature.shot_rows(shots)
        if missing := shots.difference(stored_shots):
            raise FramebankError(f"{feature.folder}: lacks {some_of(missing)}")
        share = min(1.0, (feature.row_counts[numbers].sum() + len(videos)) / max(feature.row_count, 1))
        arrays = np.sort(feature.origins[numbers]), np.sort(digests_of(shots)), feature.origins[np.unique(videos)]
        return cls(*arrays, float(share), digest(np.concatenate(arrays).data, seed=len(numbers)))

    def videos(self, feature: Feature) -> np.ndarray:
        """Return the numbers of the videos of which anything is selected. A video may be there twice."""
        numbers = feature.numbers_of_origins(np.concatenate([self.origins, self.shot_origins]))
        return numbers[numbers >= 0]
