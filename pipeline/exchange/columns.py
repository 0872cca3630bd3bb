"""Metadata in Parquet exports: a text column for each, after the export's own."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from framebank.pipeline.exchange.description import Description
from framebank.pipeline.exchange.readers import ExportItem
from framebank.pipeline.formats.conditions import Where, parse_where
from framebank.pipeline.steps.journal import Journal
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.metadata import Given, Metadata, headings_beside
from framebank.pipeline.store.store import Store

PARQUET_COLUMNS = ("id", "video", "start", "end", "features")


def described_columns(metadata: Metadata) -> Description:
    """Return the part of a Parquet export's description that says which column of metadata each heading is."""
    names = metadata.column_names()
    return {"columns": dict(zip(headings_beside(PARQUET_COLUMNS, names), names, strict=True))} if names else {}


def import_columns(path: Path, description: Description, store: Store, feature: Feature, run: str) -> None:
    """Store the metadata in a Parquet export, for the videos that `feature` has."""
    if not description.get("columns"):
        return
    journal = Journal(store, [], run, commit_seconds=0)
    givens = (given for given in _read_columns(path, description["columns"]) if given.video in feature)
    for entry in Metadata(store).updates(givens, store.new_generation()):
        journal.add_metadata(entry)
    journal.commit()


def passing_items(
    items: Iterator[ExportItem], where: Where, path: Path, description: Description, store: Store
) -> Iterator[ExportItem]:
    """Keep the items whose video passes `where`, by the export's columns if it has any, or else by the store's."""
    tests, names = parse_where(where), description.get("columns")
    columns = {given.video: given.columns for given in _read_columns(path, names)} if names else dict(Metadata(store))
    passes = tests.bind(columns.items(), path if names else store.path, lambda: names.values() if names else ())
    return (item for item in items if passes(columns.get(item.video, {})))


def _read_columns(path: Path, names: dict[str, str]) -> Iterator[Given]:
    import pyarrow.parquet

    with path.open("rb") as stream:
        batches = pyarrow.parquet.ParquetFile(stream).iter_batches(4096, columns=["video", *names])
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for video, (row, *_) in itertools.groupby(rows, lambda row: row["video"]):
            yield Given(video, {name: str(row[heading]) for heading, name in names.items() if row.get(heading)}, "")
