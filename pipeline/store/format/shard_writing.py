"""Writing one HDF5 shard and its receipt. docs/internals.md has the format."""

import io
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from framebank.pipeline.sequences import bounds_of, codes_of, run_bounds, taken
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.blocks import runs
from framebank.pipeline.store.format.entries import (
    ENTRY,
    Entry,
    Rows,
    are_finite,
    digest,
    next_generation,
    to_bytes,
)
from framebank.pipeline.store.format.listing import new_shard_name
from framebank.pipeline.store.format.records import RecordRows
from framebank.pipeline.store.format.shard import (
    FORMAT_VERSION,
    RECORD_DATASETS,
    ROW_DATASETS,
    TEXT_DATASETS,
    RowLayout,
    Shard,
    receipt_path,
    table_checksum,
)
from framebank.pipeline.store.spec import FeatureSpec

_OVERHEAD_OF_A_VARYING_STRING = 36
_NO_ROWS = Rows(np.zeros((0, 0), "<f2"), np.zeros(0), np.zeros(0))


class EncodedShard(NamedTuple):
    """The bytes of a shard and of its receipt, which is the same file without the rows."""

    shard: bytes
    receipt: bytes


class EntryTable(NamedTuple):
    """The content of a shard, with no object for each entry."""

    entries: np.ndarray
    """An array of `ENTRY`. `offset` and `written` are set when the shard is written."""
    texts: dict[str, list[str]]
    """A text for each entry, by the name of one of `TEXT_DATASETS`. A dataset that is left out has empty texts."""
    rows: Rows | None = None
    """The `count` rows of one entry after the other."""

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> "EntryTable":
        texts = {
            "ids": [entry.identity.id for entry in entries],
            "sources": [entry.source for entry in entries],
            "errors": [entry.error.replace("\0", "") for entry in entries],
            "metadata": [entry.metadata for entry in entries],
            "details": [entry.details for entry in entries],
        }
        all_rows = [entry.rows for entry in entries if entry.rows is not None]
        return cls(entry_table(entries), texts, Rows.joined(all_rows) if all_rows else None)

    @classmethod
    def joined(cls, tables: Sequence["EntryTable"]) -> "EntryTable":
        texts: dict[str, list[str]] = {name: [] for table in tables for name in table.texts}
        for table, name in itertools.product(tables, texts):
            texts[name] += table.texts.get(name) or [""] * len(table.entries)
        all_rows = [table.rows for table in tables if table.rows is not None]
        # As bytes, since NumPy copies a structured array field by field.
        entries = np.concatenate([table.entries.view(np.uint8) for table in tables]).view(ENTRY)
        return cls(entries, texts, Rows.joined(all_rows) if all_rows else None)

    @property
    def bounds(self) -> np.ndarray:
        """Entry n has the rows from `bounds[n]` up to `bounds[n + 1]`."""
        return bounds_of(self.entries["count"])

    def take(self, positions: np.ndarray) -> "EntryTable":
        entries = self.entries.take(positions)
        rows = self.rows and self.rows.take(runs(self.bounds[positions], entries["count"]))
        return EntryTable(entries, {name: taken(texts, positions) for name, texts in self.texts.items()}, rows)


def estimated_bytes(rows: Rows | None, entry_count: int) -> int:
    """Return the `Shard.size_bytes` of so many entries with these rows."""
    return (rows.features.nbytes + 16 * len(rows.start) if rows else 0) + 400 * entry_count


def in_shards(tables: Iterable[EntryTable], least_bytes: int) -> Iterator[EntryTable]:
    """Join tables into ones of at least this size, except for the last. Empty ones are left out."""
    waiting, size_bytes = [], 0
    for table in (table for table in tables if len(table.entries)):
        waiting.append(table)
        if (size_bytes := size_bytes + estimated_bytes(table.rows, len(table.entries))) >= least_bytes:
            table, waiting, size_bytes = EntryTable.joined(waiting), [], 0
            yield table
    if waiting:
        yield EntryTable.joined(waiting)


def write_shard(folder: StorePath, spec: FeatureSpec, entries: Sequence[Entry] | EntryTable, writer: str) -> StorePath:
    """Commit entries to a feature as one new shard, whose name begins with `writer`."""
    table = entries if isinstance(entries, EntryTable) else EntryTable.of(entries)
    return publish_shard(folder, encode_shard(spec, table), writer)


def publish_shard(folder: StorePath, encoded: EncodedShard, writer: str) -> StorePath:
    """Write a shard and then its receipt, so that a receipt proves that its shard was committed."""
    path = folder / new_shard_name(writer)
    path.publish(encoded.shard)
    receipt_path(path).publish(encoded.receipt)
    return path


def write_receipt(shard: Shard) -> None:
    """Write the receipt of a shard that has none: one of format 1, or one whose writer was killed."""
    has_shots = shard.spec.shots and shard.row_count
    names = (*TEXT_DATASETS, "shot_ids") if has_shots else TEXT_DATASETS
    tables = {name: shard.raw_texts(name) for name in names}
    tables |= {"entries": shard.entries, "shot": shard.shot_of_row} if has_shots else {"entries": shard.entries}
    receipt_path(shard.path).publish(_with_rows(_hdf5_image(shard.spec, tables), _NO_ROWS, shard.layout)[0])


def encode_shard(spec: FeatureSpec, table: EntryTable, is_merged: bool = False) -> EncodedShard:
    """Encode a table. If it `is_merged` from the feature's own shards, its entries keep the times of their writing."""
    rows, entries = table.rows or _NO_ROWS, table.entries.view(np.uint8).copy().view(ENTRY)
    fits_spec = isinstance(rows, RecordRows) if spec.has_records else rows.features.dtype == np.float16
    if table.rows and not (fits_spec and (spec.has_records or are_finite(rows.features))):
        raise ValueError("rows must be records or finite fp16, as their spec says")
    entries["offset"] = table.bounds[:-1]
    entries["written"] = np.where(is_merged & (entries["written"] != 0), entries["written"], next_generation(0))
    tables = {name: np.zeros(len(entries), h5py.string_dtype(length=1)) for name in TEXT_DATASETS if name != "details"}
    tables |= {name: as_strings(texts) for name, texts in table.texts.items() if any(texts)}
    if rows.shots is not None:
        bounds = run_bounds(rows.shots)
        names = rows.shots[bounds[:-1]].tolist()
        firsts, shot_of_run = np.unique(codes_of(names), return_inverse=True)
        tables["shot_ids"] = as_strings(taken(names, firsts))
        tables["shot"] = shot_of_run.astype("<i4").repeat(np.diff(bounds))
    image = _hdf5_image(spec, {"entries": entries, **tables})
    shard, layout = _with_rows(image, rows)
    return EncodedShard(shard, _with_rows(image, _NO_ROWS, layout)[0] if table.rows else shard)


def write_without_rows(
    folder: StorePath, spec: FeatureSpec, entries: np.ndarray, writer: str, **texts: Iterable[str]
) -> None:
    """Commit an array of `ENTRY` as entries that hold no rows, without making an `Entry` of each.

    `texts` has a text for each entry, by the name of one of `TEXT_DATASETS`.
    """
    entries = entries.copy()
    for field in ("offset", "count", "first_row", "total_rows", "checksum"):
        entries[field] = 0
    write_shard(folder, spec, EntryTable(entries, {name: list(values) for name, values in texts.items()}), writer)


def _hdf5_image(spec: FeatureSpec, tables: dict[str, Any]) -> bytes:
    """Return an HDF5 file with the attributes and tables, which a shard and its receipt share."""
    # Built in memory: HDF5 cannot recover from a failed write, and may then crash the process.
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["spec"] = spec.to_json()
        file.attrs["checksums"] = json.dumps({name: table_checksum(values) for name, values in tables.items()})
        for name, values in tables.items():
            file[name] = values
    return image.getvalue()


def as_strings(texts: list[str]) -> np.ndarray:
    """Return HDF5 strings: of one width, which are read and written many times as fast, unless that wastes room."""
    joined = to_bytes("\0".join(texts))
    encoded = joined.split(b"\0")
    if len(encoded) != len(texts):
        raise ValueError("a shard's texts cannot hold a NUL")
    width = max(map(len, encoded))
    is_even = width <= 2 * len(joined) / len(texts) + _OVERHEAD_OF_A_VARYING_STRING
    return np.array(encoded, h5py.string_dtype(length=max(width, 1) if is_even else None))


def _with_rows(tables_image: bytes, rows: Rows, shard_layout: RowLayout | None = None) -> tuple[bytes, RowLayout]:
    image = io.BytesIO(tables_image)
    with h5py.File(image, "r+") as file:
        if shard_layout:
            file.attrs["shard_layout"] = json.dumps(shard_layout.to_dict())
        if isinstance(rows, RecordRows):
            _add_records(file, rows.features)
            rows = Rows(np.zeros((len(rows.start), 0)), rows.start, rows.end)
        for (name, dtype), values in zip(ROW_DATASETS.items(), rows, strict=False):
            file.create_dataset(name, data=values, dtype=dtype)
        layout = RowLayout.of(file)
    return image.getvalue(), layout


def _add_records(file: h5py.File, lines: np.ndarray) -> None:
    places = np.empty(len(lines), RECORD_DATASETS["record_lines"])
    places["length"] = list(map(len, lines))
    places["offset"] = bounds_of(places["length"])[:-1]
    file.create_dataset("records", data=np.frombuffer(b"".join(lines), np.uint8))
    file.create_dataset("record_lines", data=places)


def entry_table(entries: Sequence[Entry]) -> np.ndarray:
    """Return the entries' numeric fields as an array of `ENTRY`."""
    all_fields, offset = [], 0
    for entry in entries:
        count, checksum = (len(entry.rows.start), entry.rows.checksum()) if entry.rows else (0, 0)
        state = entry.state
        all_fields.append(
            (
                *(entry.kind, entry.generation, entry.identity.origin, entry.identity.claimed),
                *(digest(entry.identity.id), digest(entry.source), *entry.clip),
                *(state.size, state.mtime_ns, state.fingerprint, state.stamp),
                *(entry.shots_digest, entry.duration, offset, count, entry.first_row, entry.total_rows, checksum),
                *(state.sampled, 0, state.site),
            )
        )
        offset += count
    return np.array(all_fields, ENTRY)
