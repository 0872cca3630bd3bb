"""The items in a Parquet file, which has a row for each row of features, or a matrix in each row."""

import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from framebank.errors import FramebankError
from framebank.pipeline.exchange.reading.array_names import feature_names
from framebank.pipeline.exchange.reading.item_batches import ItemArrays, Items, NotTogether, batch_spans
from framebank.pipeline.exchange.reading.named_arrays import ArrayReader
from framebank.pipeline.exchange.reading.row_ids import named, naming_columns
from framebank.pipeline.exchange.reading.row_times import cell_array
from framebank.pipeline.formats.arrow_cells import cells_of, is_list
from framebank.pipeline.sequences import bounds_of, run_bounds, taken
from framebank.pipeline.store.blocks import runs

log = logging.getLogger("framebank")

BATCH_ROWS = 4096
"""How many rows Arrow decodes at a time."""


def parquet_items(path: Path, is_ours: bool, reader: ArrayReader) -> Iterator[Items]:
    """Yield an item for each stretch of rows with the same id and video."""
    with path.open("rb") as stream:
        file = pyarrow.parquet.ParquetFile(stream)
        try:
            is_as_written = is_ours and {"id", "video", "start", "end", "features"} <= set(file.schema_arrow.names)
            yield from _exported(path, file) if is_as_written else _foreign(path, file, reader)
        except ValueError as error:
            raise FramebankError(f"{path}: {error}") from error


def parts_items(folder: Path, files: list[Path], reader: ArrayReader) -> Iterator[Items]:
    """Yield the items of files that are the parts of one table. A video's rows may go on in the next part."""
    from framebank.pipeline.exchange.reading.parquet_parts import ParquetParts

    try:
        yield from _foreign(folder, ParquetParts(folder, files), reader)
    except ValueError as error:
        raise FramebankError(f"{folder}: {error}") from error


def _exported(path: Path, file: pyarrow.parquet.ParquetFile) -> Iterator[Items]:
    """Read only the five fixed columns of an export, since a column of metadata may be named like a time or an id."""

    def arrays_of(rows: pa.RecordBatch, counts: np.ndarray) -> ItemArrays:
        return ItemArrays(_matrix(rows["features"], len(counts) == 1), *map(_numbers, (rows["start"], rows["end"])))

    cells, counts = _stretches(file, ["id", "video"])
    ids, videos = (["" if cell is None else str(cell) for cell in column] for column in cells)
    return _batches(path, file, ["start", "end", "features"], ids, videos, counts, arrays_of)


def _foreign(path: Path, file: pyarrow.parquet.ParquetFile, reader: ArrayReader) -> Iterator[Items]:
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
    cells, counts = _stretches(file, list(columns.values()))
    ids, videos = named(columns, cells, int(counts.sum()), row_times)
    needs_each_matrix = times or features[1:] or reader.transposes

    def arrays_of(rows: pa.RecordBatch, counts: np.ndarray) -> ItemArrays:
        is_one_item, lists = len(counts) == 1, rows[features[0]]
        if not (is_one_item or needs_each_matrix or lists.null_count) and _holds_matrices(lists.type):
            vectors = _matrix(lists.flatten(), is_one_item)
            if vectors.shape[1] > 1:
                return ItemArrays(vectors, counts=lists.value_lengths().to_numpy())
        cells = {name: _cells(rows[name]) for name in times}
        # One empty cell would make text of the other items' numbers.
        if not is_one_item and any(0 < column.count(None) < len(column) for column in cells.values()):
            raise NotTogether
        arrays = {name: cell_array(column) for name, column in cells.items()}
        return reader.arrays_of(
            arrays | {name: _matrix(rows[name], is_one_item) for name in features}, features, counts
        )

    yield from _batches(path, file, [*times, *features], ids, videos, counts, arrays_of)


def _holds_matrices(kind: pa.DataType) -> bool:
    return is_list(kind) and is_list(kind.value_type)


def _stretches(file: pyarrow.parquet.ParquetFile, names: list[str]) -> tuple[list[list[Any]], np.ndarray]:
    """Return these columns' cells for stretches of rows in which none changes, and the length of each stretch."""
    columns, counts = [list[Any]() for _ in names], [np.zeros(0, int)]
    for batch in file.iter_batches(columns=list(set(names)), use_threads=False):
        cells = [_cells(batch[name]) for name in names]
        bounds = run_bounds(*cells)
        counts.append(np.diff(bounds))
        for column, more in zip(columns, cells, strict=True):
            column += taken(more, bounds[:-1])
    return columns, np.concatenate(counts)


def _batches(
    path: Path,
    file: pyarrow.parquet.ParquetFile,
    columns: list[str],
    ids: list[str],
    videos: list[str],
    counts: np.ndarray,
    arrays_of: Callable[[pa.RecordBatch, np.ndarray], ItemArrays],
) -> Iterator[Items]:
    """Yield the items of a file whose stretches of rows have these ids, videos and lengths."""
    stretches = run_bounds(ids, videos)
    ids, videos, bounds = taken(ids, stretches[:-1]), taken(videos, stretches[:-1]), bounds_of(counts)[stretches]
    counts, stream = np.diff(bounds), file.iter_batches(BATCH_ROWS, columns=list(set(columns)), use_threads=False)
    if not ids:
        return
    unused = [next(stream)]

    def find(rows: pa.RecordBatch, first_row: int, numbers: np.ndarray) -> ItemArrays:
        firsts, lengths = bounds[numbers] - first_row, counts[numbers]
        is_together = numbers[-1] - numbers[0] < len(numbers)
        selected = rows.slice(firsts[0], lengths.sum()) if is_together else rows.take(runs(firsts, lengths))
        return arrays_of(selected, lengths)

    for span in batch_spans(counts, unused[0].nbytes // len(unused[0])):
        count = bounds[span.stop] - bounds[span.start]
        while sum(map(len, unused)) < count:
            unused.append(next(stream))
        table = pa.Table.from_batches(unused)
        (rows,), unused = table.slice(0, count).combine_chunks().to_batches(), table.slice(count).to_batches()
        in_rows = functools.partial(find, rows, bounds[span.start])
        yield Items(ids[span], videos[span], path, in_rows, np.arange(span.start, span.stop), counts[span])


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


def _cells(column: pa.Array) -> list[Any]:
    """Return a column's cells, with None for NaN, which would not equal the NaN in the next row."""
    cells = cells_of(column, exact=True)
    return cells if pa.types.is_string(column.type) else [cell if cell == cell else None for cell in cells]


def _numbers(column: pa.Array) -> Any:
    return column.to_numpy(zero_copy_only=False) if pa.types.is_floating(column.type) else _cells(column)


def _matrix(column: pa.Array, is_one_item: bool) -> np.ndarray:
    """Return a column of vectors or tensors, or for one item of any nested lists, as one array."""
    if isinstance(column.type, pa.FixedShapeTensorType):
        return column.to_numpy_ndarray()
    lists = getattr(column, "storage", column)
    if not (lists.null_count or _holds_matrices(lists.type)):
        is_fixed = pa.types.is_fixed_size_list(lists.type)
        if is_fixed or not np.ptp(np.diff(lists.offsets.to_numpy())):
            values = lists.flatten().to_numpy(zero_copy_only=False)
            return values.reshape(len(lists), len(values) // len(lists))
    if not is_one_item:
        raise NotTogether
    return _stacked(lists.to_numpy(zero_copy_only=False))


def _stacked(rows: Any) -> np.ndarray:
    """Join cells that are vectors, or nested lists, into one array."""
    if any(row is None for row in rows):
        raise ValueError("a row has no features")
    rows = [_stacked(row) if row.dtype == object and len(row) else row for row in rows]
    if len({row.shape for row in rows}) > 1:
        raise ValueError("its rows differ in their number of values")
    return np.stack(rows)
