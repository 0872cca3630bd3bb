"""Deciding which stored video, if any, the rows of an import are of, and whether they may be stored."""

import itertools
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from framebank.errors import VideoError
from framebank.pipeline.exchange.provenance import SentVideo
from framebank.pipeline.planning.stored_videos import StoredVideos
from framebank.pipeline.sequences import taken
from framebank.pipeline.store.catalogue import positions_in
from framebank.pipeline.store.decisions.removals import Removals, from_whole_store, scope_of
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Entry, Identity, digest
from framebank.pipeline.store.format.receipts import restore_from_receipts
from framebank.pipeline.store.format.shard_writing import EntryTable
from framebank.pipeline.store.job_remarks import Remarks
from framebank.pipeline.store.spec import FeatureSpec
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.upkeep.imported_ids import VideoFacts, are_different
from framebank.pipeline.store.video_ids import digests_of

_IDENTITY = ["origin", "claimed"]


class ImportOutcome(IntEnum):
    """What becomes of one video of an import."""

    UNDECIDED = 0
    LEFT_OUT = 1
    """It was refused, or stays removed."""
    UNCHANGED = 2
    NEW = 3
    REPLACES = 4


class ImportMatch(NamedTuple):
    """The identity that an imported video has in the store."""

    identity: Identity
    entry: Entry | None = None
    """The entry to write, or None if the rows are stored already."""
    replaces: bool = False


class ImportMatcher:
    """Matches an import's videos with those of a store, for the feature with `spec`."""

    def __init__(self, store: Store, spec: FeatureSpec, run: str, restore: bool, remarks: Remarks) -> None:
        self._spec, self._restore, self._remarks = spec, restore, remarks
        name = store.with_spec(spec).name
        lost = restore_from_receipts(store, name, run) if name in store.all_labels else []
        self._lost = {entry.identity.id: entry for entry in lost}
        self.feature = feature = store.with_spec(spec)
        self._others = [other for other in store.video_features() if other is not feature and len(other)]
        self._extracted = StoredVideos([] if spec.imported else store.extracted_features)
        self._removals = Removals(store)
        self._removed_files = StoredVideos([self._removals.feature])
        hidden = feature.catalogue.removals.tolist()
        self._hidden = dict(zip(feature.entries["origin"][hidden].tolist(), hidden, strict=True))

    def match_in_bulk(self, table: EntryTable, sent: np.ndarray) -> np.ndarray:
        """Match, and give identities to, all videos that digests and sizes alone decide. The rest are left to `match`.

        `sent` has their records of `SentVideos`. Return the `ImportOutcome` of each video.
        """
        records, videos = table.entries, table.texts["ids"]
        outcomes, identities = np.full(len(records), ImportOutcome.NEW), records[_IDENTITY].copy()
        # The first feature that has an id gives the identity.
        for feature in reversed(self._others):
            positions, numbers = _found(feature, records)
            identities[positions] = _newest(feature, numbers)[_IDENTITY]
            may_differ = _may_differ(self._spec, sent[positions], feature, numbers)
            outcomes[positions[may_differ | (not self._spec.imported)]] = ImportOutcome.UNDECIDED

        positions, numbers = _found(self.feature, records)
        stored, incoming = _newest(self.feature, numbers), records.take(positions)
        identities[positions] = stored[_IDENTITY]
        content = ["fingerprint", "shots_digest"] + ["size", "clip_start", "clip_end"] * (not self._spec.imported)
        is_update = (stored["source_digest"] == incoming["source_digest"]) & (sent["origin"][positions] == 0)
        is_update &= (stored["fingerprint"] != incoming["fingerprint"]) & (stored["stamp"] == 0) & self._spec.imported
        choices = [stored[content] == incoming[content], is_update]
        outcomes[positions] = np.select(
            choices, [ImportOutcome.UNCHANGED, ImportOutcome.REPLACES], ImportOutcome.UNDECIDED
        )

        unknown = np.flatnonzero((outcomes == ImportOutcome.NEW) & (identities["origin"] == 0))
        fields = taken(videos, unknown), taken(table.texts["sources"], unknown), sent["origin"][unknown].tolist()
        identities["origin"][unknown] = origins = digests_of(map(_origin_text, *fields))
        for feature in (self.feature, *self._others):
            outcomes[unknown[feature.numbers_of_origins(origins) >= 0]] = ImportOutcome.UNDECIDED

        files = sent["fingerprint"] if self._spec.imported else records["fingerprint"]
        keys = {"id_digest": records["id_digest"], "claimed": identities["origin"], "fingerprint": files}
        for field, values in keys.items() if self._removals else ():
            is_recorded = (positions_in(self._removals.feature.index(field)[0], values) >= 0) & (values != 0)
            outcomes[is_recorded & (outcomes != ImportOutcome.UNCHANGED)] = ImportOutcome.UNDECIDED
        if self._lost:
            outcomes[[video in self._lost for video in videos]] = ImportOutcome.UNDECIDED
        for field in _IDENTITY:
            np.copyto(records[field], identities[field], where=outcomes != ImportOutcome.UNDECIDED)
        return outcomes

    def match(self, entry: Entry, sent: SentVideo) -> ImportMatch | None:
        """Return what becomes of a video's entry, or None if it stays removed. Raise VideoError if its id is taken."""
        video = entry.identity.id
        stored = None if video in self._lost else self._stored(video)
        if stored and self._is_same_content(stored, entry) and stored.shots_digest == entry.shots_digest:
            return ImportMatch(stored.identity)
        if stored and stored.detail("sent_as") == sent.origin and stored.detail("as_of") > sent.rows_as_of:
            self._remarks.newer_rows.add(video)
            return ImportMatch(stored.identity)
        # An id is one video in all extracted features, so any of them may know it.
        if known := next(self._extracted.with_id(video), stored) or self._lost.get(video):
            is_same = self._is_same_content(known, entry)
            has_other_shots = stored is not None and stored.state.has_place and is_same
            if has_other_shots or not (is_same or self._is_newer_copy(known, entry, sent)):
                raise _id_taken(entry, known)
            if known.state.has_place:
                entry = replace(entry, source=known.source, state=known.state)
            return self._unless_removed_here(replace(entry, identity=known.identity), bool(stored and not is_same))
        if namesake := self._namesake(entry, sent):
            return self._unless_removed_here(replace(entry, identity=namesake.identity))
        if (removed := self._removed(entry, sent)) and not self._takes_back(video):
            return None
        origin = removed.identity.claimed if removed and removed.identity.id == video else self._new_origin(entry, sent)
        identity = entry.identity._replace(origin=origin)
        return ImportMatch(identity, replace(entry, identity=identity))

    def stored_as(self, video: str, sent: SentVideo) -> Identity | None:
        """Return the stored video's identity if its file or its sender shows it to be the export's video of this id."""
        if stored := self._stored(video):
            is_same_file = sent.fingerprint and sent.fingerprint == stored.state.fingerprint
            if is_same_file or stored.detail("sent_as") == sent.origin:
                return stored.identity
        return None

    def _stored(self, video: str) -> Entry | None:
        number = self.feature.number_of(video) if len(self.feature) else None
        return None if number is None else self.feature.location(number)

    def _is_same_content(self, stored: Entry, new: Entry) -> bool:
        """Tell whether two entries are about the same file or, in an imported feature, have the same rows."""
        is_same_file = (stored.state.size, stored.clip) == (new.state.size, new.clip)
        return stored.state.fingerprint == new.state.fingerprint and (is_same_file or self._spec.imported)

    def _is_newer_copy(self, known: Entry, entry: Entry, sent: SentVideo) -> bool:
        """Tell whether differing rows update a stored video: they have its path, and are of no other sent video."""
        if known.identity.id in self._lost and self._spec.imported:
            return True
        return known.source == entry.source and len({known.detail("sent_as", 0), sent.origin} - {0}) < 2

    def _namesake(self, entry: Entry, sent: SentVideo) -> Entry | None:
        """Return the video that has the id in another feature, and raise if that is known to be another video."""
        video, found = entry.identity.id, None
        for feature in self._others:
            if (number := feature.number_of(video)) is not None and (known := feature.location(number)):
                evidence = VideoFacts(self._spec, sent.size, sent.fingerprint, lambda: entry.rows)
                is_update = self._is_newer_copy(known, entry, sent) or known.detail("sent_as") == sent.origin
                if not is_update and are_different(VideoFacts.stored(feature, number), evidence):
                    raise _id_taken(entry, known)
                found = found or known
        return found

    def _unless_removed_here(self, entry: Entry, replaces: bool = False) -> ImportMatch | None:
        is_removed = self._removals.has(entry.identity.origin, scope_of(self.feature))
        if is_removed and not self._takes_back(entry.identity.id):
            return None
        return ImportMatch(entry.identity, entry, replaces)

    def _takes_back(self, video: str) -> bool:
        """Tell whether a removed video is to be restored, and note the video for the summary."""
        (self._remarks.restored if self._restore else self._remarks.removed).add(video)
        return self._restore

    def _removed(self, entry: Entry, sent: SentVideo) -> Entry | None:
        """Return the record of a removed video that had this id and may be this video, or that had this file."""
        if not self._removals:
            return None
        size, fingerprint = (sent.size, sent.fingerprint) if self._spec.imported else entry.state[:3:2]
        for record in self._removals.with_id(entry.identity.id):
            known = record.state
            if record.source == entry.source or (known.fingerprint and known.fingerprint == fingerprint):
                return record
            is_other_file = (known.fingerprint and fingerprint) or (known.size != size and min(known.size, size) >= 0)
            if not (is_other_file or self._had_other_rows(record, entry)):
                return record
        same_files = self._removed_files.with_clip_and("fingerprint", fingerprint, entry.clip) if fingerprint else ()
        return next(iter(from_whole_store(same_files)), None)

    def _had_other_rows(self, record: Entry, entry: Entry) -> bool:
        position = self._hidden.get(record.identity.claimed)
        return position is not None and self.feature.entries["fingerprint"][position] != entry.state.fingerprint

    def _new_origin(self, entry: Entry, sent: SentVideo) -> int:
        """Return an origin that no video has had, and that is the same whenever this id comes from this path."""
        text = _origin_text(entry.identity.id, entry.source, sent.origin)
        origins = (digest(text, attempt) for attempt in itertools.count())
        return next(origin for origin in origins if not self._is_used(origin))

    def _is_used(self, origin: int) -> bool:
        features = (feature for feature in (self.feature, *self._others) if len(feature))
        return self._removals.has(origin) or any(feature.find("origin", origin) for feature in features)


def _origin_text(video: str, source: str, sent_origin: int) -> str:
    return f"imported\0{video}\0{source}\0{sent_origin}"


def _found(feature: Feature, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the records whose ids a feature has, and the numbers of those videos in it."""
    numbers = feature.numbers_of_ids(records["id_digest"])
    return np.flatnonzero(numbers >= 0), numbers[numbers >= 0]


def _newest(feature: Feature, numbers: np.ndarray) -> np.ndarray:
    return feature.entries.take(feature.catalogue.locations[numbers])


def _may_differ(spec: FeatureSpec, sent: np.ndarray, feature: Feature, numbers: np.ndarray) -> np.ndarray:
    """Tell for each sent video whether `are_different` could find that it is not the stored video of its id."""
    stored = feature.entries.take(feature.first_entries[numbers])
    has_other_size = (stored["size"] != sent["size"]) & (np.minimum(stored["size"], sent["size"]) >= 0)
    has_two_files = (sent["fingerprint"] != 0) & (not feature.spec.imported)
    is_same_file = has_two_files & (stored["fingerprint"] == sent["fingerprint"]) & ~stored["sampled"]
    return has_other_size | (~is_same_file & (has_two_files | (spec.model == feature.spec.model)))


def _id_taken(entry: Entry, known: Entry) -> VideoError:
    advice = "If they are two videos, this one needs another id; if the stored one is outdated, remove it first"
    return VideoError(
        f"{entry.source}: {entry.identity.id} is stored from {known.source}, with other content. {advice}"
    )
