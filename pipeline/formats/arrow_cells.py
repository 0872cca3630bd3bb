"""The cells of a Parquet column as Python values, with every digit that the file has and none that it lacks."""

import itertools
import shlex
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

from framebank.errors import FramebankError

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# Each file gets a numbered folder, since the names in one table need not differ.
_UNPACKING_PROGRAM = """import sys, pathlib, pyarrow as pa, pyarrow.parquet as pq
name, column = sys.argv[1:]
table, paths = pq.read_table(name), []
for number, cell in enumerate(table[column]):
    data, path = cell["bytes"].as_py(), cell["path"].as_py()
    if data is not None:
        path = pathlib.Path(f"{name}.files/{number}", pathlib.Path(path or f"{number}.mp4").name).absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    paths.append(str(path))
pq.write_table(table.drop_columns(column).append_column(column, pa.array(paths)), f"{name}.paths.parquet")"""


def is_list(arrow_type: pa.DataType) -> bool:
    """Tell whether each cell of a column is a list, of any of Arrow's kinds."""
    return isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(
        arrow_type
    )


def is_textual(arrow_type: pa.DataType) -> bool:
    """Tell whether a column is worth keeping as text, which pictures and embeddings are not."""
    if isinstance(arrow_type, pa.FixedShapeTensorType) or (
        is_list(arrow_type) and pa.types.is_floating(arrow_type.value_type)
    ):
        return False
    if pa.types.is_dictionary(arrow_type):
        return is_textual(arrow_type.value_type)
    if arrow_type.num_fields:
        return all(is_textual(arrow_type.field(number).type) for number in range(arrow_type.num_fields))
    return "binary" not in str(arrow_type)


def file_names_in(path: Path, file: pyarrow.parquet.ParquetFile, column: str) -> str | None:
    """Return the part to read of a column that is Hugging Face's struct of `bytes` and `path`, and otherwise None.

    Raises FramebankError if the table holds the files themselves, since `path` is then only a name that they had.
    """
    kind = file.schema_arrow.field(column).type
    if not pa.types.is_struct(kind) or {field.name for field in kind} != {"bytes", "path"}:
        return None
    for batch in file.iter_batches(64, columns=[f"{column}.bytes"]):
        if batch[column].flatten()[0].null_count < len(batch):
            command = shlex.join(["python", "-c", _UNPACKING_PROGRAM, str(path), column])
            cause = f"its column {column!r} holds the files themselves, which cannot be read in place"
            raise FramebankError(f"{path}: {cause}. This writes them out, with {path}.paths.parquet:\n{command}")
    return f"{column}.path"


def cells_of(column: pa.Array, exact: bool = False) -> list[Any]:
    """Return a column's cells. Decimals, timestamps and lengths of time become text.

    A float32 becomes the shortest decimal that stands for it, 0.1 and not 0.10000000149, unless `exact`.
    """
    kind = column.type
    if pa.types.is_dictionary(kind):
        return cells_of(column.dictionary_decode(), exact)
    if is_list(kind):
        items, lengths = iter(cells_of(column.flatten(), exact)), pyarrow.compute.list_value_length(column)
        return [None if length is None else list(itertools.islice(items, length)) for length in lengths.to_pylist()]
    if pa.types.is_struct(kind):
        names, rows = [field.name for field in kind], zip(*map(cells_of, column.flatten()), strict=True)
        return _where_valid(column, [dict(zip(names, row, strict=True)) for row in rows])
    if pa.types.is_floating(kind) and kind.bit_width < 64 and not exact:
        return _where_valid(column, [float(str(number)) for number in column.to_numpy(zero_copy_only=False)])
    if pa.types.is_decimal(kind):
        return [None if number is None else f"{number:f}" for number in column.to_pylist()]
    if pa.types.is_duration(kind) or pa.types.is_time(kind):
        counts = column.view(pa.int32() if kind.bit_width == 32 else pa.int64()).fill_null(0).to_pylist()
        hour_digits = 2 if pa.types.is_time(kind) else 1
        return _where_valid(column, [_clock(count, _PER_SECOND[kind.unit], hour_digits) for count in counts])
    if pa.types.is_timestamp(kind):
        return _where_valid(column, _timestamps(column))
    return column.to_pylist()


def _where_valid(column: pa.Array, cells: list[Any]) -> list[Any]:
    return [cell if is_valid else None for cell, is_valid in zip(cells, column.is_valid().to_pylist(), strict=True)]


def _clock(count: int, per_second: int, hour_digits: int) -> str:
    seconds, rest = divmod(abs(count), per_second)
    clock = f"{seconds // 3600:0{hour_digits}}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return "-" * (count < 0) + clock + _fraction(rest, per_second)


def _timestamps(column: pa.Array) -> list[str]:
    """Write timestamps as `datetime` does, which cannot hold their nanoseconds."""
    per_second = _PER_SECOND[column.type.unit]
    seconds_and_rest = [divmod(count, per_second) for count in column.view(pa.int64()).fill_null(0).to_pylist()]
    moments = pa.array([seconds for seconds, _ in seconds_and_rest], pa.timestamp("s", column.type.tz)).to_pylist()
    return [
        text[:19] + _fraction(rest, per_second) + text[19:]
        for text, (_, rest) in zip(map(str, moments), seconds_and_rest, strict=True)
    ]


def _fraction(count: int, per_second: int) -> str:
    """Return a part of a second with six digits, or nine if it needs them."""
    return f".{count * 10**9 // per_second:09}".removesuffix("000") if count else ""
