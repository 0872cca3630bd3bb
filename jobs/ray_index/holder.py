"""The Ray actor that holds some of an index's sub-indexes."""

from typing import Any

import faiss
import numpy as np
import torch

from framebank.index.ann.description import IndexDescription
from framebank.index.ann.searcher import Index, Searcher
from framebank.index.scoring.exact import Scanners
from framebank.index.scoring.hits import Matches
from framebank.jobs.ray_index.snapshot import Snapshot
from framebank.pipeline.store.backends.paths import StorePath


class SubindexHolder:
    """Searches the sub-indexes that `description` names, and rescores their candidates from the shards.

    Each call takes the snapshot to answer for, or None for that of the call before.
    """

    def __init__(self, folder: StorePath, description: IndexDescription, cores: int) -> None:
        self._folder, self._description, self._scanners = folder, description, Scanners(is_long_lived=True)
        self._searcher: Searcher | None = None
        # Ray gives one thread to an actor that reserves no cores.
        faiss.omp_set_num_threads(cores)
        torch.set_num_threads(cores)

    def versions(self, snapshot: Snapshot | None) -> np.ndarray:
        """Return the versions of the sub-indexes' videos."""
        return self._searcher_of(snapshot).index.versions

    def best(self, snapshot: Snapshot | None, *arguments: Any) -> tuple[list[Matches], int]:
        """Return what `Searcher.best` does, and the number of videos that it covers."""
        self._searcher, found = self._searcher_of(snapshot).best_despite_compaction(*arguments)
        return found, len(self._searcher.indexed)

    def _searcher_of(self, snapshot: Snapshot | None) -> Searcher:
        """Load the sub-indexes on first use, since Ray reports an error in a constructor as the actor's death."""
        if snapshot:
            feature = snapshot.opened(self._searcher.feature if self._searcher else None)
            index = self._searcher.index if self._searcher else Index(self._folder, self._description)
            self._searcher = Searcher(index, feature, self._scanners)
        assert self._searcher
        return self._searcher
