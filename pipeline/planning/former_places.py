"""The paths that `relocate` and `replace` have taken videos away from, so that an old list cannot take them back.

Each is a move whose `origin` no video has, which every catalogue keeps and none applies. docs/internals.md has its
fields, under "Former places".
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from framebank.pipeline.sources.source import Source
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Entry, Identity, Kind, digest

_MARK = -1
"""The `shots_digest` of a former place. No digest is negative."""


def former_place(place: Entry, origin: int) -> Entry:
    """Return the entry that remembers that the video with this origin was at `place`."""
    identity = Identity(place.identity.id, digest(f"{place.source}\0{place.clip}", origin), origin)
    return replace(
        place, kind=Kind.MOVED, identity=identity, shots_digest=_MARK, first_row=0, total_rows=0, error="", details=""
    )


class FormerPlaces:
    """Finds the former places that some features hold, by path."""

    def __init__(self, features: list[Feature]) -> None:
        self._indexes = [index for index in map(_index_of, features) if len(index[1])]

    def __bool__(self) -> bool:
        return bool(self._indexes)

    def at(self, source: Source) -> list[Entry]:
        """Return the former places with this source's path, clip and any given id, the latest first.

        The `claimed` of each is the origin of its video.
        """
        found = (entry for index in self._indexes for entry in _entries_at(index, digest(source.path)))
        fitting = (e for e in found if e.clip == source.clip and source.given_id in (None, e.identity.id))
        return sorted(fitting, key=lambda entry: -entry.generation)


_Index = tuple[Feature, np.ndarray, np.ndarray]


def _index_of(feature: Feature) -> _Index:
    """Return the feature, the sorted digests of its former paths, and the position of each one's entry."""
    positions = np.flatnonzero(feature.entries["shots_digest"] == _MARK)
    digests = feature.entries["source_digest"][positions]
    order = np.argsort(digests)
    return feature, digests[order], positions[order]


def _entries_at(index: _Index, path_digest: int) -> Iterator[Entry]:
    feature, digests, positions = index
    matches = positions[digests.searchsorted(path_digest) : digests.searchsorted(path_digest, "right")]
    try:
        return iter([feature.entry_at(position) for position in matches.tolist()])
    except FileNotFoundError:  # a compaction has replaced a shard
        return _entries_at(_index_of(feature.reopened()), path_digest)
