"""Comparing the sources with the store, to find just what is missing."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from framebank.errors import VideoError, cause_of
from framebank.pipeline.planning.coverage import Coverage
from framebank.pipeline.planning.former_places import former_place
from framebank.pipeline.planning.identity_claims import AlreadyListed, Defer, Identities, WasRemoved, identify
from framebank.pipeline.planning.journal import Journal
from framebank.pipeline.planning.shot_choosing import ChosenShots, DecidedShots, ShotRemovals, StoredRows, choose_shots
from framebank.pipeline.planning.sidecar_checks import SidecarChecks, SidecarTally
from framebank.pipeline.planning.source_metadata import MetadataGatherer
from framebank.pipeline.planning.stored_videos import RemovedVideos
from framebank.pipeline.planning.task import Finding, MissingRows, Task
from framebank.pipeline.shots.tables import NoShots, ShotList, Shots
from framebank.pipeline.sources.archives.member import LOST_MEMBERS
from framebank.pipeline.sources.finding.looking_up import looked_up
from framebank.pipeline.sources.fingerprint import Content
from framebank.pipeline.sources.frame_folders import FrameFolder
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.sources.remote_file import address_of
from framebank.pipeline.sources.sidecars import Sidecars
from framebank.pipeline.sources.source import Source
from framebank.pipeline.steps.shot_finding import FINDING
from framebank.pipeline.steps.subtitle_reading import SUBTITLES, SubtitleReading
from framebank.pipeline.store.catalogue import positions_in
from framebank.pipeline.store.decisions.column_updates import column_updates
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.decisions.removals import Removals, scope_of
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Entry, FileState, Identity, Kind, Shot, digest, shots_digest
from framebank.pipeline.store.job_remarks import Remarks
from framebank.pipeline.store.store import Store
from framebank.spelling import option

_SOURCES_AT_ONCE = 4096
_MAX_DEFERRED = 100_000


@dataclass
class Tally:
    """How many videos the planner has seen, and how many of them needed no worker."""

    found: int = 0
    unchanged: int = 0
    moved: list[str] = field(default_factory=list)
    remarks: Remarks = field(default_factory=Remarks)
    sidecars: SidecarTally = field(default_factory=SidecarTally)

    def without_sidecars(self, counts: dict[str, int], paths: list[str]) -> tuple[dict[str, int], list[str]]:
        """Take the videos' subtitle files out of the counts by extension, and the paths, of what was passed over."""
        return self.sidecars.taken_from(counts, paths)


class Overrides(NamedTuple):
    """Which of the store's contents a job ignores, because the user asked to redo, restore or replace."""

    rows: bool = False
    """No stored rows count as current."""
    removals: bool = False
    corrections: bool = False
    files: bool = False
    """A file with a stored id is never another video: it `replaces` that one, or fails."""
    shots: bool = True
    """A table's shots go before the stored ones."""


class NoTable:
    """Stands for a table of shots that is not to be used, or is gone, so that only stored shots are."""

    def of(self, video: str, source: str) -> list[Shot]:
        advice = f"name a table with {option('shots')}, or give {option('shots', 'auto')}"
        raise NoShots(f"the store has no shots for this file of {video!r}; {advice}")


class Planner:
    """Turns sources into tasks for the rows that `features` lack, and stores moves and metadata on the way.

    Step n of the job fills `features[n]`. `shots[n]` is where the step's shots are looked up, and `lost[n]` has the
    entries whose rows went missing with a shard.
    """

    def __init__(
        self,
        store: Store,
        features: list[Feature],
        shots: dict[int, Shots],
        lost: dict[int, list[Entry]],
        journal: Journal,
        overrides: Overrides,
        coverage: Coverage | None = None,
    ) -> None:
        self.tally = Tally()
        self._store = store
        self._features = features
        self._shots = shots
        self._finding_step = next((n for n, f in enumerate(features) if shots and f.spec.step == FINDING), None)
        self._journal = journal
        self._overrides = overrides
        self._coverage = coverage or Coverage(store)
        self._subtitles = next((feature for feature in features if feature.spec == SUBTITLES), None)
        self._generation = store.new_generation()
        self._has_metadata, self._gatherer = bool(Metadata(store)), MetadataGatherer(self._generation)
        self._lost = {
            (step_number, entry.identity.origin) for step_number, entries in lost.items() for entry in entries
        }
        self._removals = Removals(store)
        self._decided_shots = DecidedShots(store)
        self._shot_removals = ShotRemovals(store, journal, self._generation, overrides.removals, self.tally.remarks)
        self._removed = RemovedVideos(self._removals)
        all_lost = [*itertools.chain(*lost.values())]
        self._identities = Identities(
            store.extracted_features, self._generation, all_lost, self._removals, overrides.files
        )
        self._failing = {f.name: np.sort(f.entries["origin"][f.catalogue.failures]) for f in store.all_features}
        self._unfinished = [f.entries["origin"][f.catalogue.unfinished] for f in features]
        self._hidden = [(f, f.entries[f.catalogue.removals]) for f in store.extracted_features if f.spec.shots]

    @functools.cached_property
    def _sidecars(self) -> SidecarChecks:
        label = self._store.all_labels.get(self._subtitles.name) if self._subtitles else None
        return SidecarChecks(SubtitleReading.following(label).encoding if label else None, self.tally.sidecars)

    def tasks(
        self, sources: Iterable[Source], where: Callable[[Source], bool] | None = None, limit: int | None = None
    ) -> Generator[Task, None, None]:
        """Yield a task per video with work to do, up to `limit`. A task with an error needs no worker."""
        try:
            yield from itertools.islice(self._all_tasks(self._passing(sources, where) if where else sources), limit)
            for entry in column_updates(self._store, self._gatherer, self.tally.remarks, self._overrides.corrections):
                self._journal.add_metadata(entry)
            self._journal.commit()  # so that filters find the columns of the videos that are still to come
        finally:
            self._identities.close()
            self._gatherer.close()

    def _passing(self, sources: Iterable[Source], where: Callable[[Source], bool]) -> Iterator[Source]:
        """Yield the sources that pass. The others still update their stored videos, which may have passed before."""
        for source in sources:
            if where(source):
                yield source
            elif self._may_change_metadata(source):
                known = self._identities.stored.recognise(source)
                video = known.identity[:2] if known else (None, self._identities.new_origin(source))
                self._gatherer.add([video], [source])

    def _all_tasks(self, sources: Iterable[Source]) -> Iterator[Task]:
        stream = looked_up(map(self._without_old_server, sources))
        deferred: list[Source] = []
        while batch := list(itertools.islice(stream, _SOURCES_AT_ONCE)):
            if self._subtitles:
                self._sidecars.finder.list_ahead(batch)
            for source in self._without_unchanged(batch):
                try:
                    yield from self._plan(source, may_defer=True)
                except Defer:
                    deferred.append(source)
            if len(deferred) > _MAX_DEFERRED:
                yield from self._plan_deferred(deferred)
        yield from self._plan_deferred(deferred)

    def _without_old_server(self, source: Source) -> Source:
        """Spare a manifest's line a request to where its video no longer is, since that bucket may be gone.

        Another file at that URL could only fail, for having a stored id.
        """
        is_plain_line = source.given_id and source.line and not source.replaces
        if is_plain_line and source.is_remote() and (present := self._identities.successor(source, looks=False)):
            self.tally.remarks.former.add(*source.ids())
            return present
        return source

    def _without_unchanged(self, batch: list[Source]) -> list[Source]:
        """Count and drop the sources that every feature has with the same path, size and time stamp.

        This is a rerun's fast path: a source costs a stat and a digest, and no file is read.
        """
        has_table = self._shots and self._overrides.shots
        if has_table or self._overrides.rows or self._lost or not all(map(len, self._features)):
            return batch
        stamps = np.array([_stamp_or_none(source) for source in batch], np.int64)
        stored = np.ones(len(batch), bool)
        for step_number, feature in enumerate(self._features):
            values, videos = feature.index("stamp")
            matches = positions_in(values, stamps)
            failing = positions_in(self._failing[feature.name], feature.catalogue.origins[videos[matches]]) >= 0
            stored &= (matches >= 0) & ~failing
            stored &= ~self._coverage.are_outranked(step_number, feature.catalogue.origins[videos[matches]])
            if feature is self._subtitles:
                digests = feature.entries["shots_digest"][feature.catalogue.locations[videos[matches[stored]]]].tolist()
                sidecars = map(self._sidecars.of, itertools.compress(batch, stored))
                stored[stored.copy()] = list(map(self._sidecars.are_read, sidecars, digests))
        unchanged = self._identities.mark_unchanged(feature, videos[matches[stored]])
        self.tally.found += unchanged
        self.tally.unchanged += unchanged
        described = [
            position for position in np.flatnonzero(stored).tolist() if self._may_change_metadata(batch[position])
        ]
        numbers = videos[matches[described]]
        identities = zip(feature.ids_of(numbers), feature.origins[numbers].tolist(), strict=True)
        self._gatherer.add(identities, [batch[position] for position in described])
        return [batch[position] for position in np.flatnonzero(~stored)]

    def _may_change_metadata(self, source: Source) -> bool:
        """Tell whether the source has columns, or is from an archive that may have lost its last one."""
        return bool(source.metadata or (source.listed_in and not source.line and self._has_metadata))

    def _plan_deferred(self, deferred: list[Source]) -> Iterator[Task]:
        for source in deferred:
            yield from self._plan(source, may_defer=False)
        deferred.clear()

    def _plan(self, source: Source, may_defer: bool) -> list[Task]:
        """Return the source's task, if it has one, and gather its metadata."""
        video: tuple[str | None, int] | None
        tasks: list[Task] = []
        # Only `restore` with `replace` gives a video an earlier file back.
        successor = None if source.replaces and self._overrides.removals else self._identities.successor(source)
        source = successor or source
        try:
            identity, tasks = self._plan_once(source, may_defer)
            self.tally.found += 1
            if successor and identity:
                self.tally.remarks.former.add(identity.id)
            video = identity[:2] if identity else None
        except AlreadyListed as listed:
            video = None, listed.origin
        if video and self._may_change_metadata(source):
            self._gatherer.add([video], [source])
        return tasks

    def _plan_once(self, source: Source, may_defer: bool) -> tuple[Identity | None, list[Task]]:
        """Return the source's identity, or None if it stays removed, and its task if it has one."""
        identity = original = replaced = None
        try:
            if (identity := self._identities.in_place(source)) is None and (replaced := self._replaced_by(source)):
                identity = replaced.identity
            if identity is None:
                found = identify(source, self._identities, self._removed, self._overrides.removals, may_defer)
                identity, content, original, is_restored = found
                if is_restored:
                    self.tally.remarks.restored.add(identity.id)
            else:
                try:
                    content = Content(source)
                    if source.stored_as and not replaced:
                        self._refuse_other_sites_file(identity, content)
                except (VideoError, OSError) as error:
                    if replaced or not source.stored_as:
                        raise
                    return identity, self._without_file(source, identity, error)
                self._refuse_removed_bytes(identity, content)
            if replaced:
                self._record_former_place(replaced)
            return identity, list(self._compare(content, identity, original))
        except WasRemoved as removed:
            self._identities.meet(removed.removal.identity.claimed)
            self.tally.remarks.removed.add(removed.removal.identity.id)
            return None, []
        except (VideoError, OSError) as error:
            identity = identity or self._identities.unplaced(source)
            missing = dict.fromkeys(range(len(self._features)), MissingRows(self._generation))
            return identity, [Task(source, identity, missing, error=_explained(source, error))]

    def _refuse_other_sites_file(self, identity: Identity, content: Content) -> None:
        """Raise VideoError if a copied video's path holds other content here, which need not be an edit of it."""
        known = self._identities.stored.with_origin(identity.origin)
        if known and known.state.site and not content.is_unchanged_since(known.state):
            raise VideoError(
                f"{identity.id} was copied from another store, whose file at this path is another. Run `framebank "
                "relocate` to where that one is; or, if it was edited, extract it by name"
            )

    def _replaced_by(self, source: Source) -> Entry | None:
        """Claim the stored video that this source is to replace, unless the source's own path was removed."""
        is_allowed = source.replaces and (self._overrides.removals or not self._removed.at_path_of(source))
        return self._identities.replaced(source) if is_allowed else None

    def _record_former_place(self, place: Entry) -> None:
        if place.state.has_place:
            former = former_place(replace(place, generation=self._generation), place.identity.origin)
            for feature, _ in self._identities.stored.holders(place.identity.origin):
                self._journal.add(feature, former)

    def _without_file(self, source: Source, identity: Identity, error: Exception) -> list[Task]:
        """Fail a stored video whose file cannot be read, in just the features that need the file."""
        holders = self._identities.stored.holders(identity.origin)
        stored = [StoredRows(f, f.entries[f.catalogue.locations[number]], True, False) for f, number in holders]
        kept = {
            rows.feature
            for rows in stored
            if self._keeps_rows(rows.feature, identity, 0, {})
            and identity.origin not in self._failing[rows.feature.name]
        }
        missing = {
            number: MissingRows(self._generation)
            for number, feature in enumerate(self._features)
            if feature not in kept and self._wants(number, identity, source.path, stored)
        }
        if missing:
            return [Task(source, identity, missing, error=_explained(source, error))]
        self.tally.unchanged += 1
        self.tally.remarks.unread.add(identity.id)
        return []

    def _refuse_removed_bytes(self, identity: Identity, content: Content) -> None:
        """Raise WasRemoved if a removed video's file has been copied over the file of this stored video."""
        if self._removals and not self._overrides.removals:
            holders = self._identities.stored.holders(identity.origin)
            states = (FileState.of_fields(f.entries[f.catalogue.locations[number]]) for f, number in holders)
            if not any(map(content.is_unchanged_since, states)) and (removal := self._removed.with_bytes(content)):
                raise WasRemoved(removal)

    def _compare(self, content: Content, identity: Identity, original: Entry | None) -> Iterator[Task]:
        """Yield the task for what the video lacks. A copy stands in for its `original`, but never takes its place."""
        source, remarks = content.source, self.tally.remarks
        holders = list(self._identities.stored.holders(identity.origin))
        stored = [
            _stored_rows(feature, feature.entries[feature.catalogue.locations[n]], content) for feature, n in holders
        ]
        wanted = {
            number: feature
            for number, feature in enumerate(self._features)
            if self._wants(number, identity, source.path, stored)
        }
        finding_step = self._finding_step if self._lacks_found_shots(identity, wanted, stored) else None
        shots = {
            step_number: self._chosen_shots(step_number, identity, content, stored, finding_step is not None)
            for step_number in wanted.keys() & self._shots.keys()
        }
        sidecars = None
        if self._subtitles in wanted.values():
            sidecars = self._sidecars.of(source_at(original.source) if original else source)
        current, moved = set(), False
        for (feature, number), (_, fields, is_current, _) in zip(holders, stored, strict=True):
            # Rows that are about to be replaced need no move, which would outrank a failure to replace them.
            if is_current and self._keeps_rows(feature, identity, int(fields["shots_digest"]), shots, sidecars):
                current.add(feature)
                is_failing = feature in self._features and identity.origin in self._failing[feature.name]
                if is_failing or (original is None and fields["stamp"] != content.stamp):
                    moved |= original is None and fields["source_digest"] != digest(source.path)
                    self._record_place(feature, number, content if original is None else None)
        known = None if self._overrides.rows else _known_state(content, stored)
        missing = {
            number: self._missing_rows(number, identity, content, shots.get(number, ChosenShots()), known)
            for number, feature in wanted.items()
            if feature not in current and not shots.get(number, ChosenShots()).are_all_removed
        }
        if original:
            remarks.copies.add(identity.id)
        if any(rows.shots_made_for for rows in missing.values()):
            remarks.old_shots.add(identity.id)
        digests = {self._features[step_number]: chosen.digest for step_number, chosen in shots.items() if chosen.shots}
        if any(is_current and digests.get(f, r["shots_digest"]) != r["shots_digest"] for f, r, is_current, _ in stored):
            remarks.other_shots.add(identity.id)
        if missing:
            needs_state = original or any(rows.already_stored for rows in missing.values())
            state = known or (content.state() if needs_state else None)
            replaces = any(rows.is_outdated for rows in stored)
            renews = any(rows.feature is self._features[number] for rows in stored for number in missing)
            task = Task(source, identity, missing, state, original=original, replaces=replaces, renews=renews)
            task = task._replace(
                was_sound=self._coverage.is_sound(identity.origin, source.path), sidecars=sidecars or Sidecars()
            )
            yield task if finding_step is None else self._with_finding(task, finding_step, shots)
        elif moved:
            self.tally.moved.append(identity.id)
        else:
            self.tally.unchanged += 1

    def _wants(self, step_number: int, identity: Identity, path: str, stored: list[StoredRows]) -> bool:
        """Tell whether a step is to be done for a video at all."""
        feature, remarks = self._features[step_number], self.tally.remarks
        must_renew = self._overrides.rows or identity.origin in self._failing.get(feature.name, ())
        if self._coverage.spares(step_number, identity.origin, path, stored, must_renew):
            return False
        if self._removals.has(identity.origin, scope_of(feature)):
            named = remarks.restored if self._overrides.removals else remarks.removed
            if named.ids[-1:] != [identity.id]:  # another of the job's features may just have named it
                named.add(identity.id)
            return self._overrides.removals
        if feature.spec.step != FINDING or self._overrides.rows or (step_number, identity.origin) in self._lost:
            return True
        # Shots that are stored with rows stay, so there is no need to find them.
        has_shots = any(rows.is_current and rows.has_shots for rows in stored)
        return not has_shots or identity.origin in self._failing[feature.name]

    def _lacks_found_shots(self, identity: Identity, wanted: dict[int, Feature], stored: list[StoredRows]) -> bool:
        """Tell whether this pass has a step that finds shots for the others, and must do it for this video."""
        if self._finding_step not in wanted:
            return False
        feature = wanted[self._finding_step]
        is_stored = any(rows.feature is feature and rows.is_current for rows in stored)
        return not (is_stored and self._keeps_rows(feature, identity, 0, {}))

    def _with_finding(self, task: Task, step_number: int, shots: dict[int, ChosenShots]) -> Task:
        """Have the task's other steps wait for the step that finds its shots."""
        waiting = {number: chosen.decided for number, chosen in shots.items() if chosen.shots is None}
        finding = Finding(step_number, tuple(waiting), decided=next(iter(waiting.values()), ()))
        feature, missing = self._features[step_number], task.missing[step_number]
        if missing.already_stored:
            try:
                rows = feature.rows_at(self._newest_chunks(step_number, task.identity))
                finding = finding._replace(stored_boundaries=tuple(record.start for record in rows.records))
            except FileNotFoundError:  # another job has compacted them away
                task = task._replace(missing=task.missing | {step_number: MissingRows(self._generation)})
        return task._replace(finding=finding)

    def _chosen_shots(
        self, step_number: int, identity: Identity, content: Content, stored: list[StoredRows], finds: bool
    ) -> ChosenShots:
        # A job that replaced the video without this feature has hidden the old rows, which name the old shots.
        hidden = [
            _stored_rows(feature, entries[found], content)._replace(is_current=False)
            for feature, entries in self._hidden
            if (found := positions_in(entries["origin"], np.array([identity.origin]))[0]) >= 0
        ]
        lookup, feature = self._shots[step_number], self._features[step_number]
        source, redo = content.source.path, self._overrides.rows
        if isinstance(lookup, ShotList) and not self._overrides.shots:
            lookup = NoTable() if any(rows.is_current and rows.has_shots for rows in stored) else lookup
        decided = self._decided_shots.of(identity, stored + hidden)
        chosen = choose_shots(lookup, feature, identity.id, source, stored + hidden, redo, finds, decided)
        return self._shot_removals.applied_to(chosen, feature, identity.origin, stored)

    def _keeps_rows(
        self,
        feature: Feature,
        identity: Identity,
        stored_digest: int,
        shots: dict[int, ChosenShots],
        sidecars: Sidecars | None = None,
    ) -> bool:
        """Tell whether rows that were made from this very content can stay. `stored_digest` is their `shots_digest`."""
        if feature not in self._features:
            return True
        step_number = self._features.index(feature)
        if feature is self._subtitles:
            has_same_inputs = sidecars is None or self._sidecars.are_read(sidecars, stored_digest)
        else:
            has_same_inputs = stored_digest == shots.get(step_number, ChosenShots()).digest
        return (
            not self._overrides.rows
            and (step_number, identity.origin) not in self._lost
            and has_same_inputs
            and not self._coverage.are_outranked(step_number, np.array(identity.origin))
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
        self, step_number: int, identity: Identity, content: Content, chosen: ChosenShots, known: FileState | None
    ) -> MissingRows:
        """Resume the chunks that an interrupted job left, if they are of this very file."""
        feature, shots = self._features[step_number], chosen.shots
        all_rows = MissingRows(self._generation, shots, shots_made_for=chosen.made_for)
        chunks = feature.entries[self._newest_chunks(step_number, identity)]
        if not (len(chunks) and chosen.may_resume) or (step_number, identity.origin) in self._lost:
            return all_rows
        made_from = chunks[["id_digest", "fingerprint", "shots_digest", "clip_start", "clip_end"]][0].tolist()
        failures = feature.entries[feature.catalogue.failures]
        failed_since = failures["generation"][failures["origin"] == identity.origin] > chunks["generation"][0]
        fingerprint = (known or content.state()).fingerprint
        wanted = (digest(identity.id), fingerprint, shots_digest(shots), *content.source.clip)
        if made_from != wanted or any(failed_since):
            return all_rows
        ranges = zip(chunks["first_row"].tolist(), (chunks["first_row"] + chunks["count"]).tolist(), strict=True)
        return MissingRows(int(chunks["generation"][0]), shots, tuple(ranges))

    def _newest_chunks(self, step_number: int, identity: Identity) -> np.ndarray:
        """Return the positions in the feature's entries of the chunks that the last interrupted job left of a video."""
        feature, origins = self._features[step_number], self._unfinished[step_number]
        span = slice(origins.searchsorted(identity.origin), origins.searchsorted(identity.origin, "right"))
        positions = feature.catalogue.unfinished[span]
        if not len(positions):
            return positions
        generations = feature.entries[positions]["generation"]
        return np.asarray(positions[generations == generations[-1]])


def _stored_rows(feature: Feature, fields: np.void, content: Content) -> StoredRows:
    state, is_same_clip = FileState.of_fields(fields), (fields["clip_start"], fields["clip_end"]) == content.source.clip
    # The stamp also differs for an untouched file that is named once with an id and once without.
    is_untouched = (
        state.has_place and state[:2] == content.info[:2] and fields["source_digest"] == digest(content.source.path)
    )
    is_current = is_same_clip and (is_untouched or content.is_same_as(state))
    return StoredRows(feature, fields, is_current, not (is_current or (is_same_clip and content.resembles(state))))


def _known_state(content: Content, stored: list[StoredRows]) -> FileState | None:
    """Return the file's state with the fingerprint of its current rows, if that may have been made from ETags.

    A new one would differ once the file has moved, and the other features' rows would pass for outdated.
    """
    source = content.source
    if source.is_large(content.info.size) or isinstance(source.underlying(), FrameFolder):
        for rows in stored:
            if rows.is_current and not rows.fields["sampled"]:
                return FileState.of_fields(rows.fields)._replace(mtime_ns=content.info.mtime_ns, stamp=content.stamp)
    return None


def _explained(source: Source, error: Exception) -> str:
    """Return the cause of a failure, with advice if the path is one from the store."""
    if not (source.stored_as and isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError)):
        return cause_of(error)
    if source.path.endswith(f"::{LOST_MEMBERS}") and not source_at(address_of(source)).is_gone():
        return "the archive is sound now; run extract on it to get its other videos"
    return f"{cause_of(error)}. If it has moved, run `framebank relocate`; if it is gone for good, remove its id"


def _stamp_or_none(source: Source) -> int:
    try:
        return source.stamp()
    except (OSError, VideoError):
        return -1
