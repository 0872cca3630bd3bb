"""Removing videos and shots by their ids: finding what the store has of them, and recording that it is to go."""

import functools
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from framebank.pipeline.store.decisions.metadata import Metadata, shot_origins
from framebank.pipeline.store.decisions.removals import (
    ONE_SHOT,
    WHOLE_STORE,
    entries_of_videos,
    finish_removals,
    hide_entries,
    record_removals,
    scope_of,
)
from framebank.pipeline.store.decisions.removed_shots import (
    RemovedShots,
    finish_shot_removals,
    have_same_times,
    shot_details,
    shots_of,
)
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Entry, Identity, Kind, Shot, digest
from framebank.pipeline.store.format.listing import new_run_name
from framebank.pipeline.store.format.receipts import lost_entries
from framebank.pipeline.store.format.shard_writing import entry_table, write_shard
from framebank.pipeline.store.store import Store

Details = Mapping[str, Mapping[str, Any]]
"""By id, more keys for the `details` of its removal's entry."""


class _Found(NamedTuple):
    """What one feature has under the ids that are to go: records of `ENTRY`, with their ids and sources."""

    feature: Feature
    entries: np.ndarray
    ids: list[str]
    sources: list[str]
    lost: list[Entry]
    """Entries whose rows went missing with a shard. They are the last of `entries` too."""
    refused: np.ndarray
    """The positions of the failures of other files, which wanted a stored video's id."""


class _FoundShot(NamedTuple):
    video: str
    source: str
    clip: tuple[float, float]
    spans: list[Shot]
    twins: set[str]


class _Records(NamedTuple):
    """What `record_removals` is given."""

    entries: np.ndarray
    ids: list[str]
    sources: list[str]
    scopes: list[int]
    details: list[dict[str, Any]]


class Removal:
    """The removal of those of some ids that a store has: from the whole store, or of videos from `only` one feature.

    Nothing is written before `commit`. The store must have been settled.
    """

    videos: set[str]
    """The videos that go, with those that have no rows but of the shots that go."""
    shots: set[str]

    def __init__(self, store: Store, ids: Collection[str], only: Feature | None = None) -> None:
        self._store, self._only = store, only
        while True:
            with suppress(FileNotFoundError):  # a compaction has replaced a shard
                return self._find(set(ids))
            store.refresh()

    def commit(self, details: Details | None = None) -> None:
        """Record the removals in one shard, and then hide the entries and drop the rows that they are about."""
        store, more = self._store, details or {}
        if not (self.videos or self.shots):
            return
        videos, shots = self._video_records(), self._shot_records()
        entries, ids = np.concatenate([videos.entries, shots.entries]), videos.ids + shots.ids
        entries["generation"] = generation = store.new_generation()
        # The names let the same filter run again when nothing has its column any more.
        columns = self._column_names(videos.entries["origin"], shot_origins(shots.entries["origin"], shots.ids))
        known = zip(ids, videos.details + shots.details, strict=True)
        texts = [json.dumps({**own, "columns": columns, **more.get(name, {})}) for name, own in known]
        scopes, sources = videos.scopes + shots.scopes, videos.sources + shots.sources
        record_removals(store, entries, scopes, ids=ids, sources=sources, details=texts)
        finish_removals(store)
        finish_shot_removals(store)
        self._hide_lost_and_refused(generation)

    def _find(self, wanted: set[str]) -> None:
        store = self._store
        self._found = _find_videos(store, wanted)
        self._shots: dict[tuple[int, str], _FoundShot] = {}
        self._emptied, kept = set[str](), set[str]()
        if others := wanted.difference(*(held.ids for held in self._found)):
            for feature in (feature for feature in store.video_features() if feature.spec.shots):
                self._find_shots(feature, others)
        self.shots = {shot for _, shot in self._shots}
        for feature in store.features if self._emptied else ():
            kept |= self._keeping_rows(feature)
        if whole := self._emptied - kept - wanted:
            self._found = _find_videos(store, wanted | whole)
        self.videos = {v for held in self._found if self._is_meant(held.feature) for v in held.ids}

    def _is_meant(self, feature: Feature) -> bool:
        return self._only is None or scope_of(feature) == scope_of(self._only)

    def _find_shots(self, feature: Feature, wanted: set[str]) -> None:
        for group in filter(len, feature.in_disk_order(np.unique(feature.shot_rows(wanted)[0]))):
            places = map(feature.entry_at, feature.catalogue.locations[group].tolist())
            for place, (video, rows) in zip(places, feature.read_as_opened(group), strict=True):
                shots = shots_of(rows)
                others = [shot for shot in shots if shot.id not in wanted]
                for shot in (shot for shot in shots if shot.id in wanted):
                    new = _FoundShot(video, place.source, place.clip, [], set())
                    found = self._shots.setdefault((place.identity.origin, shot.id), new)
                    found.spans.append(shot)
                    found.twins.update(other.id for other in others if have_same_times(shot, other))
                if not others:
                    self._emptied.add(video)

    def _keeping_rows(self, feature: Feature) -> set[str]:
        """Return the videos that lose all their shots in some feature, and will still have rows in this."""
        held = [video for video in self._emptied if video in feature]
        units = (pair for block in feature.blocks(held) for pair in zip(block.ids, block.videos, strict=True))
        return {video for unit, video in units if unit not in self.shots} if feature.spec.shots else set(held)

    def _video_records(self) -> _Records:
        with_file = {video for held in self._found if not held.feature.spec.imported for video in held.ids}
        entries, ids, sources = _one_per_origin(self._found, self.videos) if self.videos else (entry_table([]), [], [])
        scopes = [scope_of(self._only) if self._only and video in self._elsewhere else WHOLE_STORE for video in ids]
        return _Records(entries, ids, sources, scopes, [{"has_file": video in with_file} for video in ids])

    def _shot_records(self) -> _Records:
        earlier, entries, details = RemovedShots(self._store), [], []
        for (origin, shot), found in self._shots.items():
            # An edited table may have given the id to a second shot, and the first stays removed too.
            before = [span for removed in earlier.of(origin)[0] for span in removed.spans if span.id == shot]
            entries.append(Entry(Kind.ROWS, 0, Identity(shot, origin, 0), found.source, found.clip))
            details.append(shot_details(found.video, found.spans + before, found.twins))
        ids, sources = [entry.identity.id for entry in entries], [entry.source for entry in entries]
        return _Records(entry_table(entries), ids, sources, [ONE_SHOT] * len(ids), details)

    @functools.cached_property
    def _elsewhere(self) -> set[str]:
        """The videos that stay in the store, because a feature other than `only` has their rows or words."""
        others = {feature.name for feature in self._store.content_features if not self._is_meant(feature)}
        return {video for held in self._found if held.feature.name in others for video in held.ids}

    def _column_names(self, videos: np.ndarray, shots: np.ndarray) -> list[str]:
        """Return the columns that what has these origins has, or had before they were cleared."""
        if not (metadata := Metadata(self._store)):
            return []
        columns, origins = metadata.feature, np.append(videos, shots)
        origins = np.append(origins, metadata.aliases_of(origins)[0])
        are_meant = [np.isin(columns.entries[field][columns.first_entries], origins) for field in ("claimed", "stamp")]
        texts = dict.fromkeys(columns.texts_of("metadata", np.flatnonzero(np.any(are_meant, axis=0))))
        return list(dict.fromkeys(name for text in texts for name in json.loads(text or "{}")))

    def _hide_lost_and_refused(self, generation: int) -> None:
        whole = self.videos - self._elsewhere
        for held in self._found:
            is_meant = self._is_meant(held.feature)
            if lost := [entry for entry in held.lost if is_meant or entry.identity.id in whole]:
                removals = [
                    Entry(Kind.REMOVED, generation, entry.identity, entry.source, state=entry.state) for entry in lost
                ]
                write_shard(held.feature.folder, held.feature.spec, removals, new_run_name())
            if is_meant and len(held.refused):
                with suppress(FileNotFoundError):  # the failure then stays listed until its file is stored
                    hide_entries(held.feature, held.refused)


def _find_videos(store: Store, wanted: set[str]) -> list[_Found]:
    id_of_digest = {digest(video): video for video in wanted}
    digests, features, found = np.fromiter(id_of_digest, np.int64), list(store.video_features()), []
    for feature in features if wanted else ():
        positions = entries_of_videos(feature)
        id_digests = np.append(feature.id_digests(), feature.entries["id_digest"][positions[len(feature) :]])
        is_named = np.isin(id_digests, digests)
        entries, positions = feature.entries[positions[is_named]], positions[is_named]
        entries["id_digest"] = id_digests[is_named]
        is_refused = entries["kind"] == Kind.FAILED
        if is_refused.any():
            is_refused &= np.any([f.numbers_of_ids(entries["id_digest"]) >= 0 for f in features], axis=0)
            is_refused &= np.all([f.numbers_of_origins(entries["origin"]) < 0 for f in features], axis=0)
        lost = [entry for entry in lost_entries(feature) if entry.identity.id in wanted and entry.kind == Kind.ROWS]
        sources = feature.texts_at("sources", positions[~is_refused]) + [entry.source for entry in lost]
        entries = np.concatenate([entries[~is_refused], entry_table(lost)])
        ids = [id_of_digest[number] for number in entries["id_digest"].tolist()]
        found.append(_Found(feature, entries, ids, sources, lost, positions[is_refused]))
    return found


def _one_per_origin(found: list[_Found], videos: set[str]) -> tuple[np.ndarray, list[str], list[str]]:
    """Return the record, id and source of each origin of these videos: the newest that knows the file's content."""
    entries = np.concatenate([held.entries for held in found])
    ids, sources = [video for held in found for video in held.ids], [path for held in found for path in held.sources]
    is_imported = np.repeat([held.feature.spec.imported for held in found], [len(held.entries) for held in found])
    entries["fingerprint"][is_imported] = 0  # that of the rows, and not of a file
    order = np.lexsort((-entries["generation"], entries["kind"] == Kind.FAILED, is_imported, entries["origin"]))
    chosen = [n for n in order[np.unique(entries["origin"][order], return_index=True)[1]].tolist() if ids[n] in videos]
    return entries[chosen], [ids[n] for n in chosen], [sources[n] for n in chosen]
