"""The table or list beside a matrix's file, which says what each row of the matrix is."""

import functools
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from framebank.pipeline.exchange.reading.array_names import names_features, names_role
from framebank.pipeline.exchange.reading.npz import ARRAY_SUFFIXES
from framebank.pipeline.exchange.reading.row_ids import COLUMNS, naming_columns
from framebank.pipeline.exchange.reading.row_times import cell_array
from framebank.pipeline.exchange.reading.torch_files import TORCH_SUFFIXES
from framebank.pipeline.formats.tables import NoHeader, read_json, read_lines, read_table
from framebank.pipeline.store.id_lists import unquoted

TABLE_SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl", ".json", ".txt")
_LISTS = ("ids", "id", "video_ids", "videos", "paths", "files", "filenames", "names", "keys")
_HEADINGS = {"id": "id", "video": "video", "path": "path", "other": "name"}
_TABLES = ("metadata", "meta", "index", "manifest")


class IdTables:
    """Finds the tables beside matrices, looking into each folder once."""

    def __init__(self) -> None:
        self._listing = functools.lru_cache(64)(_tables_and_arrays)

    def beside(self, matrix: Path, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        """Return the ids and times in a table beside a matrix, or nothing if there is no such table.

        A table with another number of rows raises ValueError, unless the matrix may be that of one video in it.
        """
        if len(shape) < 2:
            return {}
        for table, list_name, must_fit in self._candidates(matrix):
            if columns := _columns(table, list_name):
                count = len(cells := next(iter(columns.values())))
                if count == shape[0]:
                    return columns
                if count > 1 and (must_fit or (list_name and not any(str(cell) in matrix.stem for cell in cells))):
                    raise ValueError(f"it has {shape[0]:,} rows, and {table.name} names {count:,}")
        if re.fullmatch(r"(img|text)_emb_\d+", matrix.stem):
            raise ValueError("its rows are of many items, and no metadata/metadata_N.parquet gives their ids or paths")
        return {}

    def _candidates(self, matrix: Path) -> Iterator[tuple[Path, str, bool]]:
        """Yield each possible table, the heading to give a plain list, and whether the table must fit this matrix."""
        stem, (tables, arrays) = matrix.stem, self._listing(matrix.parent)
        # A file that is named after one of many videos has no ids beside it, though it may have that video's labels.
        if not (names_features(stem) or arrays == 1):
            return
        if number := re.search(r"_\d+$", stem):  # as clip-retrieval writes them
            table = matrix.parent.parent / "metadata" / f"metadata{number[0]}.parquet"
            if table.is_file():
                yield table, "", True
        first, last = stem.rpartition("_")[::2]
        patterns = [f"{stem}_*", f"{first}_*", *([f"*_{last}"] if names_features(first) else [])]
        patterns += ["*"] if arrays == 1 or names_role(stem) else []
        places = {stem: ("ids" if names_role(stem) else "", False)}
        for pattern, name in itertools.product(patterns if tables else (), (*_LISTS, *_TABLES)):
            must_fit = pattern != "*" and name in _LISTS
            places[pattern.replace("*", name)] = name if name in _LISTS else "", must_fit
        for place, suffix in itertools.product(places, TABLE_SUFFIXES):
            if place + suffix in tables:
                yield matrix.with_name(place + suffix), places[place][0], places[place][1] or names_role(stem)


def _tables_and_arrays(folder: Path) -> tuple[set[str], int]:
    """Return the names of a folder's tables, and the number of its files of arrays."""
    names = os.listdir(folder)
    counts = (sum(name.lower().endswith(kind) for name in names) for kind in (ARRAY_SUFFIXES, TORCH_SUFFIXES))
    arrays = next(filter(None, counts), 0)
    return {name for name in names if name.endswith(TABLE_SUFFIXES)}, arrays


def _columns(table: Path, list_name: str) -> dict[str, np.ndarray]:
    """Read a table's ids and times, or a plain list under the name `list_name`."""
    if table.suffix == ".json":
        cells = read_json(table) if list_name else None
        return {list_name: np.array(cells, object)} if isinstance(cells, list) and cells else {}
    for role in COLUMNS:
        with suppress(NoHeader):
            records = read_table(table, COLUMNS, [role], with_times=True)
            rows = [record.times | {_HEADINGS[key]: cell for key, cell in record.values.items()} for record in records]
            columns = {name: cell_array([row.get(name) for row in rows]) for name in (rows[0] if rows else ())}
            return columns if naming_columns(list(columns)) else {}
    if not list_name or table.suffix in (".parquet", ".jsonl"):
        return {}
    return {list_name: np.array([unquoted(line) for line in read_lines(table) if line.strip()], object)}
