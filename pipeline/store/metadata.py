"""Reading users' columns about their videos, such as a manifest's labels and captions.

They belong to a video's origin, and not to its id or to a feature, so they have a folder of their own. Its entries hold
no rows, and have the video's origin as `claimed`. They are replaced, removed, compacted and verified as rows are.
"""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from framebank.pipeline.store.blocks import runs
from framebank.pipeline.store.corrections import Columns, History, newest_cells
from framebank.pipeline.store.entries import Entry, Identity, Kind, digest
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.spec import COLUMNS, REMOVALS
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.videos import digests_of, origins_of, video_ids

VIDEOS_AT_ONCE = 4096


class Metadata:
    """A snapshot of a store's metadata. It is false if there is none."""

    def __init__(self, store: Store, feature: Feature | None = None) -> None:
        """`feature` is a newer snapshot of the columns' folder than the store's."""
        self._store = store
        self.feature = feature or store.with_spec(COLUMNS)

    def __bool__(self) -> bool:
        return len(self.feature) > 0

    def __iter__(self) -> Iterator[tuple[str, Columns]]:
        """Yield the id and columns of each video, stored or failed, that has any."""
        videos = iter(video_ids(self._store) if self else ())
        while group := list(itertools.islice(videos, VIDEOS_AT_ONCE)):
            yield from (row for row in zip(group, self.of(group), strict=True) if row[1])

    def of(self, videos: Iterable[str]) -> list[Columns]:
        """Return each video's columns, without the cleared ones."""
        groups = self.entries_of_ids(videos)
        texts = iter(self.feature.texts_of("metadata", itertools.chain.from_iterable(groups)))
        found, disputed = [], []
        for position, numbers in enumerate(groups):
            parts = [json.loads(next(texts) or "{}") for _ in numbers]
            found.append(parts[0] if len(parts) == 1 else {name: text for part in parts for name, text in part.items()})
            if len(parts) > 1 and any(part.items() - found[-1].items() for part in parts):
                disputed.append(position)
        # Only where tables disagree do the cells' generations have to be read.
        for position, histories in zip(disputed, self.histories([groups[n] for n in disputed]), strict=True):
            found[position] = {name: cell.text for name, cell in newest_cells(histories).items()}
        return [cells if all(cells.values()) else {k: text for k, text in cells.items() if text} for cells in found]

    def column_names(self) -> list[str]:
        """Return the columns that any video has, or had before they were cleared or it was removed."""
        removals = self._store.with_spec(REMOVALS)
        details = dict.fromkeys(removals.texts_of("details", range(len(removals))))
        removed = (name for text in details for name in json.loads(text or "{}").get("columns", ()))
        return list(dict.fromkeys([*self._names_in(np.argsort(self.feature.heads).tolist()), *removed]))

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
        """Do as `entries_of_ids` for videos whose origins are known. The origin -1 is that of no video."""
        groups = self._with_aliases(origins)
        for position, number in enumerate(self.feature.numbers_of_origins(id_digests).tolist()):
            # Format 2 kept columns under the digest of the id. They are read so until a writer migrates them.
            if number >= 0 and origins[position] >= 0:
                groups[position].insert(0, number)
        return groups

    def histories(self, groups: Sequence[list[int]]) -> list[list[History]]:
        """Read the entries with the numbers in each group in full."""
        numbers = itertools.chain.from_iterable(groups)
        texts = iter(self.feature.all_texts_of(("metadata", "details", "sources"), numbers) if any(groups) else ())
        return [[History.of(*entry) for entry in itertools.islice(texts, len(group)) if entry] for group in groups]

    def last_line(self, number: int) -> int:
        """Return the fingerprint of the line that an entry was written for, if all of its cells were taken."""
        return int(self.feature.entries["fingerprint"][self.feature.heads[number]])

    def aliases_of(self, origins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the origins that are the same video as one of these, and for each the position of that one."""
        return _look_up(*self._aliases, origins)

    def _names_in(self, numbers: Iterable[int]) -> list[str]:
        texts = dict.fromkeys(self.feature.texts_of("metadata", numbers))
        return list({name: None for text in texts for name in json.loads(text or "{}")})

    def _with_aliases(self, origins: np.ndarray) -> list[list[int]]:
        aliases, alias_positions = self.aliases_of(origins)
        numbers, positions = _look_up(*self._entries_by_origin, np.concatenate([origins, aliases]))
        positions = np.concatenate([np.arange(len(origins)), alias_positions])[positions]
        groups: list[list[int]] = [[] for _ in origins]
        order = np.argsort(self.feature.generations[numbers], kind="stable")
        for position, number in zip(positions[order].tolist(), numbers[order].tolist(), strict=True):
            groups[position].append(number)
        return groups

    @functools.cached_property
    def _entries_by_origin(self) -> tuple[np.ndarray, np.ndarray]:
        origins, numbers = self.feature.index("claimed")
        if not len(self._aliases[0]):
            return origins, numbers
        holds_cells = self.feature.entries["shots_digest"][self.feature.heads[numbers]] == 0
        return origins[holds_cells], numbers[holds_cells]

    @functools.cached_property
    def _aliases(self) -> tuple[np.ndarray, np.ndarray]:
        """Each origin that has an alias, sorted, and the alias."""
        others, numbers = self.feature.index("shots_digest")
        first = others.searchsorted(0, "right")
        ones = self.feature.entries["claimed"][self.feature.heads[numbers[first:]]]
        origins, aliases = np.concatenate([ones, others[first:]]), np.concatenate([others[first:], ones])
        order = np.argsort(origins)
        return origins[order], aliases[order]


def alias_entry(video: str, origin: int, other: int, generation: int) -> Entry:
    """Return the entry which says that two origins are one video, and so share their columns."""
    origin, other = sorted((origin, other))
    return Entry(Kind.ROWS, generation, Identity(video, digest(str(other), origin), origin), "", shots_digest=other)


def _look_up(keys: np.ndarray, values: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of all sorted `keys` that are wanted, and for each the position in `wanted`."""
    firsts = keys.searchsorted(wanted)
    counts = keys.searchsorted(wanted, "right") - firsts
    return values[runs(firsts, counts)], np.repeat(np.arange(len(wanted)), counts)


def headings_beside(taken: Iterable[str], columns: Iterable[str]) -> list[str]:
    """Return a heading for each column in a table that has others already. One that is taken gets a prefix."""
    used, headings = {name.lower() for name in taken}, []
    for name in columns:
        while name.lower() in used:
            name = f"metadata_{name}"
        used.add(name.lower())
        headings.append(name)
    return headings
