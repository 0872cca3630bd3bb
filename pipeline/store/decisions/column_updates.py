"""Storing what tables say about videos, as their columns."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from framebank.pipeline.formats.metadata_cells import values_in
from framebank.pipeline.store.decisions.corrections import Cell, ExportedLines, Line, apply, newest_cells
from framebank.pipeline.store.decisions.metadata import NO_ENTRY, VIDEOS_AT_ONCE, Metadata
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Entry, next_generation
from framebank.pipeline.store.format.shard_writing import EntryTable
from framebank.pipeline.store.job_remarks import Remarks
from framebank.pipeline.store.spec import COLUMNS
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.video_ids import digests_of


def column_updates(
    store: Store, videos: Iterable[Sequence[Line]], remarks: Remarks, overrules: bool = False
) -> Iterator[Entry]:
    """Yield the entries that record new lines, and remark on the videos that `store` already has.

    `videos` has for each video the line of each table, in the order of reading. With `overrules`, the lines also
    replace later corrections.
    """
    stream, updater = iter(videos), None
    while group := list(itertools.islice(stream, VIDEOS_AT_ONCE)):
        updater = updater or _ColumnUpdater(store, remarks, overrules)
        yield from updater.entries(group)


def exported_column_updates(
    store: Store, batches: Iterable[ExportedLines], remarks: Remarks, overrules: bool
) -> Iterator[EntryTable]:
    """Yield for each batch of an export's lines the entries that store them, and remark as `column_updates` does."""
    return map(_ColumnUpdater(store, remarks, overrules).table, batches)


class _ColumnUpdater:
    """Compares lines with one snapshot of the columns."""

    def __init__(self, store: Store, remarks: Remarks, overrules: bool) -> None:
        self._store, self._remarks, self._overrules = store, remarks, overrules
        # Planning can take hours, so the columns are read anew.
        self._metadata = Metadata(store, Feature(store.path / COLUMNS.name, COLUMNS, store.with_spec(COLUMNS).shards))
        self._generation = next_generation(self._metadata.feature.highest_generation)
        self._spelt = functools.cache(self._metadata.spelling_of)
        remarks.changed_columns = {}

    def table(self, lines: ExportedLines) -> EntryTable:
        """Return the entries for these lines. Only a video that has other lines already needs its history."""
        sole = self._metadata.sole_entries(lines.origins, digests_of(lines.videos))
        (texts, fingerprints), is_later = lines.as_json(), sole != NO_ENTRY
        first = np.flatnonzero(~is_later)
        of_videos = lines.origins if lines.video_origins is None else lines.video_origins
        for n in first[self._are_stored(of_videos[first])].tolist():
            self._remark(lines.videos[n], [name for name, column in lines.cells.items() if column[n]])
        is_later[sole >= 0] = self._metadata.last_lines(sole[sole >= 0]) != fingerprints[sole >= 0]
        later = list(self.entries([[lines.line(n)] for n in np.flatnonzero(is_later).tolist()]))
        table = lines.first_entries(first, texts, fingerprints, self._generation)
        return EntryTable.joined([table, EntryTable.of(later)]) if later else table

    def entries(self, group: Sequence[Sequence[Line]]) -> Iterator[Entry]:
        """Yield the entries for these videos' lines."""
        metadata, origins = self._metadata, np.array([lines[0].origin for lines in group], np.int64)
        is_stored = self._are_stored(np.array([lines[0].video_origin or lines[0].origin for lines in group], np.int64))
        entries = metadata.entries_of(origins, digests_of(lines[0].video for lines in group))
        # This spares a rerun from reading any text.
        new = [
            n
            for n, (lines, numbers) in enumerate(zip(group, entries, strict=True))
            if not (len(lines) == len(numbers) == 1 and metadata.last_lines(numbers[0]) == lines[0].fingerprint)
        ]
        for position, histories in zip(new, metadata.histories([entries[n] for n in new]), strict=True):
            lines, entries_by_key, outranked = group[position], dict[int, Entry](), False
            before = newest_cells(histories)
            for turn, line in enumerate(lines):
                effect = apply(
                    line._replace(as_of=line.as_of + turn),
                    histories,
                    self._overrules,
                    str if line.is_exported else self._spelt,
                )
                outranked |= bool(effect.outranked)
                if history := effect.history:
                    histories = [*(other for other in histories if other.headings != history.headings), history]
                    fingerprint = 0 if effect.outranked else line.fingerprint
                    generation = max(self._generation, line.as_of + len(lines))
                    entry = history.entry(line.video, line.origin, generation, fingerprint, line.video_origin)
                    entries_by_key[entry.identity.origin] = entry
            yield from entries_by_key.values()
            if is_stored[position]:
                self._remark(lines[0].video, _differing(before, newest_cells(histories)))
            if outranked:
                self._remarks.corrected.add(lines[0].video)

    def _are_stored(self, origins: np.ndarray) -> np.ndarray:
        is_stored = np.zeros(len(origins), bool)
        for feature in self._store.video_features():
            is_stored |= feature.numbers_of_origins(origins) >= 0
        return is_stored

    def _remark(self, video: str, changed: list[str]) -> None:
        """Count the columns that have changed in a stored video."""
        for name in changed:
            self._remarks.changed_columns[name] = self._remarks.changed_columns.get(name, 0) + 1
        if changed:
            self._remarks.relabelled.add(video)


def _differing(before: Mapping[str, Cell], after: Mapping[str, Cell]) -> list[str]:
    return [name for name, cell in after.items() if cell.text != (before[name].text if name in before else "")]


def joined_cells(rows: Sequence[Mapping[str, str]]) -> Mapping[str, str]:
    """Make one row of a video's several. Cells that differ, such as its captions, become a JSON list."""
    if len(rows) == 1:
        return rows[0]
    joined = {}
    for name in dict.fromkeys(itertools.chain(*rows)):
        cells = list(dict.fromkeys(row[name] for row in rows if row.get(name)))
        values = [value for cell in cells for value in values_in(cell)]
        joined[name] = json.dumps(values, ensure_ascii=False) if len(cells) > 1 else "".join(cells)
    return joined
