"""The Ray actor that holds some of an index's parts."""

from dataclasses import replace
from typing import Any

import faiss

from framebank.index.ann.files import Contents, Manifest
from framebank.index.ann.searcher import Index, Searcher
from framebank.index.scoring.hits import Hit
from framebank.jobs.spread.snapshot import Snapshot
from framebank.pipeline.store.paths import StorePath


class PartHolder:
    """Searches the parts that `manifest` names, and rescores their candidates from the shards.

    Each call takes the snapshot to answer for, or None for that of the call before.
    """

    def __init__(self, folder: StorePath, manifest: Manifest, cores: int) -> None:
        self._folder, self._manifest = folder, manifest
        self._searcher: Searcher | None = None
        # Ray gives one thread to an actor that reserves no cores.
        faiss.omp_set_num_threads(cores)

    def holdings(self, snapshot: Snapshot | None) -> tuple[Contents, int]:
        """Return the parts' videos, without their units, and the number of their vectors."""
        index = self._searcher_of(snapshot).index
        videos = replace(Contents.empty(), origins=index.contents.origins, generations=index.contents.generations)
        return videos, index.vectors

    def hits(self, snapshot: Snapshot | None, *arguments: Any) -> tuple[list[list[Hit]], int]:
        """Return what `Searcher.indexed_hits` does, and the number of videos that it covers."""
        searcher = self._searcher_of(snapshot)
        return searcher.indexed_hits(*arguments), len(searcher.indexed)

    def _searcher_of(self, snapshot: Snapshot | None) -> Searcher:
        """The parts are loaded here, since an error in an actor's constructor would pass for its loss."""
        if snapshot:
            feature = snapshot.opened(self._searcher.feature if self._searcher else None)
            index = self._searcher.index if self._searcher else Index(self._folder, self._manifest)
            self._searcher = Searcher(index, feature)
        assert self._searcher
        return self._searcher
