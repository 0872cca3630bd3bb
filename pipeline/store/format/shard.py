"""Reading one HDF5 shard with every byte checked. docs/internals.md has the format."""

import errno
import functools
import io
import itertools
import json
import os
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn, TypeVar

import h5py
import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.sequences import bounds_of
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.blocks import runs
from framebank.pipeline.store.format.entries import (
    ENTRY,
    FORMAT_1_SAMPLED_ABOVE_BYTES,
    Entry,
    FileState,
    Identity,
    Kind,
    Rows,
    digest,
)
from framebank.pipeline.store.format.records import RecordRows, from_fp16
from framebank.pipeline.store.spec import FeatureSpec

FORMAT_VERSION = 3
RECEIPTS = "receipts"
RECEIPT_SUFFIX = ".receipt"
TEXT_DATASETS = ("ids", "sources", "errors", "metadata", "details")
# Format 1 lacks both, and a later shard leaves out `details` if no entry has any.
_OPTIONAL_TEXTS = ("metadata", "details")
ROW_DATASETS = {"features": "<f2", "start": "<f8", "end": "<f8"}
# A shard of records has a line of JSON for each row in `records`, and says in `record_lines` where each line is.
RECORD_DATASETS = {"records": np.dtype("u1"), "record_lines": np.dtype([("offset", "<i8"), ("length", "<i8")])}
_DATASETS: dict[str, Any] = ROW_DATASETS | RECORD_DATASETS
RETRY_AFTER_SECONDS = (0.05, 0.5, 2.0)
"""The pauses before each new attempt at a read that met an I/O error, which on a network may pass."""
_BYTES_PER_ENTRY = 400
HDF5_ERRORS = (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError)

T = TypeVar("T")
P = TypeVar("P", bound=StorePath)


class DamagedShard(FramebankError):
    """A shard's bytes were read, and they fail a checksum or are not the format's structure."""

    def __init__(self, path: StorePath, cause: str) -> None:
        super().__init__(
            f"{path}: the shard is damaged ({cause}). Move it out of the store; extract then restores its videos"
        )


class RowLayout(NamedTuple):
    """The shape of a shard's rows, and the byte at which each of their datasets begins. A receipt repeats it."""

    row_count: int
    dim: int
    offsets: dict[str, int]
    record_bytes: int = 0

    @classmethod
    def of(cls, file: h5py.File) -> "RowLayout":
        row_count, dim = file["features"].shape
        if dim or not row_count:
            return cls(row_count, dim, {name: file[name].id.get_offset() for name in ROW_DATASETS})
        (record_bytes,) = file["records"].shape
        return cls(row_count, 0, {name: file[name].id.get_offset() for name in _DATASETS}, record_bytes)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if (key, value) != ("record_bytes", 0)}


class Header(NamedTuple):
    """All that is read from a shard to open it."""

    version: int
    spec: FeatureSpec
    entries: np.ndarray
    layout: RowLayout


def receipt_path(shard_path: P) -> P:
    return shard_path.parent / RECEIPTS / (shard_path.name.removesuffix(".h5") + RECEIPT_SUFFIX)


def _with_later_fields(stored: np.ndarray) -> np.ndarray:
    """Add the fields that an earlier format lacks, which come last."""
    entries = np.zeros(len(stored), ENTRY)
    as_bytes = entries.view(np.uint8).reshape(len(stored), ENTRY.itemsize)
    as_bytes[:, : stored.itemsize] = stored.view(np.uint8).reshape(len(stored), stored.itemsize)
    if "sampled" not in (stored.dtype.names or ()):
        entries["sampled"] = entries["size"] > FORMAT_1_SAMPLED_ABOVE_BYTES
    entries["written"] = entries["generation"]
    return entries


def table_checksum(values: np.ndarray) -> int:
    """Return the digest of a dataset's bytes. Texts of varying length are joined by NUL."""
    return digest(
        b"\0".join(values.tolist()) if values.dtype == object else np.ascontiguousarray(values).view("u1").data
    )


def decoded(texts: np.ndarray) -> list[str]:
    """Return some of a shard's `raw_texts` as strings."""
    return b"\0".join(texts.tolist()).decode("utf-8", "surrogateescape").split("\0") if len(texts) else []


class Shard:
    """One shard on disk, with its table of entries in memory.

    No file stays open, so it can be used from any thread and after a fork. Every read raises FileNotFoundError once
    a compaction has replaced the shard. Opening drops any cached copy, so that the file in the store is what is read.
    """

    def __init__(self, path: StorePath, header: Header | None = None) -> None:
        """With a `header` that was read from this very file earlier, nothing is read now."""
        self.path = path
        self._texts: dict[str, np.ndarray] = {}
        self._raw_texts: dict[str, np.ndarray] = {}
        path.drop_copy()
        self._take(header or self._read_hdf5(self._header_in))

    @classmethod
    def opened(cls, paths: list[Any], spec: FeatureSpec) -> Iterable["Shard"]:
        """Open shards of the feature with this spec, in the order of `paths`."""
        return map(cls, paths)

    @classmethod
    def with_header(cls, path: Any, header: Header) -> "Shard":
        """Open a shard whose header is known, without reading the file."""
        return cls(path, header)

    @staticmethod
    def size_and_time(path: StorePath) -> list[int]:
        """Return the file's size and modification time, by which the header cache notices an overwritten shard.

        Unlike `stamp_of`, these are the same on every machine that mounts the store.
        """
        with suppress(OSError):  # opening the shard then reports the cause
            status = os.stat(str(path))
            return [status.st_size, status.st_mtime_ns]
        return []

    @staticmethod
    def choose_way_of_reading(shards: Sequence[Any]) -> None:
        """Tell a feature's shards how to fetch their rows. On a file system there is only one way."""

    def _header_in(self, file: h5py.File) -> Header:
        if (version := int(file.attrs["format_version"])) > FORMAT_VERSION:
            raise FramebankError(f"{self.path}: format version {version} needs a newer framebank")
        spec = FeatureSpec.from_dict(json.loads(file.attrs["spec"]))
        entries = self._checked(file, "entries", file["entries"][()])
        entries = entries if entries.dtype == ENTRY else _with_later_fields(entries)
        return Header(version, spec, entries, self._layout_in(file, entries))

    def _layout_in(self, file: h5py.File, entries: np.ndarray) -> RowLayout:
        return RowLayout.of(file)

    def _take(self, header: Header) -> None:
        self.version, self.spec, self.entries, self.layout = header
        self.row_count, self.dim = self.layout[:2]

    @property
    def size_bytes(self) -> int:
        """An estimate of the file's size."""
        return self.row_count * (2 * self.dim + 16) + self.layout.record_bytes + len(self.entries) * _BYTES_PER_ENTRY

    def fetch(self) -> None:
        """Bring the shard into the cache, if it is in a bucket and its rows are read from there."""

    def needs_request(self) -> bool:
        """Tell whether reading its rows would wait for the network."""
        return False

    def texts(self, name: str) -> np.ndarray:
        """Return one of `TEXT_DATASETS`, which have a text per entry, or `shot_ids`."""
        if (texts := self._texts.get(name)) is None:
            raw = self.raw_texts(name)
            is_blank = raw.itemsize == 1 and not raw.view("u1").any()
            texts = np.broadcast_to(np.array("", object), len(raw)) if is_blank else np.array(decoded(raw), object)
            self._texts[name] = texts
        return texts

    def raw_texts(self, name: str) -> np.ndarray:
        """Return `texts` as the bytes that they are stored as, from which a few can be taken without decoding all."""

        def read(file: h5py.File) -> np.ndarray:
            if name in _OPTIONAL_TEXTS and name not in file and name not in json.loads(file.attrs["checksums"]):
                return np.zeros(len(self.entries), h5py.string_dtype(length=1))
            return self._checked(file, name, file[name][()])

        if (texts := self._raw_texts.get(name)) is None:
            self._raw_texts[name] = texts = self._read_hdf5(read)
        return texts

    def forget_texts(self) -> None:
        """Free the texts, and which shot each row is of. They are read again when they are next needed."""
        self._texts, self._raw_texts = {}, {}
        vars(self).pop("shot_of_row", None)

    def rows(self, entries: np.ndarray) -> Rows:
        """Return the rows of some of `self.entries`, one entry after the other, checked against their checksums."""
        firsts, counts = entries["offset"], entries["count"].astype(np.int64)
        low, high = int(firsts.min()), int((firsts + counts).max())
        # Entries that lie close together are read at once, with what is between them.
        if len(entries) == 1 or high - low > 2 * counts.sum():
            spans, wanted = (firsts, counts), None
        else:
            spans = np.array([low]), np.array([high - low])
            wanted = None if (firsts[1:] == (firsts + counts)[:-1]).all() else runs(firsts - low, counts)
        shots = self._shots_at(runs(*spans)) if self.spec.shots else None
        if self.layout.record_bytes:
            places, start, end = self.unchecked(["record_lines", "start", "end"], *spans)
            rows: Rows = RecordRows.of(self._lines_at(places), start, end, shots)
        else:
            features, start, end = self.unchecked(list(ROW_DATASETS), *spans)
            rows = Rows(features, start, end, shots)
        rows = rows if wanted is None else rows.take(wanted)
        if (rows.checksums(bounds_of(counts)) != entries["checksum"]).any():
            raise DamagedShard(self.path, "rows do not match their checksum")
        return from_fp16(self.spec.step, rows) if self.dim and self.spec.has_records else rows

    def _lines_at(self, places: np.ndarray) -> Iterator[bytes]:
        """Read the lines of records that some of `record_lines` point to. Those that adjoin are read at once."""
        offsets, lengths, limit = places["offset"], places["length"], self.layout.record_bytes
        is_inside = (offsets >= 0) & (lengths > 0) & (lengths <= limit - offsets)
        if not is_inside.all() or lengths.sum() > limit:
            raise DamagedShard(self.path, "a row's records lie outside it")
        firsts = np.flatnonzero(np.append(True, offsets[1:] != (offsets + lengths)[:-1]))
        data = self.unchecked(["records"], offsets[firsts], np.add.reduceat(lengths, firsts))[0].tobytes()
        return (data[first:stop] for first, stop in itertools.pairwise(bounds_of(lengths).tolist()))

    def entry(self, number: int, rows: Rows | None = None) -> Entry:
        fields = self.entries[number]
        return Entry(
            Kind(fields["kind"]),
            int(fields["generation"]),
            Identity(self.texts("ids")[number], int(fields["origin"]), int(fields["claimed"])),
            self.texts("sources")[number],
            (float(fields["clip_start"]), float(fields["clip_end"])),
            FileState.of_fields(fields),
            int(fields["shots_digest"]),
            float(fields["duration"]),
            rows,
            int(fields["first_row"]),
            int(fields["total_rows"]),
            self.texts("errors")[number],
            self.texts("metadata")[number],
            self.texts("details")[number],
        )

    def entries_with(self, shots: Container[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each row of these shots, the position of its entry and its shot's id."""
        is_wanted = np.fromiter(map(shots.__contains__, self.texts("shot_ids")), bool)
        holding = np.flatnonzero(self.entries["count"] > 0)
        rows = np.flatnonzero(is_wanted[self.shot_of_row])
        return holding[self.entries["offset"][holding].searchsorted(rows, "right") - 1], self._shots_at(rows)

    def unchecked(self, datasets: Sequence[str], firsts: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
        """Return the values that each of these datasets has in some runs of rows. The caller must check them."""
        found, ranges = [], []
        for name in datasets:
            found.append(np.empty((counts.sum(), self.dim) if name == "features" else counts.sum(), _DATASETS[name]))
            row_bytes, buffer = found[-1][:1].nbytes, found[-1].reshape(-1).view(np.uint8).data
            offsets = (self.layout.offsets[name] + firsts * row_bytes).tolist()
            bounds = itertools.pairwise([0, *(np.cumsum(counts) * row_bytes).tolist()])
            ranges += [(offset, buffer[low:high]) for offset, (low, high) in zip(offsets, bounds, strict=True)]
        self._fill(ranges)
        return found

    def _fill(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        """Fill each buffer with the file's bytes from its offset on."""

        def read(file: io.FileIO) -> None:
            for offset, unread in ranges:
                file.seek(offset)
                while unread:
                    unread = unread[file.readinto(unread) or self._cut_short() :]

        self._read(read)

    def _shots_at(self, rows: np.ndarray) -> np.ndarray:
        return self.texts("shot_ids")[self.shot_of_row[rows]]

    @functools.cached_property
    def shot_of_row(self) -> np.ndarray:
        return self._numbers("shot")

    def _numbers(self, name: str) -> np.ndarray:
        """Read a dataset that has a number per row."""
        return self._read_hdf5(lambda file: self._checked(file, name, file[name][()]))

    def _cut_short(self) -> NoReturn:
        raise DamagedShard(self.path, "it is cut short")

    def _checked(self, file: h5py.File, name: str, values: Any) -> Any:
        if table_checksum(values) != json.loads(file.attrs["checksums"])[name]:
            raise DamagedShard(self.path, f"its {name} do not match their checksum")
        return values

    def _read_hdf5(self, read: Callable[[h5py.File], T]) -> T:
        def through_hdf5(file: io.FileIO) -> T:
            # HDF5 gets an open file, since by path it reports a deletion or an I/O error as a broken structure.
            with h5py.File(io.BufferedReader(file), "r") as hdf5:
                return read(hdf5)

        return self._read(through_hdf5)

    def _read(self, read: Callable[[io.FileIO], T]) -> T:
        """Call `read` on the open file, and tell a deleted shard, a passing I/O error and damage apart."""
        delays = iter(RETRY_AFTER_SECONDS)
        while True:
            try:
                with self.path.open_raw() as file:
                    return read(file)
            except HDF5_ERRORS as error:
                code = getattr(error, "errno", None)
                # HDF5's own errors have no code, and a nonsensical offset in the file gives EINVAL.
                if code in (None, errno.EINVAL):
                    raise DamagedShard(self.path, str(error)[:200]) from error
                # NFS reports a file that another node deleted as stale.
                if code in (errno.ENOENT, errno.ESTALE):
                    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self.path)) from error
                if code in (errno.EACCES, errno.EISDIR) or (delay := next(delays, None)) is None:
                    raise FramebankError(f"{self.path}: cannot be read: {os.strerror(code)}") from error
                time.sleep(delay)
