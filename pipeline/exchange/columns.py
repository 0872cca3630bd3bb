"""Importing the columns of a Parquet export, as the texts that the sender has stored."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from framebank.arguments import Where
from framebank.pipeline.exchange.description import Description
from framebank.pipeline.exchange.provenance import SentVideos
from framebank.pipeline.exchange.reading.item_batches import Items, items_among
from framebank.pipeline.filters.conditions import Row, parse_where
from framebank.pipeline.sequences import run_bounds, taken
from framebank.pipeline.store.decisions.column_updates import exported_column_updates
from framebank.pipeline.store.decisions.corrections import ExportedLines
from framebank.pipeline.store.decisions.metadata import NO_ENTRY, VIDEOS_AT_ONCE, Metadata, shot_origins
from framebank.pipeline.store.format.shard_writing import in_shards, write_shard
from framebank.pipeline.store.job_remarks import Remarks
from framebank.pipeline.store.spec import COLUMNS
from framebank.pipeline.store.store import Label, Store
from framebank.pipeline.store.video_ids import digests_of

# A search reads the columns of a whole shard for one hit, so these shards are small.
_SHARD_BYTES = 16 << 20


class _Cells(NamedTuple):
    """The cells of videos, or the own cells of shots. A cleared cell is empty, and one that was never set is None."""

    videos: list[str]
    by_column: dict[str, list[str | None]]
    shots: list[str] | None = None


class ExportLines(NamedTuple):
    """Where an export's lines are, and whose they are."""

    path: Path
    description: Description
    table: str
    """The path that the user gave."""
    sent: SentVideos
    origins_of: Callable[[list[str]], np.ndarray]
    """Gives the origin under which each video is stored, or -1."""


def import_columns(
    export: ExportLines,
    store: Store,
    are_outdated: Callable[[np.ndarray], np.ndarray] | None,
    run: str,
    remarks: Remarks,
) -> None:
    """Store a Parquet export's columns for the videos that are stored.

    `are_outdated` tells from records of `SENT` which lines to pass over. Without it, the lines overrule everything.
    """
    description, metadata = export.description, Metadata(store)
    # An export without columns still clears those that an earlier one has brought.
    if description.get("format") != "parquet" or not (description.get("columns") or metadata):
        return
    now = store.new_generation()

    def lines_of(found: _Cells) -> ExportedLines:
        ids, cells = found.shots or found.videos, found.by_column or {"": [None] * len(found.videos)}
        of_videos, records = export.origins_of(found.videos), export.sent.of(digests_of(found.videos))
        origins, as_of = shot_origins(of_videos, ids) if found.shots else of_videos, records["columns_as_of"]
        is_kept = np.any([[text is not None for text in column] for column in cells.values()], 0)
        if len(bare := np.flatnonzero(~is_kept & (as_of > 0))):
            is_kept[bare] = metadata.sole_entries(origins[bare], digests_of(taken(ids, bare))) != NO_ENTRY
        is_kept &= (origins >= 0) & ~(are_outdated(records) if are_outdated else np.False_)
        if len(kept := np.flatnonzero(is_kept)) < len(ids):
            ids, cells = taken(ids, kept), {name: taken(column, kept) for name, column in cells.items()}
        # All exports of one sender count as one table, whatever their paths, so a later one updates an earlier one.
        pairs = zip(records["origin"][kept].tolist(), as_of[kept].tolist(), strict=True)
        tables = [f"{origin:x}" if at else export.table for origin, at in pairs]
        as_of, video_origins = np.where(as_of, as_of, now)[kept], of_videos[kept] if found.shots else None
        return ExportedLines(ids, origins[kept], cells, tables, as_of, video_origins)

    with_shots = description["spec"]["shots"] and ("shot_cells" in description or metadata.has_shots)
    batches = map(lines_of, _read_columns(export.path, description, with_shots))
    folder = functools.cache(lambda: store.claim(Label(COLUMNS)).folder)
    for entries in in_shards(exported_column_updates(store, batches, remarks, not are_outdated), _SHARD_BYTES):
        write_shard(folder(), COLUMNS, entries, run)


def passing_items(
    items: Iterator[Items], where: Where, path: Path, description: Description, store: Store
) -> Iterator[Items]:
    """Keep the items whose video passes `where`, by the export's columns if it has any, or else by the store's."""
    tests, names = parse_where(where), description.get("columns")
    rows = _rows(_read_columns(path, description)) if names else Metadata(store)
    bound = tests.bind(rows, path if names else store.path, lambda: names.values() if names else ())
    passes = bound.by_name()
    return items_among(items, lambda _, video: passes(video))


def _rows(batches: Iterator[_Cells]) -> Iterator[Row]:
    for videos, cells, _ in batches:
        for video, *texts in zip(videos, *cells.values(), strict=True):
            yield video, {name: text for name, text in zip(cells, texts, strict=True) if text is not None}


def _read_columns(path: Path, description: Description, with_shots: bool = False) -> Iterator[_Cells]:
    """Yield the cells of all videos, and perhaps of all shots, some at a time."""
    import pyarrow.parquet

    from framebank.pipeline.formats.typed_cells import texts_of

    names: dict[str, str] = description.get("columns", {})
    # What the description has for a video goes before what its first row shows.
    written = {name: dict(description.get("texts", {}).get(name, ())) for name in names.values()}
    for name, videos in description.get("cleared", {}).items():
        written[name] |= dict.fromkeys(videos, "")
    of_shots: dict[str, dict[str, dict[str, str]]] = description.get("shot_cells", {})
    last_video, last_shot = None, None
    with path.open("rb") as stream:
        file = pyarrow.parquet.ParquetFile(stream)
        headings = ["video", *["id"] * with_shots, *names]
        for batch in file.iter_batches(VIDEOS_AT_ONCE, columns=headings, use_threads=False):
            of_rows = list(map(str, batch["video"].to_pylist()))
            firsts = run_bounds(of_rows)[int(of_rows[0] == last_video) : -1]
            videos, last_video, cells = taken(of_rows, firsts), of_rows[-1], {}
            for heading, name in names.items():
                shown = texts_of(batch[heading].take(firsts)).to_pylist() if heading in batch.schema.names else ()
                texts = [(text and text.strip()) or None for text in shown] or [None] * len(videos)
                cells[name] = list(map(written[name].get, videos, texts)) if written[name] else texts
            if videos:
                yield _Cells(videos, cells)
            if with_shots:
                rows = zip(of_rows, map(str, batch["id"].to_pylist()), strict=True)
                if shots := [shot for shot, _ in itertools.groupby(rows) if shot != last_shot]:
                    own = {name: [of.get(v, {}).get(shot) for v, shot in shots] for name, of in of_shots.items()}
                    yield _Cells([video for video, _ in shots], own, [shot for _, shot in shots])
                    last_shot = shots[-1]
