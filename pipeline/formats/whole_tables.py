"""Reading a table of ids and cells at once, as Arrow's columns of the texts that a manifest would give.

Arrow reads a table that it reads just as `read_table` does, many times as fast. Any other is left to `read_table`.
"""

import codecs
import itertools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from framebank.errors import FramebankError
from framebank.pipeline.formats.arrow_cells import cells_of, is_textual
from framebank.pipeline.formats.headings import ID, SHOT
from framebank.pipeline.formats.id_and_time_cells import text_in
from framebank.pipeline.formats.metadata_cells import cell_text
from framebank.pipeline.formats.table_files import format_suffix, unpacked
from framebank.pipeline.formats.table_headers import (
    HeaderRow,
    TableRequest,
    find_header,
    header_of,
    is_complete,
    no_header,
    unescaped_cell,
)
from framebank.pipeline.formats.tables import READERS, read_lines, read_table
from framebank.pipeline.limits import MAX_LINE_CHARACTERS

TEXT = pa.large_string()
# A table that names shots and their videos is about the shots.
_COLUMNS = {"id": (ID[0], *SHOT, *ID[1:], "video"), "path": ("path",)}
_WANTED = TableRequest(_COLUMNS, ["id"], with_others=True)
_IN_MEMORY = Path("the table")
_ROWS_AT_ONCE = 16384


class WholeTable(NamedTuple):
    """A table's lines."""

    ids: pa.Array
    cells: dict[str, pa.Array]
    """By heading. A null stands where a line has no such cell, which an empty one is not."""
    is_listed: bool = False
    """Whether `framebank list` wrote the table."""

    def take(self, rows: np.ndarray) -> "WholeTable":
        return self._replace(ids=self.ids.take(rows), cells={name: c.take(rows) for name, c in self.cells.items()})


def read_whole(path: Path) -> WholeTable:
    """Read any file that `read_table` takes. One with nothing in it has no lines."""
    suffix = format_suffix(path)
    if suffix == ".parquet":
        table = _parquet(path)
    elif not any(map(str.strip, read_lines(path, None))):
        return of_lines([])
    else:
        table = None if suffix in READERS else _delimited(path)
    if table:
        return table
    rows = read_table(path, _COLUMNS, ["id"], with_others=True)
    first = list(itertools.islice(rows, 1))
    table = of_lines(((row.required("id"), row.others) for row in itertools.chain(first, rows)), path)
    return table._replace(is_listed=any(row.is_listed for row in first))


def of_lines(lines: Iterable[tuple[Any, Mapping[str, Any]]], name: Path = _IN_MEMORY) -> WholeTable:
    """Make a table of ids with their cells. `name` is for messages."""
    tables, stream = [pa.table({"": pa.array([], TEXT)})], iter(lines)
    while batch := list(itertools.islice(stream, _ROWS_AT_ONCE)):
        columns: dict[str, list[Any]] = {"": _ids((video for video, _ in batch), name)}
        for heading in dict.fromkeys(heading for _, cells in batch for heading in cells):
            if column := _column_name(heading):
                earlier = columns.get(column) or [None] * len(batch)
                pairs = zip(batch, earlier, strict=True)
                columns[column] = [cell_text(cells[heading]) if heading in cells else old for (_, cells), old in pairs]
        try:
            tables.append(pa.table({column: pa.array(texts, TEXT) for column, texts in columns.items()}))
        except UnicodeError as error:
            raise FramebankError(f"{name}: {error.args[1]!r:.100} is not Unicode text") from None
    table = pa.concat_tables(tables, promote_options="default")
    cells = {column: table[column].combine_chunks() for column in table.column_names}
    return WholeTable(cells.pop(""), cells)


def of_mapping(cells_by_id: Mapping[Any, Mapping[str, Any]]) -> WholeTable:
    table = of_lines(cells_by_id.items())
    return table._replace(cells={name: cells for name, cells in table.cells.items() if name.lower() != "path"})


def of_data_frame(frame: Any) -> WholeTable:
    """Take a table of pyarrow, pandas or Polars."""
    try:
        table = pa.table(frame)
        return _of_arrow(_IN_MEMORY, table.schema, table.select)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise FramebankError(f"{_IN_MEMORY}: cannot be read: {error}") from error


def changed_where(cells: pa.Array, is_meant: pa.Array, change: Callable[[str], str]) -> pa.Array:
    """Apply a function to some of a column's cells, which are mostly few."""
    if not pc.any(is_meant).as_py():
        return cells
    is_meant = is_meant.fill_null(False)
    return pc.replace_with_mask(cells, is_meant, pa.array(map(change, cells.filter(is_meant).to_pylist()), TEXT))


def may_hold(cells: pa.Array, characters: bytes) -> bool:
    """Tell whether any of these bytes may be in a column of texts, in a tenth of the time that a search would take."""
    data = cells.buffers()[2]
    return bool(data) and any(map(data.to_pybytes().__contains__, characters))


def _column_name(heading: Any) -> str:
    return " ".join(str(heading).split())


def _ids(cells: Iterable[Any], name: Path) -> list[str]:
    try:
        ids = list(map(text_in, cells))
    except ValueError as error:
        raise FramebankError(f"{name}: an id{error}") from None
    if not all(ids):
        raise FramebankError(f"{name}: a row has no id")
    return ids


def _parquet(path: Path) -> WholeTable | None:
    try:
        with path.open("rb") as stream:
            file = pyarrow.parquet.ParquetFile(stream)
            return _of_arrow(path, file.schema_arrow, file.read)
    except (OSError, pa.ArrowException, ValueError, OverflowError, FramebankError):
        return None  # `read_table` passes over empty rows, and names the place of any fault


def _of_arrow(name: Path, schema: pa.Schema, read: Callable[[list[str]], pa.Table]) -> WholeTable:
    header = header_of(name, schema.names, _WANTED)
    if not is_complete(header, _WANTED):
        raise no_header(name, _WANTED)
    headings = {
        _column_name(column): header.cells[position]
        for column, position in header.others.items()
        if is_textual(schema[position].type) and not column.startswith("__index_level_")
    }
    wanted = [header.cells[header.positions["id"]], *headings.values()]
    if repeated := [heading for heading in wanted if header.cells.count(heading) > 1]:
        raise FramebankError(f"{name}: two columns are headed {repeated[0]!r}")
    table = read(wanted)
    given = table[wanted[0]].combine_chunks()
    ids = _texts(given) if _is_cast_exactly(given.type) else None
    if ids is None or pc.any(pc.equal(ids, "")).as_py():
        ids = pa.array(_ids(cells_of(given, exact=True), name), TEXT)
    cells = {column: _texts(table[heading].combine_chunks()) for column, heading in headings.items()}
    return WholeTable(ids, cells, header.is_listed)


def _is_cast_exactly(kind: pa.DataType) -> bool:
    return kind in (pa.string(), TEXT, pa.string_view()) or pa.types.is_integer(kind)


def _texts(column: pa.Array) -> pa.Array:
    if _is_cast_exactly(column.type):
        return pc.utf8_trim_whitespace(column.cast(TEXT).fill_null(""))
    return pa.array(map(cell_text, cells_of(column)), TEXT)


def _delimited(path: Path) -> WholeTable | None:
    header = find_header(path, read_lines(path), _WANTED)
    if (columns := _plain_columns(path, header)) is None:
        return None

    def texts(position: int) -> pa.Array:
        cells = columns[position]
        return pc.utf8_trim_whitespace(
            changed_where(cells, pc.starts_with(cells, "'"), unescaped_cell) if header.is_listed else cells
        )

    ids = texts(header.positions["id"])
    if pc.any(pc.is_in(ids, pa.array(["", header.cells[header.positions["id"]].strip()], TEXT))).as_py():
        return None
    return WholeTable(ids, {_column_name(name): texts(at) for name, at in header.others.items()}, header.is_listed)


def _plain_columns(path: Path, header: HeaderRow) -> list[pa.Array] | None:
    """Return the columns below the header, if each row is one line that has all cells, and no quote follows a space."""
    with unpacked(path) as stream:
        data = stream.read()
    top = "".join(itertools.islice(read_lines(path), header.last_line)).encode()
    first = len(top) + len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
    if b"\0" in data or data.startswith(codecs.BOM_UTF8, first):
        return None
    names, has_quotes = list(map(str, range(len(header.cells)))), data.find(b'"', first) >= 0
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(data)[first:]),
            pyarrow.csv.ReadOptions(column_names=names, block_size=4 * MAX_LINE_CHARACTERS),
            pyarrow.csv.ParseOptions(delimiter=header.separator, newlines_in_values=has_quotes),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT)),
        )
    except pa.ArrowInvalid:
        return None
    columns = [column.combine_chunks() for column in table.columns]
    if sum(pc.max(pc.binary_length(column)).as_py() or 0 for column in columns) > MAX_LINE_CHARACTERS // 4:
        return None
    doubtful = (column for column in columns if has_quotes and may_hold(column, b'"\r\n'))
    if any(pc.any(pc.match_substring_regex(column, '^ +"|[\r\n]')).as_py() for column in doubtful):
        return None
    return columns
