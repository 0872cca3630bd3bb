"""What a table's line changes among a video's columns. docs/internals.md has the rule, "Columns and corrections".

A video has an entry for each set of headings that has described it. The entry holds the cells that such lines have set,
the generation at which each was set, and a memory of the lines. A column's value is its newest cell in any entry, so
jobs with different tables can write at once and lose nothing. The same holds for a shot. The entries of `set_metadata`
are *direct*: they remember no lines, since it sets each cell whatever was read before.
"""

import functools
import itertools
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from json.encoder import encode_basestring_ascii as json_string
from typing import Any, NamedTuple

import numpy as np

from framebank.pipeline.sequences import taken
from framebank.pipeline.store.format.entries import (
    DIGEST_MASK,
    ENTRY,
    WHOLE,
    Entry,
    FileState,
    Identity,
    Kind,
    digest,
    digests_of_bytes,
)
from framebank.pipeline.store.format.shard_writing import EntryTable
from framebank.pipeline.store.video_ids import digests_of

# The latest lines of this many tables are remembered cell by cell. Older lines are only recognised.
_REMEMBERED_TABLES = 8
_FOLDER_BITS = 24
_DROPPED_BITS = 20

Columns = dict[str, str]
"""A video's cells as text, by column."""


class Line(NamedTuple):
    """What one table, such as a manifest, says about one video. An empty cell clears its column."""

    video: str
    origin: int
    cells: Mapping[str, str]
    table: str
    """The table's path or, for an export, a name for the store that was exported."""
    as_of: int
    """The generation at which the cells count as set. A cell that was set later stays."""
    written_ns: int = 0
    """The table's time stamp, if it is known."""
    is_whole: bool = False
    """Whether the line clears the columns that its table no longer has, as a line from an archive or an export does."""
    is_exported: bool = False
    """Whether the line is from an export: those come in the order of `as_of`, and an empty cell was cleared."""
    video_origin: int = 0
    """For a line about a shot, its video's origin. `video` is then the shot's id, and `origin` from `shot_origins`."""

    @property
    def fingerprint(self) -> int:
        return digest(json.dumps([self.table, self.cells]))


class ExportedLines(NamedTuple):
    """The lines of many videos in an export, by column to spare an object for each. The fields are those of `Line`."""

    videos: list[str]
    origins: np.ndarray
    cells: dict[str, list[str | None]]
    """By column. None stands where a line has no such cell. Only a video that has entries may have none."""
    tables: list[str]
    as_of: np.ndarray
    video_origins: np.ndarray | None = None

    def line(self, n: int) -> Line:
        cells = {name: text for name, column in self.cells.items() if (text := column[n]) is not None}
        line = Line(self.videos[n], int(self.origins[n]), cells, self.tables[n], int(self.as_of[n]))
        video_origin = 0 if self.video_origins is None else int(self.video_origins[n])
        return line._replace(is_whole=True, is_exported=True, video_origin=video_origin)

    def as_json(self) -> tuple[list[str], np.ndarray]:
        """Return each line's cells as `json.dumps` writes them, and its `Line.fingerprint`."""
        items = (
            [None if text is None else key + json_string(text) for text in column]
            for name, column in self.cells.items()
            if (key := f"{json_string(name)}: ")
        )
        texts = [f"{{{', '.join(filter(None, line))}}}" for line in zip(*items, strict=True)]
        pairs = zip(map(json_string, self.tables), texts, strict=True)
        return texts, digests_of(f"[{table}, {text}]" for table, text in pairs)

    def first_entries(
        self, which: np.ndarray, texts: list[str], fingerprints: np.ndarray, generation: int
    ) -> EntryTable:
        """Return what `apply` and `History.entry` make of the lines at some positions, whose videos have no entry.

        `texts` and `fingerprints` are what `as_json` has given.
        """
        videos, origins, as_of = taken(self.videos, which), self.origins[which], self.as_of[which]
        headings = functools.cache(lambda has: _headings_key(itertools.compress(self.cells, has)))
        has_cell = ([text is not None for text in taken(column, which)] for column in self.cells.values())
        entries = column_entries(origins, digests_of(videos))
        entries["origin"] = digests_of_bytes(map(headings, zip(*has_cell, strict=True)), origins.tolist())
        entries["generation"], entries["fingerprint"] = np.maximum(generation, as_of + 1), fingerprints[which]
        entries["stamp"] = 0 if self.video_origins is None else self.video_origins[which]
        details = [
            f'{{"as_of": {at}, "lines": [[{table}, {at}, {{}}]]}}'
            for table, at in zip(_table_keys(taken(self.tables, which)), map(str, as_of.tolist()), strict=True)
        ]
        return EntryTable(entries, {"ids": videos, "metadata": taken(texts, which), "details": details})


def column_entries(origins: np.ndarray, id_digests: np.ndarray) -> np.ndarray:
    """Return an array of `ENTRY` for the columns of videos or shots. Each still needs its `origin` and generation."""
    blank = np.zeros(1, ENTRY)
    blank["source_digest"], blank["size"], (blank["clip_start"], blank["clip_end"]) = (
        digest(""),
        FileState().size,
        WHOLE,
    )
    entries = np.tile(blank.view(np.uint8), len(origins)).view(ENTRY)
    entries["claimed"], entries["id_digest"] = origins, id_digests
    return entries


def paired(origins: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """Return a digest of each origin together with another digest. It is SplitMix64's mixing."""
    mixed = origins.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + digests.astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return mixed.view(np.int64) & DIGEST_MASK


def headings_digest(headings: Iterable[str]) -> int:
    """Return what is `paired` with a video's origin to give the `origin` of its direct entry with these columns.

    It is a sum, which NumPy can take for many videos with different columns.
    """
    return sum(map(_short, headings))


def direct_details(generation: int) -> str:
    return json.dumps({"as_of": generation})


class Cell(NamedTuple):
    generation: int
    text: str
    is_migrated: bool = False
    """Whether the cell was stored in format 2, which remembered no lines."""
    is_direct: bool = False


class _Reading(NamedTuple):
    """A line that was read earlier, with its table's `_table_key` and the digests of its cells."""

    table: int
    generation: int
    cells: dict[str, int]


@dataclass
class History:
    """The content of one entry: what the lines with one set of headings have said about one video."""

    cells: dict[str, Cell] = field(default_factory=dict)
    readings: list[_Reading] = field(default_factory=list)
    older_lines: list[int] = field(default_factory=list)
    """The digests of the lines that are no longer among the `readings`."""
    corrections: list[int] = field(default_factory=list)
    """The digests of the lines that had just one cell, and changed its value."""

    @classmethod
    def of(cls, generation: int, metadata: str, details_text: str, source: str) -> "History":
        """Read an entry's texts. An entry of format 2 has no details, and its source is the table's path, if any."""
        texts: Columns = json.loads(metadata or "{}")
        if not details_text:
            reading = _Reading(_table_key(source), generation, _digests(texts))
            return cls({name: Cell(generation, text, True) for name, text in texts.items()}, [reading])
        details = json.loads(details_text)
        set_at, migrated = details.get("set_at", {}), details.get("migrated", ())
        if "lines" not in details:
            return cls({name: Cell(details["as_of"], text, is_direct=True) for name, text in texts.items()})
        cells = {name: Cell(set_at.get(name, details["as_of"]), text, name in migrated) for name, text in texts.items()}
        readings = [_Reading(table, at, _digests(texts) | differing) for table, at, differing in details["lines"]]
        return cls(cells, readings, details.get("older_lines", []), details.get("corrections", []))

    @property
    def headings(self) -> set[str]:
        """The headings of its lines, of which a direct entry has none."""
        return set(self.readings[0].cells if self.readings else ())

    def entry(self, video: str, origin: int, generation: int, fingerprint: int = 0, video_origin: int = 0) -> Entry:
        """Return the entry that stores the history. What `of` can infer is left out, as most videos have one line."""
        texts = {name: cell.text for name, cell in self.cells.items()}
        if not self.readings:
            as_of = max(cell.generation for cell in self.cells.values())
            identity = Identity(video, paired(np.array([origin]), np.array([headings_digest(texts)])).item(), origin)
            state = FileState(mtime_ns=as_of, stamp=video_origin)
            return Entry(
                Kind.ROWS,
                generation,
                identity,
                "",
                state=state,
                metadata=json.dumps(texts),
                details=direct_details(as_of),
            )
        digests, as_of = _digests(texts), self.readings[-1].generation
        details = {
            "as_of": as_of,
            "lines": [[table, at, dict(cells.items() - digests.items())] for table, at, cells in self.readings],
            "set_at": {name: cell.generation for name, cell in self.cells.items() if cell.generation != as_of},
            "migrated": [name for name, cell in self.cells.items() if cell.is_migrated],
            "older_lines": self.older_lines,
            "corrections": self.corrections,
        }
        return Entry(
            Kind.ROWS,
            generation,
            Identity(video, digest(_headings_key(self.headings), origin), origin),
            "",
            state=FileState(fingerprint=fingerprint, stamp=video_origin),
            metadata=json.dumps(texts),
            details=json.dumps({key: value for key, value in details.items() if value or key == "as_of"}),
        )


class LineEffect(NamedTuple):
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


def apply(
    line: Line, histories: Sequence[History], overrules: bool = False, spelt: Callable[[str], str | None] = str
) -> LineEffect:
    """Set the cells in which a line differs from the line that it follows. If it `overrules`, set them all.

    `spelt` tells how the store spells a column, if it has it.
    """
    current, table = newest_cells(histories), _table_key(line.table)
    readings = [reading for history in histories for reading in history.readings]
    texts = _with_known_headings(line.cells, current, spelt)
    if line.is_whole:
        texts = {name: "" for reading in readings if reading.table == table for name in reading.cells} | texts
    cells = _digests(texts)
    earlier = {} if overrules else _predecessor(line, cells, histories, current)
    newly_set, changed, outranked = dict[str, Cell](), Columns(), list[str]()
    for name, text in texts.items():
        now = current.get(name, Cell(-1, ""))
        # Such cells come with no memory of lines, so only a table's age can tell that they have corrected it.
        is_from_table = any(reading[:2] == (table, now.generation) for reading in readings)
        is_older = line.as_of < now.generation
        is_older |= (now.is_migrated or now.is_direct) and not is_from_table and 0 < line.written_ns < now.generation
        if earlier.get(name) == cells[name] or (is_older and not overrules):
            outranked += [name] if text != now.text else []
        elif text or now.text or line.is_exported:
            newly_set[name] = Cell(max(line.as_of, now.generation + 1), text)
            changed |= {name: text} if text != now.text else {}
    if earlier == cells or not cells:
        return LineEffect(None, {}, outranked)
    history = _with_reading([h for h in histories if h.headings == cells.keys()], _Reading(table, line.as_of, cells))
    history.cells |= newly_set
    if len(cells) == 1 and changed.keys() & current.keys():
        history.corrections = list({*history.corrections, _line_digest(cells)})
    return LineEffect(history, changed, outranked)


def _with_known_headings(cells: Mapping[str, str], known: Iterable[str], spelt: Callable[[str], str | None]) -> Columns:
    """Spell each heading as the video's column does, or else the store's, if only the letter case differs."""
    spellings, respelt = {name.casefold(): name for name in known if name not in cells}, Columns()
    for name, text in cells.items():
        spelling = name if name in known else spellings.pop(name.casefold(), "") or spelt(name) or name
        respelt[name if spelling in cells or spelling in respelt else spelling] = text
    return respelt


def _with_reading(histories: Sequence[History], latest: _Reading) -> History:
    """Merge the histories of one set of headings, of which each alias can have one, and add the latest line."""
    readings = sorted((reading for history in histories for reading in history.readings), key=lambda r: r.generation)
    kept = [*(reading for reading in readings if reading.table != latest.table), latest][-_REMEMBERED_TABLES:]
    older = [number for history in histories for number in history.older_lines]
    older += [_line_digest(reading.cells) for reading in readings if reading not in kept]
    corrections = [number for history in histories for number in history.corrections]
    return History(newest_cells(histories), kept, list(dict.fromkeys(older)), corrections)


def _predecessor(
    line: Line, cells: dict[str, int], histories: Sequence[History], current: Mapping[str, Cell]
) -> dict[str, int]:
    """Return the cells of the line that this one repeats, or is an edit of."""
    table, readings = _table_key(line.table), [reading for history in histories for reading in history.readings]
    of_table = [reading for reading in readings if reading.table == table]
    if line.is_exported and any(reading.generation >= line.as_of for reading in of_table):
        return cells
    # A table that goes back to what it said earlier has been edited, so its last line is the predecessor.
    if same_headings := [reading for reading in of_table if reading.cells.keys() == cells.keys()]:
        return max(same_headings, key=lambda reading: reading.generation).cells
    # A table with the same name in another folder may be this table before it was moved.
    moved = [r for r in readings if r.table >> _FOLDER_BITS == table >> _FOLDER_BITS and r.cells.keys() == cells.keys()]
    digest_of_line = _line_digest(cells) if readings else 0
    is_repeated = any(digest_of_line in history.older_lines for history in histories)
    is_repeated |= any(reading.cells == cells for reading in moved or readings)
    # A cell is often corrected to one value twice, each time by a new file. A copy of the first file looks the same,
    # so it does not count against a direct cell.
    is_new_correction = any(digest_of_line in history.corrections for history in histories) and all(
        line.written_ns > current[name].generation and not current[name].is_direct
        for name in cells.keys() & current.keys()
    )
    if is_repeated and not is_new_correction and not (line.is_exported and of_table):
        return cells
    candidates = moved or of_table or [reading for reading in readings if reading.cells.keys() <= cells.keys()]

    def closeness(reading: _Reading) -> tuple[int, bool, int]:
        has_more_columns_only = reading.cells.items() < cells.items() and len(reading.cells) > 1
        return len(reading.cells.keys() & cells.keys()), has_more_columns_only, reading.generation

    return max(candidates, key=closeness).cells if candidates else {}


def _headings_key(headings: Iterable[str]) -> bytes:
    return json.dumps(sorted(headings)).encode()


def _table_keys(tables: list[str]) -> list[int]:
    """Return `_table_key` of each table. An export has a bare name for each video, which needs no splitting."""
    if not all(map(str.isalnum, tables)):
        return list(map(functools.cache(_table_key), tables))
    return _joined_key(digests_of(tables) >> _DROPPED_BITS, _short("")).tolist()


def _joined_key(name: Any, folder: int) -> Any:
    return name >> 16 << _FOLDER_BITS | folder % (1 << _FOLDER_BITS)


def _table_key(table: str) -> int:
    """Return a digest whose high bits stand for a table's name, and whose low ones for its folder."""
    folder, name = os.path.split(table)
    return _joined_key(_short(name), _short(folder))


def _digests(cells: Mapping[str, str]) -> dict[str, int]:
    return {name: _short(text) for name, text in cells.items()}


def _line_digest(cells: dict[str, int]) -> int:
    return _short(json.dumps(cells, sort_keys=True))


def _short(text: str) -> int:
    """Return 43 bits of a digest, which is enough among the lines of one video."""
    return digest(text.encode("utf-8", "surrogatepass")) >> _DROPPED_BITS
