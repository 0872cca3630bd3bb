"""One HDF5 shard: writing it, and reading it with every byte checked. docs/store.md has the format."""

import errno
import functools
import io
import json
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from framebank.extractors.errors import FramebankError
from framebank.pipeline.atomic import write_atomically
from framebank.pipeline.store.entries import ENTRY, Entry, FileState, Identity, Kind, Rows, digest, to_bytes
from framebank.pipeline.store.spec import FeatureSpec

FORMAT_VERSION = 1
_ROW_DATASETS = {"features": "<f2", "start": "<f8", "end": "<f8"}


class DamagedShard(FramebankError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(
            f"{path}: the shard is damaged ({cause}). Move it out of the store; extract then restores its videos"
        )


def write_shard(folder: Path, spec: FeatureSpec, entries: Sequence[Entry], writer: str) -> Path:
    """`writer` begins the file's name."""
    parts = [entry.rows for entry in entries if entry.rows is not None]
    rows = Rows.joined(parts) if parts else Rows(np.zeros((0, 0), "<f2"), np.zeros(0), np.zeros(0))
    if rows.features.dtype != np.float16 or not np.isfinite(rows.features).all():
        raise ValueError("rows must be finite fp16")
    tables: dict[str, Any] = {
        "entries": _entry_table(entries),
        "ids": [to_bytes(entry.identity.id) for entry in entries],
        "sources": [to_bytes(entry.source) for entry in entries],
        "errors": [to_bytes(entry.error.replace("\0", "")) for entry in entries],
    }
    if rows.shots is not None:
        names, numbers = np.unique(rows.shots, return_inverse=True)
        tables |= {"shot_ids": [to_bytes(name) for name in names], "shot": numbers.astype("<i4")}

    # Built in memory: HDF5 cannot recover from a failed write, and may then crash the process.
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["spec"] = spec.to_json()
        file.attrs["checksums"] = json.dumps({name: _checksum(values) for name, values in tables.items()})
        for name, values in tables.items():
            file.create_dataset(name, data=values, dtype=h5py.string_dtype() if type(values) is list else None)
        for (name, dtype), values in zip(_ROW_DATASETS.items(), rows, strict=False):
            file.create_dataset(name, data=values, dtype=dtype)
    path = folder / f"{writer}-{secrets.token_hex(6)}.h5"
    write_atomically(path, image.getbuffer())
    return path


def _entry_table(entries: Sequence[Entry]) -> np.ndarray:
    records, offset = [], 0
    for entry in entries:
        count, checksum = (len(entry.rows.start), entry.rows.checksum()) if entry.rows else (0, 0)
        records.append(
            (
                *(entry.kind, entry.generation, entry.identity.origin, entry.identity.claimed),
                *(digest(entry.identity.id), digest(entry.source), *entry.clip, *entry.state),
                *(entry.shots_digest, entry.duration, offset, count, entry.first_row, entry.total_rows, checksum),
            )
        )
        offset += count
    return np.array(records, ENTRY)


def _checksum(values: np.ndarray | list[bytes]) -> int:
    return digest(b"\0".join(values) if isinstance(values, list) else values.tobytes())


class Shard:
    """No file stays open, so a shard can be used from any thread and after a fork.

    Every read raises FileNotFoundError once a compaction has replaced the shard.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._texts: dict[str, np.ndarray] = {}
        with self._opened() as file:
            if (version := file.attrs["format_version"]) > FORMAT_VERSION:
                raise FramebankError(f"{path}: format version {version} needs a newer framebank")
            self.spec = FeatureSpec.from_dict(json.loads(file.attrs["spec"]))
            self._checksums = json.loads(file.attrs["checksums"])
            self.entries = self._checked("entries", file["entries"][()])
            self.row_count, self.dim = file["features"].shape
            self._positions = {name: file[name].id.get_offset() for name in _ROW_DATASETS}

    def texts(self, name: str) -> np.ndarray:
        """`ids`, `sources` or `errors`, one per entry, or `shot_ids`."""
        if name not in self._texts:
            with self._opened() as file:
                raw = self._checked(name, file[name][()].tolist())
            self._texts[name] = np.array([text.decode("utf-8", "surrogateescape") for text in raw], object)
        return self._texts[name]

    def rows(self, entries: np.ndarray) -> list[Rows]:
        """The rows of these of its entries."""
        spans = list(zip(entries["offset"].tolist(), entries["count"].tolist(), strict=True))
        low, high = int(entries["offset"].min()), int((entries["offset"] + entries["count"]).max())
        with _noticing_removal(self.path), self.path.open("rb", buffering=0) as file:
            if high - low <= 2 * entries["count"].sum():
                whole = self._read(file, low, high - low)
                parts = [whole.take(slice(offset - low, offset - low + count)) for offset, count in spans]
            else:
                parts = [self._read(file, offset, count) for offset, count in spans]
        if [part.checksum() for part in parts] != entries["checksum"].tolist():
            raise DamagedShard(self.path, "rows do not match their checksum")
        return parts

    def entry(self, number: int, rows: Rows | None = None) -> Entry:
        record = self.entries[number]
        return Entry(
            Kind(record["kind"]),
            int(record["generation"]),
            Identity(self.texts("ids")[number], int(record["origin"]), int(record["claimed"])),
            self.texts("sources")[number],
            (float(record["clip_start"]), float(record["clip_end"])),
            FileState(*(int(record[name]) for name in FileState._fields)),
            int(record["shots_digest"]),
            float(record["duration"]),
            rows,
            int(record["first_row"]),
            int(record["total_rows"]),
            self.texts("errors")[number],
        )

    def origins_with(self, shots: set[str]) -> np.ndarray:
        """Of the entries that hold rows of these shots."""
        is_wanted = np.fromiter(map(shots.__contains__, self.texts("shot_ids")), bool)
        holding = self.entries[self.entries["count"] > 0]
        rows = np.flatnonzero(is_wanted[self._shot_numbers])
        return np.unique(holding["origin"][holding["offset"].searchsorted(rows, "right") - 1])

    def unchecked(self, datasets: Sequence[str], runs: Sequence[Sequence[int]]) -> list[bytes]:
        """Per dataset, its runs of rows (first, count). No checksum is compared, since each covers a whole entry.

        They are read and not mapped: on NFS a mapped shard that another node compacts kills the process.
        """
        found = []
        with _noticing_removal(self.path), open(self.path, "rb", buffering=0) as file:
            number, rows = file.fileno(), sum(count for _, count in runs)
            for name in datasets:
                at, size = self._positions[name], 2 * self.dim if name == "features" else 8
                found.append(b"".join([os.pread(number, count * size, at + first * size) for first, count in runs]))
                if len(found[-1]) != rows * size:
                    self._cut_short()
        return found

    def shots_at(self, rows: np.ndarray | slice) -> np.ndarray:
        return self.texts("shot_ids")[self._shot_numbers[rows]]

    @functools.cached_property
    def _shot_numbers(self) -> np.ndarray:
        with self._opened() as file:
            return self._checked("shot", file["shot"][()])

    def _read(self, file: io.FileIO, first: int, count: int) -> Rows:
        features, start, end = np.empty((count, self.dim), "<f2"), np.empty(count, "<f8"), np.empty(count, "<f8")
        for name, values in zip(_ROW_DATASETS, (features, start, end), strict=True):
            file.seek(self._positions[name] + first * values.strides[0])
            unread = values.reshape(-1).view(np.uint8).data
            while unread:
                unread = unread[file.readinto(unread) or self._cut_short() :]
        shots = self.shots_at(slice(first, first + count)) if self.spec.shots else None
        return Rows(features, start, end, shots)

    def _cut_short(self) -> int:
        raise DamagedShard(self.path, "it is cut short")

    def _checked(self, name: str, values: Any) -> Any:
        if _checksum(values) != self._checksums[name]:
            raise DamagedShard(self.path, f"its {name} do not match their checksum")
        return values

    @contextmanager
    def _opened(self) -> Iterator[h5py.File]:
        with _noticing_removal(self.path), h5py.File(self.path, "r", locking=False) as file:
            yield file


@contextmanager
def _noticing_removal(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise FramebankError(f"{path}: cannot be read: permission denied") from error
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        # NFS reports a file that another node removed as stale.
        if getattr(error, "errno", 0) in (errno.ENOENT, errno.ESTALE) and not path.is_symlink():
            raise FileNotFoundError(path) from error
        raise DamagedShard(path, str(error)[:200]) from error
