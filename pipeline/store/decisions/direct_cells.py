"""Setting the cells of videos and shots by id, whatever was read before. docs/internals.md, "Columns and corrections".

A video whose cells change gets one direct entry with all cells of its line. The entry's `origin` stands for the video
and exactly those columns, so it replaces only an entry of which it outranks every cell, and no job can lose another's.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from framebank.pipeline.formats.whole_tables import TEXT, WholeTable, changed_where, may_hold
from framebank.pipeline.remote.credentials import without_credentials
from framebank.pipeline.sequences import run_bounds
from framebank.pipeline.store.decisions.cell_tables import flags, text
from framebank.pipeline.store.decisions.corrections import column_entries, direct_details, headings_digest, paired
from framebank.pipeline.store.decisions.metadata import Metadata, shot_origins
from framebank.pipeline.store.format.shard_writing import EntryTable
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.video_ids import digests_of, origins_of

# A search reads the columns of a whole shard for one hit, so these shards are small.
_ENTRIES_PER_SHARD = 40_000
_CONTROL = re.compile(r"[\x00-\x1f]")


class Subjects(NamedTuple):
    """The videos and shots that a table's lines are about. Shots of several videos can share an id, and so a line."""

    lines: np.ndarray
    origins: np.ndarray
    id_digests: np.ndarray
    video_origins: np.ndarray
    """For a shot, its video's origin, and otherwise 0."""
    video_digests: np.ndarray

    @classmethod
    def of(cls, store: Store, ids: pa.Array, id_digests: np.ndarray) -> "Subjects":
        origins = origins_of(store, id_digests)
        lines, others = np.flatnonzero(origins >= 0), np.flatnonzero(origins < 0)
        videos = lines, origins[lines], id_digests[lines], np.zeros(len(lines), np.int64), id_digests[lines]
        features = [feature for feature in store.video_features() if feature.spec.shots] if len(others) else []
        if not features:
            return cls(*videos)
        line_of, pairs = dict(zip(ids.take(others).to_pylist(), others.tolist(), strict=True)), []
        for feature in features:
            numbers, names = feature.shot_rows(line_of.keys())
            pairs.append([np.fromiter(map(line_of.get, names), np.int64, len(names)), feature.id_digests()[numbers]])
        lines, video_digests = np.concatenate(pairs, axis=1)
        firsts = np.unique(paired(lines, video_digests), return_index=True)[1]
        firsts = firsts[np.argsort(lines[firsts])]
        lines, video_digests = lines[firsts], video_digests[firsts]
        of_videos = origins_of(store, video_digests)
        shots = lines, shot_origins(of_videos, id_digests[lines]), id_digests[lines], of_videos, video_digests
        return cls(*map(np.concatenate, zip(videos, shots, strict=True)))


def one_line_each(table: WholeTable) -> tuple[WholeTable, np.ndarray, dict[str, str]]:
    """Drop the credentials in URLs, and join the lines that have one id. Also return the digests of the ids.

    Ids whose lines give one column several values are left out, and returned with that column.
    """
    cells = table.cells | {
        name: changed_where(column, pc.match_substring_regex(column, "://"), without_credentials)
        for name, column in table.cells.items()
        if may_hold(column, b"/")
    }
    table, id_digests = table._replace(cells=cells), digests_of(table.ids.to_pylist())
    if np.diff(np.sort(id_digests)).all():
        return table, id_digests, {}
    order = np.argsort(id_digests, kind="stable")
    bounds = run_bounds(id_digests[order])
    firsts, counts = order[bounds[:-1]], np.diff(bounds)
    in_order = np.argsort(firsts)
    joined, disputed = table.take(firsts[in_order]), dict[int, str]()
    for name, column in cells.items():
        # Only where lines differ is there anything to join.
        ordered, of_first = column.take(order), column.take(firsts.repeat(counts))
        is_same = flags(pc.equal(ordered, of_first)) | flags(pc.and_(ordered.is_null(), of_first.is_null()))
        differs = np.logical_or.reduceat(~is_same, bounds[:-1])[in_order]
        groups = pa.LargeListArray.from_arrays(bounds, ordered).take(in_order[differs]).to_pylist()
        values = [set(filter(None, group)) for group in groups]
        disputed |= {
            n: name for n, of_id in zip(np.flatnonzero(differs).tolist(), values, strict=True) if len(of_id) > 1
        }
        texts = [min(of_id, default="") for of_id in values]
        joined.cells[name] = pc.replace_with_mask(joined.cells[name], differs, pa.array(texts, TEXT))
    kept = np.delete(np.arange(len(firsts)), list(disputed))
    return (
        joined.take(kept),
        id_digests[firsts[in_order[kept]]],
        {joined.ids[n].as_py(): c for n, c in disputed.items()},
    )


class DirectCells:
    """What a table changes in one snapshot of the columns."""

    def __init__(self, metadata: Metadata, table: WholeTable, subjects: Subjects) -> None:
        if not np.array_equal(subjects.lines, np.arange(len(table.ids))):
            table = table.take(subjects.lines)
        now = metadata.table_with_cleared(subjects.origins, subjects.id_digests, enough=table.cells)
        present = {name: now[name].combine_chunks() for name in now.column_names}
        self.new_columns = []
        """The columns that the store did not have."""
        for name in [name for name in table.cells if name not in present]:
            if (spelling := metadata.spelling_of(name)) is None:
                self.new_columns.append(name)
            elif spelling not in table.cells:
                table = table._replace(cells={spelling if n == name else n: cells for n, cells in table.cells.items()})
        if table.is_listed and subjects.video_origins.any():
            table = table._replace(cells=_without_inherited(metadata, table.cells, present, subjects))
        self._subjects, self._ids, self._cells = subjects, table.ids, dict[str, pa.Array]()
        self.counts: dict[str, int] = {}
        """For each column, in how many videos and shots it changes."""
        is_changed = np.zeros(len(table.ids), bool)
        for name, cells in _with_known_headings(table.cells, present).items():
            old = present.get(name, pa.nulls(len(cells), TEXT))
            differs = flags(pc.not_equal(cells, old.fill_null("")))
            is_changed |= differs
            self.counts |= {name: int(differs.sum())} if differs.any() else {}
            # A cell that never was needs no clearing.
            self._cells[name] = pc.if_else(pc.and_(pc.equal(cells, ""), old.is_null()), text(None), cells)
        self._changed = np.flatnonzero(is_changed)
        self.ids: list[str] = self._ids.take(self._changed).to_pylist()
        """The ids of the videos and shots that change."""

    def entries(self, generation: int) -> Iterator[EntryTable]:
        """Yield the content of each shard that is to be written."""
        subjects = self._subjects
        for first in range(0, len(self._changed), _ENTRIES_PER_SHARD):
            rows = self._changed[span := slice(first, first + _ENTRIES_PER_SHARD)]
            cells = {name: column.take(rows) for name, column in self._cells.items()}
            entries = column_entries(subjects.origins[rows], subjects.id_digests[rows])
            headings = sum(flags(column.is_valid()) * headings_digest([name]) for name, column in cells.items())
            entries["origin"] = paired(entries["claimed"], np.asarray(headings))
            entries["stamp"] = subjects.video_origins[rows]
            entries["generation"] = entries["mtime_ns"] = generation
            details = [direct_details(generation)] * len(rows)
            yield EntryTable(entries, {"ids": self.ids[span], "metadata": _as_json(cells), "details": details})


def _without_inherited(
    metadata: Metadata, given: dict[str, pa.Array], own: dict[str, pa.Array], subjects: Subjects
) -> dict[str, pa.Array]:
    """Leave out the cells that a list of shots shows only because their videos have them, so that they follow those."""
    origins = np.where(subjects.video_origins, subjects.video_origins, -1)
    of_videos, cells = metadata.table(origins, subjects.video_digests, given), dict(given)
    for name in of_videos.column_names:
        is_inherited = flags(pc.equal(given[name], of_videos[name]))
        if name in own:
            is_inherited &= ~flags(pc.not_equal(own[name], ""))
        cells[name] = pc.if_else(is_inherited, text(None), given[name])
    return cells


def _with_known_headings(given: dict[str, pa.Array], present: dict[str, pa.Array]) -> dict[str, pa.Array]:
    """Move each cell to the column that its video has, if only the letter case of their headings differs."""
    cells = dict(given)
    for name in given:
        for known in (known for known in present if known != name and known.casefold() == name.casefold()):
            moves = flags(present[known].is_valid()) & flags(cells[name].is_valid())
            if name in present:
                moves &= flags(present[name].is_null())
            if known in cells:
                moves &= flags(cells[known].is_null())
            cells[known] = pc.if_else(moves, cells[name], cells.get(known, text(None)))
            cells[name] = pc.if_else(moves, text(None), cells[name])
    return cells


def _with_escaped_controls(cell: str) -> str:
    return _CONTROL.sub(lambda control: json.dumps(control[0])[1:-1], cell)


def _as_json(cells: dict[str, pa.Array]) -> list[str]:
    """Write each row's cells, of which it has at least one, as a JSON object."""
    items = []
    for name, column in cells.items():
        if may_hold(column, b'"\\' + bytes(range(0x20))):
            column = pc.replace_substring(pc.replace_substring(column, "\\", "\\\\"), '"', '\\"')
            column = changed_where(column, pc.match_substring_regex(column, _CONTROL.pattern), _with_escaped_controls)
        items.append(pc.binary_join_element_wise(text(f'{json.dumps(name)}: "'), column, text('"'), text("")))
    joined = pc.binary_join_element_wise(*items, text(", "), null_handling="skip")
    return pc.binary_join_element_wise(text("{"), joined, text("}"), text("")).to_pylist()
