"""Reading any rows of a feature without the rest of their videos, as search does.

An entry's checksum covers all of its rows. So whoever wants single rows first reads each video whole, once, and keeps
its `row_checks`. Every row that is read here is compared with those.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.mapping import Stamp, may_be_mapped, stamp_of
from framebank.pipeline.store.shard import DamagedShard, Shard

_PIECE_BYTES = 8 << 20
# A disk can spoil a file without changing its stamp, so rows that were found sound are checked again after this time.
_TRUSTED_SECONDS = 60
# Rows that cannot be mapped stay in memory up to this size, if they will be read again.
_KEPT_BYTES = 1 << 30


def row_checks(features: np.ndarray) -> np.ndarray:
    """Return each row's checksum: the sum of its bytes, taken as the widest words that fill it."""
    word_bytes = np.gcd(2 * features.shape[1], 8)
    return np.ascontiguousarray(features).view(f"<u{word_bytes}").sum(1, dtype=np.uint64)


class Piece(NamedTuple):
    """The rows `matrix[numbers]`, in fp16. They are not copied out, since most of a shard may be wanted."""

    matrix: np.ndarray
    numbers: np.ndarray

    @classmethod
    def of(cls, matrix: np.ndarray) -> "Piece":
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
        self, feature: Feature, videos: np.ndarray, row_counts: np.ndarray, earlier: "RowReader | None" = None
    ) -> None:
        self.feature = feature
        first_rows = np.full(len(feature) + 1, -1)
        first_rows[videos] = np.cumsum(row_counts) - row_counts
        first_rows = np.repeat(first_rows[:-1], np.diff(feature.catalogue.bounds))
        parts, entries = feature.catalogue.parts[first_rows >= 0], feature.entries
        first_rows = first_rows[first_rows >= 0]
        # Where two parts of a video overlap, `Feature.read` takes the rows of the earlier one.
        begins = first_rows + entries["first_row"][parts]
        ends = begins + entries["count"][parts]
        order = np.argsort(begins)
        parts, begins, ends = parts[order], begins[order], ends[order]
        shards, shifts = feature.shard_bounds.searchsorted(parts, "right") - 1, entries["offset"][parts] - begins
        # Parts that follow one another in a shard make one extent.
        is_last = np.append((np.diff(shards) != 0) | (np.diff(shifts) != 0), True)[: len(parts)]
        self._extent_ends, self._extent_shards, self._extent_shifts = ends[is_last], shards[is_last], shifts[is_last]
        known = earlier._mapped if earlier else {}
        self._mapped: dict[Shard, tuple[Stamp, np.ndarray] | None] = {
            shard: known[shard] for shard in feature.shards if shard in known
        }

    def places(self, rows: np.ndarray) -> list[tuple[Shard, np.ndarray]]:
        """Cut ascending rows into stretches of one shard and a bounded size, each with its row numbers there."""
        extents = self._extent_ends.searchsorted(rows, "right")
        shards, numbers = self._extent_shards[extents], rows + self._extent_shifts[extents]
        size = max(1, _PIECE_BYTES // (2 * self.feature.dim))
        bounds = [0, *(np.flatnonzero(shards[1:] != shards[:-1]) + 1).tolist(), len(rows)]
        return [
            (self.feature.shards[shards[first]], numbers[first : min(first + size, stop)])
            for low, stop in itertools.pairwise(bounds)
            for first in range(low, stop, size)
        ]

    def mapped(self, shard: Shard) -> tuple[Stamp, np.ndarray] | None:
        """Return a shard's present stamp and its mapped rows, or None if they must be read."""
        if shard not in self._mapped and not may_be_mapped(shard.path):
            self._mapped[shard] = None
        if (known := self._mapped.get(shard, ())) is None:
            return None
        stamp = stamp_of(shard.path)
        if not known or known[0] != stamp:
            self._mapped[shard] = (stamp, rows) if (rows := _map_rows(shard)) is not None else None
        return self._mapped[shard]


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
    """Some ascending rows of a reader, with their `row_checks` and a way to work those out. It can be read many times.

    Reading raises `DamagedShard` for a row that has changed, and FileNotFoundError once a shard has been compacted.
    """

    def __init__(
        self,
        reader: RowReader,
        rows: np.ndarray,
        checks: np.ndarray,
        checks_of: Callable[[Piece], np.ndarray],
        may_keep: bool = False,
    ) -> None:
        self._checks_of = checks_of
        self._reader, self._places = reader, reader.places(rows)
        self._checks = np.split(checks, np.cumsum([len(numbers) for _, numbers in self._places[:-1]], dtype=int))
        self._keeps = may_keep and 2 * reader.feature.dim * reader.feature.row_count <= _KEPT_BYTES
        self._sound: dict[int, tuple[Stamp | None, Piece]] = {}
        self._checked_at = time.monotonic()

    def __iter__(self) -> Iterator[Piece]:
        if time.monotonic() - self._checked_at > _TRUSTED_SECONDS:
            self._sound = {place: known for place, known in self._sound.items() if known[0] is None}
            self._checked_at = time.monotonic()
        mappings = {shard: self._reader.mapped(shard) for shard in dict.fromkeys(shard for shard, _ in self._places)}
        requests = [(shard, (place, mappings[shard])) for place, (shard, _) in enumerate(self._places)]
        if all(mappings.values()):
            yield from itertools.starmap(self._piece, requests)
            return
        # Shards in a bucket are asked several at a time.
        sizes = np.cumsum([len(checks) for checks in self._checks]) * 2 * self._reader.feature.dim // (8 * _PIECE_BYTES)
        for _, group in itertools.groupby(requests, lambda request: sizes[request[1][0]]):
            yield from self._reader.feature.from_shards(self._piece, list(group))

    def _piece(self, shard: Shard, request: tuple[int, tuple[Stamp, np.ndarray] | None]) -> Piece:
        """Return the rows at one of the places, after checking them unless they are known to be sound."""
        place, mapping = request
        numbers, stamp = self._places[place][1], mapping[0] if mapping else None
        if (known := self._sound.get(place)) and known[0] == stamp:
            return known[1]
        for _ in range(2):
            piece = Piece(mapping[1], numbers) if mapping else _read(shard, numbers)
            is_wrong = self._checks_of(piece) != self._checks[place]
            if not is_wrong.any():
                if mapping or self._keeps:
                    self._sound[place] = stamp, piece
                return piece
            # Reading the whole entry names the damage, or else replaces the bad copy of a bucket's shard.
            row, entries = numbers[is_wrong.argmax()], shard.entries
            shard.rows(entries[(entries["offset"] <= row) & (row < entries["offset"] + entries["count"])])
        raise DamagedShard(shard.path, "rows do not match their checksum")


def _read(shard: Shard, numbers: np.ndarray) -> Piece:
    """Read rows, with one read for each run of neighbours."""
    firsts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)
    return Piece.of(shard.unchecked(["features"], numbers[firsts], np.diff(firsts, append=len(numbers)))[0])
