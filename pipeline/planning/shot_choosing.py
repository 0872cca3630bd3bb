"""Choosing the shots in which a video is sampled. Stored shots may be corrected ones, so they go before found ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from framebank.pipeline.planning.journal import Journal
from framebank.pipeline.shots.tables import NoShots, ShotList, Shots, StoredShots
from framebank.pipeline.steps.shot_finding import FoundShots, clear_of
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.decisions.removed_shots import RemovedShot, RemovedShots, have_same_times
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Identity, KeptShots, Shot, shots_digest
from framebank.pipeline.store.job_remarks import Remarks
from framebank.pipeline.store.spec import EMBEDDING
from framebank.pipeline.store.store import Store

_NO_ROWS_HAVE_IT = -1


class StoredRows(NamedTuple):
    """Rows that a feature has, or had, of a video."""

    feature: Feature
    fields: np.void
    """The video's newest entry, as an element of the feature's entry table."""
    is_current: bool
    """Whether the rows are visible, and are of the content that the video's file has now."""
    is_outdated: bool
    """Whether the rows are known to be of other content."""

    @property
    def has_shots(self) -> bool:
        return self.feature.spec.shots and self.feature.spec.step == EMBEDDING


class ChosenShots(NamedTuple):
    shots: list[Shot] | None = None
    digest: int = 0
    """Rows that were stored with this digest have these shots."""
    made_for: tuple[str, float] | None = None
    """If a table's shots may be those of the file's earlier content: the table, and that content's duration."""
    are_stored: bool = False
    """Whether the shots were read from rows, and so lack those that were removed."""
    are_all_removed: bool = False
    may_resume: bool = True
    """False if rows that were stored with this digest may be of more shots, or of fewer."""
    decided: tuple[Shot, ...] = ()
    """For shots that are still to be found, as `Finding` has it."""


def choose_shots(
    lookup: Shots,
    feature: Feature,
    video: str,
    source: str,
    stored: Sequence[StoredRows],
    redo: bool,
    finds: bool,
    decided: tuple[Shot, ...],
) -> ChosenShots:
    """Return the shots for one feature's rows of a video, or raise VideoError.

    If the video's task `finds` its shots, and those are the ones to use, there are none yet.
    Found shots do not take the ids of the `decided` ones.
    """
    current = [rows for rows in stored if rows.is_current and rows.has_shots]
    current.sort(key=lambda rows: (rows.feature is feature, rows.fields["generation"]), reverse=True)
    if isinstance(lookup, FoundShots):
        found = {shots_digest(shots): shots for shots in lookup.by_any_version(video)} if current else {}
        for rows in current:
            if (digest := int(rows.fields["shots_digest"])) not in found:
                return _stored_shots(rows, video)
            if not redo:
                return ChosenShots(found[digest], digest)
        if finds:
            return ChosenShots(decided=decided)
    try:
        shots = lookup.of(video, source)
        shots = clear_of(shots, decided) if isinstance(lookup, FoundShots) else shots
    except NoShots:
        if not current:
            raise
        return _stored_shots(current[0], video)
    alike = [rows for rows in stored if rows.has_shots and rows.fields["shots_digest"] == shots_digest(shots)]
    if isinstance(lookup, ShotList) and not redo and alike and all(rows.is_outdated for rows in alike):
        return ChosenShots(shots, shots_digest(shots), (str(lookup.path), float(alike[0].fields["duration"])))
    if isinstance(lookup, ShotList) and not redo and current and not alike and lookup.is_older_than(source):
        return ChosenShots(shots, shots_digest(shots), (str(lookup.path), shots[-1].end - shots[0].start))
    return ChosenShots(shots, shots_digest(shots))


def _stored_shots(rows: StoredRows, video: str) -> ChosenShots:
    return ChosenShots(StoredShots(rows.feature).of(video, ""), int(rows.fields["shots_digest"]), are_stored=True)


class DecidedShots:
    """Finds the shots of a file's earlier content that have columns, or were removed."""

    def __init__(self, store: Store) -> None:
        self._removed, self._metadata = RemovedShots(store), Metadata(store)

    def of(self, identity: Identity, stored: Sequence[StoredRows]) -> tuple[Shot, ...]:
        with_shots = [rows for rows in stored if rows.has_shots]
        if not any(rows.is_outdated for rows in with_shots) or any(rows.is_current for rows in with_shots):
            return ()
        decided = [span for removed in self._removed.of(identity.origin)[0] for span in removed.spans]
        if self._metadata.has_shots:
            numbers = self._metadata.shots_with_cells(np.array([identity.origin]))[1]
            visible = (rows.feature for rows in with_shots if len(numbers) and identity.id in rows.feature)
            earlier = {shot.id: shot for feature in visible for shot in StoredShots(feature).of(identity.id, "")}
            labelled = filter(None, self._metadata.feature.ids_of(numbers))
            decided += [earlier.get(name, Shot(math.nan, math.nan, name)) for name in labelled]
        return tuple(decided)


class ShotRemovals:
    """Keeps removed shots out of a job's rows or, if it `restores`, lifts their removals and has their rows made."""

    def __init__(self, store: Store, journal: Journal, generation: int, restores: bool, remarks: Remarks) -> None:
        self._removed = RemovedShots(store)
        self._journal, self._generation, self._restores, self._remarks = journal, generation, restores, remarks
        self._last_origin: int | None = None

    def applied_to(
        self, chosen: ChosenShots, feature: Feature, origin: int, stored: Sequence[StoredRows]
    ) -> ChosenShots:
        """Return what becomes of the shots that were chosen for one feature's rows of a video."""
        standing, lifted = self._of(origin) if self._removed else ([], [])
        if not (standing or lifted):
            return chosen
        own = next((rows for rows in stored if rows.feature is feature and rows.is_current), None)
        is_stale = own is not None and bool(_lifted_after(own, lifted))
        if not chosen.shots:  # they are still to be found, and the removed ones are dropped when the job ends
            return chosen._replace(may_resume=False)
        shots = {shot.id: shot for shot in chosen.shots}
        for rows in (rows for rows in stored if chosen.are_stored and rows.is_current and rows.has_shots):
            shots = {shot.id: shot for shot in _lifted_after(rows, lifted)} | shots
        kept = KeptShots(sorted(shot for shot in shots.values() if not any(s.means(shot) for s in standing)))
        kept.digest = digest = chosen.digest
        if is_stale:
            digest = _NO_ROWS_HAVE_IT
        elif own and own.fields["shots_digest"] != digest and _are_alike(kept, feature, origin):
            digest = int(own.fields["shots_digest"])  # a table that was written after the removal
        return chosen._replace(shots=kept, digest=digest, are_all_removed=not kept, may_resume=False)

    def _of(self, origin: int) -> tuple[list[RemovedShot], list[RemovedShot]]:
        standing, lifted = self._removed.of(origin)
        if not self._restores:
            return standing, lifted
        newly_lifted = [shot._replace(entry=shot.lifted(self._generation)) for shot in standing]
        for shot in newly_lifted if origin != self._last_origin else ():  # each of the job's features asks in turn
            self._journal.add(self._removed.feature, shot.entry)
            self._remarks.restored.add(shot.entry.identity.id)
        self._last_origin = origin
        return [], lifted + newly_lifted


def _lifted_after(rows: StoredRows, lifted: list[RemovedShot]) -> list[Shot]:
    """Return the shots that were restored after these rows were made."""
    (number,) = rows.feature.find("origin", rows.fields["origin"])
    return [shot.spans[0] for shot in lifted if shot.entry.generation > rows.feature.generations[number]]


def _are_alike(shots: list[Shot], feature: Feature, origin: int) -> bool:
    """Tell whether a feature's rows of a video are of just these shots."""
    (video,) = feature.ids_of(feature.find("origin", origin))
    stored = StoredShots(feature).of(video, "") if video else []
    pairs = zip(shots, stored, strict=True)
    return len(shots) == len(stored) and all(one.id == other.id and have_same_times(one, other) for one, other in pairs)
