"""Metadata in Parquet exports: each column is written as text, after the five fixed ones."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from framebank.arguments import Where
from framebank.pipeline.exchange.description import Description
from framebank.pipeline.exchange.provenance import SentVideos, described_videos
from framebank.pipeline.exchange.reading.item_batches import Items, items_among
from framebank.pipeline.filters.conditions import Row, parse_where
from framebank.pipeline.formats.metadata_cells import cell_text
from framebank.pipeline.sequences import run_bounds, taken
from framebank.pipeline.store.decisions.column_updates import exported_column_updates
from framebank.pipeline.store.decisions.corrections import ExportedLines
from framebank.pipeline.store.decisions.metadata import VIDEOS_AT_ONCE, Metadata, headings_beside
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.shard_writing import in_shards, write_shard
from framebank.pipeline.store.job_remarks import Remarks
from framebank.pipeline.store.spec import COLUMNS
from framebank.pipeline.store.store import Label, Store
from framebank.pipeline.store.video_ids import digests_of

PARQUET_COLUMNS = ("id", "video", "start", "end", "features")
# A search reads the columns of a whole shard for one hit, so these shards are small.
_SHARD_BYTES = 16 << 20

_Cells = dict[str, list[str | None]]


def described_videos_and_columns(
    feature: Feature, wanted: set[str] | None, metadata: Metadata, format: str
) -> Description:
    """Return the keys of a description that identify the videos and, for Parquet, name their columns of metadata.

    `columns` maps each heading to its column's name. `cleared` lists by column the videos whose cell was cleared: any
    other empty cell was never set by the sender, so the receiver keeps the value that it has.
    """
    if format != "parquet" or not metadata:
        numbers = np.arange(len(feature)) if wanted is None else _numbers_of(feature, _videos_of(feature, wanted))
        return described_videos(feature, numbers, 0, format)
    videos = feature.ids if wanted is None else sorted(_videos_of(feature, wanted))
    names, cleared, as_of = dict[str, None](), defaultdict(list), np.zeros(len(videos), np.int64)
    for first in range(0, len(videos), VIDEOS_AT_ONCE):
        span = slice(first, first + VIDEOS_AT_ONCE)
        all_cells, as_of[span] = metadata.dated(videos[span])
        names |= dict.fromkeys(itertools.chain.from_iterable(all_cells))
        for video, cells in zip(videos[span], all_cells, strict=True):
            for name in () if all(cells.values()) else (name for name, text in cells.items() if not text):
                cleared[name].append(video)
    description = described_videos(feature, _numbers_of(feature, videos), as_of, format)
    if names:
        description["columns"] = dict(zip(headings_beside(PARQUET_COLUMNS, names), names, strict=True))
    return description | ({"cleared": cleared} if cleared else {})


def _videos_of(feature: Feature, ids: set[str]) -> set[str]:
    return set(feature.videos_of(ids).values())


def _numbers_of(feature: Feature, videos: Iterable[str]) -> np.ndarray:
    return feature.numbers_of_ids(digests_of(videos))


def import_columns(
    path: Path,
    description: Description,
    store: Store,
    origins_of: Callable[[list[str]], np.ndarray],
    sent: SentVideos,
    *,
    table: str,
    run: str,
    remarks: Remarks,
    overrules: bool,
) -> None:
    """Store a Parquet export's metadata for the videos that are stored. `table` is the path that the user gave."""
    if not description.get("columns"):
        return
    now = store.new_generation()

    def lines_of(videos: list[str], cells: _Cells) -> ExportedLines:
        origins = origins_of(videos)
        has_cells = np.any([[text is not None for text in column] for column in cells.values()], 0)
        if len(kept := np.flatnonzero(has_cells & (origins >= 0))) < len(videos):
            videos, cells = taken(videos, kept), {name: taken(column, kept) for name, column in cells.items()}
        records = sent.of(digests_of(videos))
        as_of = records["columns_as_of"]
        # All exports of one sender count as one table, whatever their paths, so a later one updates an earlier one.
        tables = [
            f"{origin:x}" if at else table
            for origin, at in zip(records["origin"].tolist(), as_of.tolist(), strict=True)
        ]
        return ExportedLines(videos, origins[kept], cells, tables, np.where(as_of, as_of, now))

    batches = itertools.starmap(lines_of, _read_columns(path, description))
    folder = functools.cache(lambda: store.claim(Label(COLUMNS)).folder)
    for entries in in_shards(exported_column_updates(store, batches, remarks, overrules), _SHARD_BYTES):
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


def _rows(batches: Iterator[tuple[list[str], _Cells]]) -> Iterator[Row]:
    for videos, cells in batches:
        for video, *texts in zip(videos, *cells.values(), strict=True):
            yield video, {name: text for name, text in zip(cells, texts, strict=True) if text is not None}


def _read_columns(path: Path, description: Description) -> Iterator[tuple[list[str], _Cells]]:
    """Yield ids of videos, and their cells. A cleared cell is empty, and one that was never set is None."""
    import pyarrow.parquet

    names: dict[str, str] = description["columns"]
    cleared = {name: set(videos) for name, videos in description.get("cleared", {}).items()}
    last_video = None
    with path.open("rb") as stream:
        file = pyarrow.parquet.ParquetFile(stream)
        for batch in file.iter_batches(VIDEOS_AT_ONCE, columns=["video", *names], use_threads=False):
            videos = batch["video"].to_pylist()
            firsts = run_bounds(videos)[int(videos[0] == last_video) : -1]
            videos, last_video, cells = [str(video) for video in taken(videos, firsts)], videos[-1], _Cells()
            for heading, name in names.items():
                values = batch[heading].to_pylist() if heading in batch.schema.names else [None] * len(batch)
                texts, cleared_videos = map(cell_text, taken(values, firsts)), cleared.get(name, ())
                cells[name] = [
                    text if text or video in cleared_videos else None for video, text in zip(videos, texts, strict=True)
                ]
            if videos:
                yield videos, cells
