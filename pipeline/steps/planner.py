"""Comparing the sources with the store, to find just what is missing."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from framebank.errors import VideoError, cause_of
from framebank.pipeline.sources.fingerprint import Content
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.sources.looking_up import looked_up
from framebank.pipeline.sources.shots import Shot, Shots, shots_digest
from framebank.pipeline.sources.source import Source
from framebank.pipeline.steps.gathering import MetadataGatherer
from framebank.pipeline.steps.identities import AlreadyListed, Identities, stored_file_exists
from framebank.pipeline.steps.journal import Journal
from framebank.pipeline.steps.task import MissingRows, Task
from framebank.pipeline.store.catalogue import positions_in
from framebank.pipeline.store.entries import Entry, FileState, Identity, Kind, digest
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.metadata import Metadata
from framebank.pipeline.store.store import Store

_CHUNK = 4096
_MAX_DEFERRED = 100_000


@dataclass
class Tally:
    """How many videos the planner has seen, and how many of them needed no worker."""

    found: int = 0
    unchanged: int = 0
    moved: int = 0


class _Defer(Exception):
    """A source that comes later may have a better claim to the stored video that this file resembles."""


class Planner:
    """Turns sources into tasks for the rows that `features` lack, and records moves and metadata on the way.

    `shots` and `lost` are keyed by a feature's position, the step's number: its shots, and its entries whose rows
    went missing. With `redo`, no stored rows count as current.
    """

    def __init__(
        self,
        store: Store,
        features: list[Feature],
        shots: dict[int, Shots],
        lost: dict[int, list[Entry]],
        journal: Journal,
        redo: bool = False,
    ) -> None:
        self.tally = Tally()
        self._features = features
        self._shots = shots
        self._journal = journal
        self._redo = redo
        self._metadata, self._gatherer = Metadata(store), MetadataGatherer()
        self._generation = store.new_generation()
        self._lost = {
            (step_number, entry.identity.origin) for step_number, entries in lost.items() for entry in entries
        }
        self._identities = Identities(store.extracted_features, self._generation, [*itertools.chain(*lost.values())])
        self._failing = {f.name: np.sort(f.entries["origin"][f.catalogue.failures]) for f in store.all_features}
        self._unfinished = [f.entries["origin"][f.catalogue.unfinished] for f in features]

    def tasks(
        self, sources: Iterable[Source], forget_gone: bool = True, limit: int | None = None
    ) -> Generator[Task, None, None]:
        """Yield a task per video with work to do, up to `limit`. One that carries an error needs no worker."""
        try:
            yield from itertools.islice(self._all_tasks(sources), limit)
            for entry in self._metadata.updates(self._gatherer, self._generation):
                self._journal.add_metadata(entry)
            if forget_gone and limit is None:
                self._forget_failures_of_gone_files()
        finally:
            self._identities.close()
            self._gatherer.close()

    def _all_tasks(self, sources: Iterable[Source]) -> Iterator[Task]:
        stream = looked_up(sources)
        deferred: list[Source] = []
        while chunk := list(itertools.islice(stream, _CHUNK)):
            for source in self._not_plainly_stored(chunk):
                try:
                    yield from self._plan(source, may_defer=True)
                except _Defer:
                    deferred.append(source)
            if len(deferred) > _MAX_DEFERRED:
                yield from self._plan_deferred(deferred)
        yield from self._plan_deferred(deferred)

    def _not_plainly_stored(self, chunk: list[Source]) -> list[Source]:
        """Drop the sources whose stamps are in every feature. This costs a stat and a digest each."""
        if self._shots or self._redo or self._lost or not all(map(len, self._features)):
            return chunk
        stamps = np.array([_stamp_or_none(source) for source in chunk], np.int64)
        stored = np.ones(len(chunk), bool)
        for feature in self._features:
            values, videos = feature.index("stamp")
            matches = positions_in(values, stamps)
            failing = positions_in(self._failing[feature.name], feature.catalogue.origins[videos[matches]]) >= 0
            stored &= (matches >= 0) & ~failing
        unchanged = self._identities.mark_unchanged(feature, videos[matches[stored]])
        self.tally.found += unchanged
        self.tally.unchanged += unchanged
        described = [
            position for position in np.flatnonzero(stored).tolist() if self._may_change_metadata(chunk[position])
        ]
        self._gatherer.add(feature.ids_of(videos[matches[described]]), [chunk[position] for position in described])
        return [chunk[position] for position in np.flatnonzero(~stored)]

    def _may_change_metadata(self, source: Source) -> bool:
        """Tell whether the source has columns, or is from a manifest that may have lost its last one."""
        return bool(source.metadata or (source.listed_in and self._metadata))

    def _plan_deferred(self, deferred: list[Source]) -> Iterator[Task]:
        for source in deferred:
            yield from self._plan(source, may_defer=False)
        deferred.clear()

    def _plan(self, source: Source, may_defer: bool) -> list[Task]:
        """Return the source's task, if it has one, and gather its metadata."""
        identity, original, tasks = None, None, list[Task]()
        with suppress(AlreadyListed):
            try:
                identity = self._identities.in_place(source)
                content = Content(source)
                if identity is None:
                    identity, original = self._identify(content, may_defer)
                tasks += self._compare(content, identity, original)
            except (VideoError, OSError) as error:
                missing = dict.fromkeys(range(len(self._features)), MissingRows(self._generation))
                tasks = [Task(source, identity or self._identities.unplaced(source), missing, error=cause_of(error))]
            self.tally.found += 1
        if self._may_change_metadata(source):
            self._gatherer.add([identity.id if identity else None], [source])
        return tasks

    def _identify(self, content: Content, may_defer: bool) -> tuple[Identity, Entry | None]:
        """Claim an identity for a file at an unknown path. If it is a copy of a stored file, return that one too."""
        identities = self._identities
        for known in identities.namesakes(content):
            is_copy = stored_file_exists(known)
            if is_copy and may_defer:
                raise _Defer
            is_match = content.is_same_as(known.state) if is_copy else content.resembles(known.state)
            if is_match and identities.claim(known.identity, content.source):
                return known.identity, known if is_copy else None
        if may_defer and identities.may_be_renamed(content):
            raise _Defer
        return identities.renamed(content) or identities.new(content.source), None

    def _compare(self, content: Content, identity: Identity, original: Entry | None) -> Iterator[Task]:
        """Yield the task for what the video lacks. A copy stands in for its `original`, but never takes its place."""
        source = content.source
        shots = {step_number: lookup.of(identity.id, source.path) for step_number, lookup in self._shots.items()}
        current, moved, replaces = set(), False, False
        for feature, number in self._identities.stored.holders(identity.origin):
            record = feature.entries[feature.catalogue.locations[number]]
            stored, is_same_clip = (
                FileState.of_record(record),
                (record["clip_start"], record["clip_end"]) == source.clip,
            )
            if not (is_same_clip and content.is_same_as(stored)):
                replaces |= not (is_same_clip and content.resembles(stored))
            # Rows that are about to be replaced need no move, and one would outrank a failure to replace them.
            elif self._keeps_rows(feature, identity, int(record["shots_digest"]), shots):
                current.add(feature)
                is_failing = feature in self._features and identity.origin in self._failing[feature.name]
                if is_failing or (original is None and stored.stamp != content.stamp):
                    moved |= original is None and record["source_digest"] != digest(source.path)
                    self._record_place(feature, number, content if original is None else None)
        missing = {
            step_number: self._missing_rows(step_number, identity, content, shots.get(step_number))
            for step_number, feature in enumerate(self._features)
            if feature not in current
        }
        if missing:
            state = content.state() if original or any(rows.already_stored for rows in missing.values()) else None
            yield Task(source, identity, missing, state, original=original, replaces=replaces)
        elif moved:
            self.tally.moved += 1
        else:
            self.tally.unchanged += 1

    def _keeps_rows(
        self, feature: Feature, identity: Identity, stored_shots: int, shots: dict[int, list[Shot]]
    ) -> bool:
        """Tell whether rows that were made from this very content can stay."""
        if feature not in self._features:
            return True
        step_number = self._features.index(feature)
        return (
            not self._redo
            and (step_number, identity.origin) not in self._lost
            and stored_shots == shots_digest(shots.get(step_number))
        )

    def _record_place(self, feature: Feature, number: int, content: Content | None) -> None:
        """Record that a video's file is that of `content` now or, with None, that it is still sound where it was."""
        if (entry := feature.location(number)) is None:
            return
        move = replace(entry, kind=Kind.MOVED, generation=self._generation, first_row=0, total_rows=0)
        if content is not None:
            state = entry.state._replace(mtime_ns=content.info.mtime_ns, stamp=content.stamp)
            move = replace(move, source=content.source.path, state=state)
        self._journal.add(feature, move)

    def _missing_rows(
        self, step_number: int, identity: Identity, content: Content, shots: list[Shot] | None
    ) -> MissingRows:
        """Resume the parts that an interrupted job left, if they are of this very file."""
        feature, origins = self._features[step_number], self._unfinished[step_number]
        span = slice(origins.searchsorted(identity.origin), origins.searchsorted(identity.origin, "right"))
        if span.start == span.stop or (step_number, identity.origin) in self._lost:
            return MissingRows(self._generation, shots)
        parts = feature.entries[feature.catalogue.unfinished[span]]
        parts = parts[parts["generation"] == parts["generation"][-1]]
        made_from = parts[["id_digest", "fingerprint", "shots_digest", "clip_start", "clip_end"]][0].tolist()
        failures = feature.entries[feature.catalogue.failures]
        failed_since = failures["generation"][failures["origin"] == identity.origin] > parts["generation"][0]
        wanted = (digest(identity.id), content.state().fingerprint, shots_digest(shots), *content.source.clip)
        if made_from != wanted or any(failed_since):
            return MissingRows(self._generation, shots)
        ranges = zip(parts["first_row"].tolist(), (parts["first_row"] + parts["count"]).tolist(), strict=True)
        return MissingRows(int(parts["generation"][0]), shots, tuple(ranges))

    def _forget_failures_of_gone_files(self) -> None:
        for feature in self._features:
            for entry in feature.failures():
                origin = entry.identity.origin
                if feature.find("origin", origin) or self._identities.is_taken(origin):
                    continue
                if source_at(entry.source).is_gone() or entry.identity.id in feature:
                    removal = Entry(Kind.REMOVED, self._generation, entry.identity, entry.source)
                    self._journal.add(feature, removal)


def _stamp_or_none(source: Source) -> int:
    try:
        return source.stamp()
    except (OSError, VideoError):
        return -1
