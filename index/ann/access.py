"""A space's index: finding it, loading it, and choosing whether a search uses it. Only loading imports FAISS."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from framebank.index.ann import costs
from framebank.index.ann.description import DESCRIPTION_FILE, IndexDescription, Unusable
from framebank.index.scoring.bank import VERSION
from framebank.index.scoring.exact import Scanners, SelectedUnits
from framebank.index.scoring.hits import Matches, merged
from framebank.index.scoring.rule import Rule
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.feature import Feature

if TYPE_CHECKING:
    from framebank.index.ann.searcher import BaseSearcher

log = logging.getLogger("framebank")

# The time that it takes a cluster to answer anything, once its actors hold the sub-indexes.
_ROUND_TRIP_SECONDS = 0.005
STARTING_SECONDS = 3.0
"""The time that it takes a cluster to start the actors. A filtered search that takes less is done here."""


class IndexAccess:
    """The index in a folder, if there is one. `open_searcher` loads it somewhere else than in this process."""

    def __init__(
        self,
        folder: StorePath,
        scanners: Scanners,
        is_long_lived: bool,
        open_searcher: "Callable[[StorePath, IndexDescription, Feature], BaseSearcher] | None",
    ) -> None:
        self.folder, self._scanners, self._is_long_lived = folder, scanners, is_long_lived
        self._open_searcher = open_searcher
        self._modified_ns: int | None = None
        self._description: IndexDescription | None = None
        self._searcher: BaseSearcher | None = None
        self._has_warned_of_bank = False

    def searcher(self, feature: Feature) -> "BaseSearcher | None":
        """Return the searcher of the current index for a snapshot, or None if there is no usable one."""
        return self._loaded(description, feature) if (description := self._current(feature)) else None

    def best(
        self, feature: Feature, queries: np.ndarray, kind: str, rule: Rule, top: int, selection: SelectedUnits | None
    ) -> list[Matches] | None:
        """Return each query's best matches in all videos, or None if the index cannot serve or would be slower."""
        if not (description := self._current(feature)) or not self._serves(description, rule):
            return None
        selected = selection.share if selection else 1.0

        def work_in(rows: int) -> costs.Work:
            share = selected * min(1.0, rows / max(description.rows, 1))
            return costs.Work(len(queries), top, share, feature.dim, self._is_long_lived)

        if not self._is_worth_asking(description, kind, work_in(feature.row_count), bool(selection)):
            return None
        if not (searcher := self._loaded(description, feature)):
            return None
        parameters = costs.chosen_parameters(description, kind, work_in(searcher.indexed_rows), is_loaded=True)
        if not parameters and not self._open_searcher:
            return None
        newer = searcher.selected(selection)[1]
        if len(newer) and not self._open_searcher:
            # One scanner for both searches, which would otherwise replace each other's.
            videos = np.concatenate(searcher.selected(selection)) if selection else None
            self._scanners.of(feature, queries.shape[1], rule.bank, videos)
        try:
            found = searcher.best(queries, rule, top, parameters, selection)
        except Unusable as error:
            self._pass_over(error)
            return None
        if not len(newer):
            return found
        scanner = self._scanners.of(feature, queries.shape[1], rule.bank, newer)
        return merged([found, scanner.best(queries, rule, top, selection, newer)], top)

    def is_faster(
        self, feature: Feature, queries: np.ndarray, kind: str, rule: Rule, top: int, selection: SelectedUnits | None
    ) -> bool:
        """Tell, without loading the index, whether it serves such a search faster than scoring all rows does."""
        if not (description := self._current(feature)) or not self._serves(description, rule):
            return False
        work = costs.Work(len(queries), top, selection.share if selection else 1.0, feature.dim, self._is_long_lived)
        return bool(costs.chosen_parameters(description, kind, work, is_loaded=bool(self._searcher)))

    def _is_worth_asking(self, description: IndexDescription, kind: str, work: costs.Work, is_filtered: bool) -> bool:
        """Tell whether to use the index. A cluster also gets exact searches, unless a filter leaves too few rows."""
        if not self._open_searcher:
            return bool(costs.chosen_parameters(description, kind, work, is_loaded=bool(self._searcher)))
        delay = _ROUND_TRIP_SECONDS if self._searcher or self._is_long_lived else STARTING_SECONDS
        return not is_filtered or costs.exact_seconds(description, work) > delay

    def _current(self, feature: Feature) -> IndexDescription | None:
        """Return the description of the latest build, unless it is unusable or was made for another feature's spec."""
        try:
            modified_ns = (self.folder.as_listed() / DESCRIPTION_FILE).modified_ns()
        except OSError:
            modified_ns = None
        if modified_ns != self._modified_ns:
            self._modified_ns, self._description, self._searcher = modified_ns, None, None
            try:
                description = IndexDescription.read(self.folder.as_listed()) if modified_ns else None
                self._description = description if description and description.spec == feature.spec.to_json() else None
            except Unusable as error:
                self._pass_over(error)
        return self._description

    def _serves(self, description: IndexDescription, rule: Rule) -> bool:
        """Tell whether the index was built for this rule."""
        is_outdated = description.pool == rule.pool and bool(rule.bank) and description.bank != VERSION
        if is_outdated and not self._has_warned_of_bank:
            self._has_warned_of_bank = True
            cause = "was built for another version of the scoring rule"
            log.warning("%s: %s, so texts are searched without it until you run `framebank index`", self.folder, cause)
        return description.pool == rule.pool and not is_outdated

    def _loaded(self, description: IndexDescription, feature: Feature) -> "BaseSearcher | None":
        if self._searcher:
            if self._searcher.feature is not feature:
                self._searcher = self._searcher.following(feature)
            return self._searcher
        try:
            self._searcher = (self._open_searcher or self._open_here)(self.folder.as_listed(), description, feature)
        except Unusable as error:
            self._pass_over(error)
            return None
        if count := len(self._searcher.unindexed):
            log.info("%s videos are newer than the index, and are searched exactly", f"{count:,}")
        return self._searcher

    def _open_here(self, folder: StorePath, description: IndexDescription, feature: Feature) -> "BaseSearcher":
        from framebank.index.ann.searcher import Index, Searcher

        return Searcher(Index(folder, description), feature, self._scanners)

    def _pass_over(self, error: Unusable) -> None:
        """Do without the index until it has been built again."""
        log.warning("%s. Searching without it", error)
        self._description = self._searcher = None
