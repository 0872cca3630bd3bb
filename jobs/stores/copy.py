"""The job that merges a store, or part of it, into another."""

import itertools
import logging
import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from framebank.errors import FramebankError, UsageError
from framebank.options.definition import takes
from framebank.options.stores import CopyOptions
from framebank.pipeline.filters.conditions import parse_where
from framebank.pipeline.sequences import run_bounds
from framebank.pipeline.shots.tables import AUTO
from framebank.pipeline.store.backends.paths import LocalPath, StorePath, require_writable, store_path
from framebank.pipeline.store.changes import end_run
from framebank.pipeline.store.copying.links import write_links
from framebank.pipeline.store.copying.parts import Effect, Part
from framebank.pipeline.store.copying.planning import Plan, plan
from framebank.pipeline.store.copying.prefixes import Prefix
from framebank.pipeline.store.copying.retired_features import may_be_retired
from framebank.pipeline.store.copying.settled_views import settled_view
from framebank.pipeline.store.copying.transfer import Transfer
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.decisions.removals import WHOLE_STORE, Removals, finish_removals
from framebank.pipeline.store.feature import first_of, some_of
from framebank.pipeline.store.format.listing import new_run_name
from framebank.pipeline.store.id_lists import read_ids
from framebank.pipeline.store.job_remarks import counted
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.store import Label, Store
from framebank.pipeline.store.upkeep.across_features import hide_outdated_rows
from framebank.pipeline.store.upkeep.retiring import retire_feature
from framebank.pipeline.store.upkeep.unfinished_writes import settle
from framebank.pipeline.store.video_ids import digests_of, origins_of
from framebank.spelling import option

log = logging.getLogger("framebank")

_OUTCOMES = ("added", "extended", "replaced", "relabelled", "moved", "removed")
# A copy is planned anew when a compaction takes a shard from under it.
_ATTEMPTS = 20
_LAPSED = "no longer passes the filter, but is still in the target as it was; remove it there"


@dataclass
class Copied:
    """What `copy` has changed in the target. The ids are those that the videos have there, sorted."""

    run: str | None
    """None for a dry run."""
    changed: bool = False
    added: list[str] = field(default_factory=list)
    extended: list[str] = field(default_factory=list)
    """Stored videos that got rows in one more feature or step."""
    replaced: list[str] = field(default_factory=list)
    relabelled: list[str] = field(default_factory=list)
    """Stored videos, and shots of them, whose columns were written."""
    moved: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    """Videos and shots, also those that left only one feature."""
    removed_features: list[str] = field(default_factory=list)
    failed: list[dict[str, str]] = field(default_factory=list)
    """What the source has lost or cannot read, or no longer passes: an `id` or a shard as `source`, and the `error`."""
    kept_out: int = 0
    """How many videos the target's own removals keep out."""
    rows: int = 0

    def summary(self) -> str:
        """Return the line that the command prints at its end."""
        is_dry = self.run is None
        text = f"{'would copy' if is_dry else 'copied'} {counted(len(self.added), 'new video')}"
        text += f" ({counted(self.rows, 'row')} in all)" if self.rows else ""
        text = text if self.changed or self.failed else "nothing is new"
        for name in _OUTCOMES[1:]:
            ids = getattr(self, name)
            text += f"; {len(ids):,} {name} ({first_of(ids, len(ids))})" if ids else ""
        text += f"; removed {', '.join(self.removed_features)}" if self.removed_features else ""
        text += f"; {self.kept_out:,} kept out by the target's removals" if self.kept_out else ""
        return text + (f"; {len(self.failed):,} failed" if self.failed else "")

    def as_json(self) -> dict[str, Any]:
        lists = {name: getattr(self, name) for name in (*_OUTCOMES, "removed_features", "failed")}
        counts = {name: len(ids) for name, ids in lists.items()} | {"kept_out": self.kept_out, "rows": self.rows}
        return {"run": self.run, "dry_run": self.run is None, "changed": self.changed, **lists, "counts": counts}


@takes(CopyOptions)
def copy(options: CopyOptions) -> Copied:
    """Copy the videos of `store` to the store `to`, with all their features, columns, shots, paths and removals.

    Only what is new there is copied, so the same call finishes a killed one. `store` is only read.
    """
    prefix, source_path, target_path = Prefix.parse(options.prefix), store_path(options.store), _target_of(options)
    _require_apart(source_path, target_path)
    run = None if options.dry_run else new_run_name()
    transfer, named = Transfer(prefix, run), None
    for attempt in range(1, _ATTEMPTS + 1):
        with ExitStack() as stack:
            source = stack.enter_context(settled_view(source_path))
            named = read_ids(options.ids, source, may_be_empty=True) if named is None else named
            selected = _selected(source, named, options)
            target = _writable(target_path) if run else stack.enter_context(settled_view(target_path, True))
            try:
                planned = plan(
                    source, target, prefix, selected, parse_where(options.where).texts if named is None else ()
                )
                if _carry_out(planned, source, target, transfer, prefix, run):
                    break
            except FileNotFoundError:
                if attempt == _ATTEMPTS:
                    raise
    if run:
        _settle_after(target, run, transfer.entry_count > 0)
    # After the rows, since the feature that takes over may have come with them.
    retired = [name for name in planned.retired if not run or _retire(target, name, run)]
    if run:
        end_run(target, run)
    return _outcome(run, planned, transfer, retired)


def _target_of(options: CopyOptions) -> StorePath:
    if not os.fspath(options.to).strip():
        raise UsageError(f"{option('to')} is empty; give the store to copy into")
    return store_path(options.to)


def _require_apart(source: StorePath, target: StorePath) -> None:
    one, other = (os.path.realpath(p) if isinstance(p, LocalPath) else str(p) for p in (source, target))
    is_same = one == other
    with suppress(OSError):  # a second mount, or a disk that ignores letter case
        is_same |= os.path.samefile(one, other)
    if is_same:
        raise UsageError(f"{option('store')} and {option('to')} are one store, {source}")
    if f"{one}/".startswith(f"{other.rstrip('/')}/") or f"{other}/".startswith(f"{one.rstrip('/')}/"):
        raise UsageError(f"{source} and {target}: one store cannot be inside the other")


def _writable(path: StorePath) -> Store:
    target = Store(path, create=True)
    require_writable(path)
    settle(target)
    return target


def _selected(source: Store, named: set[str] | None, options: CopyOptions) -> np.ndarray | None:
    """Return the digests of the ids in the subset, or None for the whole store."""
    if absent := _no_videos(source, named or set()):
        features = (feature for feature in source.video_features() if feature.spec.shots)
        if shots := {shot for feature in features for shot in feature.videos_of(absent)}:
            raise UsageError(f"{source.path}: only whole videos are copied, and there are shots among {some_of(shots)}")
        # A list from an earlier day may name videos that have been removed since.
        if unknown := absent - Removals(source).among(absent, [WHOLE_STORE]):
            raise FramebankError(f"{source.path}: lacks {some_of(unknown)}. Nothing was copied")
    passed = selected_ids(source, None if named is None else named - absent, options.where, may_be_empty=True)
    if passed and options.where and Metadata(source).has_shots and (shots := _no_videos(source, passed)):
        names = first_of(shots, len(shots))
        log.warning("only whole videos are copied, so those of which just some shots pass (%s) are left out", names)
    return None if passed is None else digests_of(passed)


def _no_videos(store: Store, ids: set[str]) -> set[str]:
    """Return those of the ids that no video has, stored or failed."""
    return set(itertools.compress(ids, origins_of(store, digests_of(ids)) < 0)) if ids else set()


def _carry_out(
    planned: Plan, source: Store, target: Store, transfer: Transfer, prefix: Prefix, run: str | None
) -> bool:
    """Write decisions before rows, so that no kill leaves a video without them. Return False to be planned anew."""

    def folder_for(part: Part) -> StorePath:
        return target.claim(_label(source, target, part, prefix)).folder if run else target.path

    folders = [folder_for(part) if len(part.positions) else None for part in planned.rows]
    for part, folder in zip(planned.rows, folders, strict=True):
        if run and folder and folder.name != planned.names.get(part.feature.name, folder.name):
            return False  # another job has just taken the name, which is in the scopes of removals
    if run:
        write_links(target.path, planned.links)
    if len(planned.removals.positions):
        transfer.copy(planned.removals, folder_for(planned.removals))
        if run:  # a video that arrives may take the id of one that goes
            target.refresh()
            finish_removals(target)
    if len(planned.columns.positions):
        transfer.copy(planned.columns, folder_for(planned.columns))
    for part, folder in zip(planned.rows, folders, strict=True):
        if folder:
            transfer.copy(part, folder)
    return True


def _settle_after(target: Store, run: str, has_written: bool) -> None:
    """Bring the two stores' entries into agreement, and refresh the target."""
    target.refresh()
    # A store that this run alone has filled is as settled as the source was.
    if all(shard.path.name.startswith(run) for feature in target.all_features for shard in feature.shards):
        return
    hide_outdated_rows(target)
    if has_written:
        settle(target)
    target.refresh()


def _retire(target: Store, name: str, run: str) -> bool:
    if goes := name in target.all_labels and may_be_retired(target, target[name]):
        retire_feature(target, target[name], run)
    return goes


def _label(source: Store, target: Store, part: Part, prefix: Prefix) -> Label:
    """Return the label for a part's folder in the target, whose own hints stay."""
    label = source.all_labels[part.feature.name]
    known = next((known for known in target.all_labels.values() if known.spec == label.spec), None)
    hints = dict(label.hints)
    # A table of shots names the source's ids, which may be other videos' in the target.
    if (prefix or known) and hints.get("shots") != AUTO:
        hints.pop("shots", None)
    return Label(label.spec, hints | (known.hints if known else {}))


def _outcome(run: str | None, planned: Plan, transfer: Transfer, retired: list[str]) -> Copied:
    failed = list({tuple(failure.items()): failure for failure in planned.lost + transfer.failed}.values())
    for error in dict.fromkeys(failure["error"] for failure in failed):
        log.error("error: %s", error)
    if planned.lapsed:
        log.warning("%s: %s", some_of(planned.lapsed), _LAPSED)
        failed += [{"id": video, "error": _LAPSED} for video in planned.lapsed]
    copied = Copied(run, transfer.entry_count > 0, failed=failed, kept_out=planned.kept_out, rows=transfer.row_count)
    copied.removed_features, copied.changed = retired, copied.changed or bool(retired)
    copied.added = _sorted_once(transfer.ids[Effect.ADDED])
    if incomplete := {failure.get("id") for failure in failed}:
        copied.added = [video for video in copied.added if video not in incomplete]
    others = {name: set(transfer.ids[Effect[name.upper()]]) for name in _OUTCOMES[1:]}
    others["extended"] -= others["replaced"]
    for name, ids in others.items():
        # After a new plan, a video that this run has added counts as stored. An id can pass to a new video, though.
        setattr(copied, name, sorted(ids.difference(copied.added) if ids and name != "removed" else ids))
    return copied


def _sorted_once(ids: list[str]) -> list[str]:
    """Sort ids and drop repeats. They come in sorted stretches, which `sorted` is quick to merge."""
    values = np.array(sorted(ids), object)
    return list(values[run_bounds(values)[:-1]].tolist())
