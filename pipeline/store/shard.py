"""Reading one HDF5 shard with every byte checked. docs/store.md has the format."""

import errno
import functools
import io
import itertools
import json
import os
import time
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import h5py
import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.store.entries import (
    ENTRY,
    FORMAT_1_SAMPLED_ABOVE_BYTES,
    Entry,
    FileState,
    Identity,
    Kind,
    Rows,
    digest,
)
from framebank.pipeline.store.paths import StorePath
from framebank.pipeline.store.spec import FeatureSpec

FORMAT_VERSION = 3
RECEIPTS = "receipts"
RECEIPT_SUFFIX = ".receipt"
TEXT_DATASETS = ("ids", "sources", "errors", "metadata", "details")
# Format 1 lacks both, and a later shard leaves out `details` if no entry has any.
_OPTIONAL_TEXTS = ("metadata", "details")
ROW_DATASETS = {"features": "<f2", "start": "<f8", "end": "<f8"}
_RETRY_AFTER_SECONDS = (0.05, 0.5, 2.0)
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


class Layout(NamedTuple):
    """The shape of a shard's rows, and the byte at which each of their datasets begins. A receipt repeats it."""

    row_count: int
    dim: int
    offsets: dict[str, int]

    @classmethod
    def of(cls, file: h5py.File) -> "Layout":
        row_count, dim = file["features"].shape
        return cls(row_count, dim, {name: file[name].id.get_offset() for name in ROW_DATASETS})


class Header(NamedTuple):
    """All that is read from a shard to open it."""

    version: int
    spec: FeatureSpec
    entries: np.ndarray
    layout: Layout


def receipt_path(shard_path: P) -> P:
    return shard_path.parent / RECEIPTS / (shard_path.name.removesuffix(".h5") + RECEIPT_SUFFIX)


def _row_sums(rows: Rows) -> np.ndarray:
    """Sum each row's values and times as 16-bit words, to notice damage where it is read without its entry."""
    words = (np.ascontiguousarray(values, dtype) for values, dtype in zip(rows, ROW_DATASETS.values(), strict=False))
    return np.sum([values.view("<u2").reshape(len(values), -1).sum(1, "<u4") for values in words], 0, "<u4")


def _from_format_1(stored: np.ndarray) -> np.ndarray:
    """Add the one field that format 1 lacks, which comes last."""
    entries = np.zeros(len(stored), ENTRY)
    as_bytes = entries.view(np.uint8).reshape(len(stored), ENTRY.itemsize)
    as_bytes[:, : stored.itemsize] = stored.view(np.uint8).reshape(len(stored), stored.itemsize)
    entries["sampled"] = entries["size"] > FORMAT_1_SAMPLED_ABOVE_BYTES
    return entries


def table_checksum(values: np.ndarray | list[bytes]) -> int:
    return digest(b"\0".join(values) if isinstance(values, list) else values.tobytes())


class Shard:
    """One shard on disk, with its table of entries in memory.

    No file stays open, so it can be used from any thread and after a fork. Every read raises FileNotFoundError once
    a compaction has replaced the shard. It reads the store's own file, and never an earlier copy of it.
    """

    def __init__(self, path: StorePath, header: Header | None = None) -> None:
        """With a `header` that was read from this very file earlier, nothing is read now."""
        self.path = path
        self._texts: dict[str, np.ndarray] = {}
        path.drop_copy()
        self._take(header or self._read_hdf5(self._header_in))

    def _header_in(self, file: h5py.File) -> Header:
        if (version := int(file.attrs["format_version"])) > FORMAT_VERSION:
            raise FramebankError(f"{self.path}: format version {version} needs a newer framebank")
        spec = FeatureSpec.from_dict(json.loads(file.attrs["spec"]))
        entries = self._checked(file, "entries", file["entries"][()])
        entries = _from_format_1(entries) if version == 1 else entries
        return Header(version, spec, entries, self._layout_in(file, entries))

    def _layout_in(self, file: h5py.File, entries: np.ndarray) -> Layout:
        return Layout.of(file)

    def _take(self, header: Header) -> None:
        self.version, self.spec, self.entries, self.layout = header
        self.row_count, self.dim, self._byte_offsets = self.layout

    @property
    def size_bytes(self) -> int:
        """An estimate of the file's size."""
        return self.row_count * (2 * self.dim + 16) + len(self.entries) * _BYTES_PER_ENTRY

    def fetch(self) -> None:
        """Bring the shard into the cache, if it is in a bucket and its rows are read from there."""

    def needs_request(self) -> bool:
        """Tell whether reading its rows would wait for the network."""
        return False

    def texts(self, name: str) -> np.ndarray:
        """Return one of `TEXT_DATASETS`, which have a text per entry, or `shot_ids`."""

        def read(file: h5py.File) -> np.ndarray:
            if name in _OPTIONAL_TEXTS and name not in file and name not in json.loads(file.attrs["checksums"]):
                return np.broadcast_to(np.array("", object), len(self.entries))
            raw = self._checked(file, name, file[name][()].tolist())
            return np.array([text.decode("utf-8", "surrogateescape") for text in raw], object)

        if name not in self._texts:
            self._texts[name] = self._read_hdf5(read)
        return self._texts[name]

    def forget_texts(self) -> None:
        """Free the texts, and which shot each row is of. They are read again when they are next needed."""
        self._texts = {}
        vars(self).pop("shot_of_row", None)

    def rows(self, entries: np.ndarray) -> list[Rows]:
        """Return the rows of these of its entries, checked against their checksums."""
        spans = list(zip(entries["offset"].tolist(), entries["count"].tolist(), strict=True))
        low, high = int(entries["offset"].min()), int((entries["offset"] + entries["count"]).max())
        if high - low > 2 * entries["count"].sum():
            parts = self._runs_of_rows(spans)
        else:
            (whole,) = self._runs_of_rows([(low, high - low)])
            parts = [whole.take(slice(offset - low, offset - low + count)) for offset, count in spans]
        if [part.checksum() for part in parts] != entries["checksum"].tolist():
            raise DamagedShard(self.path, "rows do not match their checksum")
        return parts

    def rows_of_shots(self, entries: np.ndarray, shots: Sequence[Container[str]]) -> list[Rows] | None:
        """Return for each of these entries only the rows of its wanted shots.

        Return None if they cannot be verified: the shard has no sums of its rows, or they do not match.
        """
        if not len(self._stored_row_sums):
            return None
        numbers_by_entry = []
        for first, count, wanted in zip(entries["offset"].tolist(), entries["count"].tolist(), shots, strict=True):
            is_wanted = np.fromiter(map(wanted.__contains__, self.shots_at(slice(first, first + count))), bool, count)
            numbers_by_entry.append(first + np.flatnonzero(is_wanted))
        numbers = np.concatenate(numbers_by_entry)
        if not len(numbers):
            return None
        run_starts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)
        runs = np.c_[numbers[run_starts], np.diff(run_starts, append=len(numbers))].tolist()
        features, start, end = map(np.frombuffer, self.unchecked(list(ROW_DATASETS), runs), ROW_DATASETS.values())
        rows = Rows(features.reshape(-1, self.dim), start, end, self.shots_at(numbers))
        if (_row_sums(rows) != self._stored_row_sums[numbers]).any():
            return None
        bounds = itertools.accumulate(map(len, numbers_by_entry), initial=0)
        return [rows.take(slice(first, stop)) for first, stop in itertools.pairwise(bounds)]

    def entry(self, number: int, rows: Rows | None = None) -> Entry:
        record = self.entries[number]
        return Entry(
            Kind(record["kind"]),
            int(record["generation"]),
            Identity(self.texts("ids")[number], int(record["origin"]), int(record["claimed"])),
            self.texts("sources")[number],
            (float(record["clip_start"]), float(record["clip_end"])),
            FileState.of_record(record),
            int(record["shots_digest"]),
            float(record["duration"]),
            rows,
            int(record["first_row"]),
            int(record["total_rows"]),
            self.texts("errors")[number],
            self.texts("metadata")[number],
            self.texts("details")[number],
        )

    def origins_with(self, shots: set[str]) -> np.ndarray:
        """Return the origins of the entries that hold rows of these shots."""
        is_wanted = np.fromiter(map(shots.__contains__, self.texts("shot_ids")), bool)
        holding = self.entries[self.entries["count"] > 0]
        rows = np.flatnonzero(is_wanted[self.shot_of_row])
        return np.unique(holding["origin"][holding["offset"].searchsorted(rows, "right") - 1])

    def unchecked(self, datasets: Sequence[str], runs: Sequence[Sequence[int]]) -> list[bytes]:
        """Return each dataset's bytes for these runs of rows, given as (first, count).

        No checksum is compared, since each covers a whole entry. The rows are read and not mapped: on NFS a mapped
        shard that another node compacts kills the process.
        """

        def read(file: io.FileIO) -> list[bytes]:
            found, descriptor, row_count = [], file.fileno(), sum(count for _, count in runs)
            for name in datasets:
                base, size = self._place_of(name)
                found.append(b"".join([os.pread(descriptor, n * size, base + first * size) for first, n in runs]))
                if len(found[-1]) != row_count * size:
                    self._cut_short()
            return found

        return self._read(read)

    def shots_at(self, rows: np.ndarray | slice) -> np.ndarray:
        return self.texts("shot_ids")[self.shot_of_row[rows]]

    @functools.cached_property
    def shot_of_row(self) -> np.ndarray:
        return self._numbers("shot")

    @functools.cached_property
    def _stored_row_sums(self) -> np.ndarray:
        return self._numbers("row_sums")

    def _numbers(self, name: str) -> np.ndarray:
        """Read a dataset that has a number per row. It is empty if the shard was written without it."""

        def read(file: h5py.File) -> np.ndarray:
            is_stored = name in json.loads(file.attrs["checksums"])
            return self._checked(file, name, file[name][()]) if is_stored else np.zeros(0, int)

        return self._read_hdf5(read)

    def _place_of(self, dataset: str) -> tuple[int, int]:
        """Return the byte at which a dataset of rows begins, and the size of a row in it."""
        return self._byte_offsets[dataset], 2 * self.dim if dataset == "features" else 8

    def _runs_of_rows(self, runs: Sequence[tuple[int, int]]) -> list[Rows]:
        return self._read(lambda file: [self._read_rows(file, first, count) for first, count in runs])

    def _read_rows(self, file: io.FileIO, first: int, count: int) -> Rows:
        features, start, end = np.empty((count, self.dim), "<f2"), np.empty(count, "<f8"), np.empty(count, "<f8")
        for name, values in zip(ROW_DATASETS, (features, start, end), strict=True):
            file.seek(self._byte_offsets[name] + first * values.strides[0])
            unread = values.reshape(-1).view(np.uint8).data
            while unread:
                unread = unread[file.readinto(unread) or self._cut_short() :]
        shots = self.shots_at(slice(first, first + count)) if self.spec.shots else None
        return Rows(features, start, end, shots)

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
        delays = iter(_RETRY_AFTER_SECONDS)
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
