"""The job that follows the videos' files to a new mount or bucket."""

import logging
import os
from collections.abc import Iterator

import numpy as np

from framebank.errors import FramebankError, UsageError
from framebank.options.definition import takes
from framebank.options.stores import RelocateOptions
from framebank.pipeline.planning.journal import DryJournal, Journal
from framebank.pipeline.planning.relocating import Relocation, Relocator
from framebank.pipeline.planning.stored_files import videos_named
from framebank.pipeline.sources.prefixes import Prefix, common_prefixes
from framebank.pipeline.store.changes import end_run
from framebank.pipeline.store.decisions.removals import Removals
from framebank.pipeline.store.format.listing import new_run_name
from framebank.pipeline.store.job_remarks import MAX_LISTED, counted
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.upkeep.compaction import tidy
from framebank.pipeline.store.upkeep.unfinished_writes import settle

log = logging.getLogger("framebank")

COMMIT_SECONDS = 10
_SHOWN_PREFIXES = 10


@takes(RelocateOptions)
def relocate(options: RelocateOptions) -> Relocation:
    """Give the videos whose paths lie below `old` the same paths below `new`, if the files there are the same.

    A video whose file is absent or differs keeps its path, is listed in `failed`, and raises nothing.
    The same call resumes a run that was killed. docs/store.md has the rules.
    """
    if not (os.fspath(options.old) and os.fspath(options.new)):
        raise UsageError("the old and the new place must each be a folder, a file or a URL, and one is empty")
    old, new = Prefix(os.fspath(options.old)), Prefix(os.fspath(options.new))
    if old.path == new.path:
        raise UsageError(f"{old}: is both the old and the new place")
    store, run = Store(options.store), new_run_name()
    if not options.dry_run:
        settle(store)
    ids = selected_ids(store, options.ids, options.where, may_be_empty=True)
    ids = ids and videos_named(store, ids)
    outcome = Relocation(None if options.dry_run else run)
    journal = (DryJournal if options.dry_run else Journal)(store, [], run, COMMIT_SECONDS)
    while True:
        try:
            try:
                _relocate(Relocator(store, _as_stored(store, old, new), new, ids, journal), outcome)
            finally:
                journal.commit()
            break
        except FileNotFoundError:  # a compaction has replaced a shard
            if all(feature.is_current() for feature in store.all_features):
                raise
            store.refresh()
            outcome = Relocation(None) if options.dry_run else Relocation(run, outcome.moved, outcome.partly_checked)
    if not options.dry_run:
        for feature in journal.written_to:
            tidy(feature, run, others_too=True)
        store.refresh()
        end_run(store, run)
    return outcome


def _relocate(relocator: Relocator, outcome: Relocation) -> None:
    for failure in relocator.videos(outcome):
        if len(outcome.failed) <= MAX_LISTED:
            log.warning("failed: %s: %s", failure["source"], failure["error"])
    relocator.records(outcome)


def _as_stored(store: Store, old: Prefix, new: Prefix) -> Prefix:
    """Return the old prefix as the store spells it, or raise if neither prefix holds a path that it has or had."""
    for spelling in (old, old.resolved()):
        if spelling.path != new.path and any(map(spelling.holds, _paths(store, former_too=True))):
            return spelling
    if any(map(new.holds, _paths(store, former_too=False))):
        return old
    prefixes = common_prefixes(set(_paths(store, former_too=False))).most_common(_SHOWN_PREFIXES)
    shown = ", ".join(f"{prefix} ({counted(count, 'file')})" for prefix, count in prefixes)
    raise FramebankError(
        f"{store.path}: has no video below {old}; " + (f"its files are in {shown}" if shown else "it knows no file")
    )


def _paths(store: Store, former_too: bool) -> Iterator[str]:
    """Yield the paths of the stored videos' files, or those of all entries."""
    for feature in (*store.extracted_features, Removals(store).feature):
        places = feature.catalogue.locations
        current = np.append(places[feature.entries["stamp"][places] != 0], feature.catalogue.failures)
        yield from feature.texts_at("sources", np.arange(len(feature.entries)) if former_too else current)
