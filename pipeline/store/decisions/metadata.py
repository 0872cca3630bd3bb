"""Reading users' columns about their videos, such as a manifest's labels and captions.

Columns belong to a video's origin, and not to its id or to a feature, so they have a separate folder. The entries there
hold no rows, and have the video's origin as `claimed`. They are replaced, removed, compacted and verified as rows are.
Two origins that turn out to be one video are *aliases*, and share their columns.
"""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from framebank.pipeline.sequences import bounds_of, taken
from framebank.pipeline.store.blocks import runs
from framebank.pipeline.store.decisions.corrections import Columns, History, common_generation, newest_cells
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Entry, Identity, Kind, digest
from framebank.pipeline.store.spec import COLUMNS, REMOVALS
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.video_ids import digests_of, origins_of, video_ids

VIDEOS_AT_ONCE = 16384
NO_ENTRY, SEVERAL_ENTRIES = -1, -2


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

    def dated(self, videos: list[str]) -> tuple[list[Columns], np.ndarray]:
        """Return each video's columns with the cleared ones, and the generation at which its newest cell was set."""
        id_digests = digests_of(videos)
        origins = origins_of(self._store, id_digests)
        sole = self.sole_entries(origins, id_digests)
        texts = [entry or (0, "", "") for entry in self.feature.all_texts_of(("metadata", "details"), sole[sole >= 0])]
        # The place -1 picks the appended default, for the videos that have no sole entry.
        places = np.where(sole >= 0, np.cumsum(sole >= 0) - 1, -1)
        found: list[Columns] = taken([*_parsed([entry[1] for entry in texts]), {}], places)
        set_at = [common_generation(entry[2]) if entry[1] != "{}" else 0 for entry in texts]
        generations = np.array([*set_at, 0])[places]
        others = np.flatnonzero((sole != NO_ENTRY) & (generations == 0))
        groups = self.entries_of(origins[others], id_digests[others])
        for position, newest in zip(others.tolist(), map(newest_cells, self.histories(groups)), strict=True):
            found[position] = {name: cell.text for name, cell in newest.items()}
            generations[position] = max((cell.generation for cell in newest.values()), default=0)
        return found, generations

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
        id_digests = digests_of(videos)
        numbers, counts = self._entries(origins_of(self._store, id_digests), id_digests)
        found = _parsed(self.feature.texts_of("metadata", numbers))
        if not (counts == 1).all():
            found = self._merged(found, numbers, counts)
        return [cells if all(cells.values()) else {k: text for k, text in cells.items() if text} for cells in found]

    def _merged(self, all_cells: list[Columns], numbers: np.ndarray, counts: np.ndarray) -> list[Columns]:
        """Return each video's columns, merged from its `counts` entries, which have these cells and numbers."""
        found, disputed = [], {}
        for position, (first, stop) in enumerate(itertools.pairwise(bounds_of(counts).tolist())):
            found.append(cells := Columns())
            for of_entry in all_cells[first:stop]:
                cells |= of_entry
            if stop - first > 1 and not all(of_entry.items() <= cells.items() for of_entry in all_cells[first:stop]):
                disputed[position] = numbers[first:stop].tolist()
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
        generations = self.feature.generations[numbers]
        if index.has_format_2:
            # Format 2 kept columns under the digest of the id. They are read so until a writer migrates them.
            old = self.feature.numbers_of_origins(id_digests)
            with_old = np.flatnonzero((old >= 0) & (origins >= 0))
            numbers, positions = np.append(numbers, old[with_old]), np.append(positions, with_old)
            generations = np.append(generations, np.full(len(with_old), -1))
        return numbers[np.lexsort((generations, positions))], np.bincount(positions, minlength=len(origins))

    @property
    def _index(self) -> "_OriginIndex":
        if (index := _INDEXES.get(self.feature)) is None:
            index = _INDEXES[self.feature] = _OriginIndex(self.feature)
        return index


class _OriginIndex:
    """The entries and aliases in a snapshot of the columns' folder, each as sorted origins and a value for each."""

    def __init__(self, feature: Feature) -> None:
        others, numbers = feature.index("shots_digest")
        first = others.searchsorted(0, "right")
        ones = feature.entries["claimed"][feature.first_entries[numbers[first:]]]
        origins, aliases = np.concatenate([ones, others[first:]]), np.concatenate([others[first:], ones])
        order = np.argsort(origins)
        self.aliases = origins[order], aliases[order]
        origins, numbers = feature.index("claimed")
        holds_cells = feature.entries["shots_digest"][feature.first_entries[numbers]] == 0 if len(ones) else slice(None)
        self.entries = origins[holds_cells], numbers[holds_cells]
        self.has_format_2 = bool(feature.find("claimed", 0))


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
    firsts = keys.searchsorted(wanted)
    counts = keys.searchsorted(wanted, "right") - firsts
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
