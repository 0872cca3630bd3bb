"""Collecting the columns that a job's sources give each video. A manifest may list one video on many rows."""

import functools
import itertools
import json
import operator
import os
import sqlite3
from collections.abc import Iterable, Iterator

from framebank.pipeline.remote.credentials import without_credentials
from framebank.pipeline.sources.source import Source
from framebank.pipeline.store.decisions.column_updates import joined_cells
from framebank.pipeline.store.decisions.corrections import Columns, Line


class MetadataGatherer:
    """Keeps sources' metadata in a nameless database, which spills to a temporary file, until all are seen."""

    def __init__(self, generation: int) -> None:
        self._generation = generation
        self._table_numbers: dict[str, int] = {}
        self._written_ns = functools.lru_cache(1024)(_written_ns)
        self._rows = sqlite3.connect("", check_same_thread=False)
        self._rows.execute("CREATE TABLE rows (origin INTEGER, manifest INTEGER, line INTEGER, content TEXT)")

    def close(self) -> None:
        self._rows.close()

    def add(self, videos: Iterable[tuple[str | None, int]], sources: Iterable[Source]) -> None:
        """Note each source's metadata, for the video with this id and origin.

        The id is None for a source that the job skips. Its cells count only if the job takes the video by another row.
        """
        rows = (
            (origin, self._number_of(source), source.line, json.dumps([video, _table_of(source), cells_of(source)]))
            for (video, origin), source in zip(videos, sources, strict=True)
        )
        self._rows.executemany("INSERT INTO rows VALUES (?, ?, ?, ?)", rows)

    def __iter__(self) -> Iterator[list[Line]]:
        """Yield for each video a line of each table that describes it."""
        ordered = self._rows.execute("SELECT origin, line, content FROM rows ORDER BY origin, manifest, line, rowid")
        for origin, group in itertools.groupby(ordered, operator.itemgetter(0)):
            rows = [(number, *json.loads(content)) for _, number, content in group]
            if video := next((row[1] for row in rows if row[1]), None):
                tables = (list(rows) for _, rows in itertools.groupby(rows, operator.itemgetter(2)))
                yield [self._line(video, origin, table_rows) for table_rows in tables]

    def _line(self, video: str, origin: int, rows: list[tuple]) -> Line:
        number, _, table, _ = rows[0]
        cells = joined_cells([cells for *_, cells in rows])
        return Line(video, origin, cells, table, self._generation, self._written_ns(table), is_whole=not number)

    def _number_of(self, source: Source) -> int:
        """Number the manifests in the order in which they are met."""
        return self._table_numbers.setdefault(source.listed_in, len(self._table_numbers)) if source.line else -1


def cells_of(source: Source) -> Columns:
    """Return a source's metadata as it is stored: without the credentials in any URL, such as a thumbnail's."""
    return {name: without_credentials(cell) for name, cell in (source.metadata or {}).items()}


def line_of(source: Source, video: str, origin: int, generation: int) -> Line:
    """Return what one source says about its video."""
    table = _table_of(source)
    return Line(video, origin, cells_of(source), table, generation, _written_ns(table), is_whole=not source.line)


def _table_of(source: Source) -> str:
    return source.listed_in or source.path


def _written_ns(table: str) -> int:
    return os.stat(table).st_mtime_ns if os.path.isfile(table) else 0
