"""A space's index: finding it, loading it, and choosing whether a search uses it. Only loading imports FAISS."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from framebank.index.scoring.exact import Scanners
from framebank.index.scoring.hits import Matches
from framebank.index.scoring.rule import Rule
from framebank.index.scoring.selection import Selection
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.paths import StorePath

if TYPE_CHECKING:
    from framebank.index.ann.files import Manifest
    from framebank.index.ann.searcher import BaseSearcher


class IndexAccess:
    """The index in a folder, if there is one. `open_searcher` loads it somewhere else than in this process."""

    def __init__(
        self,
        folder: StorePath,
        scanners: Scanners,
        is_long_lived: bool,
        open_searcher: "Callable[[StorePath, Manifest, Feature], BaseSearcher] | None",
    ) -> None:
        self.folder = folder

    def searcher(self, feature: Feature) -> "BaseSearcher | None":
        """Return the searcher of the current index for a snapshot, or None if there is no usable one."""
        return None

    def best(
        self, feature: Feature, queries: np.ndarray, kind: str, rule: Rule, top: int, selection: Selection | None
    ) -> list[Matches] | None:
        """Return each query's best matches in all videos, or None if the index cannot serve or would be slower."""
        return None
