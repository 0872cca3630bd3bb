"""Reading users' columns about their videos, such as a manifest's labels and captions.

Columns belong to a video's origin, and not to its id or to a feature, so they have a separate folder. The entries there
hold no rows, and have the video's origin as `claimed`. They are replaced, removed, compacted and verified as rows are.
Two origins that turn out to be one video are *aliases*, and share their columns. A shot's own columns have
its `shot_origins` as `claimed`, and its video's origin as `stamp`.
"""

import functools
import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from framebank.pipeline.sequences import bounds_of
from framebank.pipeline.store.blocks import runs
from framebank.pipeline.store.decisions.corrections import (
    Columns,
    History,
    headings_digest,
    newest_cells,
    paired,
)
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Entry, Identity, Kind, digest, fields_of
from framebank.pipeline.store.spec import COLUMNS, REMOVALS
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.video_ids import digests_of, origins_of, video_ids

if TYPE_CHECKING:
    import pyarrow as pa

VIDEOS_AT_ONCE = 16384
NO_ENTRY, SEVERAL_ENTRIES = -1, -2


def shot_origins(origins: np.ndarray, shots: Iterable[str] | np.ndarray) -> np.ndarray:
    """Return what stands for each shot as an origin does for a video, or -1 where its video's origin is -1.

    `shots` are ids, or an array of their digests.
    """
    are_digests = isinstance(shots, np.ndarray) and shots.dtype == np.int64
    return np.where(origins < 0, -1, paired(origins, np.asarray(shots) if are_digests else digests_of(shots)))


class Metadata:
    """A snapshot of a store's metadata. It is false if there is none."""

    def __init__(self, store: Store, feature: Feature | None = None) -> None:
        """`feature` is a newer snapshot of the columns' folder than the store's."""
        self._store = store
        self._feature = feature or next(
            (store[n] for n, label in store.all_labels.items() if label.spec == COLUMNS), None
        )

    @functools.cached_property
    def feature(self) -> Feature:
        """The columns' folder, which is empty if the store has none."""
        return self._feature or self._store.with_spec(COLUMNS)

    def __bool__(self) -> bool:
        return self._feature is not None and len(self._feature) > 0

    def __iter__(self) -> Iterator[tuple[str, Columns]]:
        """Yield the id and columns of each video, stored or failed, that has any."""
        videos = video_ids(self._store) if self else []
        for first in range(0, len(videos), VIDEOS_AT_ONCE):
            found = self._of_distinct(group := videos[first : first + VIDEOS_AT_ONCE])
            yield from itertools.compress(zip(group, found, strict=True), found)

    def of(self, videos: Iterable[str]) -> list[Columns]:
        """Return each video's columns, without the cleared ones. Equal results may be one object."""
        names = list(videos)
        if not self:
            return [{}] * len(names)
        distinct = list(dict.fromkeys(names))
        return list(map(dict(zip(distinct, self._of_distinct(distinct), strict=True)).__getitem__, names))

    @property
    def has_shots(self) -> bool:
        """Whether any shot has cells of its own."""
        return bool(self) and len(self._index.of_shots) > 0

    def of_shots(self, videos: Sequence[str], shots: Sequence[str]) -> list[Columns]:
        """Return each shot's own cells laid over those of its video. An id that is the video's own gets the video's."""
        of_videos = self.of(videos)
        if not self.has_shots:
            return of_videos
        own = self._columns_of(*self._keys(videos, shots))
        return [lower | upper if upper else lower for lower, upper in zip(of_videos, own, strict=True)]

    def of_video_or_shot(self, name: str) -> Columns:
        """Return the columns of the video with this id, or else those of the shot."""
        if not self or self._keys([name])[0][0] >= 0:
            return self.of([name])[0]
        videos = (feature.videos_of([name]).get(name) for feature in self._store.video_features() if feature.spec.shots)
        return self.of_shots([next(filter(None, videos), name)], [name])[0]

    def table(self, origins: np.ndarray, id_digests: np.ndarray, names: Collection[str] | None = None) -> "pa.Table":
        """Return a row for each video, with a column of strings for each column, or each of `names`, that any has.

        A cell that is absent or cleared is null. With `shot_origins` and the digests of shots, it is their own cells.
        """
        from framebank.pipeline.store.decisions.cell_tables import without_cleared

        return without_cleared(self.table_with_cleared(origins, id_digests, names))

    def table_of_shots(
        self,
        origins: np.ndarray,
        id_digests: np.ndarray,
        shot_digests: np.ndarray,
        names: Collection[str] | None = None,
    ) -> "pa.Table":
        """Return `of_shots` as a `table`. `origins` and `id_digests` are those of each shot's video."""
        from framebank.pipeline.store.decisions.cell_tables import laid_over

        _, firsts, video_of_shot = np.unique(origins, return_index=True, return_inverse=True)
        of_videos = self.table(origins[firsts], id_digests[firsts], names)
        of_videos = of_videos.take(video_of_shot) if of_videos.num_columns else self.table(origins, id_digests, ())
        if not self.has_shots:
            return of_videos
        return laid_over(self.table(shot_origins(origins, shot_digests), shot_digests, names), of_videos)

    def table_with_cleared(
        self,
        origins: np.ndarray,
        id_digests: np.ndarray,
        names: Collection[str] | None = None,
        enough: Collection[str] = (),
    ) -> "pa.Table":
        """Return a `table` in which a cleared cell is an empty string.

        A video whose newest entry has set just the columns that are `enough` gets no others, and spares reading them.
        """
        from framebank.pipeline.store.decisions import cell_tables

        if not self or (names is not None and not names):
            return cell_tables.table_of({}, len(origins))
        feature, (numbers, counts) = self.feature, self._entries(origins, id_digests)
        if (enough := enough or names or ()) and len(numbers) > np.count_nonzero(counts):
            lasts = np.cumsum(counts)[counts > 0] - 1
            keys = paired(origins[counts > 0], np.array([headings_digest(enough)]))
            is_spared = np.zeros(len(counts), bool)
            is_spared[counts > 0] = self._index.is_fresh[numbers[lasts]] & (feature.origins[numbers[lasts]] == keys)
            is_read = ~is_spared.repeat(counts)
            is_read[lasts] = True
            numbers, counts = numbers[is_read], np.where(is_spared, 1, counts)
        positions, owners = feature.first_entries[numbers], np.arange(len(origins)).repeat(counts)
        is_fresh, columns = self._index.is_fresh[numbers], {}

        def set_at(name: str, rows: np.ndarray) -> np.ndarray:
            details = feature.text_array("details", positions[rows])
            return cell_tables.cell_generations(details, name, feature.generations[numbers[rows]])

        try:
            table = cell_tables.parsed_cells(feature.text_array("metadata", positions), names)
            if (counts == 1).all():
                return table
            for name, cells in zip(table.column_names, table.columns, strict=True):
                newest = cell_tables.newest_in(cells, owners, is_fresh, functools.partial(set_at, name))
                rows = np.full(len(origins), -1)
                rows[owners[newest]] = newest
                columns[name] = cell_tables.at(cells, rows)
        except FileNotFoundError:  # a compaction has replaced a shard
            return Metadata(self._store, feature.reopened()).table_with_cleared(origins, id_digests, names, enough)
        return cell_tables.table_of(columns, len(origins))

    def counts(self, origins: np.ndarray, id_digests: np.ndarray) -> tuple[dict[str, int], dict[str, int]]:
        """Count by column the videos among these that have a cell, and then their shots that have one of their own."""
        if not self:
            return {}, {}
        shots = self.shots_with_cells(origins)[1]
        of_shots = self.feature.entries[self.feature.first_entries[shots]]
        tables = self.table(origins, id_digests), self.table(of_shots["claimed"], of_shots["id_digest"])
        of_videos, own = ({name: len(t) - t[name].null_count for name in t.column_names} for t in tables)
        return of_videos, own

    def shots_with_cells(self, origins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return for each shot of these videos that has entries its video's position in `origins`, and one's number."""
        index = self._index
        aliases, of_alias = self.aliases_of(origins)
        numbers, found = _look_up(index.videos_of_shots, index.of_shots, np.append(origins, aliases))
        videos = np.append(np.arange(len(origins)), of_alias)[found]
        id_digests = self.feature.entries["id_digest"][self.feature.first_entries[numbers]]
        firsts = np.unique(paired(videos, id_digests), return_index=True)[1]
        return videos[firsts], numbers[firsts]

    def videos_by_column_of_shots(self) -> dict[str, np.ndarray]:
        """Return for each column the origins of the videos in which some shot has a cell of its own there."""
        if not self.has_shots:
            return {}
        shots = self.feature.entries[np.sort(self.feature.first_entries[self._index.of_shots])]
        table = self.table(shots["claimed"], shots["id_digest"])
        found = {name: np.unique(shots["stamp"][np.array(table[name].is_valid(), bool)]) for name in table.column_names}
        return {name: np.append(origins, self.aliases_of(origins)[0]) for name, origins in found.items()}

    def spelling_of(self, name: str) -> str | None:
        """Return the column that has this name, or else has it in another letter case, if any has."""
        key, other = f"{json.dumps(name)}: ".encode(), None
        for shard in self.feature.shards:
            try:
                texts = b"".join(shard.raw_texts("metadata").tolist())
            except FileNotFoundError:  # a compaction has replaced it
                return Metadata(self._store, self.feature.reopened()).spelling_of(name)
            if key in texts:
                return name
            if other is None and (first := texts.lower().find(key.lower())) >= 0:
                other = json.loads(texts[first : first + len(key) - 2])
        return other if other and other.casefold() == name.casefold() else None

    def column_names(self) -> list[str]:
        """Return the columns that any video has, or had before they were cleared or it was removed."""
        removals = self._store.with_spec(REMOVALS)
        details = dict.fromkeys(removals.texts_of("details", range(len(removals))))
        removed = (name for text in details for name in json.loads(text or "{}").get("columns", ()))
        return list(dict.fromkeys([*self._names_in(np.argsort(self.feature.first_entries).tolist()), *removed]))

    def names_among(self, videos: Iterable[str]) -> list[str]:
        """Return the columns that these videos have, or had before they were cleared."""
        return self._names_in(itertools.chain.from_iterable(self.entries_of_ids(videos))) if self else []

    def entries_of_ids(self, videos: Iterable[str]) -> list[list[int]]:
        """Return for each id the numbers of the entries that hold its video's columns, the oldest first."""
        id_digests = digests_of(videos)
        if not self:
            return [[] for _ in id_digests]
        return self.entries_of(origins_of(self._store, id_digests), id_digests)

    def entries_of(self, origins: np.ndarray, id_digests: np.ndarray) -> list[list[int]]:
        """Return for each origin the numbers of the entries with its columns, the oldest first. -1 has none."""
        numbers, counts = self._entries(origins, id_digests)
        listed = numbers.tolist()
        return [listed[first:stop] for first, stop in itertools.pairwise(bounds_of(counts).tolist())]

    def sole_entries(self, origins: np.ndarray, id_digests: np.ndarray) -> np.ndarray:
        """Return for each video the number of its only entry, or else `NO_ENTRY` or `SEVERAL_ENTRIES`."""
        numbers, counts = self._entries(origins, id_digests)
        sole = np.where(counts > 0, SEVERAL_ENTRIES, NO_ENTRY)
        sole[counts == 1] = numbers[(counts == 1).repeat(counts)]
        return sole

    def histories(self, groups: Sequence[list[int]]) -> list[list[History]]:
        """Read the entries with the numbers in each group in full."""
        numbers = itertools.chain.from_iterable(groups)
        texts = iter(self.feature.all_texts_of(("metadata", "details", "sources"), numbers) if any(groups) else ())
        return [[History.of(*entry) for entry in itertools.islice(texts, len(group)) if entry] for group in groups]

    def last_lines(self, numbers: Any) -> Any:
        """Return the fingerprint of the line that each entry was written for, if all of its cells were taken."""
        return self.feature.entries["fingerprint"][self.feature.first_entries[numbers]]

    def aliases_of(self, origins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the origins that are the same video as one of these, and each one's position in `origins`."""
        return _look_up(*self._index.aliases, origins)

    def _names_in(self, numbers: Iterable[int]) -> list[str]:
        texts = dict.fromkeys(self.feature.texts_of("metadata", numbers))
        return list(dict.fromkeys(itertools.chain.from_iterable(_parsed(list(texts)))))

    def _of_distinct(self, videos: list[str]) -> list[Columns]:
        return self._columns_of(*self._keys(videos))

    def _keys(self, videos: Iterable[str], shots: Iterable[str] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the origins and the ids' digests of videos, or of a shot of each."""
        id_digests = digests_of(videos)
        origins = origins_of(self._store, id_digests)
        if shots is None:
            return origins, id_digests
        return shot_origins(origins, shot_digests := digests_of(shots)), shot_digests

    def _columns_of(self, origins: np.ndarray, id_digests: np.ndarray) -> list[Columns]:
        numbers, counts = self._entries(origins, id_digests)
        found = _parsed(self.feature.texts_of("metadata", numbers))
        if not (counts == 1).all():
            found = self._merged(found, numbers, counts)
        return [cells if all(cells.values()) else {k: text for k, text in cells.items() if text} for cells in found]

    def _merged(self, all_cells: list[Columns], numbers: np.ndarray, counts: np.ndarray) -> list[Columns]:
        """Return each video's columns, merged from its `counts` entries, which have these cells and numbers."""
        found, disputed, is_fresh = [], {}, self._index.is_fresh[numbers].tolist()
        for position, (first, stop) in enumerate(itertools.pairwise(bounds_of(counts).tolist())):
            found.append(cells := Columns())
            for n in range(first, stop):
                if cells and not is_fresh[n] and any(cells.get(k, text) != text for k, text in all_cells[n].items()):
                    disputed[position] = numbers[first:stop].tolist()
                cells |= all_cells[n]
        # Only where tables disagree do the cells' generations have to be read.
        for position, histories in zip(disputed, self.histories(list(disputed.values())), strict=True):
            found[position] = {name: cell.text for name, cell in newest_cells(histories).items()}
        return found

    def _entries(self, origins: np.ndarray, id_digests: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers of the entries with these videos' columns, video after video, and each video's count."""
        index = self._index
        numbers, positions = _look_up(*index.entries, origins)
        if len(index.aliases[0]):
            aliases, of_alias = self.aliases_of(origins)
            more_numbers, more_positions = _look_up(*index.entries, aliases)
            numbers, positions = np.append(numbers, more_numbers), np.append(positions, of_alias[more_positions])
        generations = self.feature.entries["generation"][self.feature.first_entries[numbers]]
        if index.has_format_2:
            # Format 2 kept columns under the digest of the id. They are read so until a writer migrates them.
            old = self.feature.numbers_of_origins(id_digests)
            with_old = np.flatnonzero((old >= 0) & (origins >= 0))
            numbers, positions = np.append(numbers, old[with_old]), np.append(positions, with_old)
            generations = np.append(generations, np.full(len(with_old), -1))
        if (np.diff(positions) <= 0).any():
            numbers = numbers[np.lexsort((generations, positions))]
        return numbers, np.bincount(positions, minlength=len(origins))

    @property
    def _index(self) -> "_OriginIndex":
        if (index := _INDEXES.get(self.feature)) is None:
            index = _INDEXES[self.feature] = _OriginIndex(self.feature)
        return index


class _OriginIndex:
    """The entries and aliases in a snapshot of the columns' folder, each as sorted origins and a value for each."""

    def __init__(self, feature: Feature) -> None:
        fields = fields_of(feature.entries, "shots_digest", "claimed", "stamp", "mtime_ns", "generation")
        others, claimed, stamps = (_at(values, feature.first_entries) for values in fields[:3])
        ones, partners = claimed[others != 0], others[others != 0]
        origins, aliases = np.concatenate([ones, partners]), np.concatenate([partners, ones])
        self.of_shots = np.flatnonzero(stamps)
        """The entries of shots, in the order of `videos_of_shots`."""
        self.of_shots = self.of_shots[np.argsort(stamps[self.of_shots])]
        self.videos_of_shots = stamps[self.of_shots]
        # Where a video has an alias, so has each of its shots.
        of_shots, pairs = _look_up(self.videos_of_shots, self.of_shots, origins)
        shots = feature.entries[feature.first_entries[of_shots]]
        of_aliases, own = np.unique(
            np.stack([shot_origins(aliases[pairs], shots["id_digest"]), shots["claimed"]]), axis=1
        )
        origins, aliases = np.append(origins, of_aliases), np.append(aliases, own)
        order = np.argsort(origins)
        self.aliases = origins[order], aliases[order]
        self.is_fresh = (fields[3] == fields[4])[feature.first_entries]
        """Per entry, whether all its cells were set at its own generation, which a direct entry says as `mtime_ns`."""
        numbers = np.argsort(claimed)
        numbers = numbers[others[numbers] == 0] if len(ones) else numbers
        self.entries = claimed[numbers], numbers
        self.has_format_2 = not claimed.all()


def _at(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return `values[positions]`, which is quick to tell where all are 0, as in a store without shots or aliases."""
    return values[positions] if values.any() else values[: len(positions)]


_INDEXES = WeakKeyDictionary[Feature, _OriginIndex]()


def _parsed(texts: Sequence[str | None]) -> list[Any]:
    """Parse JSON objects, in one call since that is several times as fast. No text is an empty object."""
    return json.loads(f"[{','.join([text or '{}' for text in texts])}]")


def alias_entry(video: str, origin: int, other: int, generation: int) -> Entry:
    """Return the entry which says that two origins are one video, and so share their columns."""
    origin, other = sorted((origin, other))
    return Entry(Kind.ROWS, generation, Identity(video, digest(str(other), origin), origin), "", shots_digest=other)


def _look_up(keys: np.ndarray, values: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of all sorted `keys` that are wanted, and for each the position in `wanted`."""
    if not len(keys):
        return values, np.zeros(0, np.int64)
    # Sorted values are found several times as fast.
    order, (firsts, stops) = np.argsort(wanted), np.empty((2, len(wanted)), np.int64)
    firsts[order], stops[order] = (keys.searchsorted(wanted[order], side) for side in ("left", "right"))
    counts = stops - firsts
    return values[runs(firsts, counts)], np.arange(len(wanted)).repeat(counts)


def headings_beside(taken: Iterable[str], columns: Iterable[str]) -> list[str]:
    """Return a heading for each column in a table that has others already. One that is taken gets a prefix."""
    used, headings = {name.lower() for name in taken}, []
    for name in columns:
        while name.lower() in used:
            name = f"metadata_{name}"
        used.add(name.lower())
        headings.append(name)
    return headings
