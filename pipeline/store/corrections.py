"""What a table's line changes among a video's columns. docs/metadata.md states the rule under "Corrections".

A video has an entry for each set of headings that has described it. The entry holds the cells that such lines have set,
the generation at which each was set, and a memory of the lines. A column's value is its newest cell in any entry, so
jobs with different tables can write at once and lose nothing.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from framebank.pipeline.store.entries import Entry, FileState, Identity, Kind, digest

# The latest lines of this many tables are remembered cell by cell. Older lines are only recognised.
_REMEMBERED_TABLES = 8

Columns = dict[str, str]
"""A video's cells as text, by column."""


class Line(NamedTuple):
    """What one table, such as a manifest, says about one video. An empty cell clears its column."""

    video: str
    origin: int
    cells: Mapping[str, str]
    table: str
    """Its path. It is empty if several tables have had a say."""
    as_of: int
    """The generation at which the cells count as set. A cell that was set later stays."""
    written_ns: int = 0
    """The table's time stamp, if it is known."""
    is_whole: bool = False
    """Whether it clears the columns that its table had before and has no more, as an archive's does."""
    is_exported: bool = False
    """Whether its empty cells are all ones that were cleared, and so count even where there is nothing to clear."""

    @property
    def fingerprint(self) -> int:
        return digest(json.dumps([self.table, self.cells]))


class Cell(NamedTuple):
    generation: int
    text: str
    is_migrated: bool = False
    """Whether format 2 stored it, which remembered no lines."""


class _Reading(NamedTuple):
    """A line that was read earlier, with digests in place of the table's path and the cells."""

    table: int
    generation: int
    cells: dict[str, int]


@dataclass
class History:
    """The content of one entry: what the lines with one set of headings have said about one video."""

    cells: dict[str, Cell] = field(default_factory=dict)
    readings: list[_Reading] = field(default_factory=list)
    older_lines: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, generation: int, metadata: str, details_text: str, source: str) -> "History":
        """Read these fields of an entry. One of format 2 has no details, and as its source the table, if it had one."""
        texts: Columns = json.loads(metadata or "{}")
        if not details_text:
            reading = _Reading(_short(source), generation, _digests(texts))
            return cls({name: Cell(generation, text, True) for name, text in texts.items()}, [reading])
        details = json.loads(details_text)
        set_at, migrated = details.get("set_at", {}), details.get("migrated", ())
        cells = {name: Cell(set_at.get(name, details["as_of"]), text, name in migrated) for name, text in texts.items()}
        readings = [_Reading(table, at, _digests(texts) | differing) for table, at, differing in details["lines"]]
        return cls(cells, readings, details.get("older_lines", []))

    @property
    def headings(self) -> set[str]:
        return set(self.readings[0].cells)

    def entry(self, video: str, origin: int, generation: int, fingerprint: int = 0) -> Entry:
        """Return the entry that stores this. Whatever `of` can infer is left out, since most videos have one line."""
        texts = {name: cell.text for name, cell in self.cells.items()}
        digests, as_of = _digests(texts), self.readings[-1].generation
        details = {
            "as_of": as_of,
            "lines": [[table, at, dict(cells.items() - digests.items())] for table, at, cells in self.readings],
            "set_at": {name: cell.generation for name, cell in self.cells.items() if cell.generation != as_of},
            "migrated": [name for name, cell in self.cells.items() if cell.is_migrated],
            "older_lines": self.older_lines,
        }
        return Entry(
            Kind.ROWS,
            generation,
            Identity(video, digest(json.dumps(sorted(self.headings)), origin), origin),
            "",
            state=FileState(fingerprint=fingerprint),
            metadata=json.dumps(texts),
            details=json.dumps({key: value for key, value in details.items() if value or key == "as_of"}),
        )


class Outcome(NamedTuple):
    """What a line does to a video."""

    history: History | None
    """What is to be stored for the line's headings, unless the line has been read before."""
    changed: Columns
    """The cells that take the place of other values."""
    outranked: list[str]
    """The columns in which a later correction stays."""


def newest_cells(histories: Iterable[History]) -> dict[str, Cell]:
    """Return each column's cell, with the cleared ones."""
    cells: dict[str, Cell] = {}
    for history in histories:
        cells |= (
            {name: max(cell, cells.get(name, cell)) for name, cell in history.cells.items()} if cells else history.cells
        )
    return cells


def is_read_before(line: Line, histories: Iterable[History]) -> bool:
    """Tell whether any table has said just this about the video."""
    cells = _digests(line.cells)
    return any(
        _line_digest(cells) in history.older_lines or any(reading.cells == cells for reading in history.readings)
        for history in histories
    )


def apply(line: Line, histories: Sequence[History], overrules: bool = False) -> Outcome:
    """Set the cells in which a line differs from the line that it follows. If it `overrules`, set them all."""
    if line.is_whole:
        own = (reading for history in histories for reading in history.readings if reading.table == _short(line.table))
        line = line._replace(cells={name: "" for reading in own for name in reading.cells} | dict(line.cells))
    current, cells = newest_cells(histories), _digests(line.cells)
    earlier = {} if overrules else _predecessor(line, cells, histories)
    newly_set, changed, outranked = dict[str, Cell](), Columns(), list[str]()
    for name, text in line.cells.items():
        now = current.get(name, Cell(-1, ""))
        is_older = line.as_of < now.generation or (now.is_migrated and 0 < line.written_ns < now.generation)
        if earlier.get(name) == cells[name] or (is_older and not overrules and not _is_from(line, now, histories)):
            outranked += [name] if text != now.text else []
        elif text or now.text or line.is_exported:
            newly_set[name] = Cell(max(line.as_of, now.generation + 1), text)
            changed |= {name: text} if text != now.text else {}
    if earlier == cells or not cells:
        return Outcome(None, {}, outranked)

    alike = [history for history in histories if history.headings == cells.keys()]
    readings = sorted((reading for history in alike for reading in history.readings), key=lambda r: r.generation)
    latest = _Reading(_short(line.table), line.as_of, cells)
    kept = [*(reading for reading in readings if reading.table != latest.table), latest][-_REMEMBERED_TABLES:]
    older = [number for history in alike for number in history.older_lines]
    older += [_line_digest(reading.cells) for reading in readings if reading not in kept]
    return Outcome(History(newest_cells(alike) | newly_set, kept, list(dict.fromkeys(older))), changed, outranked)


def _is_from(line: Line, cell: Cell, histories: Iterable[History]) -> bool:
    """Tell whether a migrated cell came from the line's own table, whose time stamp then says nothing."""
    source = _short(line.table), cell.generation
    return cell.is_migrated and any(reading[:2] == source for history in histories for reading in history.readings)


def _predecessor(line: Line, cells: dict[str, int], histories: Sequence[History]) -> dict[str, int]:
    """Return the cells of the line that this one repeats, or is an edit of."""
    readings = [reading for history in histories for reading in history.readings]
    of_table = [reading for reading in readings if reading.table == _short(line.table)]
    # A table that goes back to what it said earlier has been edited, so its own last line comes first.
    candidates = [reading for reading in of_table if reading.cells.keys() == cells.keys()]
    if not candidates and is_read_before(line, histories):
        return cells
    candidates = candidates or of_table or [reading for reading in readings if reading.cells.keys() <= cells.keys()]
    if not candidates:
        return {}
    return max(candidates, key=lambda reading: (len(reading.cells.keys() & cells.keys()), reading.generation)).cells


def _digests(cells: Mapping[str, str]) -> dict[str, int]:
    return {name: _short(text) for name, text in cells.items()}


def _line_digest(cells: dict[str, int]) -> int:
    return _short(json.dumps(cells, sort_keys=True))


def _short(text: str) -> int:
    """Return 43 bits of a digest, which is enough among the lines of one video."""
    return digest(text.encode("utf-8", "surrogatepass")) >> 20
