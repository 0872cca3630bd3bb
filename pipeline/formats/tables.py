"""Reading tables as people and spreadsheets save them: CSV with any usual separator, JSON, Parquet."""

import csv
import io
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from framebank.errors import FramebankError
from framebank.pipeline.formats.headings import Columns
from framebank.pipeline.formats.id_and_time_cells import seconds_in, text_in
from framebank.pipeline.formats.table_files import format_suffix, unpacked
from framebank.pipeline.formats.table_headers import (
    HeaderRow,
    NoHeader,
    TableRequest,
    find_header,
    header_of,
    is_complete,
    no_header,
    positions_in_header,
    unescaped_cell,
)
from framebank.pipeline.limits import MAX_JSON_BYTES, MAX_LINE_CHARACTERS

_Value = TypeVar("_Value")


@dataclass(frozen=True, slots=True)
class TableRow:
    """One row of a table, with the file and line that it came from."""

    path: Path
    line: int
    values: dict[str, Any]
    times: dict[str, Any] = field(default_factory=dict)
    """The cells that may be times, by their heading as written, if the table was read `with_times`."""
    others: dict[str, Any] = field(default_factory=dict)
    """The cells that are not in `values`, by their heading as written, if it was read `with_others`."""
    is_listed: bool = False
    """Whether `framebank list` wrote the table. `others` then has the user's columns, and none of them is a time."""

    def error(self, cause: str) -> FramebankError:
        """Return an error that names this row's file and line."""
        return line_error(self.path, self.line, cause)

    def text(self, column: str) -> str:
        """Return a cell as text without the spaces around it, or "" if the cell is empty."""
        return self._read(column, text_in, self.values.get(column))

    def required(self, column: str) -> str:
        """Return a cell as text, and raise if it is empty."""
        if text := self.text(column):
            return text
        raise self.error(f"it has no {column}")

    def seconds(self, column: str) -> float | None:
        """Return a cell such as `12.5`, `12,5` or `0:00:12.5` in seconds, or None if it is empty."""
        return self._read(column, seconds_in, self.values.get(column))

    def time(self, heading: str, per_second: float | None) -> float | None:
        """Return one of `times` in seconds. A number in that column counts `per_second` units to a second."""
        return self._read(heading, seconds_in, self.times[heading], per_second or 1)

    def _read(self, column: str, read: Callable[..., _Value], *arguments: Any) -> _Value:
        try:
            return read(*arguments)
        except ValueError as error:
            raise self.error(f"its {column}{error}") from None


class _Number(str):
    """A number in JSON, as it was typed."""

    __slots__ = ()


def line_error(path: Path, line: int, cause: str) -> FramebankError:
    """Return an error that names a file, a line or an item of a JSON array, and a cause."""
    return FramebankError(f"{path}, {'item' if format_suffix(path) == '.json' else 'line'} {line}: {cause}")


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that begins like a formula, which a spreadsheet would run even if quoted."""
    return f"'{text}" if re.match(r"\s*[=+\-@]", text) else text


def read_lines(path: Path, longest: int | None = MAX_LINE_CHARACTERS) -> Iterator[str]:
    """Yield a UTF-8 file's lines with their line ends, refusing any of more than `longest` characters."""
    try:
        with unpacked(path) as stream, io.TextIOWrapper(stream, "utf-8-sig", newline="") as file:
            for number, line in enumerate(iter(lambda: file.readline(longest + 1 if longest else -1), ""), start=1):
                if longest and len(line) > longest:
                    raise line_error(path, number, f"it is longer than {longest:,} characters")
                if "\0" in line:
                    raise UnicodeError
                yield line
    except UnicodeError as error:
        raise FramebankError(f"{path}: is not UTF-8 text; save it as UTF-8") from error


def parse_json(text: str | bytes, where: object, number: type[str] = str) -> Any:
    """Parse JSON, naming `where` in any error. Numbers stay text, since an id can look like one."""
    try:
        return json.loads(text, parse_int=number, parse_float=number)
    except (ValueError, RecursionError) as error:
        raise FramebankError(f"{where}: is not valid JSON ({str(error)[:100]})") from error


def read_json(path: Path, number: type[str] = str) -> Any:
    """Read a JSON file as `parse_json` does, refusing one that is too large."""
    with unpacked(path) as stream:
        size, blocks = path.stat().st_size, []
        if size <= MAX_JSON_BYTES:  # a compressed file shows its size only as it is read
            size = 0
            while size <= MAX_JSON_BYTES and (block := stream.read(1 << 20)):
                blocks.append(block)
                size += len(block)
    if size > MAX_JSON_BYTES:
        raise FramebankError(f"{path}: is larger than {MAX_JSON_BYTES >> 30} GiB; use JSON Lines")
    text = b"".join(blocks)
    del blocks
    return parse_json(text, path, number)


def read_table(
    path: Path, columns: Columns, required: Sequence[str], with_times: bool = False, with_others: bool = False
) -> Iterator[TableRow]:
    """Stream the rows that are not empty. With no column `required`, the header is the row that names two times."""
    return READERS.get(format_suffix(path), _delimited)(path, TableRequest(columns, required, with_times, with_others))


def header_line_of(path: Path, columns: Columns, required: Sequence[str]) -> int:
    """Return the number of the line that holds the headings, or 0 for a format that has no such line."""
    if format_suffix(path) in READERS:
        return 0
    return find_header(path, read_lines(path), TableRequest(columns, required)).last_line


def object_record(path: Path, line: int, value: Any, columns: Columns) -> TableRow:
    """Return a JSON object as a record, matching its keys as if they were a table's headings."""
    if not isinstance(value, dict):
        raise line_error(path, line, "it is not a JSON object")
    cells = list(value.values())
    return TableRow(
        path,
        line,
        {name: cells[position] for name, position in positions_in_header(path, list(value), columns).items()},
    )


def _record(path: Path, line: int, header: HeaderRow, cells: Sequence[Any]) -> TableRow:
    values = {name: cells[position] for name, position in header.positions.items() if position < len(cells)}
    times = {heading: cells[position] if position < len(cells) else None for heading, position in header.times.items()}
    # A line that is cut short says nothing of its last columns, where an empty cell would clear them.
    others = {heading: cells[position] for heading, position in header.others.items() if position < len(cells)}
    return TableRow(path, line, values, times, others, header.is_listed)


def _json_lines(path: Path, wanted: TableRequest) -> Iterator[TableRow]:
    """Yield the records of a JSON Lines file."""
    kind = _Number if wanted.with_others else str
    lines = ((number, line) for number, line in enumerate(read_lines(path), start=1) if line.strip())
    rows = ((number, parse_json(line, f"{path}, line {number}", kind)) for number, line in lines)
    return _json_records(path, rows, wanted)


def _json_array(path: Path, wanted: TableRequest) -> Iterator[TableRow]:
    """Yield the records of an array of objects. Where one column is enough, the array may be of its cells."""
    try:
        rows = read_json(path, _Number if wanted.with_others else str)
    except FramebankError as error:
        if "Extra data" in str(error.__cause__):
            raise NoHeader(f"{error}; if it has an object on each line, end its name in .jsonl") from error
        raise
    if not isinstance(rows, list):
        advice = "take one out with `jq .KEY`, or write it with pandas' to_json(orient='records')"
        raise NoHeader(f"{path}: is not a JSON array with an object for each row; {advice}")
    if len(wanted.required) == 1 and all(isinstance(row, str) for row in rows):
        rows = [{wanted.columns[wanted.required[0]][0]: row} for row in rows]
    if rows and not (isinstance(rows[0], dict) and is_complete(header_of(path, list(rows[0]), wanted), wanted)):
        raise no_header(path, wanted)
    yield from _json_records(path, enumerate(rows, start=1), wanted)


def _json_records(path: Path, rows: Iterable[tuple[int, Any]], wanted: TableRequest) -> Iterator[TableRow]:
    """Yield the records of numbered JSON objects, which may differ in their keys."""
    header = HeaderRow([], {}, {}, {})
    for number, row in rows:
        if not isinstance(row, dict):
            raise line_error(path, number, "it is not a JSON object")
        if list(row) != header.cells:
            header = header_of(path, list(row), wanted)
        record = _record(path, number, header, list(row.values()))
        if header.is_listed and isinstance(record.others.get("metadata"), dict):
            record.others.update(record.others.pop("metadata"))
        for heading, cell in record.others.items():
            try:
                record.others[heading] = _json_cell(cell)
            except RecursionError:
                raise record.error(f"its {heading} is nested too deeply") from None
        yield record


def _json_cell(cell: Any) -> Any:
    """Return a number, a list or an object as the text that was typed, and anything else as it is."""
    is_infinite = isinstance(cell, float) and math.isinf(cell)
    return _json_text(cell) if is_infinite or isinstance(cell, _Number | list | dict) else cell


def _json_text(value: Any) -> str:
    """Write JSON as `json.dumps` does, which cannot leave a number as it was typed."""
    if isinstance(value, list):
        return f"[{', '.join(map(_json_text, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json_text(key)}: {_json_text(item)}" for key, item in value.items()) + "}"
    return str(value) if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)


def _parquet(path: Path, wanted: TableRequest) -> Iterator[TableRow]:
    """Yield the records of a Parquet file, reading only the wanted columns."""
    import pyarrow
    import pyarrow.parquet

    from framebank.pipeline.formats.arrow_cells import cells_of, file_names_in, is_textual

    def rows_of(batch: pyarrow.RecordBatch, headings: dict[str, str], exact: bool) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [{} for _ in range(len(batch))]
        for name, heading in headings.items():
            try:
                cells = cells_of(batch[heading], exact)
            except (ValueError, OverflowError) as error:
                raise FramebankError(f"{path}: the column {heading!r} cannot be read: {error}") from error
            for row, cell in zip(rows, cells, strict=True):
                row[name] = cell
        return rows

    try:
        with path.open("rb") as stream:
            file = pyarrow.parquet.ParquetFile(stream)
            header = header_of(path, file.schema_arrow.names, wanted)
            if not is_complete(header, wanted):
                raise no_header(path, wanted)
            values = {name: header.cells[position] for name, position in header.positions.items()}
            times = {heading: heading for heading in header.times}
            others = {
                name: header.cells[position]
                for name, position in header.others.items()
                if is_textual(file.schema_arrow[position].type)
            }
            read = {*values.values(), *times, *others.values()}
            if repeated := [heading for heading in read if header.cells.count(heading) > 1]:
                raise FramebankError(f"{path}: two columns are headed {min(repeated)!r}")
            rows = itertools.chain.from_iterable(
                zip(
                    rows_of(batch, values, True),
                    rows_of(batch, times, True),
                    rows_of(batch, others, False),
                    strict=True,
                )
                for batch in file.iter_batches(4096, columns=[file_names_in(path, file, name) or name for name in read])
            )
            for number, groups in enumerate(rows, start=1):
                if any(cell is not None for cells in groups for cell in cells.values()):
                    yield TableRow(path, number, *groups, header.is_listed)
    except (OSError, pyarrow.ArrowException) as error:
        raise FramebankError(f"{path}: cannot be read as Parquet: {error}") from error


def _delimited(path: Path, wanted: TableRequest) -> Iterator[TableRow]:
    """Yield the records of a CSV file, passing over empty rows and repeats of the header."""
    # The limit is the whole process's, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    lines = read_lines(path)
    header = find_header(path, lines, wanted)
    separator = header.separator
    width = len(header.cells)
    last_line = header.last_line
    row_lines: list[str] = []
    reader = csv.reader(_copied_to(lines, row_lines), delimiter=separator, skipinitialspace=True, strict=False)
    try:
        for cells in reader:
            line = last_line + 1
            last_line += len(row_lines)
            if last_line > line and _has_stray_quote(row_lines, cells, header):
                raise line_error(path, line, "a quotation mark opens here and is not closed")
            row_lines.clear()
            if not "".join(cells).strip() or cells == header.cells:
                continue
            if len(cells) > width and "".join(cells[width:]).strip():
                raise line_error(path, line, f"it has more cells than the header; quote any with {separator!r}")
            yield _record(path, line, header, list(map(unescaped_cell, cells)) if header.is_listed else cells)
    except csv.Error as error:
        # Lines come whole and the reader is not strict, so its one complaint is a quoted cell past the limit.
        cause = (
            f"a quoted cell is longer than {csv.field_size_limit():,} characters, or its quotation mark is not closed"
        )
        raise line_error(path, last_line + 1, cause) from error


def _copied_to(lines: Iterator[str], copies: list[str]) -> Iterator[str]:
    """Yield lines, and append each to `copies` as it is taken."""
    for line in lines:
        copies.append(line)
        yield line


def _has_stray_quote(row_lines: list[str], cells: list[str], header: HeaderRow) -> bool:
    """Tell whether a row of several lines has swallowed other rows, or just has a line break in a quoted cell."""
    try:
        next(csv.reader(row_lines, delimiter=header.separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    # Two stray marks make valid CSV. A swallowed row gives itself away by beginning, or ending, like this row.
    if "\n" in cells[0] or "\r" in cells[0]:
        position, others = -1, row_lines[:-1]
    else:
        position, others = 0, row_lines[1:]
    rows = (line.split(header.separator) for line in others)
    return any(len(row) >= len(header.cells) and _shape(row[position]) == _shape(cells[position]) != "" for row in rows)


def _shape(cell: str) -> str:
    """Return what the cells of one column tend to share: a file's extension, or the text around a number."""
    extension = os.path.splitext(cell.strip())[1]
    if re.fullmatch(r"\.\d?[A-Za-z]\w*", extension):
        return extension.lower()
    return re.sub(r"\d+", "0", cell.strip()) if re.search(r"\d", cell) else ""


READERS = {".jsonl": _json_lines, ".ndjson": _json_lines, ".json": _json_array, ".parquet": _parquet}
