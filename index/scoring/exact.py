"""Scoring a feature's stored rows: all of them, those of a filter, or the windows that an index proposes."""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from framebank.errors import FramebankError
from framebank.index.scoring.bank import QueryBank
from framebank.index.scoring.hits import Matches, unit_keys
from framebank.index.scoring.products import checks
from framebank.index.scoring.rule import QUERIES_AT_ONCE, Rule, Scope, Scores, query_groups, scopes
from framebank.index.scoring.timelines import RecentVideos, Timelines
from framebank.index.scoring.vectors import unit_length
from framebank.index.scoring.window_files import Loaded, WindowFiles
from framebank.index.scoring.windows import WindowTable
from framebank.pipeline.sequences import bounds_of, run_bounds
from framebank.pipeline.store.feature import Feature, some_of
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.row_reader import PickedRows, RowReader, RowSet
from framebank.pipeline.store.video_ids import digests_of

# Scopes are prepared for one of these numbers of queries, so that a few serve all.
_SCOPE_SIZES = (1, 8, 32, 128, QUERIES_AT_ONCE)
_KEPT_SCOPES = 4
# Preparing more windows than these takes too much memory to be kept.
_KEPT_WINDOWS = 8_000_000


@dataclass(frozen=True, eq=False)
class SelectedUnits:
    """Some of a feature's videos and shots, in a form that means the same in every snapshot and on every machine."""

    origins: np.ndarray
    """The videos that are selected whole."""
    shots: np.ndarray
    """The digests of the selected shots' ids."""
    shot_origins: np.ndarray
    """The videos that have those shots."""
    share: float
    """The share of the feature's rows that is selected."""
    key: int
    """A digest of what is selected."""

    @classmethod
    def of(cls, feature: Feature, ids: Collection[str]) -> "SelectedUnits":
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


class ScoredUnits(NamedTuple):
    """Pairs of a query and a unit, with the unit's score, its best window and that window's best row."""

    queries: np.ndarray
    scores: np.ndarray
    units: np.ndarray
    windows: np.ndarray
    rows: np.ndarray

    @classmethod
    def at(cls, scores: Scores, groups: np.ndarray, queries: np.ndarray) -> "ScoredUnits":
        return cls(queries, scores.of_groups[groups, queries], *scores.scope.best_places(scores, groups, queries))

    @classmethod
    def joined(cls, batches: "Sequence[ScoredUnits]") -> "ScoredUnits":
        nothing = cls(*(np.zeros(0, dtype) for dtype in (int, np.float32, int, int, int)))
        return batches[0] if len(batches) == 1 else cls(*map(np.concatenate, zip(nothing, *batches, strict=True)))

    def take(self, which: np.ndarray) -> "ScoredUnits":
        return ScoredUnits(*(column[which] for column in self))


class Scanner:
    """Scores the videos of one snapshot that a window table has. Units and windows are numbered as in the table.

    Every method raises FileNotFoundError once a compaction has replaced a shard that it needs.
    """

    def __init__(self, feature: Feature, loaded: Loaded, is_long_lived: bool, earlier: "Scanner | None") -> None:
        self.feature, self.loaded, self.table, self._is_long_lived = feature, loaded, loaded.table, is_long_lived
        self.numbers = feature.numbers_of_versions(self.table.versions)
        """Per video of the table, its number in the feature, or -1 if it has been removed or replaced."""
        positions = np.full(len(feature) + 1, -1)
        positions[self.numbers] = np.arange(len(self.numbers))
        self.positions = positions[:-1]
        """Per video of the feature, its position in the table, or -1."""
        self._has_all = bool((self.positions >= 0).all())
        row_counts = np.diff(self.table.video_row_bounds)
        self._reader: RowReader = RowReader(
            feature, self.numbers, row_counts, is_long_lived, earlier._reader if earlier else None
        )
        self._kept_scopes: dict[tuple[object, ...], list[Scope]] = {}

    def has(self, videos: np.ndarray | None) -> bool:
        """Tell whether the table has the videos with these numbers, or all."""
        return self._has_all or (videos is not None and bool((self.positions[videos] >= 0).all()))

    def units(self, selection: SelectedUnits | None = None, videos: np.ndarray | None = None) -> np.ndarray:
        """Return the ascending units that are selected, among those of all videos or of those with these numbers."""
        table, is_among = self.table, np.zeros(len(self.feature) + 1, bool)
        is_among[slice(-1) if videos is None else videos] = True
        if not selection:
            return table.units_of(np.flatnonzero(is_among[self.numbers]))

        def units_of(origins: np.ndarray) -> np.ndarray:
            numbers = self.feature.numbers_of_origins(origins)
            positions = self.positions[numbers[is_among[numbers]]]
            return table.units_of(np.sort(positions[positions >= 0]))

        whole, others = units_of(selection.origins), units_of(selection.shot_origins)
        return np.union1d(whole, others[np.isin(table.shot_digests[others], selection.shots)]) if len(others) else whole

    def best(
        self,
        queries: np.ndarray,
        rule: Rule,
        top: int,
        selection: SelectedUnits | None = None,
        videos: np.ndarray | None = None,
    ) -> list[Matches]:
        """Return each query's `top` best `units`, with all that tie with the last."""
        found = []
        for group in query_groups(queries):
            prepared = self._kept_scopes_of(rule, len(group), selection, videos)
            found += self._matches(_best_of(prepared, group, rule, top), len(group))
        return found

    def whole_units(self, selection: SelectedUnits | None, videos: np.ndarray) -> Matches:
        """Return the `units` as matches that have no scores yet, each spanning all of its rows."""
        units, bounds = self.units(selection, videos), self.table.unit_row_bounds
        firsts, lasts, zeros = bounds[units], bounds[units + 1] - 1, np.zeros(len(units), int)
        (matches,) = self._matches(ScoredUnits(zeros, np.full(len(units), -np.inf), units, zeros, firsts), 1)
        return matches._replace(start=self.table.start[firsts], end=self.table.end[lasts])

    def best_windows(
        self, queries: np.ndarray, rule: Rule, top: int, videos: np.ndarray
    ) -> list[tuple[Matches, np.ndarray]]:
        """Return the `top` best matches of each of a few hundred queries, with the best window of each match."""
        prepared = self.scopes_of(rule, self.units(None, videos), size=len(queries))
        found = _best_of(prepared, unit_length(queries), rule, top)
        windows = (found.windows[found.queries == number] for number in range(len(queries)))
        return list(zip(self._matches(found, len(queries)), windows, strict=True))

    def best_in(self, query: np.ndarray, rule: Rule, top: int, windows: np.ndarray) -> Matches:
        """Return one query's `top` best units, going by only these ascending windows of `rule.windows(table)`."""
        table = rule.windows(self.table)
        prepared = scopes(table, windows, run_bounds(table.unit_of_window[windows]), self._rows, 1)
        return self._matches(_best_of(prepared, unit_length(query[None]), rule, top), 1)[0]

    def video_scores(
        self, queries: np.ndarray, rule: Rule, selection: SelectedUnits | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers of the selected videos, and as queries x videos the score of each one's best unit."""
        prepared = self._kept_scopes_of(rule, len(queries), selection, by_video=True)
        units, scores = np.zeros(0, int), [np.zeros((0, len(queries)), np.float32)]
        for scope in prepared:
            units = np.append(units, scope.table.unit_of_window[scope.windows[scope.groups.firsts]])
            scores.append(scope.scores(unit_length(queries), rule).of_groups)
        return self.numbers[self.table.video_of_unit[units]], np.concatenate(scores).T

    def row_scores(
        self, queries: np.ndarray, rule: Rule, rows: np.ndarray, pieces: Sequence[PickedRows] | None = None
    ) -> np.ndarray:
        """Return queries x these ascending rows, scored by a `row` rule. `pieces` are the rows, if they are at hand."""
        scope = Scope(
            rule.windows(self.table), rows, np.arange(len(rows) + 1), lambda wanted: pieces or self._rows(wanted)
        )
        return scope.scores(unit_length(queries), rule).of_windows.T

    def timelines(
        self, queries: np.ndarray, rule: Rule, videos: np.ndarray, selection: SelectedUnits | None
    ) -> Timelines:
        """Return the videos with these numbers, in any order, scored by a `row` rule. Of shots, only the selected."""
        table = rule.windows(self.table)
        has_shots = selection and len(selection.shots)
        units = self.units(selection, videos) if has_shots else table.units_of(np.unique(self.positions[videos]))
        if not len(units):
            return Timelines.empty(len(queries))
        rows, owners, counts = table.windows_of(units), table.video_of_unit[units], table.unit_rows[units]
        firsts = np.flatnonzero(np.append(True, owners[1:] != owners[:-1]))
        row_set, memo = self._recent_videos.rows(rows, len(firsts), self._rows)
        pieces = list(row_set)
        features = pieces[0] if len(pieces) == 1 else PickedRows.of(np.concatenate([piece.rows() for piece in pieces]))
        names = [name for name in self.feature.ids_of(self.numbers[owners[firsts]]) if name is not None]
        if len(names) < len(firsts):
            raise FileNotFoundError(f"{self.feature.folder}: a video has been removed and compacted away")
        shots = np.repeat(table.shots_of(units), counts) if len(table.shot_text) else None
        bounds = bounds_of(np.add.reduceat(counts, firsts))
        scores = self.row_scores(queries, rule, rows, [features])
        return Timelines(names, bounds, features, table.start[rows], table.end[rows], shots, scores, memo)

    @functools.cached_property
    def _recent_videos(self) -> RecentVideos:
        return RecentVideos(self._is_long_lived)

    @functools.cached_property
    def units_by_key(self) -> tuple[np.ndarray, np.ndarray]:
        """The keys of the stored units, sorted, and the unit that has each."""
        units = self.units()
        keys = unit_keys(self.video_digests(units), self.table.shot_digests[units])
        order = np.argsort(keys)
        return keys[order], units[order]

    def video_digests(self, units: np.ndarray) -> np.ndarray:
        return self.feature.id_digests()[self.numbers[self.table.video_of_unit[units]]]

    def scopes_of(
        self, rule: Rule, units: np.ndarray, sizes: np.ndarray | None = None, size: int = 1
    ) -> Iterator[Scope]:
        """Prepare ascending units for `size` queries. Each is a group, unless `sizes` counts each group's units."""
        table = rule.windows(self.table)
        bounds = bounds_of(table.unit_windows[units])
        bounds = bounds if sizes is None else bounds[bounds_of(sizes)]
        return scopes(table, table.windows_of(units), bounds, self._rows, size)

    def _kept_scopes_of(
        self,
        rule: Rule,
        queries: int,
        selection: SelectedUnits | None,
        videos: np.ndarray | None = None,
        by_video: bool = False,
    ) -> Iterable[Scope]:
        """Prepare the `units` for so many queries. A long-lived scanner keeps the latest, with their checked rows."""
        size, table = next((size for size in _SCOPE_SIZES if size >= queries), queries), rule.windows(self.table)
        key = table, size, selection and selection.key, None if videos is None else videos.tobytes(), by_video
        prepared: Iterable[Scope] | None = self._kept_scopes.pop(key, None)
        if prepared is None:
            units = self.units(selection, videos)
            prepared = self.scopes_of(
                rule, units, np.diff(run_bounds(table.video_of_unit[units])) if by_video else None, size
            )
        if self._is_long_lived and len(table.window_rows) <= _KEPT_WINDOWS:
            self._kept_scopes = dict(list(self._kept_scopes.items())[1 - _KEPT_SCOPES :])
            prepared = self._kept_scopes[key] = list(prepared)
        return prepared

    def _rows(self, rows: np.ndarray) -> RowSet:
        return RowSet(self._reader, rows, self.table.row_checks[rows], checks)

    def _matches(self, found: ScoredUnits, query_count: int) -> list[Matches]:
        """Give the units their ids and spans, and return those of each query."""
        table: WindowTable = self.table
        found = found.take(np.argsort(found.queries.astype(np.int16), kind="stable")) if query_count > 1 else found
        numbers = self.numbers[table.video_of_unit[found.units]]
        distinct, repeats = np.unique(numbers, return_inverse=True)
        if None in (videos := self.feature.ids_of(distinct)):
            raise FileNotFoundError(f"{self.feature.folder}: a video has been removed and compacted away")
        names = np.array(videos, object)[repeats], table.shots_of(found.units)
        digests = self.feature.id_digests()[numbers], table.shot_digests[found.units]
        matches = Matches(found.scores, *names, *digests, *table.spans(found.units, found.rows))
        return matches.split(np.bincount(found.queries, minlength=query_count).tolist())


class Scanners:
    """Gives the scanner for some videos of a feature's snapshot, and keeps the latest for as long as it has them."""

    def __init__(self, is_long_lived: bool = False) -> None:
        self._is_long_lived = is_long_lived
        self._latest: Scanner | None = None

    def of(self, feature: Feature, dim: int, bank: QueryBank | None, videos: np.ndarray | None = None) -> Scanner:
        """Return a scanner with the bank's penalties that has all videos, or at least the one or more given."""
        latest = self._latest
        if latest and latest.feature is feature and latest.has(videos) and latest.loaded.serves(bank):
            return latest
        wanted = np.arange(len(feature)) if videos is None else videos
        loaded = WindowFiles(feature, dim, bank).covering(wanted, latest.loaded if latest else None)
        self._latest = Scanner(feature, loaded, self._is_long_lived, latest)
        return self._latest


def _best_of(all_scopes: Iterable[Scope], queries: np.ndarray, rule: Rule, top: int) -> ScoredUnits:
    """Find each query's `top` best groups. Only a group that is among the best so far has its best row looked up."""
    best, cutoffs, batches = np.zeros((len(queries), 0), np.float32), np.full(len(queries), -np.inf, np.float32), []
    for scope in all_scopes:
        scores = scope.scores(queries, rule)
        best = np.concatenate([best, scores.of_groups.T], 1)
        if best.shape[1] >= top:
            best.partition(-top, axis=1)
            best, cutoffs = best[:, -top:], best[:, -top]
        batches.append(ScoredUnits.at(scores, *np.divmod(np.flatnonzero(scores.of_groups >= cutoffs), len(queries))))
    found = ScoredUnits.joined(batches)
    return found.take(found.scores >= cutoffs[found.queries]) if len(batches) > 1 else found
