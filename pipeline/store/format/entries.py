"""The entries of a shard, each of which says one thing about one video, and their rows."""

import itertools
import json
import math
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import xxhash

WHOLE = (0.0, math.inf)
"""The clip that stands for all of a file."""
DIGEST_MASK = 2**63 - 1
FORMAT_1_SAMPLED_ABOVE_BYTES = 1 << 20
_ENTRIES_IN_CACHE = 4096
_FP16_EXPONENT = 0x7C00


class Kind(IntEnum):
    """What an entry says about its video. The catalogue relies on rows and removals having the lowest numbers."""

    ROWS = 0
    REMOVED = 1
    MOVED = 2
    FAILED = 3


class Identity(NamedTuple):
    """Which video an entry is about."""

    id: str
    origin: int
    """A number that is the same in every entry about this video, through moves and changes, in every feature."""
    claimed: int
    """The generation in which the video got its id. Of two videos with one id, the earlier claim keeps the id."""


class FileState(NamedTuple):
    """What a video's file was like when it was read."""

    size: int = -1
    mtime_ns: int = 0
    fingerprint: int = 0
    """A digest of the file's content."""
    stamp: int = 0
    """A digest of path, size, time stamp, clip and given id. While it is unchanged, a rerun reads nothing."""
    sampled: bool = False
    """Whether the fingerprint covers only samples of the file, as format 1's does for all but small files."""
    site: int = 0
    """If a copy brought the entry, a number for the store that it came from. Here its path may be another file's."""

    @property
    def has_place(self) -> bool:
        """False if the rows were imported, and no job has met the file since."""
        return self.stamp != 0

    @classmethod
    def of_fields(cls, fields: np.void) -> "FileState":
        """Take the state from an element of an entry table."""
        return cls(*(fields[name].item() for name in cls._fields))


class Record(NamedTuple):
    """Something that a step found in a video: a caption, a spoken phrase, a boundary between shots.

    A step gives the times in seconds from the start of its row, and a record with no times spans the row.
    A stored record has them on the video's clock.
    """

    start: float = 0.0
    end: float = math.inf
    text: str = ""
    score: float | None = None
    language: str = ""
    """The text's language as a code such as `en` or `pt-BR`, if it is known."""
    track: str = ""
    """Which of a video's several sets of subtitles the text is from."""


class Rows(NamedTuple):
    """Feature vectors, each with the span of the video that it stands for."""

    features: np.ndarray
    """fp16, rows x dim."""
    start: np.ndarray
    end: np.ndarray
    """Seconds in the source video; NaN where imported rows did not say."""
    shots: np.ndarray | None = None
    """Each row's shot id."""

    @property
    def has_times(self) -> bool:
        """Whether every row's span is known."""
        return not np.isnan(self.start + self.end).any()

    @property
    def records(self) -> list[Record]:
        """What a step of records has found. Vectors have none."""
        return []

    def take(self, which: slice | np.ndarray) -> "Rows":
        shots = None if self.shots is None else self.shots[which]
        return type(self)(self.features[which], self.start[which], self.end[which], shots)

    @staticmethod
    def joined(all_rows: "list[Rows]") -> "Rows":
        if len(all_rows) == 1:
            return all_rows[0]
        features, start, end, shots = zip(*all_rows, strict=True)
        all_shots = None if shots[0] is None else np.concatenate(shots)
        return type(all_rows[0])(np.concatenate(features), np.concatenate(start), np.concatenate(end), all_shots)

    def checksum(self) -> int:
        state = xxhash.xxh3_64()
        for values in self[:3]:
            state.update(np.ascontiguousarray(values).data)
        return state.intdigest() & DIGEST_MASK

    def checksums(self, bounds: np.ndarray) -> np.ndarray:
        """Return for each n the `checksum` of the rows from `bounds[n]` up to `bounds[n + 1]`."""
        if len(bounds) == 2:
            return np.array([self.take(slice(*bounds)).checksum()])
        return digests_of_bytes(joined_bytes(self[:3], bounds))


def joined_bytes(arrays: Sequence[Any], bounds: np.ndarray) -> Iterator[bytes]:
    """Yield for each n the bytes that one array after the other has from row `bounds[n]` up to `bounds[n + 1]`."""
    tables = [np.ascontiguousarray(values[bounds[0] : bounds[-1]]) for values in arrays]
    counts = bounds[1:] - bounds[:-1]
    if len(counts) > 1 and (counts == 1).all():
        row_bytes = np.hstack([table.reshape(len(counts), -1).view(np.uint8) for table in tables])
        return iter(row_bytes.view(f"V{row_bytes.shape[1]}").ravel().tolist())
    spans = list(itertools.starmap(slice, itertools.pairwise((bounds - bounds[0]).tolist())))
    return map(b"".join, zip(*(map(table.__getitem__, spans) for table in tables), strict=True))


def are_finite(features: np.ndarray) -> bool:
    """Tell whether all fp16 values are finite, by their exponent bits. `np.isfinite` would convert each value."""
    return bool((features.view(np.uint16) & _FP16_EXPONENT).max(initial=0) < _FP16_EXPONENT)


@dataclass(frozen=True)
class Entry:
    """Rows of a video, or its removal, move or failure. docs/internals.md describes the fields."""

    kind: Kind
    generation: int
    identity: Identity
    source: str
    clip: tuple[float, float] = WHOLE
    state: FileState = FileState()  # noqa: RUF009
    shots_digest: int = 0
    duration: float = 0.0
    rows: Rows | None = None
    first_row: int = 0
    total_rows: int = 0
    error: str = ""
    metadata: str = ""
    """A JSON object of the user's columns, or empty."""
    details: str = ""
    """A JSON object of whatever else this kind of entry needs, or empty."""

    def detail(self, key: str, default: Any = None) -> Any:
        return json.loads(self.details or "{}").get(key, default)


# An *entry table* is an array of this type, and the code calls one element of it an entry's `fields`. It holds numbers
# only, so that millions of entries load and sort without making a string.
ENTRY = np.dtype(
    [
        ("kind", "u1"),
        ("generation", "<i8"),
        ("origin", "<i8"),
        ("claimed", "<i8"),
        ("id_digest", "<i8"),
        ("source_digest", "<i8"),
        ("clip_start", "<f8"),
        ("clip_end", "<f8"),
        ("size", "<i8"),
        ("mtime_ns", "<i8"),
        ("fingerprint", "<i8"),
        ("stamp", "<i8"),
        ("shots_digest", "<i8"),
        ("duration", "<f8"),
        ("offset", "<i8"),
        ("count", "<i4"),
        ("first_row", "<i4"),
        ("total_rows", "<i4"),
        ("checksum", "<i8"),
        ("sampled", "?"),
        ("written", "<i8"),
        ("site", "<i8"),
    ]
)


def fields_of(entries: np.ndarray, *names: str) -> list[np.ndarray]:
    """Return fields of an entry table as plain arrays, from which scattered values are picked several times as fast."""
    fields = [np.empty(len(entries), ENTRY[name]) for name in names]
    for first in range(0, len(entries), _ENTRIES_IN_CACHE):  # so that the table is read from memory once
        span = slice(first, first + _ENTRIES_IN_CACHE)
        for name, values in zip(names, fields, strict=True):
            values[span] = entries[name][span]
    return fields


def to_bytes(text: str) -> bytes:
    """Encode text as UTF-8. A file name that is not valid UTF-8 keeps its bytes."""
    return text.encode("utf-8", "surrogateescape")


def digest(data: str | bytes | memoryview, seed: int = 0) -> int:
    """Return XXH3-64 with the top bit cleared, so that it fits a signed 64-bit field."""
    return xxhash.xxh3_64_intdigest(to_bytes(data) if isinstance(data, str) else data, seed) & DIGEST_MASK


class Shot(NamedTuple):
    """A shot's start and end in seconds, and its id."""

    start: float
    end: float
    id: str


class KeptShots(list[Shot]):
    """A video's shots without the removed ones. They have the digest of all, as the rows have that lost them later."""

    digest: int


def shots_digest(shots: list[Shot] | None) -> int:
    """Return a digest of a video's shots. It is stored with the rows, so the text that is hashed must not change."""
    if isinstance(shots, KeptShots):
        return shots.digest
    return digest(repr([tuple(shot) for shot in shots])) if shots else 0


def all_to_bytes(texts: Iterable[str]) -> Iterator[bytes]:
    """Yield `to_bytes` of each text."""
    return map(str.encode, texts, itertools.repeat("utf-8"), itertools.repeat("surrogateescape"))


def digests_of_bytes(data: Iterable[bytes], seeds: Iterable[int] | None = None) -> np.ndarray:
    """Return the `digest` of each byte string."""
    digests = map(xxhash.xxh3_64_intdigest, data, itertools.repeat(0) if seeds is None else seeds)
    return np.fromiter(digests, np.uint64).view(np.int64) & DIGEST_MASK


def next_generation(highest_seen: int) -> int:
    """Return a generation above all that the writer has seen, whatever its clock says.

    The random addend keeps concurrent writers from choosing the same one.
    """
    return max(time.time_ns(), highest_seen + 1) + secrets.randbelow(1 << 20)
