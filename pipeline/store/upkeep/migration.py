"""Bringing the columns and removals of formats 1 and 2 into format 3.

Each new entry follows from an old one alone, generation included, so migrations can be killed, or run side by side.
"""

import json
from contextlib import suppress
from dataclasses import replace

import numpy as np

from framebank.pipeline.store.decisions.corrections import History
from framebank.pipeline.store.decisions.removals import WHOLE_STORE, record_removals, removal_key
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Entry, Kind
from framebank.pipeline.store.format.listing import new_run_name
from framebank.pipeline.store.format.receipts import lost_entries
from framebank.pipeline.store.format.shard_writing import entry_table, write_shard
from framebank.pipeline.store.spec import COLUMNS, REMOVALS
from framebank.pipeline.store.store import RUNS, Store
from framebank.pipeline.store.video_ids import digests_of, origins_of

_ENTRIES_PER_SHARD = 50_000
_FILE_FIELDS = ["size", "mtime_ns", "fingerprint", "sampled", "clip_start", "clip_end"]


def migrate(store: Store) -> None:
    """Migrate what is still in an earlier format, and refresh `store` if there was any."""
    try:
        _migrate_removals(store)
    except FileNotFoundError:  # a compaction has replaced a shard
        store.refresh()
        migrate(store)
    _migrate_columns(store)


def _migrate_columns(store: Store) -> None:
    """Give the columns that format 2 kept under an id to the video that has the id now."""
    feature = store.with_spec(COLUMNS)
    # Asking the entries first spares each writer a sort of them.
    numbers = np.array([] if feature.entries["claimed"].all() else feature.find("claimed", 0), int)
    if not len(numbers):
        return
    lost = {entry.identity.id: entry.identity.origin for other in store.features for entry in lost_entries(other)}
    for first in range(0, len(numbers), _ENTRIES_PER_SHARD):
        old_entries, entries = list(filter(None, feature.locations(numbers[first : first + _ENTRIES_PER_SHARD]))), []
        origins = origins_of(store, digests_of(old.identity.id for old in old_entries))
        for old, origin in zip(old_entries, origins.tolist(), strict=True):
            entries.append(Entry(Kind.REMOVED, old.generation + 1, old.identity, ""))
            origin = lost.get(old.identity.id, -1) if origin < 0 else origin
            if origin >= 0 and (history := History.of(old.generation, old.metadata, "", old.source)).cells:
                entries.append(history.entry(old.identity.id, origin, old.generation + 1))
        if entries:
            write_shard(feature.folder, feature.spec, entries, new_run_name())
    store.refresh()


def _migrate_removals(store: Store) -> None:
    """Record the videos that were removed before removals were recorded, so that they stay removed too.

    Formats 1 and 2 wrote the same entry to forget a failure, and only the runs' reports tell the two cases apart.
    """
    features = list(store.video_features())
    found = {feature: removals for feature in features if (removals := _unrecorded(store, feature, features))}
    if not found:
        return
    failures, removed = _reported_failures(store), dict[int, tuple[Entry, np.ndarray, bool]]()
    for feature, removals in found.items():
        earlier = _outranked_rows(feature, removals)
        forgotten = [entry for entry in removals if entry.source in failures and entry.identity.origin not in earlier]
        if forgotten:
            marked = [replace(e, generation=e.generation + 1, error=failures[e.source]) for e in forgotten]
            write_shard(feature.folder, feature.spec, marked, new_run_name())
        for entry in set(removals) - set(forgotten):
            table = entry_table([entry])
            if (rows := earlier.get(entry.identity.origin)) is not None and not feature.spec.imported:
                table[_FILE_FIELDS] = rows[_FILE_FIELDS]
            removed.setdefault(entry.identity.origin, (entry, table, not feature.spec.imported))
    if removed:
        entries, tables, have_files = zip(*removed.values(), strict=True)
        record_removals(
            store,
            np.concatenate(tables),
            [WHOLE_STORE] * len(tables),
            ids=[entry.identity.id for entry in entries],
            sources=[entry.source for entry in entries],
            details=[json.dumps({"has_file": has_file}) for has_file in have_files],
        )
    store.refresh()


def _unrecorded(store: Store, feature: Feature, features: list[Feature]) -> list[Entry]:
    """Return a feature's removals in the earlier formats, which say nothing of the file, unless they are recorded."""
    positions = feature.catalogue.removals
    positions = positions[feature.entries["fingerprint"][positions] == 0]
    for other in features:
        positions = positions[other.numbers_of_origins(feature.entries["origin"][positions]) < 0]
    keys = [removal_key(origin, WHOLE_STORE) for origin in feature.entries["origin"][positions].tolist()]
    positions = positions[~np.isin(keys, store.with_spec(REMOVALS).entries["origin"])] if keys else positions
    # A forgotten failure has its cause, and a head's embedding no source.
    return [entry for entry in map(feature.entry_at, positions) if entry.source and not entry.error]


def _outranked_rows(feature: Feature, removals: list[Entry]) -> dict[int, np.void]:
    """Return, by origin, the fields of each removed video's newest entry with rows, if no compaction has dropped it."""
    origins = [entry.identity.origin for entry in removals]
    rows = feature.entries[(feature.entries["kind"] == Kind.ROWS) & np.isin(feature.entries["origin"], origins)]
    return {int(fields["origin"]): fields for fields in rows[np.argsort(rows["generation"])]}


def _reported_failures(store: Store) -> dict[str, str]:
    """Return the cause of each failure that a run has reported, by its source."""
    failures: dict[str, str] = {}
    for name in (store.path / RUNS).names():
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            report = json.loads((store.path / RUNS / name).read_bytes())
            failures |= {failure["source"]: failure["error"] for failure in report["failures"]}
    return failures
