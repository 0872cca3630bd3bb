"""Comparing the sources with the store, to find just what is missing."""

import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from framebank.extractors.errors import VideoError
from framebank.pipeline.shots import Shot, ShotList, shots_digest
from framebank.pipeline.sources import Source
from framebank.pipeline.store.catalogue import positions_in
from framebank.pipeline.store.entries import Entry, FileState, Identity, Kind, digest
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.store import Store
from framebank.pipeline.work.fingerprint import cause_of, file_state, regular_status, stamp
from framebank.pipeline.work.identities import AlreadyListed, Identities
from framebank.pipeline.work.journal import Journal
from framebank.pipeline.work.messages import Need, Task

_CHUNK = 4096
_MAX_DEFERRED = 100_000


@dataclass
class Tally:
    found: int = 0
    unchanged: int = 0
    moved: int = 0


class Planner:
    """`features` are the ones to fill; `shot_lists` has the shots of those that have any, by their number."""

    def __init__(
        self, store: Store, features: list[Feature], shot_lists: dict[int, ShotList], journal: Journal
    ) -> None:
        self.tally = Tally()
        self._features = features
        self._shot_lists = shot_lists
        self._journal = journal
        self._generation = store.new_generation()
        self._identities = Identities([f for f in store.features if not f.spec.imported], self._generation)
        self._failing = {f.name: np.sort(f.entries["origin"][f.catalogue.failures]) for f in store.features}
        self._unfinished = [f.entries["origin"][f.catalogue.unfinished] for f in features]

    def tasks(self, sources: Iterable[Source], forget_gone: bool = True) -> Generator[Task, None, None]:
        """Moves are recorded on the way. Some tasks carry an error, and need no worker."""
        stream = iter(sources)
        deferred: list[Source] = []
        try:
            while chunk := list(itertools.islice(stream, _CHUNK)):
                self.tally.found += len(chunk)
                for source in self._not_plainly_stored(chunk):
                    yield from self._plan(source, deferred)
                if len(deferred) > _MAX_DEFERRED:
                    yield from self._plan_deferred(deferred)
            yield from self._plan_deferred(deferred)
            if forget_gone:
                self._forget_failures_of_gone_files()
        finally:
            self._identities.close()

    def _not_plainly_stored(self, chunk: list[Source]) -> list[Source]:
        """A rerun over millions of files is one stat and one digest each, and a few array lookups."""
        if self._shot_lists or not all(map(len, self._features)):
            return chunk
        stamps = np.array([_stamp_or_none(source) for source in chunk], np.int64)
        stored = np.ones(len(chunk), bool)
        for feature in self._features:
            values, videos = feature.index("stamp")
            at = positions_in(values, stamps)
            failing = positions_in(self._failing[feature.name], feature.catalogue.origins[videos[at]]) >= 0
            stored &= (at >= 0) & ~failing
        self._identities.mark_unchanged(feature, videos[at[stored]])
        self.tally.unchanged += int(stored.sum())
        return [chunk[at] for at in np.flatnonzero(~stored)]

    def _plan_deferred(self, deferred: list[Source]) -> Iterator[Task]:
        for source in deferred:
            yield from self._plan(source, None)
        deferred.clear()

    def _plan(self, source: Source, deferred: list[Source] | None) -> Iterator[Task]:
        identities, identity = self._identities, None
        state = functools.cache(lambda: file_state(source))
        try:
            try:
                identity = identities.in_place(source)
                status = regular_status(source.path)
                identity = identity or identities.moved(source, status.st_size, state)
                if identity is None and any(identities.vanished(source, status.st_size, state)):
                    if deferred is not None:
                        # A file that still has the vanished video's id may yet come, and has the better claim.
                        deferred.append(source)
                        return
                    identity = identities.renamed(source, status.st_size, state)
                identity = identity or identities.new(source)
                yield from self._compare(source, identity, stamp(source, status), state)
            except (VideoError, OSError) as error:
                needs = dict.fromkeys(range(len(self._features)), Need(self._generation))
                yield Task(source, identity or identities.unplaced(source), needs, {}, error=cause_of(error))
        except AlreadyListed:
            self.tally.found -= 1

    def _compare(
        self, source: Source, identity: Identity, stamp_now: int, state: Callable[[], FileState]
    ) -> Iterator[Task]:
        shots = {at: shot_list.of(identity.id, source.path) for at, shot_list in self._shot_lists.items()}
        current, moved = {}, False
        for feature, number in self._identities.holders(identity.origin):
            record = feature.entries[feature.catalogue.locations[number]]
            if (record["clip_start"], record["clip_end"]) != source.clip:
                continue
            failing = identity.origin in self._failing[feature.name]
            if record["stamp"] != stamp_now and record["fingerprint"] != state().fingerprint:
                continue
            current[feature.name] = int(record["shots_digest"])
            if record["stamp"] != stamp_now or (failing and feature in self._features):
                moved |= record["source_digest"] != digest(source.path)
                move = Entry(Kind.MOVED, self._generation, identity, source.path, source.clip, state())
                if self._keeps_rows(feature, current[feature.name], shots):
                    self._journal.add(feature.folder, feature.spec, replace(move, shots_digest=current[feature.name]))
        needs = {
            at: self._need(at, identity, source, shots_digest(shots.get(at)), state)
            for at, feature in enumerate(self._features)
            if current.get(feature.name) != shots_digest(shots.get(at))
        }
        if needs:
            resumes = any(need.stored for need in needs.values())
            yield Task(source, identity, needs, shots, state() if resumes else None)
        elif moved:
            self.tally.moved += 1
        else:
            self.tally.unchanged += 1

    def _keeps_rows(self, feature: Feature, stored_shots: int, shots: dict[int, list[Shot]]) -> bool:
        """Rows that are about to be replaced need no move, and one would outrank a failure to replace them."""
        if feature not in self._features:
            return True
        return stored_shots == shots_digest(shots.get(self._features.index(feature)))

    def _need(self, at: int, identity: Identity, source: Source, shots: int, state: Callable[[], FileState]) -> Need:
        """Parts that an interrupted job left are kept, if they are of this very file."""
        feature, origins = self._features[at], self._unfinished[at]
        own = slice(origins.searchsorted(identity.origin), origins.searchsorted(identity.origin, "right"))
        if own.start < own.stop:
            parts = feature.entries[feature.catalogue.unfinished[own]]
            parts = parts[parts["generation"] == parts["generation"][-1]]
            made_from = parts[["id_digest", "fingerprint", "shots_digest", "clip_start", "clip_end"]][0].tolist()
            failures = feature.entries[feature.catalogue.failures]
            failed_since = failures["generation"][failures["origin"] == identity.origin] > parts["generation"][0]
            if made_from == (digest(identity.id), state().fingerprint, shots, *source.clip) and not any(failed_since):
                ranges = zip(parts["first_row"].tolist(), (parts["first_row"] + parts["count"]).tolist(), strict=True)
                return Need(int(parts["generation"][0]), tuple(ranges))
        return Need(self._generation)

    def _forget_failures_of_gone_files(self) -> None:
        for feature in self._features:
            for entry in feature.failures():
                origin = entry.identity.origin
                if feature.find("origin", origin) or self._identities.is_taken(origin):
                    continue
                if not os.path.lexists(entry.source) or os.path.isdir(entry.source) or entry.identity.id in feature:
                    removal = Entry(Kind.REMOVED, self._generation, entry.identity, entry.source)
                    self._journal.add(feature.folder, feature.spec, removal)


def _stamp_or_none(source: Source) -> int:
    try:
        return stamp(source, os.stat(source.path))
    except OSError:
        return -1
