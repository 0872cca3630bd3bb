"""Writing each export format. docs/exchange.md describes them."""

import errno
import hashlib
import io
import itertools
import json
import logging
import math
import re
from collections.abc import Iterable, Iterator
from json.encoder import encode_basestring_ascii as json_string
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import h5py
import numpy as np

from framebank.pipeline.exchange.description import (
    BIGFILE_NAMES,
    CHECKSUM_KEY,
    DESCRIPTION,
    DESCRIPTION_KEY,
    TIMES,
    Description,
    description_text,
    file_checksum,
    parquet_texts,
)
from framebank.pipeline.formats.escaping import escaped
from framebank.pipeline.sequences import taken
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.format.entries import joined_bytes

if TYPE_CHECKING:
    from framebank.pipeline.exchange.writing.exported_columns import ExportedColumns

log = logging.getLogger("framebank")

FILE_FORMATS = ("h5", "parquet")
_UNUSABLE_NAME = {errno.EEXIST, errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ}


def rows_checksums(block: Block) -> list[bytes]:
    """Digest each video's or shot's rows and times, to the same result in every format."""
    start, end = (np.nan_to_num(np.asarray(times, "<f8"), nan=np.inf) for times in block.rows[1:3])
    contents = joined_bytes([np.asarray(block.rows.features, "<f4"), start, end], block.bounds)
    names = zip(map(json_string, block.ids), map(json_string, block.videos), contents, strict=True)
    return [hashlib.sha256(f"[{unit}, {video}]".encode() + content).digest() for unit, video, content in names]


class ExportFolder:
    """An export's folder, which records the files that are written into it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._checksums: dict[str, str] = {}
        self._ids: dict[str, str] = {}
        self._subfolders: set[Path] = set()

    def add_unit(self, unit: str, suffix: str, data: bytes) -> None:
        """Write `<id><suffix>`, or a shortened name where the file system cannot give the id its own file."""
        name = unit + suffix
        try:
            self._create(name, data)
        except OSError as error:
            if error.errno not in _UNUSABLE_NAME:
                raise
            readable = re.sub(r"[^\w-]", "_", unit[:60], flags=re.ASCII)
            name = f"{readable}~{hashlib.sha256(unit.encode()).hexdigest()[:32]}{suffix}"
            self._create(name, data)
            self._ids[name] = unit
        self._checksums[name] = hashlib.sha256(data).hexdigest()

    def finish(self, description: Description, *shared_files: str) -> None:
        files = self._checksums | {name: file_checksum(self.path / name) for name in shared_files}
        for subfolder in sorted(self._subfolders, reverse=True):
            if not any((self.path / subfolder).iterdir()):
                (self.path / subfolder).rmdir()
        (self.path / DESCRIPTION).write_text(description_text(description | {"ids": self._ids, "files": files}))
        if self._ids:
            count = f"{len(self._ids):,}"
            log.warning("%s ids cannot be file names here; `ids` in %s names their files", count, DESCRIPTION)

    def _create(self, name: str, data: bytes) -> None:
        if name.partition("/")[0].lower() in (DESCRIPTION, TIMES):
            raise FileExistsError(errno.EEXIST, "the name is reserved")
        # Without exist_ok, so that a folder that differs only in case is noticed on macOS.
        for subfolder in reversed(Path(name).parents[:-1]):
            if subfolder not in self._subfolders:
                (self.path / subfolder).mkdir()
                self._subfolders.add(subfolder)
        with (self.path / name).open("xb") as file:
            file.write(data)


def _with_times(file: TextIO, blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield the blocks, and write a line of JSON for each of their videos or shots."""
    for block in blocks:
        start, end = (_json_lists(times, block.bounds) for times in (block.rows.start, block.rows.end))
        fields = zip(map(json_string, block.ids), map(json_string, block.videos), start, end, strict=True)
        file.write("".join(map('{"id": %s, "video": %s, "start": [%s], "end": [%s]}\n'.__mod__, fields)))
        yield block


def _json_lists(times: np.ndarray, bounds: np.ndarray) -> list[str]:
    """Return the items of a JSON list for each video's or shot's times. Most times recur, and are formatted once."""
    distinct, positions = np.unique(times, return_inverse=True)
    texts = taken(["null" if math.isnan(seconds) else repr(seconds) for seconds in distinct.tolist()], positions)
    if len(texts) == len(bounds) - 1:
        return texts
    return [", ".join(texts[first:stop]) for first, stop in itertools.pairwise(bounds.tolist())]


def _npz(path: Path, blocks: Iterable[Block], description: Description) -> None:
    folder = ExportFolder(path)
    for block in blocks:
        for unit, video, rows in block:
            extra: dict[str, Any] = {} if rows.shots is None else {"video": video}
            np.savez(data := io.BytesIO(), features=rows.features, start=rows.start, end=rows.end, **extra)
            folder.add_unit(unit, ".npz", data.getvalue())
    folder.finish(description)


def _npy(path: Path, blocks: Iterable[Block], description: Description) -> None:
    folder = ExportFolder(path)
    with (path / TIMES).open("w") as times:
        for unit, _, rows in itertools.chain.from_iterable(_with_times(times, blocks)):
            np.save(data := io.BytesIO(), rows.features[0] if description["pool"] else rows.features)
            folder.add_unit(unit, ".npy", data.getvalue())
    folder.finish(description, TIMES)


def _bigfile(path: Path, blocks: Iterable[Block], description: Description) -> None:
    count = 0
    with (
        (path / "feature.bin").open("wb") as values,
        (path / "id.txt").open("w", encoding="utf-8") as names,
        (path / TIMES).open("w") as times,
    ):
        for block in _with_times(times, blocks):
            row_ids = list(map(escaped, block.ids))
            if not description["pool"]:
                lengths = zip(row_ids, np.diff(block.bounds).tolist(), strict=True)
                row_ids = [f"{name}_{row}" for name, length in lengths for row in range(length)]
            names.write(" " * bool(count) + " ".join(row_ids))
            values.write(np.ascontiguousarray(block.rows.features, "<f4").data)
            count += len(row_ids)
    (path / "shape.txt").write_text(f"{count} {description['dim']}")
    ExportFolder(path).finish(description, *BIGFILE_NAMES, TIMES)


class _FileForHdf5(io.FileIO):
    """Holds back a write error, since HDF5 cannot close a file after one and prints tracebacks as it tries."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        remaining = memoryview(data).cast("B")
        size = len(remaining)
        try:
            while remaining and not self.error:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.error = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0


def _h5(path: Path, blocks: Iterable[Block], description: Description) -> None:
    with _FileForHdf5(path, "w+") as stream:
        try:
            with h5py.File(stream, "w") as file:
                _fill_h5(file, itertools.takewhile(lambda _: not stream.error, blocks), description)
        finally:
            if stream.error:
                raise stream.error


def _fill_h5(file: h5py.File, blocks: Iterable[Block], description: Description) -> None:
    dim, text, checksum = _width(description), h5py.string_dtype(), hashlib.sha256()
    file.attrs[DESCRIPTION_KEY] = json.dumps(description)
    file.create_dataset("features", (0, dim), "<f4", maxshape=(None, dim), chunks=(max(1, 16384 // dim), dim))
    for name, dtype in {"start": "<f8", "end": "<f8", "ids": text, "videos": text, "offsets": "<i8"}.items():
        file.create_dataset(name, (int(name == "offsets"),), dtype, maxshape=(None,), chunks=(1024,))
    for block in blocks:
        columns: dict[str, Any] = dict(zip(("features", "start", "end"), block.rows, strict=False))
        columns |= {"ids": block.ids, "videos": block.videos, "offsets": len(file["start"]) + block.bounds[1:]}
        for name, values in columns.items():
            file[name].resize(len(file[name]) + len(values), axis=0)
            file[name][-len(values) :] = values
        checksum.update(b"".join(rows_checksums(block)))
    file.attrs[CHECKSUM_KEY] = checksum.hexdigest()


def _parquet(path: Path, blocks: Iterable[Block], description: Description, columns: "ExportedColumns | None") -> None:
    import pyarrow as pa
    import pyarrow.parquet

    fields = {"id": pa.string(), "video": pa.string(), "start": pa.float64(), "end": pa.float64()}
    fields |= {"features": pa.list_(pa.float32(), _width(description))} | (columns.fields if columns else {})
    text, parts = parquet_texts(description)
    # The checksum is known only at the end. Its key in the schema marks a copy that another tool has written.
    schema = pa.schema(fields, {DESCRIPTION_KEY: text, CHECKSUM_KEY: "see the footer"})
    checksum = hashlib.sha256()
    with path.open("wb") as stream, pyarrow.parquet.ParquetWriter(stream, schema) as writer:
        for block in blocks:
            unit_of_row = np.arange(len(block.ids)).repeat(np.diff(block.bounds))
            names = [pa.array(ids, pa.string()).take(unit_of_row) for ids in (block.ids, block.videos)]
            times = [pa.array(seconds, from_pandas=True) for seconds in (block.rows.start, block.rows.end)]
            features = pa.FixedSizeListArray.from_arrays(block.rows.features.ravel(), description["dim"])
            cells = [values.take(unit_of_row) for values in columns.of_units(block)] if columns else []
            writer.write_table(pa.table([*names, *times, features, *cells], schema=schema))
            checksum.update(b"".join(rows_checksums(block)))
        writer.add_key_value_metadata(parts | {CHECKSUM_KEY: checksum.hexdigest()})


def _width(description: Description) -> int:
    """Return the number of values in a row. A feature that has lost all its rows has none, which no format takes."""
    return description["dim"] or 1


FORMATS = ("npz", "npy", "h5", "parquet", "bigfile")


def write(path: Path, blocks: Iterable[Block], description: Description, columns: "ExportedColumns | None") -> None:
    """Write an export in the format that its description names. Only Parquet takes the columns."""
    if description["format"] == "parquet":
        _parquet(path, blocks, description, columns)
    else:
        {"npz": _npz, "npy": _npy, "h5": _h5, "bigfile": _bigfile}[description["format"]](path, blocks, description)
