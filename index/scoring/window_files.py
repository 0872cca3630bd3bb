"""Window tables as derived data, so that each video's is worked out once for all processes.

A file has the table of some videos and never changes. It names the very rows that it was made from, so it cannot be
stale, only incomplete, and a compaction leaves it valid. One that is absent or damaged costs only time.
"""

import json
import logging
import os
import re
import secrets
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from framebank.errors import FramebankError
from framebank.index.scoring.bank import QueryBank
from framebank.index.scoring.windowing import table_of
from framebank.index.scoring.windows import WindowTable
from framebank.pipeline.store.backends.cache import cached_copy
from framebank.pipeline.store.backends.mapping import may_be_mapped
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.format.listing import DERIVED
from framebank.pipeline.store.upkeep.leftovers import WINDOW_FILE
from framebank.system.cache import Stamp, stamp_of

log = logging.getLogger("framebank")

# The checksum's seed, so that a file of another layout fails it.
_FORMAT = 1
_HEAD = struct.Struct("<4Q")
_NAME = re.compile(WINDOW_FILE)
_NO_BANK = 0
_FILE_ROWS = 4_000_000
_SMALL_ROWS = 250_000
# Small files are merged once there are more than these.
_MOST_SMALL_FILES = 8
_ROWS_WORTH_A_MESSAGE = 100_000


class Loaded(NamedTuple):
    """A table, the key of the bank of its penalties, and the file that it was read from."""

    table: WindowTable
    bank_key: int
    path: StorePath | None = None
    stamp: Stamp | None = None
    """Only if the table is mapped."""

    def serves(self, bank: QueryBank | None) -> bool:
        """Tell whether the table has this bank's penalties, if any, and can still be read."""
        with suppress(OSError):  # a mapping outlives its file
            if self.path and self.stamp and stamp_of(self.path) != self.stamp:
                return False
        return not bank or bank.key == self.bank_key


class _TableFile(NamedTuple):
    """A stored table as its first bytes describe it. Nothing of it has been checked."""

    path: StorePath
    bank_key: int
    rows: int
    numbers: np.ndarray
    """Its videos' numbers in the feature, or -1 for those that have been removed or replaced."""

    def loaded(self) -> Loaded | None:
        """Map or read the table. Return None if it is gone, or if it is damaged, which deletes it."""
        with suppress(OSError, FramebankError, ValueError):
            stamp = stamp_of(self.path) if may_be_mapped(self.path) else None
            data = np.memmap(str(self.path), mode="r").data if stamp else _read(self.path)
            if table := _decoded(data):
                return Loaded(table, self.bank_key, self.path, stamp)
            self.path.drop_copy()
            self.path.delete()
        return None


class WindowFiles:
    """The files of a feature's tables for queries of length `dim`, with the penalties of a bank.

    Without a bank, tables with any penalties serve. Where the store cannot be written, the user's cache stands in.
    Making a table raises FileNotFoundError if a compaction has replaced the shards of its videos.
    """

    def __init__(self, feature: Feature, dim: int, bank: QueryBank | None) -> None:
        self._feature, self._dim, self._bank = feature, dim, bank
        self._key = bank.key if bank else _NO_BANK
        self._folder = feature.folder.parent / DERIVED / "windows" / feature.folder.name
        self._in_cache = cached_copy(str(self._folder), f"{self._key:016x}")

    def covering(self, videos: np.ndarray, earlier: Loaded | None = None) -> Loaded:
        """Return a table that has at least these videos, one or more. It may also have videos that are gone.

        Videos that neither an `earlier` table nor a file has are read, and their table is saved.
        """
        # The last place is that of the number -1.
        is_lacking, is_covered = np.zeros((2, len(self._feature) + 1), bool)
        is_lacking[videos], is_covered[-1] = True, True
        used: list[tuple[Loaded, np.ndarray]] = []
        for loaded in self._sources(is_lacking, earlier):
            numbers = self._feature.numbers_of_versions(loaded.table.versions)
            if is_lacking[numbers].any():
                used.append((loaded, np.flatnonzero(~is_covered[numbers])))
                is_lacking[numbers], is_covered[numbers] = False, True
            if not is_lacking.any():
                break
        if len(used) == 1:
            return used[0][0]
        keys = {loaded.bank_key for loaded, _ in used}
        table = WindowTable.joined([loaded.table.take(kept) for loaded, kept in used])
        return Loaded(table, keys.pop() if len(keys) == 1 else _NO_BANK)

    def complete(self) -> None:
        """Save the tables of all videos that no file has, with one file's worth in memory at a time."""
        stored = [file.numbers for file in self._files() if self._serves(file)]
        for _ in self._made(np.setdiff1d(np.arange(len(self._feature)), np.concatenate([[], *stored]))):
            pass

    def _serves(self, file: _TableFile) -> bool:
        return not self._bank or file.bank_key == self._key

    def _sources(self, is_lacking: np.ndarray, earlier: Loaded | None) -> Iterator[Loaded]:
        """Yield tables that may have videos which are still lacking, from the cheapest on."""
        if earlier and earlier.serves(self._bank):
            yield earlier
        for file in filter(self._serves, self._files()):
            if is_lacking[file.numbers].any() and (loaded := file.loaded()):
                yield loaded
        if table := _decoded(self._in_cache.read()):
            yield Loaded(table, self._key)
        yield from self._made(np.flatnonzero(is_lacking))

    def _files(self) -> list[_TableFile]:
        """List the stored tables: the largest first, and of equals one with penalties, which serves every query."""
        names, files = [], []
        with suppress(OSError, FramebankError):
            names = [name for name in self._folder.as_listed().names() if _NAME.fullmatch(name)]
        for name in sorted(names):
            path = self._folder / name
            with suppress(OSError, FramebankError):
                if found := _versions_and_rows(path):
                    files.append(
                        _TableFile(path, int(name[:16], 16), found[1], self._feature.numbers_of_versions(found[0]))
                    )
                else:
                    path.delete()
        return sorted(files, key=lambda file: (-file.rows, file.bank_key == _NO_BANK))

    def _made(self, videos: np.ndarray) -> Iterator[Loaded]:
        """Work out and save the tables of these videos."""
        feature = self._feature
        videos = feature.sorted_by_disk_position(videos)
        rows = np.cumsum(feature.row_counts[videos])
        if len(rows) and rows[-1] >= _ROWS_WORTH_A_MESSAGE:
            log.info("%s: preparing %s rows for search, once", feature.name, f"{rows[-1]:,}")
        for share in filter(len, np.split(videos, np.flatnonzero(np.diff(rows // _FILE_ROWS)) + 1)):
            table = WindowTable.joined([self._table_of(group) for group in feature.in_one_pass(share)])
            self._save(table)
            yield Loaded(table, self._key)

    def _table_of(self, videos: np.ndarray) -> WindowTable:
        block = self._feature.videos_as_opened(videos).in_shots()
        return table_of(block, self._dim, self._bank, self._feature.versions[videos])

    def _tidy(self) -> None:
        """Merge files that are small or mostly of videos that are gone, and delete those that others make needless.

        A table without penalties is needless beside one that has them. Another bank's stays until its videos are gone.
        """
        is_covered, replaced, small = np.arange(len(self._feature) + 1) == len(self._feature), [], []
        for file in sorted(self._files(), key=lambda file: file.bank_key != self._key):
            is_rival = file.bank_key not in (self._key, _NO_BANK)
            needed = np.flatnonzero(file.numbers >= 0 if is_rival else ~is_covered[file.numbers])
            rows = self._feature.row_counts[file.numbers[needed]].sum()
            if not rows or (file.bank_key == self._key and rows < file.rows / 2):
                replaced.append((file, needed))
            elif file.bank_key == self._key and rows < _SMALL_ROWS:
                small.append((file, needed))
            is_covered[file.numbers] |= file.bank_key == self._key
        replaced += small if len(small) > _MOST_SMALL_FILES else []
        kept = [loaded.table.take(needed) for file, needed in replaced if len(needed) and (loaded := file.loaded())]
        if kept:
            self._publish(WindowTable.joined(kept))
        for file, _ in replaced:
            file.path.delete()

    def _save(self, table: WindowTable) -> None:
        with suppress(OSError, FramebankError):
            self._publish(table)
            with suppress(OSError, FramebankError):  # another process is tidying too
                self._tidy()
            return
        with suppress(OSError, FramebankError):
            if cached := _decoded(self._in_cache.read()):
                is_stored = self._feature.numbers_of_versions(cached.versions) >= 0
                kept = np.flatnonzero(is_stored & ~np.isin(cached.versions, table.versions))
                table = WindowTable.joined([cached.take(kept), table])
            self._in_cache.write(_encoded(table))

    def _publish(self, table: WindowTable) -> None:
        (self._folder / f"{self._key:016x}-{secrets.token_hex(6)}.windows").publish(_encoded(table))


def _encoded(table: WindowTable) -> bytes:
    """Return the head, the arrays, each filled up to 8 bytes, and their types and shapes in JSON.

    The head is a checksum, the numbers of videos and rows, and the length of the JSON. The versions come right after.
    """
    layout = json.dumps([(values.dtype.str, values.shape) for values in table.arrays.values()]).encode()
    arrays = (values.tobytes() + bytes(-values.nbytes % 8) for values in table.arrays.values())
    body = b"".join([_HEAD.pack(0, len(table.versions), len(table.start), len(layout))[8:], *arrays, layout])
    return digest(body, _FORMAT).to_bytes(8, "little") + body


def _decoded(data: bytes | memoryview | None) -> WindowTable | None:
    """Return the table in a file's bytes without copying it, or None if they are damaged."""
    if not data or int.from_bytes(data[:8], "little") != digest(memoryview(data)[8:], _FORMAT):
        return None
    offset, arrays = _HEAD.size, []
    for dtype, shape in json.loads(bytes(data[-_HEAD.unpack_from(data)[3] :])):
        arrays.append(np.ndarray(shape, dtype, data, offset))
        offset += arrays[-1].nbytes + -arrays[-1].nbytes % 8
    return WindowTable(*arrays)


def _versions_and_rows(path: StorePath) -> tuple[np.ndarray, int] | None:
    """Read from the start of a file which videos it has and how many rows, or return None if it is too short."""
    with path.open_raw() as file:
        size, head = os.fstat(file.fileno()).st_size, file.read(_HEAD.size)
        if len(head) < _HEAD.size:
            return None
        _, videos, rows, _ = _HEAD.unpack(head)
        return (np.fromfile(file, "<i8", videos), rows) if 8 * videos < size else None


def _read(path: StorePath) -> bytes:
    with path.open_raw() as file:
        return file.readall()
