"""Searching with an index. It never answers for rows that have changed: those are searched exactly."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch

from framebank.index.ann.devices import PlacedIndex
from framebank.index.ann.files import Contents, Effort, Manifest, read_arrays, read_index
from framebank.index.ann.probing import Scope
from framebank.index.ann.recipe import Projection, with_kind
from framebank.index.ann.rescoring import Rescorer, RowsChanged
from framebank.index.scoring.bank import ARRAYS, Bank
from framebank.index.scoring.exact import Hit, best_hits, merged_hits
from framebank.index.scoring.selection import Selection
from framebank.index.scoring.threads import one_torch_thread
from framebank.index.scoring.windows import unit_length
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.paths import StorePath

TUNED_TOP = 100
_QUERIES_AT_ONCE = 256
# To reach n times as deep into the ranking, by more hits or by a filter, n to this power times the lists are visited.
_LISTS_BY_DEPTH = 0.3
# What a filter keeps can be alike. Its scores then lie closer together, and the codes put more of them out of order.
_FILTERED_CANDIDATES = 1.5


def live_numbers(contents: Contents, feature: Feature) -> np.ndarray:
    """Return for each indexed video its number in the feature, or -1 if it has been removed or replaced."""
    numbers = feature.numbers_of_origins(contents.origins)
    # An absent video has the number -1, which picks the appended generation.
    return np.where(np.append(feature.generations, -1)[numbers] == contents.generations, numbers, -1)


def read_trained(folder: StorePath, manifest: Manifest) -> tuple[Projection, Bank | None]:
    """Read an index's projection, and the bank that its penalties come from."""
    arrays: dict[str, Any] = read_arrays(folder / manifest.trained)
    bank = Bank(**{name: arrays.pop(name) for name in ARRAYS}) if manifest.bank else None
    return Projection(**arrays), bank


class Index:
    """The parts that a manifest names, ready to be searched."""

    def __init__(self, folder: StorePath, manifest: Manifest) -> None:
        self.manifest = manifest
        self.projection, self.bank = read_trained(folder, manifest)
        self.parts = [PlacedIndex(read_index(folder / name), number) for number, name in enumerate(manifest.parts)]
        contents = [Contents(**read_arrays(folder / name)) for name in manifest.parts]
        self.contents = Contents.joined(contents)
        bounds = itertools.accumulate((len(part.videos) for part in contents), initial=0)
        self.units_by_part = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        self.vectors = sum(part.index.ntotal for part in self.parts)
        self.lists = self.parts[0].index.nlist
        # All parts have the same lists.
        self._centroids = self.parts[0].index.quantizer.reconstruct_n(0, self.lists)
        self._axes = self.projection.for_queries.T.copy()

    def projected(self, queries: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray]:
        """Return unit-length queries as FAISS takes them, and their scores for the lists' centroids."""
        projected = _inner_products(with_kind(queries, kind) if self.bank else queries, self._axes)
        return projected, _inner_products(projected, self._centroids)


def _inner_products(queries: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return queries x vectors. NumPy's `@` would wake threads that go on spinning while FAISS needs the cores."""
    if len(queries) == 1:
        return np.vecdot(queries, vectors)[None]  # four times as fast as torch
    return (torch.from_numpy(queries) @ torch.from_numpy(vectors).T).numpy()


class BaseSearcher(ABC):
    """Searches one snapshot of a feature with an index of `vectors` vectors, wherever its parts are.

    `indexed` numbers the videos that the index holds as they are now, and `unindexed` the others.
    """

    def __init__(self, manifest: Manifest, feature: Feature, indexed: np.ndarray, vectors: int) -> None:
        self.manifest, self.feature, self.indexed, self.vectors = manifest, feature, indexed, vectors

    @functools.cached_property
    def unindexed(self) -> np.ndarray:
        return np.delete(np.arange(len(self.feature)), self.indexed)

    @abstractmethod
    def following(self, feature: Feature) -> "BaseSearcher":
        """Return the searcher of another snapshot of the feature, with the same loaded index."""

    @abstractmethod
    def indexed_hits(
        self, queries: np.ndarray, kind: str, top: int, effort: Effort, selection: Selection | None = None
    ) -> list[list[Hit]]:
        """Return each query's best hits in the indexed videos, with exact scores: the index only proposes them."""

    def best_hits(
        self,
        queries: np.ndarray,
        kind: str,
        top: int,
        effort: Effort,
        selection: Selection | None = None,
        bank: Bank | None = None,
    ) -> list[list[Hit]]:
        """Return each query's best hits in all videos. Texts need the `bank` if any video is unindexed."""
        hits = self.indexed_hits(queries, kind, top, effort, selection)
        if not len(self.unindexed):
            return hits
        return merged_hits([hits, self._exact_hits(self.unindexed, queries, top, selection, bank)], top)

    def _exact_hits(
        self, videos: np.ndarray, queries: np.ndarray, top: int, selection: Selection | None, bank: Bank | None
    ) -> list[list[Hit]]:
        blocks = selection.blocks(self.feature, videos) if selection else self.feature.blocks_of(videos)
        return best_hits(blocks, queries, top, self.manifest.pool, bank)


class Searcher(BaseSearcher):
    """Searches the parts that this process has loaded.

    Each part proposes its own candidates, so the hits are the same however the parts are divided among processes.
    """

    def __init__(self, index: Index, feature: Feature) -> None:
        self.index = index
        self._numbers = live_numbers(index.contents, feature)
        super().__init__(index.manifest, feature, np.unique(self._numbers[self._numbers >= 0]), index.vectors)
        self._rescorer = Rescorer(feature, index.contents, self._numbers, index.manifest.pool)
        self._scopes_by_key: dict[int | None, list[Scope]] = {}

    def following(self, feature: Feature) -> "Searcher":
        return Searcher(self.index, feature)

    def indexed_hits(
        self, queries: np.ndarray, kind: str, top: int, effort: Effort, selection: Selection | None = None
    ) -> list[list[Hit]]:
        if not len(self.indexed):
            # Every indexed video has been replaced, perhaps by imported rows of another width.
            return [[] for _ in queries]
        try:
            # The idle threads of FAISS and torch would halve each other's speed.
            with one_torch_thread():
                groups = unit_length(queries).split(_QUERIES_AT_ONCE)
                return [hits for group in groups for hits in self._hits(group, kind, top, effort, selection)]
        except (FileNotFoundError, RowsChanged):
            # The ordinary reader follows a compaction, and names a damaged shard.
            return self._exact_hits(self.indexed, queries, top, selection, self.index.bank if kind == "text" else None)

    def _hits(
        self, queries: torch.Tensor, kind: str, top: int, effort: Effort, selection: Selection | None
    ) -> list[list[Hit]]:
        """Rescore all that is selected in the parts where that is little, and the candidates of the others."""
        is_penalised = kind == "text" and self.index.bank is not None
        scopes, hits = self._scopes(selection), [[list[Hit]() for _ in queries]]
        if few := [scope.few_units for scope in scopes if scope.few_units is not None]:
            hits.append(self._rescorer.hits(queries, np.concatenate(few), top, is_penalised))
        if broad := [scope for scope in scopes if scope.few_units is None]:
            scale = max(1.0, top / TUNED_TOP)
            depth = scale / (selection.share if selection else 1)
            count = math.ceil(effort.candidates * scale * (_FILTERED_CANDIDATES if selection else 1))
            share = effort.lists / self.index.lists * depth**_LISTS_BY_DEPTH
            projected, list_scores = self.index.projected(queries.numpy(), kind)
            by_part = [scope.candidates(projected, list_scores, top, count, share) for scope in broad]
            by_query = zip(queries, map(np.concatenate, zip(*by_part, strict=True)), strict=True)
            hits.append([self._rescorer.hits(query[None], units, top, is_penalised)[0] for query, units in by_query])
        return merged_hits(hits, top)

    def _scopes(self, selection: Selection | None) -> list[Scope]:
        """Return what may be found in each part that has any of it. The latest selection's scopes are kept."""
        key = selection.key if selection else None
        if (scopes := self._scopes_by_key.get(key)) is None:
            contents, scopes = self.index.contents, []
            for part, units in zip(self.index.parts, self.index.units_by_part, strict=True):
                videos = self._numbers[contents.videos[units]]
                is_wanted = videos >= 0
                if selection:
                    is_wanted &= selection.holds(self.feature, videos, contents.firsts[units])
                if is_wanted.any():
                    selected_rows = int(contents.counts[units][is_wanted].sum()) if selection else None
                    scopes.append(Scope(part, units.start, is_wanted, selected_rows))
            self._scopes_by_key = {old: kept for old, kept in self._scopes_by_key.items() if old is None}
            self._scopes_by_key[key] = scopes
        return scopes
