"""Moving the paths that a store has of videos, failures and removals from below one prefix to below another."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from framebank.errors import VideoError, cause_of
from framebank.pipeline.planning.former_places import former_place
from framebank.pipeline.planning.identity_claims import has_given_id, stored_file_exists
from framebank.pipeline.planning.journal import Journal
from framebank.pipeline.planning.moved_content import is_proven_same
from framebank.pipeline.planning.stored_videos import StoredVideos
from framebank.pipeline.remote.network import REQUESTS_AT_ONCE, parallel_results
from framebank.pipeline.sources.finding.looking_up import looked_up
from framebank.pipeline.sources.fingerprint import Content
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.sources.prefixes import Prefix
from framebank.pipeline.sources.source import Source
from framebank.pipeline.sources.stored import file_of
from framebank.pipeline.store.decisions.removals import WHOLE_STORE, Removals
from framebank.pipeline.store.feature import Feature, first_of
from framebank.pipeline.store.format.entries import Entry, FileState, Kind
from framebank.pipeline.store.job_remarks import counted
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.video_ids import digests_of

_VIDEOS_AT_ONCE = 4096
_LOCAL_READERS = 4


@dataclass
class Relocation:
    """What `relocate` did, or what a dry run would do."""

    run: str | None
    moved: list[str] = field(default_factory=list)
    partly_checked: list[str] = field(default_factory=list)
    """Those of `moved` of which only the size, or samples, could be compared."""
    followed: list[str] = field(default_factory=list)
    """The failed, unfinished and removed videos whose records have got the new path."""
    unchanged: int = 0
    """How many videos were at the new place already."""
    failed: list[dict[str, str]] = field(default_factory=list)
    """The `id`, new `source` and `error` of each video that keeps its old path."""

    def summary(self) -> str:
        """Return the line that the command prints at its end."""
        text = f"{'relocated' if self.run else 'would relocate'} {counted(len(self.moved), 'video')}"
        text += f", {self.unchanged:,} there already" * bool(self.unchanged)
        text += f", {len(self.failed):,} failed" * bool(self.failed)
        clauses = {
            "checked by size or samples only, since the old file cannot be read": self.partly_checked,
            "failed, unfinished or removed, whose records follow": self.followed,
        }
        return text + "".join(
            f"; {len(ids):,} {what} ({first_of(ids, len(ids))})" for what, ids in clauses.items() if ids
        )

    def as_json(self) -> dict[str, Any]:
        """Return what the command prints as JSON."""
        return {
            "run": self.run,
            "changed": bool(self.run and (self.moved or self.followed)),
            "dry_run": self.run is None,
            "moved": sorted(self.moved),
            "partly_checked": sorted(self.partly_checked),
            "followed": sorted(self.followed),
            "unchanged": self.unchanged,
            "failed": self.failed,
        }


class _Held(NamedTuple):
    """Where one feature has a video."""

    feature: Feature
    place: Entry
    rows: Entry
    """The first entry of the rows, which has the path that they were made from."""


class _Checked(NamedTuple):
    moves: list[tuple[_Held, FileState]]
    is_proven: bool = True
    error: str = ""


class Relocator:
    """Relocates the videos with these ids, or all, in one snapshot. A compacted shard raises FileNotFoundError.

    Each new entry is just above the one that it follows, so that what a running job writes still wins.
    """

    def __init__(self, store: Store, old: Prefix, new: Prefix, ids: set[str] | None, journal: Journal) -> None:
        self._store, self._old, self._new, self._journal = store, old, new, journal
        self._wanted = None if ids is None else digests_of(ids)
        self._stored = StoredVideos(store.extracted_features)

    def videos(self, outcome: Relocation) -> Iterator[dict[str, str]]:
        """Move the stored videos whose new files are right, and yield each other one's failure."""
        origins, there = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for feature in self._stored.features:
            numbers = np.flatnonzero(feature.entries["stamp"][feature.catalogue.locations])
            numbers = numbers[self._are_wanted(feature.id_digests()[numbers])]
            paths = feature.texts_at("sources", feature.catalogue.locations[numbers])
            # In the order of paths, which keeps together the clips of a file and the members of an archive.
            below_old = sorted((n for n, path in enumerate(paths) if self._old.holds(path)), key=paths.__getitem__)
            origins.append(feature.origins[numbers[below_old]])
            there.append(feature.origins[numbers[np.fromiter(map(self._new.holds, paths), bool, len(paths))]])
        todo = np.concatenate(origins)
        todo = todo[np.sort(np.unique(todo, return_index=True)[1])]
        outcome.unchanged = int((~np.isin(np.unique(np.concatenate(there)), todo)).sum()) - len(outcome.moved)
        for first in range(0, len(todo), _VIDEOS_AT_ONCE):
            videos = list(filter(None, map(self._held_below_old, todo[first : first + _VIDEOS_AT_ONCE].tolist())))
            files = list(looked_up(self._new_file(held[0].place) for held in videos))
            most = REQUESTS_AT_ONCE if any(file.is_remote() for file in files) else _LOCAL_READERS
            results = parallel_results(self._check, list(zip(videos, files, strict=True)), most)
            for held, file, checked in zip(videos, files, results, strict=True):
                video = held[0].place.identity.id
                if checked.error:
                    outcome.failed.append({"id": video, "source": file.path, "error": checked.error})
                    yield outcome.failed[-1]
                elif checked.moves:
                    for (feature, place, _), state in checked.moves:
                        self._follow(
                            feature, place, place.identity.origin, kind=Kind.MOVED, source=file.path, state=state
                        )
                    outcome.moved.append(video)
                    outcome.partly_checked += [] if checked.is_proven else [video]
                    self._journal.commit_if_due()
                else:
                    outcome.unchanged += 1

    def records(self, outcome: Relocation) -> None:
        """Move the failures and removals, which have no rows that a wrong file could spoil.

        Their files need not exist, so a mistyped prefix is told by having no video's file either.
        """
        is_right_place, staying = outcome.moved or outcome.unchanged, {failure["id"] for failure in outcome.failed}
        records = [
            (feature, entry, origin) for feature, entry, origin in self._records() if self._old.holds(entry.source)
        ]
        is_wanted, followed = self._are_wanted(digests_of(entry.identity.id for _, entry, _ in records)), set()
        for (feature, entry, origin), wanted in zip(records, is_wanted, strict=True):
            if not wanted or entry.identity.id in staying:
                continue
            file = self._new_file(entry)
            if (not is_right_place or self._new.holds(entry.source)) and file.is_gone():
                continue
            self._follow(feature, entry, origin, source=file.path)
            followed.add(entry.identity.id)
        outcome.followed = list(followed.difference(outcome.moved))

    def _records(self) -> Iterator[tuple[Feature, Entry, int]]:
        """Yield each record as the entry that is to follow it, with its video's origin."""
        for feature in self._store.extracted_features:
            failures = {entry.identity.origin: entry for entry in feature.failures()}
            # Only a failure can give a video without rows another path. Its chunks are made again.
            for chunk in map(feature.entry_at, feature.catalogue.unfinished.tolist()):
                if not any(self._stored.holders(chunk.identity.origin)):
                    interrupted = Entry(Kind.FAILED, chunk.generation, chunk.identity, chunk.source, chunk.clip)
                    failures.setdefault(chunk.identity.origin, replace(interrupted, error="its job was interrupted"))
            for origin, failure in failures.items():
                details = json.loads(failure.details or "{}") | {"given_id": has_given_id(failure)}
                yield feature, replace(failure, details=json.dumps(details)), origin
        removals = Removals(self._store).feature
        paths = removals.texts_at("sources", removals.catalogue.locations)
        for removal in removals.locations(n for n, path in enumerate(paths) if self._old.holds(path)):
            if removal and removal.shots_digest == WHOLE_STORE:
                yield removals, replace(removal, kind=Kind.MOVED), removal.identity.claimed

    def _follow(self, feature: Feature, entry: Entry, origin: int, **changes: Any) -> None:
        entry = replace(entry, generation=entry.generation + 1, first_row=0, total_rows=0)
        # The former place of a video with rows is theirs, which tells the content.
        if entry.kind != Kind.FAILED or not any(self._stored.holders(origin)):
            self._journal.add(feature, former_place(entry, origin))
        self._journal.add(feature, replace(entry, **changes))

    def _are_wanted(self, id_digests: np.ndarray) -> np.ndarray:
        return np.ones(len(id_digests), bool) if self._wanted is None else np.isin(id_digests, self._wanted)

    def _new_file(self, place: Entry) -> Source:
        """Return the file below the new prefix, with an id if the old one was named with one, for the same stamp."""
        given_id = file_of(place.identity, place.source, place.clip, place.state).given_id
        return source_at(self._old.moved(place.source, self._new), given_id, place.clip)

    def _held_below_old(self, origin: int) -> list[_Held]:
        """Return a video's places below the old prefix, the newest first, unless it has since gone to a third."""
        all_held = [
            _Held(feature, place, feature.entry_at(feature.first_entries[number]))
            for feature, number in self._stored.holders(origin)
            if (place := feature.location(number)) and place.state.has_place
        ]
        all_held.sort(key=lambda held: -held.place.generation)
        # Where one prefix holds the other, the features that a killed run has moved are below the old one too.
        paths = {held.place.source for held in all_held if self._old.holds(held.place.source)}
        targets = {path: source_at(self._old.moved(path, self._new)).path for path in paths}
        for held in all_held:
            path = held.place.source
            if path in paths - set(targets.values()) and all_held[0].place.source in (path, targets[path]):
                return [other for other in all_held if other.place.source == path]
        return []

    def _check(self, video: tuple[list[_Held], Source]) -> _Checked:
        all_held, file = video
        by_content = defaultdict(list)
        for held in all_held:
            by_content[held.place.state.fingerprint].append(held)
        moves, is_proven = list[tuple[_Held, FileState]](), True
        for alike in by_content.values():
            try:
                content, first = Content(file), min(alike, key=lambda held: held.rows.generation)
                is_proven &= is_proven_same(content, alike[0].place, first.rows.source)
            except (OSError, VideoError) as error:
                if moves:
                    continue  # these rows are of the file's earlier content
                is_there = self._new.holds(alike[0].place.source) and stored_file_exists(alike[0].place)
                return _Checked([], error="" if is_there else cause_of(error))
            moves += [(h, h.place.state._replace(mtime_ns=content.info.mtime_ns, stamp=content.stamp)) for h in alike]
        return _Checked(moves, is_proven)
