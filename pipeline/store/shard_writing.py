"""Writing one HDF5 shard and its receipt. docs/store.md has the format."""

import io
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from framebank.pipeline.store.entries import ENTRY, Entry, Rows, digest, to_bytes
from framebank.pipeline.store.listing import new_shard_name
from framebank.pipeline.store.paths import StorePath
from framebank.pipeline.store.shard import (
    FORMAT_VERSION,
    ROW_DATASETS,
    TEXT_DATASETS,
    Layout,
    Shard,
    receipt_path,
    table_checksum,
)
from framebank.pipeline.store.spec import FeatureSpec

_NO_ROWS = Rows(np.zeros((0, 0), "<f2"), np.zeros(0), np.zeros(0))


class EncodedShard(NamedTuple):
    """The bytes of a shard and of its receipt, which is the same file without the rows."""

    shard: bytes
    receipt: bytes


def write_shard(folder: StorePath, spec: FeatureSpec, entries: Sequence[Entry], writer: str) -> StorePath:
    """Commit entries to a feature as one new shard, whose name begins with `writer`."""
    return publish_shard(folder, encode_shard(spec, entries), writer)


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
    tables: dict[str, Any] = {name: [to_bytes(text) for text in shard.texts(name)] for name in names}
    tables |= {"entries": shard.entries, "shot": shard.shot_of_row} if has_shots else {"entries": shard.entries}
    receipt_path(shard.path).publish(_hdf5_image(shard.spec, tables, _NO_ROWS, shard.layout)[0])


def encode_shard(spec: FeatureSpec, entries: Sequence[Entry]) -> EncodedShard:
    parts = [entry.rows for entry in entries if entry.rows is not None]
    rows = Rows.joined(parts) if parts else _NO_ROWS
    if rows.features.dtype != np.float16 or not np.isfinite(rows.features).all():
        raise ValueError("rows must be finite fp16")
    tables: dict[str, Any] = {
        "entries": entry_table(entries),
        "ids": [to_bytes(entry.identity.id) for entry in entries],
        "sources": [to_bytes(entry.source) for entry in entries],
        "errors": [to_bytes(entry.error.replace("\0", "")) for entry in entries],
        "metadata": [to_bytes(entry.metadata) for entry in entries],
    }
    if any(entry.details for entry in entries):
        tables["details"] = [to_bytes(entry.details) for entry in entries]
    if rows.shots is not None:
        shot_ids, shot_of_row = np.unique(rows.shots, return_inverse=True)
        tables |= {"shot_ids": [to_bytes(name) for name in shot_ids], "shot": shot_of_row.astype("<i4")}
    shard, layout = _hdf5_image(spec, tables, rows)
    return EncodedShard(shard, _hdf5_image(spec, tables, _NO_ROWS, layout)[0] if parts else shard)


def write_records(
    folder: StorePath, spec: FeatureSpec, records: np.ndarray, writer: str, **texts: Iterable[str]
) -> None:
    """Commit records of `ENTRY` without their rows, and without making an `Entry` of each.

    `texts` has a text for each record, by the name of one of `TEXT_DATASETS`.
    """
    entries = records.copy()
    for field in ("offset", "count", "first_row", "total_rows", "checksum"):
        entries[field] = 0
    tables = {name: [b""] * len(entries) for name in TEXT_DATASETS if name != "details"}
    tables |= {name: list(map(to_bytes, values)) for name, values in texts.items()}
    image, _ = _hdf5_image(spec, {"entries": entries, **tables}, _NO_ROWS)
    publish_shard(folder, EncodedShard(image, image), writer)


def _hdf5_image(
    spec: FeatureSpec, tables: dict[str, Any], rows: Rows, shard_layout: Layout | None = None
) -> tuple[bytes, Layout]:
    # Built in memory: HDF5 cannot recover from a failed write, and may then crash the process.
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["spec"] = spec.to_json()
        file.attrs["checksums"] = json.dumps({name: table_checksum(values) for name, values in tables.items()})
        if shard_layout:
            file.attrs["shard_layout"] = json.dumps(shard_layout._asdict())
        for name, values in tables.items():
            file.create_dataset(name, data=values, dtype=h5py.string_dtype() if type(values) is list else None)
        for (name, dtype), values in zip(ROW_DATASETS.items(), rows, strict=False):
            file.create_dataset(name, data=values, dtype=dtype)
        layout = Layout.of(file)
    return image.getvalue(), layout


def entry_table(entries: Sequence[Entry]) -> np.ndarray:
    records, offset = [], 0
    for entry in entries:
        count, checksum = (len(entry.rows.start), entry.rows.checksum()) if entry.rows else (0, 0)
        state = entry.state
        records.append(
            (
                *(entry.kind, entry.generation, entry.identity.origin, entry.identity.claimed),
                *(digest(entry.identity.id), digest(entry.source), *entry.clip),
                *(state.size, state.mtime_ns, state.fingerprint, state.stamp),
                *(entry.shots_digest, entry.duration, offset, count, entry.first_row, entry.total_rows, checksum),
                state.sampled,
            )
        )
        offset += count
    return np.array(records, ENTRY)
