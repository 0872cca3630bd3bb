"""The items in a Parquet file, which has a row for each row of features, or a matrix in each row."""

import functools
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from framebank.errors import FramebankError
from framebank.pipeline.exchange.array_names import feature_names
from framebank.pipeline.exchange.items import ExportItem, ItemArrays
from framebank.pipeline.exchange.named_arrays import ArrayReader
from framebank.pipeline.exchange.row_ids import Key, named, naming_columns
from framebank.pipeline.exchange.row_times import cell_array
from framebank.pipeline.formats.arrow_cells import cells_of, is_list

log = logging.getLogger("framebank")

_BATCH_ROWS = 4096


def parquet_items(path: Path, is_ours: bool, has_rate: bool) -> Iterator[ExportItem]:
    """Yield an item for each stretch of rows with the same id and video."""
    with path.open("rb") as stream:
        file = pyarrow.parquet.ParquetFile(stream)
        try:
            is_as_written = is_ours and {"id", "video", "start", "end", "features"} <= set(file.schema_arrow.names)
            yield from _exported(path, file) if is_as_written else _foreign(path, file, ArrayReader(path, has_rate))
        except ValueError as error:
            raise FramebankError(f"{path}: {error}") from error


def _exported(path: Path, file: pyarrow.parquet.ParquetFile) -> Iterator[ExportItem]:
    """Read only an export's own columns, since those of its metadata may have any heading."""
    rows = _rows(file, ["id", "video", "start", "end"], ["features"])
    for key, item_rows in itertools.groupby(rows, lambda row: row[:2]):
        _, _, start, end, features = zip(*item_rows, strict=True)
        read = functools.partial(lambda rows, *times: ItemArrays(_stacked(rows), *times), features, start, end)
        item_id, video = ("" if cell is None else str(cell) for cell in key)
        yield ExportItem(item_id, video, path, read)


def _foreign(path: Path, file: pyarrow.parquet.ParquetFile, reader: ArrayReader) -> Iterator[ExportItem]:
    schema = file.schema_arrow
    examples = {field.name: example for field in schema if (example := _example(field.type)) is not None}
    columns = naming_columns(
        [field.name for field in schema if not field.type.num_fields and field.name not in examples]
    )
    if not columns:
        raise ValueError(f"has no column of ids or paths, such as `id` or `path`, among {', '.join(schema.names[:20])}")
    if not examples:
        raise ValueError("has no column of lists of numbers, such as `features`")
    features = feature_names(examples)
    row_times = reader.times_in(tuple(name for name in schema.names if name not in features))
    times = row_times.columns
    if others := [name for name in schema.names if name not in (*columns.values(), *times, *features)]:
        log.warning(
            "%s: only an export of framebank's brings columns along, so these are not kept: %s", path, ", ".join(others)
        )
    # An id may depend on the other rows, as when two files have one name, so the ids are read first.
    names = named(columns, _rows(file, list(columns.values()), []), row_times)

    def locate(rows: list[Key]) -> ItemArrays:
        cells = list(zip(*rows, strict=True))[len(columns) :]
        arrays = {name: cell_array(list(column)) for name, column in zip(times, cells, strict=False)}
        return reader.arrays_of(arrays | dict(zip(features, map(_stacked, cells[len(times) :]), strict=True)), features)

    rows = _rows(file, [*columns.values(), *times], features)
    for name, item_rows in itertools.groupby(rows, lambda row: names[row[: len(columns)]]):
        yield ExportItem(*name, path, functools.partial(locate, list(item_rows)))


def _example(kind: pa.DataType) -> np.ndarray | None:
    """Return an array of a column's type of number if its cells are lists of numbers, and otherwise None."""
    kind = getattr(kind, "storage_type", kind)
    if not is_list(kind):
        return None
    while is_list(kind):
        kind = kind.value_type
    if pa.types.is_floating(kind):
        return np.zeros((1, 1))
    return np.zeros((1, 1), int) if pa.types.is_integer(kind) else None


def _rows(file: pyarrow.parquet.ParquetFile, plain: list[str], vectors: list[str]) -> Iterator[Key]:
    """Yield each row's cells of the `plain` columns, and then its arrays."""
    for batch in file.iter_batches(_BATCH_ROWS, columns=list({*plain, *vectors})):
        # A NaN equals nothing, not even the NaN of the same row in the next pass.
        cells = ([cell if cell == cell else None for cell in cells_of(batch[name], exact=True)] for name in plain)
        yield from zip(*cells, *(_vectors(batch[name]) for name in vectors), strict=True)


def _vectors(column: pa.Array) -> Any:
    if isinstance(column.type, pa.FixedShapeTensorType):
        return column.to_numpy_ndarray()
    return getattr(column, "storage", column).to_numpy(zero_copy_only=False)


def _stacked(rows: Any) -> np.ndarray:
    """Join cells that are vectors, or nested lists, into one array."""
    if any(row is None for row in rows):
        raise ValueError("a row has no features")
    rows = [_stacked(row) if row.dtype == object and len(row) else row for row in rows]
    if len({row.shape for row in rows}) > 1:
        raise ValueError("its rows differ in their number of values")
    return np.stack(rows)
