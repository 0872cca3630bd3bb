"""Window tables as derived data, so that each video's is worked out once for all processes.

A file has the table of some videos and never changes. It names the very rows that it was made from, so it cannot be
stale, only incomplete, and a compaction leaves it valid. One that is absent or damaged costs only time.
"""

import json
import logging
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from framebank.errors import FramebankError
from framebank.index.scoring.bank import Bank
from framebank.index.scoring.windowing import table_of
from framebank.index.scoring.windows import WindowTable
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.cache import Copy
from framebank.pipeline.store.catalogue import positions_in
from framebank.pipeline.store.entries import digest
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.listing import DERIVED
from framebank.pipeline.store.mapping import Stamp, may_be_mapped, stamp_of
from framebank.pipeline.store.paths import StorePath

log = logging.getLogger("framebank")

# The checksum's seed, so that a file of another layout fails it.
_FORMAT = 1
_SUFFIX = ".windows"
_NO_BANK = 0
_FILE_ROWS = 4_000_000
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

    def serves(self, bank: Bank | None) -> bool:
        """Tell whether the table has this bank's penalties, if any, and can still be read."""
        with suppress(OSError):  # a mapping outlives its file
            if self.path and self.stamp and stamp_of(self.path) != self.stamp:
                return False
        return not bank or bank.key == self.bank_key


def numbers_in(feature: Feature, table: WindowTable) -> np.ndarray:
    """Return each of a table's videos' number in the feature, or -1 if it has been removed or replaced."""
    order = np.argsort(feature.versions)
    # Sorted values are found several times as fast.
    numbers, own_order = np.empty(len(table.versions), int), np.argsort(table.versions)
    numbers[own_order] = np.append(order, -1)[positions_in(feature.versions[order], table.versions[own_order])]
    return numbers


class WindowFiles:
    """The files of a feature's tables for queries of length `dim`, with the penalties of a bank.

    Without a bank, tables with any penalties serve. Where the store cannot be written, the user's cache stands in.
    """

    def __init__(self, feature: Feature, dim: int, bank: Bank | None) -> None:
        self._feature, self._dim, self._bank = feature, dim, bank
        self._key = bank.key if bank else _NO_BANK
        self._folder = feature.folder.parent / DERIVED / "windows" / feature.folder.name
        self._in_cache = Copy(str(self._folder), f"{self._key:016x}")

    def covering(self, videos: np.ndarray, earlier: Loaded | None = None) -> Loaded:
        """Return a table that has at least these videos, which must be some. It may have others that are gone.

        Videos that neither an `earlier` table nor a file has are read, and their table is saved. That raises
        FileNotFoundError if a compaction has replaced their shards.
        """
        is_lacking, is_covered = np.zeros((2, len(self._feature) + 1), bool)
        is_lacking[videos], is_covered[-1] = True, True
        used: list[tuple[Loaded, np.ndarray]] = []
        for loaded in self._candidates(earlier):
            numbers = numbers_in(self._feature, loaded.table)
            if is_lacking[numbers].any():
                used.append((loaded, np.flatnonzero(~is_covered[numbers])))
                is_lacking[numbers], is_covered[numbers] = False, True
            if not is_lacking.any():
                break
        else:
            used += [(made, np.arange(len(made.table.versions))) for made in self._made(np.flatnonzero(is_lacking))]
        if len(used) == 1:
            return used[0][0]
        keys = {loaded.bank_key for loaded, _ in used}
        table = WindowTable.joined([loaded.table.take(own) for loaded, own in used])
        return Loaded(table, keys.pop() if len(keys) == 1 else _NO_BANK)

    def tidy(self) -> None:
        """Merge files that are small or mostly of videos that are gone, and delete those that others make needless.

        Files with another bank's penalties stay, unless none of their videos is left.
        """
        is_covered, merged, small = np.zeros(len(self._feature) + 1, bool), [], []
        is_covered[-1] = True
        with suppress(OSError, FramebankError):  # another process is tidying too
            # A table without penalties is needless beside one that has them.
            for loaded in sorted(
                self._stored(""), key=lambda file: (file.bank_key != self._key, -len(file.table.start))
            ):
                numbers = numbers_in(self._feature, loaded.table)
                own = np.flatnonzero(
                    numbers >= 0 if loaded.bank_key not in (self._key, _NO_BANK) else ~is_covered[numbers]
                )
                rows = np.diff(loaded.table.video_row_bounds)[own].sum()
                if loaded.bank_key == self._key:
                    is_covered[numbers] = True
                    if rows < len(loaded.table.start) / 2:
                        merged.append((loaded, own))
                    elif rows < _FILE_ROWS / _MOST_SMALL_FILES / 2:
                        small.append((loaded, own))
                elif not rows:
                    merged.append((loaded, own))
            merged += small if len(small) > _MOST_SMALL_FILES else []
            if tables := [loaded.table.take(own) for loaded, own in merged if len(own)]:
                self._publish(_encoded(WindowTable.joined(tables)))
            for loaded, _ in merged:
                assert loaded.path
                loaded.path.delete()

    def _candidates(self, earlier: Loaded | None) -> Iterator[Loaded]:
        if earlier and earlier.serves(self._bank):
            yield earlier
        stored = self._stored(f"{self._key:016x}" if self._bank else "")
        # One table that has all is used as it is mapped, and with penalties it serves every query.
        yield from sorted(stored, key=lambda loaded: (-len(loaded.table.start), loaded.bank_key == _NO_BANK))
        if table := _decoded(self._in_cache.read()):
            yield Loaded(table, self._key)

    def _stored(self, prefix: str) -> Iterator[Loaded]:
        """Yield the tables of the files whose names begin so. A damaged file is deleted."""
        names = []
        with suppress(OSError, FramebankError):
            names = [name for name in self._folder.as_listed().names() if name.endswith(_SUFFIX)]
        for path in (self._folder / name for name in sorted(names) if name.startswith(prefix)):
            with suppress(OSError, FramebankError, ValueError):
                bank_key, stamp = int(path.name.partition("-")[0], 16), stamp_of(path) if may_be_mapped(path) else None
                data = np.memmap(str(path), mode="r").data if stamp and stamp[0] else path.as_listed().read_bytes()
                if table := _decoded(data):
                    yield Loaded(table, bank_key, path, stamp)
                else:
                    path.delete()

    def _made(self, videos: np.ndarray) -> list[Loaded]:
        """Work out and save the tables of these videos."""
        feature, made = self._feature, []
        videos = feature.sorted_by_disk_position(videos)
        rows = np.cumsum(feature.row_counts[videos])
        if rows[-1] >= _ROWS_WORTH_A_MESSAGE:
            log.info("%s: preparing %s rows for search, once", feature.name, f"{rows[-1]:,}")
        for share in np.split(videos, np.flatnonzero(np.diff(rows // _FILE_ROWS)) + 1):
            blocks = ((Block.of_videos(feature.read_as_opened(own)), own) for own in feature.in_one_pass(share))
            table = WindowTable.joined(
                [table_of(block, self._dim, self._bank, feature.versions[own]) for block, own in blocks]
            )
            made.append(Loaded(table, self._key))
            self._save(table)
        return made

    def _save(self, table: WindowTable) -> None:
        with suppress(OSError, FramebankError):
            self._publish(_encoded(table))
            return self.tidy()
        with suppress(OSError, FramebankError):
            if cached := _decoded(self._in_cache.read()):
                is_kept = (numbers_in(self._feature, cached) >= 0) & ~np.isin(cached.versions, table.versions)
                table = WindowTable.joined([cached.take(np.flatnonzero(is_kept)), table])
            self._in_cache.write(_encoded(table))

    def _publish(self, data: bytes) -> None:
        (self._folder / f"{self._key:016x}-{secrets.token_hex(6)}{_SUFFIX}").publish(data)


def _encoded(table: WindowTable) -> bytes:
    """Return a checksum, the length of a header, the header in JSON, and the arrays, each filled up to 8 bytes."""
    header = json.dumps([(values.dtype.str, values.shape) for values in table.arrays.values()]).encode()
    parts = [len(header).to_bytes(8, "little"), header, *(values.tobytes() for values in table.arrays.values())]
    body = b"".join(piece for part in parts for piece in (part, bytes(-len(part) % 8)))
    return digest(body, _FORMAT).to_bytes(8, "little") + body


def _decoded(data: bytes | memoryview | None) -> WindowTable | None:
    """Return the table in a file's bytes without copying it, or None if they are damaged."""
    if not data or int.from_bytes(data[:8], "little") != digest(memoryview(data)[8:], _FORMAT):
        return None
    end, arrays = 16 + int.from_bytes(data[8:16], "little"), []
    for dtype, shape in json.loads(bytes(data[16:end])):
        arrays.append(np.ndarray(shape, dtype, data, end + -end % 8))
        end += -end % 8 + arrays[-1].nbytes
    return WindowTable(*arrays)
