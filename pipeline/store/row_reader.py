"""Reading any rows of a feature without the rest of their videos, as search does.

An entry's checksum covers all of its rows. So a caller that wants single rows first reads each video whole, once, and
keeps the video's `row_checks`. Every row that is read here is compared with those.
"""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from framebank.pipeline.store.backends.mapping import may_be_mapped
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.shard import DamagedShard, Shard
from framebank.system.cache import Stamp, stamp_of

READ_BYTES = 8 << 20
"""At most this many bytes of rows are read and checked at once."""
TRUSTED_SECONDS = 60
"""Mapped rows are checked again after so many seconds, since a disk can spoil them without a trace."""
# Shards that cannot be mapped are held in memory up to this size together, if they will be read again.
_HELD_BYTES = 1 << 30
_HELD = Stamp(0, 0, 0, 0)


def row_checks(features: np.ndarray) -> np.ndarray:
    """Return each row's checksum: the sum of its bytes, taken as the widest words that fill it."""
    word_bytes = np.gcd(2 * features.shape[1], 8)
    return np.ascontiguousarray(features).view(f"<u{word_bytes}").sum(1, dtype=np.uint64)


class PickedRows(NamedTuple):
    """The rows `matrix[numbers]`, in fp16. They are not copied out, since most of a shard may be wanted."""

    matrix: np.ndarray
    numbers: np.ndarray

    @classmethod
    def of(cls, matrix: np.ndarray) -> "PickedRows":
        return cls(matrix, np.arange(len(matrix)))

    def rows(self) -> np.ndarray:
        first, count = int(self.numbers[0]), len(self.numbers)
        is_one_run = self.numbers[-1] - first == count - 1 and (np.diff(self.numbers) == 1).all()
        return self.matrix[first : first + count] if is_one_run else self.matrix.take(self.numbers, 0)


class RowReader:
    """Finds rows in a feature's shards. They are numbered through `videos`, which have `row_counts` rows each.

    A video with the number -1 only takes up row numbers. `earlier` is a reader whose mapped shards are taken over.
    """

    def __init__(
        self,
        feature: Feature,
        videos: np.ndarray,
        row_counts: np.ndarray,
        is_long_lived: bool,
        earlier: "RowReader | None",
    ) -> None:
        self.feature = feature
        self._holds = is_long_lived and sum(shard.size_bytes for shard in feature.shards) <= _HELD_BYTES
        first_rows = np.full(len(feature) + 1, -1)
        first_rows[videos] = np.cumsum(row_counts) - row_counts
        first_rows = np.repeat(first_rows[:-1], np.diff(feature.catalogue.bounds))
        chunks, entries = feature.catalogue.chunks[first_rows >= 0], feature.entries
        first_rows = first_rows[first_rows >= 0]
        # Where two chunks of a video overlap, `Feature.read` takes the rows of the earlier one.
        begins = first_rows + entries["first_row"][chunks]
        ends = begins + entries["count"][chunks]
        order = np.argsort(begins)
        chunks, begins, ends = chunks[order], begins[order], ends[order]
        shards, shifts = feature.shard_bounds.searchsorted(chunks, "right") - 1, entries["offset"][chunks] - begins
        # Chunks that follow one another in a shard make one extent.
        is_last = np.append((np.diff(shards) != 0) | (np.diff(shifts) != 0), True)[: len(chunks)]
        self._extent_ends, self._extent_shards, self._extent_shifts = ends[is_last], shards[is_last], shifts[is_last]
        known = earlier._mapped if earlier and earlier._holds == self._holds else {}
        self._mapped: dict[Shard, tuple[Stamp, np.ndarray] | None] = {
            shard: known[shard] for shard in feature.shards if shard in known
        }

    def places(self, rows: np.ndarray) -> list[tuple[Shard, np.ndarray]]:
        """Cut ascending rows into stretches of one shard and a bounded size, each with its row numbers there."""
        extents = self._extent_ends.searchsorted(rows, "right")
        shards, numbers = self._extent_shards[extents], rows + self._extent_shifts[extents]
        size = max(1, READ_BYTES // (2 * self.feature.dim))
        bounds = [0, *(np.flatnonzero(shards[1:] != shards[:-1]) + 1).tolist(), len(rows)]
        return [
            (self.feature.shards[shards[first]], numbers[first : min(first + size, stop)])
            for low, stop in itertools.pairwise(bounds)
            for first in range(low, stop, size)
        ]

    def mapped(self, shard: Shard) -> tuple[Stamp, np.ndarray] | None:
        """Return a shard's present stamp and all its rows, mapped or held, or None if they must be read as needed."""
        if shard not in self._mapped and not may_be_mapped(shard.path):
            self._mapped[shard] = (_HELD, _read(shard, np.arange(shard.row_count)).matrix) if self._holds else None
        if (known := self._mapped.get(shard, ())) is None or (known and known[0] == _HELD):
            return known
        stamp = stamp_of(shard.path)
        if not known or known[0] != stamp:
            self._mapped[shard] = (stamp, rows) if (rows := _map_rows(shard)) is not None else None
        return self._mapped[shard]

    def all_mapped(self, shards: Iterable[Shard]) -> dict[Shard, tuple[Stamp, np.ndarray] | None]:
        """Call `mapped` on each shard once. Those of a bucket that are to be held are fetched side by side."""
        distinct = dict.fromkeys(shards)
        if self._holds and (unknown := [(shard, None) for shard in distinct if shard not in self._mapped]):
            self.feature.from_shards(lambda shard, _: self.mapped(shard), unknown)
        return {shard: self.mapped(shard) for shard in distinct}

    def forget(self, shard: Shard) -> None:
        """Have a shard's rows mapped or read anew when they are next needed."""
        self._mapped.pop(shard, None)


def _map_rows(shard: Shard) -> np.ndarray | None:
    """Map a shard's rows, or return None if that fails. Reading them then tells why."""
    import torch

    first = shard.layout.offsets["features"]
    try:
        # Unlike NumPy's mappings, torch's keep no file open, and a feature can have thousands of shards.
        data = torch.from_file(str(shard.path), False, first + 2 * shard.dim * shard.row_count, dtype=torch.uint8)
    except (RuntimeError, UnicodeError):
        return None
    return data.numpy()[first:].view("<f2").reshape(-1, shard.dim)


class RowSet:
    """Some ascending rows of a reader, which can be read many times. `checks_of` computes what `checks` expects.

    Reading raises `DamagedShard` for a row that has changed, and FileNotFoundError once a shard has been compacted.
    """

    def __init__(
        self, reader: RowReader, rows: np.ndarray, checks: np.ndarray, checks_of: Callable[[PickedRows], np.ndarray]
    ) -> None:
        self._reader, self._places, self._checks_of = reader, reader.places(rows), checks_of
        self._checks = np.split(checks, np.cumsum([len(numbers) for _, numbers in self._places[:-1]], dtype=int))
        self._sound: dict[int, PickedRows] = {}
        self._checked_at = time.monotonic()

    def __iter__(self) -> Iterator[PickedRows]:
        if time.monotonic() - self._checked_at > TRUSTED_SECONDS:
            self._sound, self._checked_at = {}, time.monotonic()
        mappings = self._reader.all_mapped(shard for shard, _ in self._places)
        requests = [(shard, (place, mappings[shard])) for place, (shard, _) in enumerate(self._places)]
        if all(mappings.values()):
            yield from itertools.starmap(self._checked_rows, requests)
            # A shard that has been written to meanwhile may have given other rows than the checked ones.
            for shard, mapping in mappings.items():
                if (now := self._reader.mapped(shard)) is not mapping:
                    for place in (place for other, (place, _) in requests if other is shard):
                        self._checked_rows(shard, (place, now))
            return
        # Shards in a bucket are asked several at a time.
        sizes = np.cumsum([len(checks) for checks in self._checks]) * 2 * self._reader.feature.dim // (8 * READ_BYTES)
        for _, group in itertools.groupby(requests, lambda request: sizes[request[1][0]]):
            yield from self._reader.feature.from_shards(self._checked_rows, list(group))

    def _checked_rows(self, shard: Shard, request: tuple[int, tuple[Stamp, np.ndarray] | None]) -> PickedRows:
        """Return the rows at one of the places, after checking them unless this very mapping was found sound."""
        place, mapping = request
        numbers = self._places[place][1]
        if mapping and (known := self._sound.get(place)) and known.matrix is mapping[1]:
            return known
        for _ in range(2):
            picked = PickedRows(mapping[1], numbers) if mapping else _read(shard, numbers)
            is_wrong = self._checks_of(picked) != self._checks[place]
            if not is_wrong.any():
                if mapping:
                    self._sound[place] = picked
                return picked
            self._reader.forget(shard)
            # Reading the whole entry names the damage, or else replaces the bad copy of a bucket's shard.
            row, entries, mapping = numbers[is_wrong.argmax()], shard.entries, None
            shard.rows(entries[(entries["offset"] <= row) & (row < entries["offset"] + entries["count"])])
        raise DamagedShard(shard.path, "rows do not match their checksum")


def _read(shard: Shard, numbers: np.ndarray) -> PickedRows:
    """Read rows, with one read for each run of neighbours."""
    firsts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)
    return PickedRows.of(shard.unchecked(["features"], numbers[firsts], np.diff(firsts, append=len(numbers)))[0])
