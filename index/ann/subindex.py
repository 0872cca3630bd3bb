"""One part of an index: building it, and loading it."""

import logging
from typing import NamedTuple

import faiss
import numpy as np

from framebank.index.ann import mapped_lists, recipe
from framebank.index.ann.description import IndexDescription, reading
from framebank.index.ann.devices import PlacedIndex
from framebank.index.ann.files import Contents, read_arrays, read_index, write_folder
from framebank.index.ann.recipe import Projection, Sorter
from framebank.index.ann.vectors import batches
from framebank.index.scoring.exact import Scanners
from framebank.index.scoring.rule import Rule
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.feature import Feature

log = logging.getLogger("framebank")


class PartRequest(NamedTuple):
    """All that another machine needs to index the videos with these `origins`, or add them to the part `extends`."""

    folder: StorePath
    manifest: IndexDescription
    rule: Rule
    dim: int
    origins: np.ndarray
    extends: str | None


def read_projection(folder: StorePath, manifest: IndexDescription) -> Projection:
    """Read what maps an index's vectors and queries, or raise `Unusable`."""
    with reading(folder):
        return Projection(**read_arrays(folder / manifest.trained))


def build_part(request: PartRequest, feature: Feature, scanners: Scanners | None = None) -> str:
    """Index those of the requested videos that are still stored into a new part, and return its name."""
    folder, manifest, rule = request.folder, request.manifest, request.rule
    projection, (index, earlier) = (
        read_projection(folder, manifest),
        read_index(folder / (request.extends or manifest.trained)),
    )
    before = Contents.read(folder / request.extends) if request.extends else Contents.empty(index.nlist)
    videos = feature.numbers_of_origins(request.origins)
    videos, is_fast_scan = videos[videos >= 0], isinstance(index, faiss.IndexIVFFastScan)
    # There are no more vectors than rows, and pages that are never written take no memory.
    codes = np.empty((feature.row_counts[videos].sum() * is_fast_scan, index.code_size), np.uint8)
    sort, contents, count = Sorter(index, projection.for_lists), before, 0
    if len(videos):
        try:
            scanner, pieces = (scanners or Scanners()).of(feature, request.dim, rule.bank, videos), [before]
        except FileNotFoundError:
            if feature.is_current():
                raise
            return build_part(request, feature.reopened(), scanners)  # a compaction has deleted a shard
        for batch in batches(scanner, videos, rule, manifest.per_row):
            own = sort(projection.vectors(batch.vectors))
            if is_fast_scan:
                codes[count : count + len(own.lists)] = recipe.codes_of(index, own.residuals)
            else:
                recipe.add(index, own)
            count += len(own.lists)
            scatters = np.bincount(
                own.lists, ((own.residuals @ projection.typical_queries.T) ** 2).mean(1), index.nlist
            )
            pieces.append(Contents(batch.versions, batch.counts, own.lists.astype(np.uint16), scatters))
        contents = Contents.joined(pieces)
    lists = mapped_lists.laid_out(index, earlier, contents.lists[len(before.lists) :], codes) if is_fast_scan else None
    log.info("indexed a part of %s vectors", f"{len(contents.lists):,}")
    return write_folder(folder, "part", index, vars(contents), lists)


class Part:
    """A part that is ready to be searched. `number` deals it to a GPU."""

    def __init__(self, folder: StorePath, number: int) -> None:
        self._folder, self.contents = folder, Contents.read(folder)
        index, self._file = read_index(folder)
        if self._file:
            with reading(folder):
                self._file.map_into(index)
        self.placed = PlacedIndex(index, number)
        self.video_bounds = np.append(0, np.cumsum(self.contents.counts))
        self.sizes = np.bincount(self.contents.lists, minlength=index.nlist)
        self.spreads = np.sqrt(self.contents.scatters / np.maximum(self.sizes, 1)).astype(np.float32)
        """Per list, the standard deviation of a typical query's scores."""

    def check(self) -> None:
        """Raise `Unusable` if the mapped file is no longer the one that was loaded."""
        with reading(self._folder):
            if self._file and self._file.has_changed():
                raise ValueError("a file of it has been written to")
