"""Copying a shard of vectors as the bytes that it is, checked, with only its entries and ids written anew."""

import io
import itertools
import json
from collections.abc import Callable
from typing import TypeVar

import h5py
import numpy as np

from framebank.pipeline.sequences import bounds_of
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.format.entries import ENTRY, Rows, digest, next_generation
from framebank.pipeline.store.format.listing import new_shard_name
from framebank.pipeline.store.format.shard import (
    FORMAT_VERSION,
    HDF5_ERRORS,
    ROW_DATASETS,
    DamagedShard,
    Header,
    RowLayout,
    Shard,
    receipt_path,
    table_checksum,
)
from framebank.pipeline.store.format.shard_writing import as_strings
from framebank.pipeline.store.spec import FeatureSpec

# Rows are checked in blocks that fit the processor's cache.
_CHECKED_BYTES = 1 << 20

T = TypeVar("T")


class ShardImage(Shard):
    """A shard whose bytes are in a buffer, which can serve one shard after the other."""

    def __init__(self, shard: Shard, buffer: io.BytesIO) -> None:
        self._buffer = buffer
        super().__init__(shard.path, Header(shard.version, shard.spec, shard.entries, shard.layout))
        shard._read(self._load)
        self.path.drop_copy()  # lest a copy push all else out of a bucket's cache

    def _load(self, file: io.FileIO) -> None:
        size = file.seek(0, io.SEEK_END)
        self._buffer.seek(size)
        self._buffer.write(b"\0")
        self._buffer.truncate(size)
        file.seek(0)
        with self._buffer.getbuffer() as view:
            filled = 0
            while filled < size:
                with view[filled:] as unread:
                    filled += file.readinto(unread) or self._cut_short()

    def _read_hdf5(self, read: Callable[[h5py.File], T]) -> T:
        try:
            with h5py.File(self._buffer, "r") as file:
                return read(file)
        except HDF5_ERRORS as error:
            raise DamagedShard(self.path, str(error)[:200]) from error

    def check(self) -> bool:
        """Raise unless all bytes are sound. Tell whether the shard is as this release writes it."""

        def check_tables(file: h5py.File) -> bool:
            # The entries were checked when the shard was opened, and are written anew.
            spec, shape = FeatureSpec.from_dict(json.loads(file.attrs["spec"])), file["entries"].shape
            if (spec, shape, RowLayout.of(file)) != (self.spec, self.entries.shape, self.layout):
                raise DamagedShard(self.path, "its header has changed")
            stored = json.loads(file.attrs["checksums"])
            for name in stored.keys() - {"entries", "ids"}:  # the ids are checked as they are read
                self._checked(file, name, file[name][()])
            return bool(file.attrs["format_version"] == FORMAT_VERSION and file["entries"].dtype == ENTRY)

        bounds = bounds_of(self.entries["count"])
        if not self._read_hdf5(check_tables) or not np.array_equal(bounds[:-1], self.entries["offset"]):
            return False
        if self.row_count and not self._rows_are_sound(bounds):
            raise DamagedShard(self.path, "rows do not match their checksum")
        return True

    def _rows_are_sound(self, bounds: np.ndarray) -> bool:
        data, arrays = np.frombuffer(self._buffer.getbuffer(), np.uint8), []
        for (name, dtype), width in zip(ROW_DATASETS.items(), (self.dim, 1, 1), strict=True):
            size = self.row_count * width * np.dtype(dtype).itemsize
            if len(values := data[self.layout.offsets[name] :][:size]) < size:
                return False
            arrays.append(values.view(dtype))
        rows = Rows(arrays[0].reshape(-1, self.dim), *arrays[1:])
        has_rows = np.diff(bounds) > 0
        expected, bounds = self.entries["checksum"][has_rows], np.append(0, bounds[1:][has_rows])
        cuts = np.flatnonzero(np.diff(bounds[:-1] * 2 * self.dim // _CHECKED_BYTES, prepend=-1))
        blocks = itertools.pairwise([*cuts.tolist(), len(expected)])
        return all((rows.checksums(bounds[first : stop + 1]) == expected[first:stop]).all() for first, stop in blocks)

    def publish(self, folder: StorePath, writer: str, entries: np.ndarray, ids: list[str] | None) -> None:
        """Commit the shard with these entries and, if they are given, these ids. Its receipt follows."""
        entries["written"] = next_generation(0)
        receipt_image = io.BytesIO()
        with h5py.File(self._buffer, "r+") as file, h5py.File(receipt_image, "w") as receipt:
            checksums = json.loads(file.attrs["checksums"]) | {"entries": digest(entries.view(np.uint8).data)}
            file["entries"][...] = entries
            if ids is not None:
                del file["ids"]
                file["ids"] = strings = as_strings(ids)
                checksums["ids"] = table_checksum(strings)
            file.attrs["checksums"] = json.dumps(checksums)
            if self.row_count:
                receipt.attrs.update({**file.attrs, "shard_layout": json.dumps(self.layout.to_dict())})
                for name in checksums:
                    file.copy(name, receipt)
                for name, dtype in ROW_DATASETS.items():
                    receipt.create_dataset(name, (0,) * file[name].ndim, dtype)
        path = folder / new_shard_name(writer)
        with self._buffer.getbuffer() as data:
            path.publish(data)
            receipt_path(path).publish(receipt_image.getbuffer() if self.row_count else data)
