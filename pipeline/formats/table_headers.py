"""Finding a table's header row, and where in it the wanted columns are."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from framebank.errors import FramebankError
from framebank.pipeline.formats.headings import LISTED_TIMES, Columns, column_positions, is_listed, listed_column
from framebank.pipeline.formats.time_headings import time_heading

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 30
_ESCAPED = re.compile(r"'+\s*[=+\-@]")


class NoHeader(FramebankError):
    """A table has no header row with the required columns."""


class TableRequest(NamedTuple):
    """The columns that a caller wants from a table, as given to `read_table`."""

    columns: Columns
    required: Sequence[str]
    with_times: bool = False
    with_others: bool = False


class HeaderRow(NamedTuple):
    """A table's header row, and where the wanted columns are in it."""

    cells: list[str]
    positions: dict[str, int]
    """The position of each wanted column."""
    times: dict[str, int]
    """The position of each column that may be a time, by its heading."""
    others: dict[str, int]
    """The position of each remaining column, by its heading, if the table is read `with_others`."""
    separator: str = ""
    last_line: int = 0
    is_listed: bool = False


def find_header(path: Path, lines: Iterator[str], wanted: TableRequest) -> HeaderRow:
    """Consume lines up to and including the header, which may follow a title, and return it."""
    filled = ((number, line) for number, line in enumerate(lines, start=1) if line.strip(_SEPARATORS + " \r\n"))
    # A heading that is wrapped in a spreadsheet holds a line break, so a quote that is open may go on in this line.
    unclosed = ""
    for number, line in itertools.islice(filled, _HEADER_WITHIN_LINES):
        texts = [unclosed + line, line] if unclosed else [line]
        unclosed = ""
        for text in texts:
            header = _best_header(path, text, wanted)
            if header.cells[-1].endswith(("\n", "\r")):
                unclosed = unclosed or text
            elif is_complete(header, wanted):
                # With one column nothing separates, so a comma is part of the cell.
                separator = header.separator if len(header.cells) > 1 else "\x1f"
                return header._replace(separator=separator, last_line=number)
    raise no_header(path, wanted)


def _best_header(path: Path, line: str, wanted: TableRequest) -> HeaderRow:
    """Split a line at the separator that gives the most headings that are wanted."""
    readings = []
    for separator in _SEPARATORS:
        stream = io.StringIO(line[:100_000], newline="")
        cells = next(csv.reader(stream, delimiter=separator, skipinitialspace=True))
        readings.append(header_of(path, cells, wanted)._replace(separator=separator))
    return max(readings, key=lambda header: (len(header.positions) + len(header.times), len(header.cells)))


def positions_in_header(path: Path, headings: Sequence[str], columns: Columns) -> dict[str, int]:
    try:
        positions = column_positions(headings, columns)
    except ValueError as error:
        raise FramebankError(f"{path}: {error}") from None
    for heading in (headings[positions[column]] for column in ("start", "end") if column in positions):
        if (unit := re.search(r"\((.*)\)", heading)) and not re.fullmatch(r"(?i)s|secs?|seconds|h+:.*", unit[1]):
            raise FramebankError(f"{path}: the column {heading!r} must be in seconds")
    return positions


def header_of(path: Path, cells: list[str], wanted: TableRequest) -> HeaderRow:
    """Read a row of cells as a header, which may lack the wanted columns."""
    if is_listed(cells):
        return _listed_header(path, cells, wanted)
    times = {cell: position for position, cell in enumerate(cells) if wanted.with_times and time_heading(cell)}
    if repeated := [cell for position, cell in enumerate(cells) if times.get(cell, position) != position]:
        raise FramebankError(f"{path}: two columns are headed {repeated[0]!r}")
    positions, others = positions_in_header(path, cells, wanted.columns), dict[str, int]()
    for position, cell in enumerate(cells if wanted.with_others else ()):
        # A column without a heading is usually the row numbers that pandas writes.
        if cell.strip() and position not in positions.values():
            others[f"{cell} ({position + 1})" if cell in others else cell] = position
    return HeaderRow(cells, positions, times, others)


def _listed_header(path: Path, cells: list[str], wanted: TableRequest) -> HeaderRow:
    """Read the headings of `framebank list`, whose own outrank a user's column such as `video_id` or `start_frame`."""
    names = [listed_column(unescaped_cell(cell)) for cell in cells]
    own = [cell if name is None else "" for cell, name in zip(cells, names, strict=True)]
    positions = positions_in_header(path, own, wanted.columns)
    lacking = {column: aliases for column, aliases in wanted.columns.items() if column not in positions}
    positions |= positions_in_header(path, [name or "" for name in names], lacking)
    times = {cell: at for at, cell in enumerate(own) if wanted.with_times and cell.strip().lower() in LISTED_TIMES}
    others = {name: at for at, name in enumerate(names) if wanted.with_others and name and at not in positions.values()}
    # These two tell the line of a shot from that of a video.
    positions = positions_in_header(path, own, {"video": ["video"], "removed_from": ["removedfrom"]}) | positions
    return HeaderRow(cells, positions, times, others, is_listed=True)


def is_complete(header: HeaderRow, wanted: TableRequest) -> bool:
    """Tell whether a row has enough of the wanted headings to be the header."""
    return header.positions.keys() >= set(wanted.required) if wanted.required else len(header.times) > 1


def no_header(path: Path, wanted: TableRequest) -> NoHeader:
    names = "; ".join(" or ".join(wanted.columns[name][:3]) for name in wanted.required) or "start; end"
    return NoHeader(f"{path}: has no header row with these columns: {names}")


def unescaped_cell(text: str) -> str:
    """Take off the apostrophe that `framebank list` puts before what a spreadsheet would run."""
    return text[1:] if _ESCAPED.match(text) else text
