"""Deciding which stored video, if any, the rows of an import are of, and whether they may be stored."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple, cast

import numpy as np

from framebank.errors import VideoError
from framebank.pipeline.exchange.provenance import SentVideo
from framebank.pipeline.exchange.received import are_one_video, as_of, as_received, origin_text
from framebank.pipeline.planning.stored_videos import StoredVideos
from framebank.pipeline.sequences import taken
from framebank.pipeline.store.catalogue import positions_in
from framebank.pipeline.store.decisions.removals import WHOLE_STORE, Removals, from_whole_store, removal_key, scope_of
from framebank.pipeline.store.decisions.removed_shots import RemovedShots, shots_of
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Entry, Identity, Rows, digest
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
        self._removed_shots = RemovedShots(store)
        self.restored_shots: list[Entry] = []
        """The entries that take the shots which this import restores off the list of removals."""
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
        is_sent = are_one_video(as_received(self.feature, numbers), sent[positions])
        has_other_rows = is_sent & (self._checksums(numbers) != incoming["checksum"])
        choices = [(stored[content] == incoming[content]) & ~has_other_rows, is_update]
        outcomes[positions] = np.select(
            choices, [ImportOutcome.UNCHANGED, ImportOutcome.REPLACES], ImportOutcome.UNDECIDED
        )

        unknown = np.flatnonzero((outcomes == ImportOutcome.NEW) & (identities["origin"] == 0))
        fields = taken(videos, unknown), taken(table.texts["sources"], unknown), sent["origin"][unknown].tolist()
        identities["origin"][unknown] = origins = digests_of(map(origin_text, *fields))
        for feature in (self.feature, *self._others):
            outcomes[unknown[feature.numbers_of_origins(origins) >= 0]] = ImportOutcome.UNDECIDED

        files = sent["fingerprint"] if self._spec.imported else records["fingerprint"]
        keys = {"id_digest": records["id_digest"], "claimed": identities["origin"], "fingerprint": files}
        for field, values in keys.items() if self._removals else ():
            is_recorded = (positions_in(self._removals.feature.index(field)[0], values) >= 0) & (values != 0)
            outcomes[is_recorded & (outcomes != ImportOutcome.UNCHANGED)] = ImportOutcome.UNDECIDED
        if self._spec.shots and self._removed_shots:
            outcomes[self._removed_shots.concern(identities["origin"])] = ImportOutcome.UNDECIDED
        if self._lost:
            outcomes[[video in self._lost for video in videos]] = ImportOutcome.UNDECIDED
        for field in _IDENTITY:
            np.copyto(records[field], identities[field], where=outcomes != ImportOutcome.UNDECIDED)
        return outcomes

    def match(self, entry: Entry, record: np.ndarray) -> ImportMatch | None:
        """Return what becomes of a video's entry, or None if it is left out. Raise VideoError if its id is taken.

        `record` is an array of the video's one record of `SENT`.
        """
        match = self._match_video(entry, record)
        if not (match and self._spec.shots and self._removed_shots and (rows := entry.rows)):
            return match
        standing, shots = self._removed_shots.of(match.identity.origin)[0], shots_of(rows)
        if not (removals := [removal for removal in standing if any(map(removal.means, shots))]):
            return match
        stored = self._stored(entry.identity.id)
        if self._restore:
            self.restored_shots += [removal.lifted(entry.generation) for removal in removals]
            self._remarks.restored.add(*(removal.entry.identity.id for removal in removals))
            entry = match.entry or self._in_place_of(cast(Entry, stored), entry)
            return ImportMatch(match.identity, entry, replaces=stored is not None)
        removed = [shot.id for shot in shots if any(removal.means(shot) for removal in removals)]
        self._remarks.removed.add(*removed)
        if len(removed) == len(shots):
            return None
        # `settle` drops the removed shots from rows that are stored.
        is_unchanged = stored and self._has_rows(record, rows.take(~np.isin(np.asarray(rows.shots), removed)))
        return ImportMatch(match.identity) if is_unchanged else match

    def _match_video(self, entry: Entry, record: np.ndarray) -> ImportMatch | None:
        video, sent = entry.identity.id, SentVideo.of(record[0])
        stored = None if video in self._lost else self._stored(video)
        is_unchanged = stored and self._is_same_content(stored, entry) and stored.shots_digest == entry.shots_digest
        if stored and (received := self._received(self.feature, video, record)) is not None:
            if is_unchanged and self._has_rows(record, entry.rows):
                return ImportMatch(stored.identity)
            if as_of(received) > as_of(record):
                self._remarks.newer_rows.add(video)
                return ImportMatch(stored.identity)
            return ImportMatch(stored.identity, self._in_place_of(stored, entry), replaces=True)
        if stored and is_unchanged:
            return ImportMatch(stored.identity)
        # Its id may be another video's by now, which would make a failure of a video that is simply gone.
        origin = digest(origin_text(video, entry.source, sent.origin))
        if sent.origin and not self._restore and self._is_removed(origin, record):
            self._remarks.removed.add(video)
            return None
        for feature in () if stored else self._others:
            if (received := self._received(feature, video, record)) is not None:
                return self._beside(feature, received, entry, record)
        # An id is one video in all extracted features, so any of them may know it.
        if known := next(self._extracted.with_id(video), stored) or self._lost.get(video):
            is_same = self._is_same_content(known, entry)
            has_other_shots = stored is not None and stored.state.has_place and is_same
            if has_other_shots or not (is_same or self._is_newer_copy(known, entry, sent)):
                raise _id_taken(entry, known)
            return self._unless_removed_here(self._in_place_of(known, entry), record, bool(stored and not is_same))
        if namesake := self._namesake(entry, sent):
            return self._unless_removed_here(replace(entry, identity=namesake.identity), record)
        if (removed := self._removed(entry, sent)) and not self._takes_back(video):
            return None
        origin = removed.identity.claimed if removed and removed.identity.id == video else self._new_origin(entry, sent)
        entry = replace(entry, identity=entry.identity._replace(origin=origin))
        return ImportMatch(entry.identity, entry) if removed else self._unless_removed_here(entry, record)

    def has_newer_columns(self, sent: np.ndarray) -> np.ndarray:
        """Tell for records of `SENT` whether a later export of the video has been imported, into any feature."""
        is_newer = np.zeros(len(sent), bool)
        for feature in (self.feature, *self._others):
            received = as_received(feature, feature.numbers_of_ids(sent["id_digest"]))
            is_newer |= are_one_video(received, sent) & (received["columns_as_of"] > sent["columns_as_of"])
        return is_newer

    def stored_as(self, video: str, record: np.ndarray) -> Identity | None:
        """Return the stored video's identity if its file or its sender shows it to be the export's video of this id."""
        if stored := self._stored(video):
            is_same_file = record["fingerprint"][0] and record["fingerprint"][0] == stored.state.fingerprint
            if is_same_file or self._received(self.feature, video, record) is not None:
                return stored.identity
        return None

    def _received(self, feature: Feature, video: str, record: np.ndarray) -> np.ndarray | None:
        """Return the record with which a feature last received this very video, if it has."""
        if video in self._lost and feature is self.feature:
            return None
        received = as_received(feature, feature.numbers_of_ids(record["id_digest"]))
        return received if are_one_video(received, record) else None

    def _beside(self, feature: Feature, received: np.ndarray, entry: Entry, record: np.ndarray) -> ImportMatch | None:
        """Match a video that the same sender has sent for another feature, perhaps from another file."""
        files = {int(received["fingerprint"][0]), int(record["fingerprint"][0])} - {0}
        if len(files) > 1 and as_of(received) > as_of(record):
            self._remarks.newer_rows.add(entry.identity.id)
            return None
        (known,) = feature.locations(feature.numbers_of_ids(record["id_digest"]))
        return self._unless_removed_here(self._in_place_of(known, entry), record) if known else None

    def _in_place_of(self, known: Entry, entry: Entry) -> Entry:
        """Give an entry a stored video's identity, and the place of its file if that has the same content."""
        if known.state.has_place and not self._spec.imported and self._is_same_content(known, entry):
            entry = replace(entry, source=known.source, state=known.state)
        return replace(entry, identity=known.identity)

    def _has_rows(self, record: np.ndarray, rows: Rows | None) -> bool:
        return bool(rows and self._checksums(self.feature.numbers_of_ids(record["id_digest"]))[0] == rows.checksum())

    def _checksums(self, numbers: np.ndarray) -> np.ndarray:
        return self.feature.entries["checksum"][self.feature.first_entries[numbers]]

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
                is_update = self._is_newer_copy(known, entry, sent)
                if not is_update and are_different(VideoFacts.stored(feature, number), evidence):
                    raise _id_taken(entry, known)
                found = found or known
        return found

    def _unless_removed_here(self, entry: Entry, record: np.ndarray, replaces: bool = False) -> ImportMatch | None:
        if self._is_removed(entry.identity.origin, record) and not self._takes_back(entry.identity.id):
            return None
        return ImportMatch(entry.identity, entry, replaces)

    def _is_removed(self, origin: int, record: np.ndarray) -> bool:
        """Tell whether a video was removed in this store, or from this feature by a later export than its record's."""
        listed = self._removals.feature
        keys = [removal_key(origin, scope) for scope in (scope_of(self.feature), WHOLE_STORE)]
        numbers = listed.numbers_of_origins(np.array(keys))
        removals = as_received(listed, numbers)
        is_later = are_one_video(removals, record) & (as_of(removals) > as_of(record))
        return bool(is_later[0] or ((numbers >= 0) & (removals["origin"] == 0)).any())

    def _takes_back(self, video: str) -> bool:
        """Tell whether a removed video is to be restored, and note the video for the summary."""
        (self._remarks.restored if self._restore else self._remarks.removed).add(video)
        return self._restore

    def _removed(self, entry: Entry, sent: SentVideo) -> Entry | None:
        """Return the record of a removed video that had this id and may be this video, or that had this file.

        A removal that an export has brought is not among them, since it holds only for its feature.
        """
        if not self._removals:
            return None
        size, fingerprint = (sent.size, sent.fingerprint) if self._spec.imported else entry.state[:3:2]
        for record in _made_here(self._removals.with_id(entry.identity.id)):
            known = record.state
            if record.source == entry.source or (known.fingerprint and known.fingerprint == fingerprint):
                return record
            is_other_file = (known.fingerprint and fingerprint) or (known.size != size and min(known.size, size) >= 0)
            if not (is_other_file or self._had_other_rows(record, entry)):
                return record
        same_files = self._removed_files.with_clip_and("fingerprint", fingerprint, entry.clip) if fingerprint else ()
        return next(_made_here(from_whole_store(same_files)), None)

    def _had_other_rows(self, record: Entry, entry: Entry) -> bool:
        position = self._hidden.get(record.identity.claimed)
        return position is not None and self.feature.entries["fingerprint"][position] != entry.state.fingerprint

    def _new_origin(self, entry: Entry, sent: SentVideo) -> int:
        """Return an origin that no video has had, and that is the same whenever this id comes from this path."""
        text = origin_text(entry.identity.id, entry.source, sent.origin)
        origins = (digest(text, attempt) for attempt in itertools.count())
        return next(origin for origin in origins if not self._is_used(origin, is_sent=bool(sent.origin)))

    def _is_used(self, origin: int, is_sent: bool) -> bool:
        """The origin of a removed video is free again for the same sent video."""
        features = (feature for feature in (self.feature, *self._others) if len(feature))
        is_removed = self._removals.has(origin) and not is_sent
        return is_removed or any(feature.find("origin", origin) for feature in features)


def _made_here(removals: Iterable[Entry]) -> Iterator[Entry]:
    return (removal for removal in removals if not removal.detail("sent_as"))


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
