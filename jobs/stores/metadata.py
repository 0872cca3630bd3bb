"""The job that sets the columns of videos and shots by id."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from framebank.errors import FramebankError
from framebank.options.definition import takes
from framebank.options.stores import MetadataOptions
from framebank.pipeline.formats.whole_tables import WholeTable, of_data_frame, of_mapping, read_whole
from framebank.pipeline.store.changes import end_run
from framebank.pipeline.store.decisions.direct_cells import DirectCells, Subjects, one_line_each
from framebank.pipeline.store.decisions.metadata import Metadata, shot_origins
from framebank.pipeline.store.decisions.removals import ONE_SHOT, WHOLE_STORE, Removals, hide_entries
from framebank.pipeline.store.feature import first_of, some_of
from framebank.pipeline.store.format.listing import new_run_name
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.id_lists import rereadable
from framebank.pipeline.store.job_remarks import counted
from framebank.pipeline.store.spec import COLUMNS
from framebank.pipeline.store.store import Label, Store
from framebank.pipeline.store.upkeep.unfinished_writes import settle

log = logging.getLogger("framebank")
_UNKNOWN = "no video or shot has this id"
_DISPUTED = 'several lines disagree on `{}`; keep one, or write a list as ["one", "two"]'


@dataclass(frozen=True)
class MetadataReport:
    """What `set_metadata` has done."""

    run: str | None
    """The run's name, or None after a dry run."""
    relabelled: list[str]
    """The ids of the videos and shots whose cells changed."""
    columns: dict[str, int]
    """For each column, in how many of them it changed."""
    unchanged: int
    """How many had their cells already."""
    removed: list[str]
    """The ids that were passed over, since they are of removed videos or shots."""
    failed: list[dict[str, str]]
    """The `id` and the `error` for each id that is unknown, or whose lines disagree."""
    new_columns: list[str]
    """Those of `columns` that the store did not have, as after a mistyped heading."""

    @property
    def changed(self) -> bool:
        return bool(self.relabelled)

    def summary(self) -> str:
        """Return the line that the command prints at its end."""
        text = "changed " if self.run else "would change "
        if self.changed:
            text += f"{_listed(list(self.columns), 'column')} of {_listed(self.relabelled, 'id')}"
        else:
            text += "nothing"
        text += f"; {self.unchanged:,} already set" if self.unchanged else ""
        text += f"; passed over {_listed(self.removed, 'removed id')}" if self.removed else ""
        text += f"; {_listed(self.new_columns, 'new column')}" if self.new_columns else ""
        for error in dict.fromkeys(failure["error"] for failure in self.failed):
            ids = [failure["id"] for failure in self.failed if failure["error"] == error]
            text += f"; failed for {_listed(ids, 'id')}: {error}"
        return text

    def as_json(self) -> dict[str, Any]:
        """Return what the command prints as JSON."""
        return {"run": self.run, "changed": self.changed, "dry_run": self.run is None} | vars(self)


@takes(MetadataOptions)
def set_metadata(options: MetadataOptions) -> MetadataReport:
    """Set each cell of a table for the video or shot with its `id`. An empty cell clears its column; others stay.

    `table` is a file, a mapping from id to cells, or a table of pyarrow, pandas or Polars. Unknown ids are listed in
    `failed`, and raise if no id is known. What is set holds when an older manifest or export is read again.
    """
    store, run = Store(options.store), None if options.dry_run else new_run_name()
    table, id_digests, disputed = one_line_each(_read(options.table))
    if len(table.ids) and not table.cells:
        log.warning("the table has no columns besides its ids")
    if run:
        settle(store)
    subjects = Subjects.of(store, table.ids, id_digests)
    absent = np.flatnonzero(np.bincount(subjects.lines, minlength=len(id_digests)) == 0)
    is_removed = np.isin(id_digests[absent], _removals(store)["id_digest"])
    removed, unknown = (table.ids.take(absent[which]).to_pylist() for which in (is_removed, ~is_removed))
    if unknown and len(unknown) == len(id_digests):
        raise FramebankError(f"{store.path}: lacks {some_of(unknown)}, which are all that the table has")
    cells = DirectCells(Metadata(store), table, subjects)
    if run:
        if cells.ids:
            generation, folder = store.new_generation(), store.claim(Label(COLUMNS)).folder
            for entries in cells.entries(generation):
                write_shard(folder, COLUMNS, entries, run)
            _hide_if_removed(store, generation)
        store.refresh()
        end_run(store, run)
    failed = [{"id": name, "error": _UNKNOWN} for name in unknown]
    failed += [{"id": name, "error": _DISPUTED.format(column)} for name, column in disputed.items()]
    unchanged, new_columns = len(subjects.lines) - len(cells.ids), [n for n in cells.new_columns if n in cells.counts]
    return MetadataReport(run, cells.ids, cells.counts, unchanged, removed, failed, new_columns)


def _read(table: Any) -> WholeTable:
    if isinstance(table, str | os.PathLike):
        with rereadable(Path(table)) as path:
            return read_whole(path)
    return of_mapping(table) if isinstance(table, Mapping) else of_data_frame(table)


def _removals(store: Store) -> np.ndarray:
    """Return the entries of the removals from the whole store. A shot's has its `shot_origins` as `claimed`."""
    feature = Removals(store).feature
    entries = feature.entries[feature.first_entries]
    is_shot = entries["shots_digest"] == ONE_SHOT
    entries["claimed"][is_shot] = shot_origins(entries["claimed"][is_shot], entries["id_digest"][is_shot])
    return entries[is_shot | (entries["shots_digest"] == WHOLE_STORE)]


def _hide_if_removed(store: Store, generation: int) -> None:
    """Hide the cells of this generation whose videos or shots another job has removed without seeing them."""
    known = _removals(store)["generation"]
    while True:
        store.refresh()
        removals = _removals(store)
        if not len(origins := removals["claimed"][~np.isin(removals["generation"], known)]):
            return
        feature = Metadata(store).feature
        positions = feature.first_entries[feature.generations == generation]
        is_gone = np.isin(feature.entries["claimed"][positions], origins)
        is_gone |= np.isin(feature.entries["stamp"][positions], origins)
        try:
            return hide_entries(feature, positions[is_gone]) if is_gone.any() else None
        except FileNotFoundError:  # a compaction has replaced a shard
            continue


def _listed(names: list[str], noun: str) -> str:
    return f"{counted(len(names), noun)} ({first_of(names[:1000], len(names))})"
