"""A sub-index, which holds some of an index's videos: building it, and loading it."""

import logging
from typing import NamedTuple

import faiss
import numpy as np

from framebank.index.ann import mapped_lists, recipe
from framebank.index.ann.description import IndexDescription, reading
from framebank.index.ann.devices import DeviceIndex
from framebank.index.ann.files import SubindexContents, read_arrays, read_index, write_folder
from framebank.index.ann.recipe import Projection, Sorter
from framebank.index.ann.vectors import batches
from framebank.index.scoring.exact import Scanners
from framebank.index.scoring.rule import Rule
from framebank.pipeline.sequences import bounds_of
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.feature import Feature

log = logging.getLogger("framebank")


class SubindexRequest(NamedTuple):
    """What a machine needs to index the videos with these `origins`, or to add them to the sub-index `extends`."""

    folder: StorePath
    description: IndexDescription
    rule: Rule
    dim: int
    origins: np.ndarray
    extends: str | None


def read_projection(folder: StorePath, description: IndexDescription) -> Projection:
    """Read what maps an index's vectors and queries, or raise `Unusable`."""
    with reading(folder):
        return Projection(**read_arrays(folder / description.trained))


def build_subindex(request: SubindexRequest, feature: Feature, scanners: Scanners | None = None) -> str:
    """Index those of the requested videos that are still stored into a new sub-index, and return its name."""
    folder, description, rule = request.folder, request.description, request.rule
    projection, (index, earlier) = (
        read_projection(folder, description),
        read_index(folder / (request.extends or description.trained)),
    )
    before = SubindexContents.read(folder / request.extends) if request.extends else SubindexContents.empty(index.nlist)
    videos = feature.numbers_of_origins(request.origins)
    videos, is_fast_scan = videos[videos >= 0], isinstance(index, faiss.IndexIVFFastScan)
    # There are no more vectors than rows, and pages that are never written take no memory.
    codes = np.empty((feature.row_counts[videos].sum() * is_fast_scan, index.code_size), np.uint8)
    sort, contents, count = Sorter(index, projection.for_lists), before, 0
    if len(videos):
        try:
            scanner, additions = (scanners or Scanners()).of(feature, request.dim, rule.bank, videos), [before]
        except FileNotFoundError:
            if feature.is_current():
                raise
            return build_subindex(request, feature.reopened(), scanners)  # a compaction has deleted a shard
        for batch in batches(scanner, videos, rule, description.per_row):
            assigned = sort(projection.vectors(batch.vectors))
            if is_fast_scan:
                codes[count : count + len(assigned.lists)] = recipe.codes_of(index, assigned.residuals)
            else:
                recipe.add(index, assigned)
            count += len(assigned.lists)
            scatters = np.bincount(
                assigned.lists, ((assigned.residuals @ projection.typical_queries.T) ** 2).mean(1), index.nlist
            )
            additions.append(SubindexContents(batch.versions, batch.counts, assigned.lists.astype(np.uint16), scatters))
        contents = SubindexContents.joined(additions)
    lists = mapped_lists.laid_out(index, earlier, contents.lists[len(before.lists) :], codes) if is_fast_scan else None
    log.info("indexed a part of %s vectors", f"{len(contents.lists):,}")
    return write_folder(folder, "part", index, vars(contents), lists)


class Subindex:
    """A sub-index that is ready to be searched. Its `number` decides which GPU gets it."""

    def __init__(self, folder: StorePath, number: int) -> None:
        self._folder, self.contents = folder, SubindexContents.read(folder)
        index, self._file = read_index(folder)
        if self._file:
            with reading(folder):
                self._file.map_into(index)
        self.faiss_index = DeviceIndex(index, number)
        self.video_bounds = bounds_of(self.contents.counts)
        self.sizes = np.bincount(self.contents.lists, minlength=index.nlist)
        self.deviations = np.sqrt(self.contents.scatters / np.maximum(self.sizes, 1)).astype(np.float32)
        """Per list, the standard deviation of a typical query's scores."""

    def check(self) -> None:
        """Raise `Unusable` if the mapped file is no longer the one that was loaded."""
        with reading(self._folder):
            if self._file and self._file.has_changed():
                raise ValueError("a file of it has been written to")
