"""Gathering what a job's sources say about each video. A manifest may list one video on many rows."""

import itertools
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator

from framebank.pipeline.formats.cells import values_in
from framebank.pipeline.remote.urls import without_secrets
from framebank.pipeline.sources.source import Source
from framebank.pipeline.store.entries import digest
from framebank.pipeline.store.metadata import Columns, Given

_URL = re.compile(r'\b[a-z0-9]{2,10}://[^\s"<>\\]+', re.IGNORECASE)


class MetadataGatherer:
    """Keeps sources' metadata in a nameless database, which spills to a temporary file, until all are seen."""

    def __init__(self) -> None:
        self._rows = sqlite3.connect("", check_same_thread=False)
        self._rows.execute("CREATE TABLE rows (place INTEGER, content TEXT)")

    def close(self) -> None:
        self._rows.close()

    def add(self, videos: Iterable[str | None], sources: Iterable[Source]) -> None:
        """Note each source's metadata. Its video's id may be None if another row of the same file and clip has it."""
        rows = (
            (
                digest(f"{source.path}\0{source.given_id}\0{source.clip}"),
                json.dumps([video, source.listed_in or source.path, _without_secrets(source.metadata or {})]),
            )
            for video, source in zip(videos, sources, strict=True)
        )
        self._rows.executemany("INSERT INTO rows VALUES (?, ?)", rows)

    def __iter__(self) -> Iterator[Given]:
        """Yield one `Given` for each video."""
        ordered = self._rows.execute("SELECT place, content FROM rows ORDER BY place, rowid")
        for _, rows in itertools.groupby(ordered, lambda row: row[0]):
            videos, tables, all_columns = zip(*(json.loads(content) for _, content in rows), strict=True)
            if video := next(filter(None, videos), None):
                yield Given(video, _joined(all_columns), tables[0] if len(set(tables)) == 1 else "")


def _without_secrets(columns: Columns) -> Columns:
    """Take passwords and signatures out of any URL in the cells, such as a thumbnail's."""
    return {name: _URL.sub(lambda url: without_secrets(url[0]), cell) for name, cell in columns.items()}


def _joined(rows: tuple[Columns, ...]) -> Columns:
    """Make one row of a video's several. Cells that differ, such as its captions, become a JSON list."""
    if len(rows) == 1:
        return rows[0]
    joined = {}
    for name in dict.fromkeys(itertools.chain(*rows)):
        cells = list(dict.fromkeys(row[name] for row in rows if row.get(name)))
        values = [value for cell in cells for value in values_in(cell)]
        joined[name] = json.dumps(values, ensure_ascii=False) if len(cells) > 1 else "".join(cells)
    return joined
