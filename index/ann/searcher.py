"""Searching with an index. It proposes windows of videos that are still stored, which are scored from the shards."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Self

import numpy as np

from framebank.index.ann.description import IndexDescription, SearchParameters
from framebank.index.ann.probing import FoundVectors, Probe, ranked
from framebank.index.ann.subindex import Subindex, read_projection
from framebank.index.ann.vectors import with_kind
from framebank.index.scoring.exact import Scanner, Scanners, SelectedUnits
from framebank.index.scoring.hits import Matches
from framebank.index.scoring.products import products
from framebank.index.scoring.rule import Rule
from framebank.index.scoring.vectors import unit_length
from framebank.index.scoring.windows import WindowTable
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.row_reader import PickedRows
from framebank.system.threads import one_torch_thread

_QUERIES_AT_ONCE = 256
_CANDIDATES_AT_ONCE = 1 << 22
# The rows of a few long videos can fill all places. If the candidates do not reach this far into the margin, there is
# another attempt with more of them. After the last one the query is searched exactly.
_NEEDED_MARGIN = 0.6
_ATTEMPTS, _DEEPER = 3, 4


class Index:
    """The sub-indexes that a description names, ready to be searched."""

    def __init__(self, folder: StorePath, description: IndexDescription) -> None:
        self.description = description
        self.subindexes = [Subindex(folder / name, number) for number, name in enumerate(description.subindexes)]
        self.versions = np.concatenate(
            [np.zeros(0, int), *(subindex.contents.versions for subindex in self.subindexes)]
        )
        self._axes = read_projection(folder, description).for_queries.T.copy()

    @functools.cached_property
    def _centroids(self) -> PickedRows:
        """All sub-indexes have the same lists. In fp16 a query reads them twice as fast."""
        return PickedRows.of(
            self.subindexes[0].faiss_index.index.quantizer.reconstruct_n(0, self.description.lists).astype(np.float16)
        )

    def projected(self, queries: np.ndarray, rule: Rule) -> tuple[np.ndarray, np.ndarray]:
        """Return the queries as FAISS takes them, and their scores for the lists' centroids.

        The queries are scaled to unit length, since the codes' errors grow with length, and one margin then suits all.
        """
        queries = with_kind(unit_length(queries), bool(rule.bank)) if self.description.bank else unit_length(queries)
        # NumPy's `@` would wake threads that go on spinning while FAISS needs the cores.
        projected = unit_length(np.vecdot(queries[:, None], self._axes))
        return projected, np.ascontiguousarray(
            products([self._centroids], self.description.lists, 1, projected)[:, 0].T
        )


class BaseSearcher(ABC):
    """Searches one snapshot of a feature with an index, wherever its sub-indexes are.

    `indexed` numbers the videos that the index holds as they are now, and `unindexed` the others.
    """

    def __init__(self, description: IndexDescription, feature: Feature, versions: np.ndarray) -> None:
        self.description, self.feature = description, feature
        self.numbers = feature.numbers_of_versions(versions)
        is_indexed = np.zeros(len(feature) + 1, bool)
        is_indexed[self.numbers] = True
        self.indexed, self.unindexed = np.flatnonzero(is_indexed[:-1]), np.flatnonzero(~is_indexed[:-1])
        self.indexed_rows = int(feature.row_counts[self.indexed].sum())
        self._is_indexed, self._selected = is_indexed, dict[int, tuple[np.ndarray, np.ndarray]]()

    def selected(self, selection: SelectedUnits | None) -> tuple[np.ndarray, np.ndarray]:
        """Return those of the `indexed` and of the `unindexed` videos of which anything is selected."""
        if not selection:
            return self.indexed, self.unindexed
        if selection.key not in self._selected:
            videos = selection.videos(self.feature)
            self._selected = {selection.key: (videos[self._is_indexed[videos]], videos[~self._is_indexed[videos]])}
        return self._selected[selection.key]

    @abstractmethod
    def following(self, feature: Feature) -> Self:
        """Return the searcher of another snapshot of the feature, with the same loaded index."""

    @abstractmethod
    def best(
        self,
        queries: np.ndarray,
        rule: Rule,
        top: int,
        parameters: SearchParameters | None,
        selection: SelectedUnits | None = None,
    ) -> list[Matches]:
        """Return each query's best matches in the indexed videos. Without parameters, all their rows are scored.

        Raises `Unusable` if the index has been damaged since it was loaded.
        """

    def best_despite_compaction(self, *arguments: Any) -> tuple[Self, list[Matches]]:
        """Call `best`, on a newer snapshot if a compaction has deleted a shard. Also return its searcher."""
        try:
            return self, self.best(*arguments)
        except FileNotFoundError:
            if self.feature.is_current():
                raise
        return self.following(self.feature.reopened()).best_despite_compaction(*arguments)


class Searcher(BaseSearcher):
    """Searches the sub-indexes that this process has loaded."""

    def __init__(self, index: Index, feature: Feature, scanners: Scanners) -> None:
        super().__init__(index.description, feature, index.versions)
        self.index, self._scanners = index, scanners
        self._probes: dict[tuple[Scanner, int | None], list[Probe]] = {}

    def following(self, feature: Feature) -> Self:
        return type(self)(self.index, feature, self._scanners)

    def best(
        self,
        queries: np.ndarray,
        rule: Rule,
        top: int,
        parameters: SearchParameters | None,
        selection: SelectedUnits | None = None,
    ) -> list[Matches]:
        if not (scanner := self.scanner(queries.shape[1], rule, selection)):
            return [Matches.joined([])] * len(queries)
        found: dict[int, Matches] = {}
        if parameters:
            # The idle threads of FAISS and torch would halve each other's speed, so torch keeps to one meanwhile.
            with one_torch_thread() if self._takes_threads(len(queries), parameters) else nullcontext():
                proposals = self.proposals(scanner, queries, rule, parameters, selection)
                found = {n: scanner.best_in(queries[n], rule, top, windows) for n, windows in proposals.items()}
        if others := [number for number in range(len(queries)) if number not in found]:
            found.update(zip(others, scanner.best(queries[others], rule, top, selection, self.indexed), strict=True))
        return [found[number] for number in range(len(queries))]

    def _takes_threads(self, queries: int, parameters: SearchParameters) -> bool:
        """Tell whether FAISS will search on several threads."""
        return any(subindex.faiss_index.takes_threads(queries, parameters.lists) for subindex in self.index.subindexes)

    def scanner(self, dim: int, rule: Rule, selection: SelectedUnits | None = None) -> Scanner | None:
        """Return a scanner that has the selected ones of the indexed videos, or None if there are none."""
        videos = self.selected(selection)[0]
        return self._scanners.of(self.feature, dim, rule.bank, videos) if len(videos) else None

    def proposals(
        self,
        scanner: Scanner,
        queries: np.ndarray,
        rule: Rule,
        parameters: SearchParameters,
        selection: SelectedUnits | None = None,
    ) -> dict[int, np.ndarray]:
        """Return the ascending windows that are worth scoring, by the number of each query that the index settles."""
        probes, table = self.probes(scanner, rule, selection), rule.windows(scanner.table)
        pending, proposed = np.arange(len(queries)), dict[int, np.ndarray]()
        for _ in range(_ATTEMPTS if probes else 0):
            size = min(_QUERIES_AT_ONCE, math.ceil(_CANDIDATES_AT_ONCE / (parameters.candidates * len(probes))))
            for group in np.split(pending, range(size, len(pending), size)):
                projected = self.index.projected(queries[group], rule)
                by_subindex = [
                    probe.candidates(*projected, parameters.lists, parameters.candidates) for probe in probes
                ]
                for number, found in zip(group.tolist(), zip(*by_subindex, strict=True), strict=True):
                    if (windows := self._contending(table, probes, found, parameters)) is not None:
                        proposed[number] = windows
            if len(proposed) == len(queries):
                break
            pending, parameters = np.setdiff1d(pending, list(proposed)), parameters.deeper(_DEEPER)
        return proposed

    def _contending(
        self,
        table: WindowTable,
        probes: list[Probe],
        found: Sequence[tuple[FoundVectors, float]],
        parameters: SearchParameters,
    ) -> np.ndarray | None:
        """Return the windows of the candidates that are within the margin, or None if too many may be lacking."""
        candidates, below_unit, _, cutoff = ranked(table, [of_subindex for of_subindex, _ in found], parameters.top)
        is_all = sum(probe.vectors for probe in probes) == len(candidates.ids)
        needed = cutoff - _NEEDED_MARGIN * parameters.margin
        if not is_all and (cutoff == -math.inf or max(ceiling for _, ceiling in found) > needed):
            return None
        kept = candidates.take(
            (candidates.scores >= cutoff - parameters.margin) & (below_unit <= parameters.unit_margin)
        )
        windows = np.sort(np.concatenate([kept.firsts(table, self.description.per_row), kept.lasts]))
        return windows[np.append(True, windows[1:] != windows[:-1])]

    def probes(self, scanner: Scanner, rule: Rule, selection: SelectedUnits | None = None) -> list[Probe]:
        """Return a probe for each sub-index that has selected videos. The latest selection's probes are kept."""
        for subindex in self.index.subindexes:
            subindex.check()
        key = scanner, selection.key if selection else None
        if key not in self._probes:
            table, per_row, is_wanted = rule.windows(scanner.table), self.description.per_row, None
            if selection:
                is_selected = np.zeros(len(table.unit_rows), bool)
                is_selected[scanner.units(selection)] = True
                is_wanted = np.repeat(is_selected, table.unit_rows if per_row else table.unit_windows)
            stops = np.cumsum([len(subindex.contents.versions) for subindex in self.index.subindexes])
            all_positions = np.append(scanner.positions, -1)[self.numbers]
            by_subindex = zip(self.index.subindexes, np.split(all_positions, stops[:-1]), strict=True)
            probes = [Probe(subindex, table, per_row, positions, is_wanted) for subindex, positions in by_subindex]
            self._probes = {old: kept for old, kept in self._probes.items() if old == (scanner, None)}
            self._probes[key] = [probe for probe in probes if probe.vectors]
        return self._probes[key]
