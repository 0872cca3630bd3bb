"""The sources of a job that names none: the files of all videos that are stored, unfinished or lost, or have failed."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.planning.identity_claims import has_given_id
from framebank.pipeline.sources.archives.member import by_compressed_tar
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.sources.source import Source
from framebank.pipeline.sources.stored import file_of
from framebank.pipeline.store.feature import Feature, some_of
from framebank.pipeline.store.format.entries import Entry, FileState, Identity
from framebank.pipeline.store.format.receipts import lost_entries
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.video_ids import digests_of, newest_places

_AT_ONCE = 4096
_FIELDS = ["origin", "claimed", "clip_start", "clip_end", "size", "mtime_ns", "stamp"]


class _Places(NamedTuple):
    """Videos whose newest entry is in one feature."""

    ids: list[str]
    paths: list[str]
    fields: np.ndarray


class StoredFiles:
    """The files of a store's videos, or of those with these ids or shots. It can be iterated more than once.

    With `images`, a still that has failed for being one is taken.
    """

    without_file: list[str]
    """The ids of the imported videos whose files are unknown."""

    def __init__(self, store: Store, ids: set[str] | None = None, images: bool = False) -> None:
        self._images = images
        self._wanted = None if ids is None else digests_of(videos_named(store, ids))
        while True:
            try:
                self._read(store)
                return
            except FileNotFoundError:  # a compaction has replaced a shard
                store.refresh()

    def __bool__(self) -> bool:
        return bool(self._pending) or any(places.ids for places in self._places)

    def __iter__(self) -> Iterator[Source]:
        return by_compressed_tar(self._files())

    def _files(self) -> Iterator[Source]:
        # A video whose replacement has failed is tried with the new file.
        replaced = {entry.identity.origin for entry in self._pending if entry.detail("replaces")}
        for ids, paths, fields in self._places:
            batches = (fields[first : first + _AT_ONCE].tolist() for first in range(0, len(fields), _AT_ONCE))
            for video, path, values in zip(ids, paths, itertools.chain.from_iterable(batches), strict=True):
                origin, claimed, start, end, size, mtime_ns, stamp = values
                if origin not in replaced:
                    state = FileState(size, mtime_ns, stamp=stamp)
                    yield file_of(Identity(video, origin, claimed), path, (start, end), state)
        yield from map(self._to_try_again, self._pending)

    def _read(self, store: Store) -> None:
        features = store.extracted_features
        newest = newest_places(features)
        self._places, placed_ids, placed_origins = [], [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for feature, numbers in zip(features, newest, strict=True):
            placed_ids.append(feature.id_digests()[numbers])
            placed_origins.append(feature.origins[numbers])
            numbers = feature.sorted_by_disk_position(numbers[self._are_wanted(placed_ids[-1])])
            positions = feature.catalogue.locations[numbers]
            ids, paths = feature.ids_of(numbers), feature.texts_at("sources", positions)
            if None in ids:
                raise FileNotFoundError
            self._places.append(_Places(list(filter(None, ids)), paths, feature.entries[positions][_FIELDS]))
        self._pending = self._pending_entries(features, np.concatenate(placed_origins))
        with_file, without_file = np.concatenate(placed_ids), set[str | None]()
        for feature in store.video_features():
            digests = feature.id_digests()
            without_file.update(
                feature.ids_of(np.flatnonzero(~np.isin(digests, with_file) & self._are_wanted(digests)))
            )
        self.without_file = sorted(filter(None, without_file - {entry.identity.id for entry in self._pending}))

    def _are_wanted(self, id_digests: np.ndarray) -> np.ndarray:
        return np.ones(len(id_digests), bool) if self._wanted is None else np.isin(id_digests, self._wanted)

    def _pending_entries(self, features: list[Feature], stored_origins: np.ndarray) -> list[Entry]:
        """Return the newest entry of each video that is not stored, or whose replacement has failed."""
        entries = []
        for feature in features:
            begun = [*map(feature.entry_at, feature.catalogue.unfinished.tolist()), *lost_entries(feature)]
            entries += [*feature.failures(), *(entry for entry in begun if entry.total_rows and entry.state.has_place)]
        newest = [*{e.identity.origin: e for e in sorted(entries, key=lambda entry: entry.generation)}.values()]
        is_stored = np.isin(np.array([entry.identity.origin for entry in newest], np.int64), stored_origins)
        is_wanted = self._are_wanted(digests_of(entry.identity.id for entry in newest))
        return [
            entry
            for entry, stored, wanted in zip(newest, is_stored, is_wanted, strict=True)
            if wanted and (not stored or _is_open_replacement(entry, features))
        ]

    def _to_try_again(self, entry: Entry) -> Source:
        if entry.state.has_place:
            return file_of(entry.identity, entry.source, entry.clip, entry.state)
        source = source_at(entry.source, entry.identity.id if has_given_id(entry) else None, entry.clip)
        source.stored_as, source.replaces = entry.identity, entry.detail("replaces", False)
        source.refuses_still = entry.detail("refuses_still", False) and not self._images
        source.listed_in = entry.detail("listed_in", "")
        source.line = int(bool(source.listed_in))
        return source


def _is_open_replacement(failure: Entry, features: list[Feature]) -> bool:
    """Tell whether a failure is that of a replacement, and no feature has heard of the video since."""
    positions = ((f, f.catalogue.locations[f.find("origin", failure.identity.origin)]) for f in features)
    return failure.detail("replaces", False) and all(
        (feature.entries["generation"][at] < failure.generation).all() for feature, at in positions
    )


def videos_named(store: Store, ids: set[str]) -> set[str]:
    """Return the videos that these ids of videos and shots stand for, or raise if the store has never had one."""
    video_of = {name: video for feature in store.features for name, video in feature.videos_of(ids).items()}
    unknown = list(ids - video_of.keys())
    # The entries also name the videos that failed or were removed.
    for feature in store.all_features:
        unknown = list(itertools.compress(unknown, ~np.isin(digests_of(unknown), feature.entries["id_digest"])))
    if unknown:
        raise FramebankError(f"{store.path}: lacks {some_of(unknown)}")
    return {video_of.get(name, name) for name in ids}
