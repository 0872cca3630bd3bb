"""The job that removes videos from a store."""

import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np

from framebank.errors import FramebankError, UsageError
from framebank.options.definition import takes
from framebank.options.stores import RemoveOptions
from framebank.pipeline.filters.conditions import parse_where
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.decisions.removals import (
    WHOLE_STORE,
    Removals,
    entries_of_videos,
    finish_removals,
    hide_entries,
    record_removals,
    scope_of,
)
from framebank.pipeline.store.feature import Feature, first_of, some_of
from framebank.pipeline.store.format.entries import Entry, Kind, digest
from framebank.pipeline.store.format.listing import new_run_name
from framebank.pipeline.store.format.receipts import lost_entries
from framebank.pipeline.store.format.shard_writing import entry_table, write_shard
from framebank.pipeline.store.id_lists import read_ids
from framebank.pipeline.store.job_remarks import counted
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.upkeep.unfinished_writes import settle
from framebank.pipeline.store.video_ids import digests_of
from framebank.spelling import option

log = logging.getLogger("framebank")


class Removed(int):
    """The number of videos that `remove` took out."""

    ids: list[str]
    """Their ids, sorted."""
    earlier: list[str]
    """The ids that were asked for, and had been removed before."""

    @classmethod
    def of(cls, ids: Iterable[str], earlier: Iterable[str]) -> Self:
        names = sorted(ids)
        removed = cls(len(names))
        removed.ids, removed.earlier = names, sorted(earlier)
        return removed

    def summary(self, is_dry: bool = False) -> str:
        """Return the line that the command prints at its end."""
        text = f"{'would remove' if is_dry else 'removed'} {counted(self, 'video')}"
        text += f" ({first_of(self.ids, self)})" if self else ""
        return text + (f"; {len(self.earlier):,} removed earlier" if self.earlier else "")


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


@takes(RemoveOptions)
def remove(options: RemoveOptions) -> Removed:
    """Remove videos with their columns and failures, from every feature or from one, until `restore` takes them back.

    `compact` then frees their space. If an id is unknown, nothing is removed. The same call finishes a killed one.
    """
    model, dry_run = options.model, options.dry_run
    (where_filter := parse_where(options.where)).require_values()
    tests = where_filter.texts
    if options.ids is None and not tests:
        raise UsageError(f"give video ids, {option('ids')} or {option('where')}")
    if model is not None and not model.strip():
        raise UsageError(f"{option('model')} is empty; leave it out to remove from every feature")
    opened = Store(options.store)
    named = read_ids(options.ids, opened)
    # Clashes of ids are settled first, since a video that lost one of these ids must not inherit it.
    finished = finish_removals(opened, is_dry=True) if dry_run else settle(opened).removed
    if finished and not dry_run:
        # Said now, since the filter may not suit what is left, and then be refused.
        log.info("finished the removal of %s, which was cut short", counted(len(finished), "video"))
    only = (opened.records_named(model) or opened.feature(model, may_be_empty=True)) if model else None
    wanted = selected_ids(opened, named, tests, [only] if only else None, may_be_empty=True) or set()
    if named is None and where_filter.has_negation:
        _refuse_everything(wanted, [only] if only else opened.features, tests)
    found = _find(opened, wanted)
    present = {video for held in found if only is None or held.feature.name == only.name for video in held.ids}
    earlier = (named or set()) - present if not tests else wanted - present
    _require_removed(opened, earlier, only)
    if present and not dry_run:
        _remove(opened, found, present, only)
    return Removed.of(present | finished, earlier - finished)


def _refuse_everything(wanted: set[str], features: list[Feature], tests: Iterable[str]) -> None:
    """Refuse a filter with a negation that every video passes, as `rights!=okk` does."""
    if len(wanted) > 1 and all(wanted.issuperset(feature.ids) for feature in features):
        advice = f"If that is meant, test for the values that they have, or name them with {option('ids')}"
        raise UsageError(
            f"{option('where')} {' and '.join(tests)}: every video passes, so a value may be mistyped. {advice}"
        )


def _find(store: Store, wanted: set[str]) -> list[_Found]:
    id_of_digest = {digest(video): video for video in wanted}
    digests, features, found = np.fromiter(id_of_digest, np.int64), list(store.video_features()), []
    stored = np.concatenate([digests[:0], *(f.id_digests() for f in features)])
    origins = np.concatenate([digests[:0], *(f.origins for f in features)])
    for feature in features if wanted else ():
        positions = entries_of_videos(feature)
        entries = feature.entries[positions]
        entries["id_digest"][: len(feature)] = feature.id_digests()
        is_named = np.isin(entries["id_digest"], digests)
        entries, positions = entries[is_named], positions[is_named]
        is_refused = (entries["kind"] == Kind.FAILED) & np.isin(entries["id_digest"], stored)
        is_refused &= ~np.isin(entries["origin"], origins)
        lost = [entry for entry in lost_entries(feature) if entry.identity.id in wanted and entry.kind == Kind.ROWS]
        try:
            sources = feature.texts_at("sources", positions[~is_refused]) + [entry.source for entry in lost]
        except FileNotFoundError:  # a compaction has replaced a shard
            store.refresh()
            return _find(store, wanted)
        entries = np.concatenate([entries[~is_refused], entry_table(lost)])
        ids = [id_of_digest[number] for number in entries["id_digest"].tolist()]
        found.append(_Found(feature, entries, ids, sources, lost, positions[is_refused]))
    return found


def _require_removed(store: Store, absent: set[str], only: Feature | None) -> None:
    """Raise unless each of these ids, which are no stored videos', was removed before."""
    if not absent:
        return
    if shots := {
        shot for feature in store.features for shot, video in feature.videos_of(absent).items() if shot != video
    }:
        advice = "delete their lines from the table of shots, and extract with that"
        raise FramebankError(f"{store.path}: shots cannot be removed ({some_of(shots)}); {advice}. Nothing was removed")
    records = Removals(store).feature
    entries = records.entries[records.first_entries]
    removed = entries["id_digest"][np.isin(entries["shots_digest"], [WHOLE_STORE, scope_of(only) if only else 0])]
    names = np.array(list(absent), object)
    if len(unknown := names[~np.isin(digests_of(names), removed)]):
        raise FramebankError(f"{only.folder if only else store.path}: lacks {some_of(unknown)}. Nothing was removed")


def _remove(store: Store, found: list[_Found], videos: set[str], only: Feature | None) -> None:
    """Record the removals in one shard, and then hide the removed videos' entries in each feature."""
    others = [held for held in found if only and held.feature.name in store.labels.keys() - {only.name}]
    elsewhere = {video for held in others for video in held.ids}
    with_file = {video for held in found if not held.feature.spec.imported for video in held.ids}
    entries, ids, sources = _one_per_origin(found, videos)
    entries["generation"] = generation = store.new_generation()
    # The names let the same filter run again when no video has its column any more.
    columns = Metadata(store).names_among(videos)
    details = [json.dumps({"has_file": has_file, "columns": columns}) for has_file in (False, True)]
    scopes = [scope_of(only) if only and video in elsewhere else WHOLE_STORE for video in ids]
    record_removals(store, entries, scopes, ids=ids, sources=sources, details=[details[v in with_file] for v in ids])
    finish_removals(store)
    for held in found:
        is_meant = only is None or held.feature.name == only.name
        if lost := [entry for entry in held.lost if is_meant or entry.identity.id in videos - elsewhere]:
            removals = [
                Entry(Kind.REMOVED, generation, entry.identity, entry.source, state=entry.state) for entry in lost
            ]
            write_shard(held.feature.folder, held.feature.spec, removals, new_run_name())
        if is_meant and len(held.refused):
            with suppress(FileNotFoundError):  # the failure then stays listed until its file is stored
                hide_entries(held.feature, held.refused)


def _one_per_origin(found: list[_Found], videos: set[str]) -> tuple[np.ndarray, list[str], list[str]]:
    """Return the record, id and source of each origin of these videos: the newest that knows the file's content."""
    entries = np.concatenate([held.entries for held in found])
    ids, sources = [video for held in found for video in held.ids], [path for held in found for path in held.sources]
    is_imported = np.repeat([held.feature.spec.imported for held in found], [len(held.entries) for held in found])
    entries["fingerprint"][is_imported] = 0  # that of the rows, and not of a file
    order = np.lexsort((-entries["generation"], entries["kind"] == Kind.FAILED, is_imported, entries["origin"]))
    chosen = [n for n in order[np.unique(entries["origin"][order], return_index=True)[1]].tolist() if ids[n] in videos]
    return entries[chosen], [ids[n] for n in chosen], [sources[n] for n in chosen]
