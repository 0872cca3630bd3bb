"""Storing what tables say about videos, as their columns."""

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from framebank.pipeline.formats.cells import values_in
from framebank.pipeline.store.corrections import Cell, Line, apply, newest_cells
from framebank.pipeline.store.entries import Entry, next_generation
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.metadata import VIDEOS_AT_ONCE, Metadata
from framebank.pipeline.store.remarks import Remarks
from framebank.pipeline.store.spec import COLUMNS
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.videos import digests_of


def column_updates(
    store: Store, videos: Iterable[Sequence[Line]], remarks: Remarks, overrules: bool = False
) -> Iterator[Entry]:
    """Yield the entries that record new lines, and remark on the videos that `store` already has.

    `videos` has for each video the line of each table, in the order of reading. If they `overrule`, no correction
    outranks them.
    """
    stream, changed = iter(videos), Counter[str]()
    if (first := next(stream, None)) is None:
        return
    stream = itertools.chain([first], stream)
    # Planning can take hours, so the columns are read anew.
    stored = store.with_spec(COLUMNS)
    metadata = Metadata(store, Feature(store.path / COLUMNS.name, COLUMNS, stored.shards))
    generation = next_generation(metadata.feature.highest_generation)
    while group := list(itertools.islice(stream, VIDEOS_AT_ONCE)):
        origins = np.array([lines[0].origin for lines in group], np.int64)
        is_stored = np.zeros(len(group), bool)
        for feature in store.video_features():
            is_stored |= feature.numbers_of_origins(origins) >= 0
        entries = metadata.entries_of(origins, digests_of(lines[0].video for lines in group))
        # This spares a rerun from reading any text.
        new = [
            n
            for n, (lines, numbers) in enumerate(zip(group, entries, strict=True))
            if not (len(lines) == len(numbers) == 1 and metadata.last_line(numbers[0]) == lines[0].fingerprint)
        ]
        for position, histories in zip(new, metadata.histories([entries[n] for n in new]), strict=True):
            lines, entries_by_key, outranked = group[position], dict[int, Entry](), False
            before = newest_cells(histories)
            for turn, line in enumerate(lines):
                outcome = apply(line._replace(as_of=line.as_of + turn), histories, overrules)
                outranked |= bool(outcome.outranked)
                if history := outcome.history:
                    histories = [*(other for other in histories if other.headings != history.headings), history]
                    fingerprint = 0 if outcome.outranked else line.fingerprint
                    entry = history.entry(
                        line.video, line.origin, max(generation, line.as_of + len(lines)), fingerprint
                    )
                    entries_by_key[entry.identity.origin] = entry
            yield from entries_by_key.values()
            if is_stored[position] and (names := _differing(before, newest_cells(histories))):
                changed.update(names)
                remarks.relabelled.add(lines[0].video)
            if outranked:
                remarks.corrected.add(lines[0].video)
    remarks.changed_columns = dict(changed)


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
