"""Metadata in Parquet exports: a text column for each, after the export's own."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from framebank.pipeline.exchange.description import Description
from framebank.pipeline.exchange.readers import ExportItem
from framebank.pipeline.exchange.senders import SentVideos, described_videos
from framebank.pipeline.formats.cells import cell_text
from framebank.pipeline.formats.conditions import Where, parse_where
from framebank.pipeline.steps.journal import Journal
from framebank.pipeline.store.corrections import Columns, Line, newest_cells
from framebank.pipeline.store.entries import Identity
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.labelling import column_updates
from framebank.pipeline.store.metadata import VIDEOS_AT_ONCE, Metadata, headings_beside
from framebank.pipeline.store.remarks import Remarks
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.videos import digests_of

PARQUET_COLUMNS = ("id", "video", "start", "end", "features")


def described_videos_and_columns(
    feature: Feature, wanted: set[str] | None, metadata: Metadata, format: str
) -> Description:
    """Return the part of a description that says which videos these are and, for Parquet, what their columns are.

    `columns` has the name of each heading. `cleared` has each column's videos whose cell was cleared, since an empty
    cell could also be one that the sender has never had, and which the receiver must keep.
    """
    videos = feature.ids if wanted is None else sorted(set(feature.videos_of(wanted).values()))
    names, cleared, as_of = dict[str, None](), defaultdict(list), np.zeros(len(videos), np.int64)
    for first in range(0, len(videos) if format == "parquet" and metadata else 0, VIDEOS_AT_ONCE):
        groups = metadata.entries_of_ids(videos[first : first + VIDEOS_AT_ONCE])
        for position, histories in enumerate(metadata.histories(groups), start=first):
            cells = newest_cells(histories)
            names |= dict.fromkeys(cells)
            as_of[position] = max((cell.generation for cell in cells.values()), default=0)
            for name in (name for name, cell in cells.items() if not cell.text):
                cleared[name].append(videos[position])
    description = described_videos(feature, feature.numbers_of_ids(digests_of(videos)), as_of, format)
    if names:
        description["columns"] = dict(zip(headings_beside(PARQUET_COLUMNS, names), names, strict=True))
    return description | ({"cleared": cleared} if cleared else {})


def import_columns(
    path: Path,
    description: Description,
    store: Store,
    identity_of: Callable[[str], Identity | None],
    *,
    table: str,
    run: str,
    remarks: Remarks,
    overrules: bool,
) -> None:
    """Store the metadata in a Parquet export that the user has at `table`, for the ids that have an identity."""
    if not description.get("columns"):
        return
    journal, sent, now = Journal(store, [], run, commit_seconds=0), SentVideos(description), store.new_generation()

    def line_of(video: str, origin: int, cells: Columns) -> Line:
        # A sender's exports are one table, whatever they are called.
        name = f"{sent[video].origin:x}" if sent[video].columns_as_of else table
        return Line(video, origin, cells, name, sent[video].columns_as_of or now, is_exported=True)

    lines = (
        [line_of(video, identity.origin, cells)]
        for video, cells in _read_columns(path, description)
        if cells and (identity := identity_of(video))
    )
    for entry in column_updates(store, lines, remarks, overrules):
        journal.add_metadata(entry)
    journal.commit()


def passing_items(
    items: Iterator[ExportItem], where: Where, path: Path, description: Description, store: Store
) -> Iterator[ExportItem]:
    """Keep the items whose video passes `where`, by the export's columns if it has any, or else by the store's."""
    tests, names = parse_where(where), description.get("columns")
    columns = dict(_read_columns(path, description) if names else Metadata(store))
    passes = tests.bind(columns.items(), path if names else store.path, lambda: names.values() if names else ())
    return (item for item in items if passes(columns.get(item.video, {})))


def _read_columns(path: Path, description: Description) -> Iterator[tuple[str, Columns]]:
    """Yield each video's id and cells. A cleared cell is empty, and one that was never set is left out."""
    import pyarrow.parquet

    names: dict[str, str] = description["columns"]
    cleared = {name: set(videos) for name, videos in description.get("cleared", {}).items()}
    with path.open("rb") as stream:
        batches = pyarrow.parquet.ParquetFile(stream).iter_batches(4096, columns=["video", *names])
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for video, (row, *_) in itertools.groupby(rows, lambda row: row["video"]):
            cells = {name: cell_text(row.get(heading)) for heading, name in names.items()}
            yield video, {name: text for name, text in cells.items() if text or video in cleared.get(name, ())}
