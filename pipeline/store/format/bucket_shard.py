"""Reading a shard in a bucket without fetching more of it than is needed."""

import io
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import h5py
import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.store.backends import cache
from framebank.pipeline.store.backends.bucket import BucketPath, in_parallel
from framebank.pipeline.store.format.entries import Rows
from framebank.pipeline.store.format.shard import HDF5_ERRORS, DamagedShard, Header, Layout, Shard, receipt_path
from framebank.pipeline.store.spec import FeatureSpec

T = TypeVar("T")


class BucketShard(Shard):
    """Takes its tables from its receipt, which has no rows, and its rows from a copy in the cache.

    Neither is trusted. Before anything is called damage, it is read again from the shard in the bucket.
    """

    path: BucketPath
    is_read_in_ranges = False
    """Whether its feature is too large for the cache, so that only the wanted rows are fetched, and none is kept."""

    def __init__(self, path: BucketPath, spec: FeatureSpec, header: Header | None = None) -> None:
        self.path, self._texts = path, {}
        self._receipt: BucketPath | None = receipt_path(path)
        self._take(header or self._mending(lambda: self._read_hdf5(self._header_in)))
        if self.spec != spec:
            self._fetch_again()

    @classmethod
    def opened(cls, paths: list[BucketPath], spec: FeatureSpec) -> list[Shard]:
        """Open shards. Those that need a request are opened in parallel."""
        is_cached = {path: receipt_path(path).has_copy() for path in paths}
        uncached = [path for path in paths if not is_cached[path]]
        fetched = dict(zip(uncached, in_parallel(lambda path: cls(path, spec), uncached), strict=True))
        return [cls(path, spec) if is_cached[path] else fetched[path] for path in paths]

    def rows(self, entries: np.ndarray) -> Rows:
        return self._mending(lambda: Shard.rows(self, entries))

    def texts(self, name: str) -> np.ndarray:
        return self._texts[name] if name in self._texts else self._mending(lambda: Shard.texts(self, name))

    def unchecked(self, datasets: Sequence[str], firsts: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
        return self._mending(lambda: Shard.unchecked(self, datasets, firsts, counts))

    def fetch(self) -> None:
        if not self.is_read_in_ranges:
            with suppress(FileNotFoundError):
                self.path.open_raw().close()

    def needs_request(self) -> bool:
        return not self.path.has_copy()

    def _needs_ranges(self) -> bool:
        return self.is_read_in_ranges and not self.path.has_copy()

    def _layout_in(self, file: h5py.File, entries: np.ndarray) -> Layout:
        if file["start"].shape[0] or not entries["count"].any():
            return Layout.of(file)
        return Layout(**json.loads(file.attrs["shard_layout"]))

    def _numbers(self, name: str) -> np.ndarray:
        return self._mending(lambda: Shard._numbers(self, name))

    def _fill(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        if not self._needs_ranges():
            return super()._fill(ranges)
        pieces = self.path.read_ranges([(offset, offset + len(buffer)) for offset, buffer in ranges])
        for (_, buffer), piece in zip(ranges, pieces, strict=True):
            buffer[:] = piece if len(piece) == len(buffer) else self._cut_short()

    def _read_hdf5(self, read: Callable[[h5py.File], T]) -> T:
        if self._receipt:
            # The receipt may be still to come, damaged, or of a release that left out what is needed.
            with (
                suppress(DamagedShard, *HDF5_ERRORS),
                h5py.File(io.BytesIO(self._receipt.read_immutable()), "r") as file,
            ):
                return read(file)
        return super()._read_hdf5(read)

    def _mending(self, read: Callable[[], T]) -> T:
        had_copy = self.path.has_copy()
        try:
            return read()
        except FramebankError as error:
            if not (had_copy or (self._receipt and isinstance(error, DamagedShard))):
                raise
        self._fetch_again()
        return read()

    def _fetch_again(self) -> None:
        self.path.drop_copy()
        self._receipt = None
        self._take(self._read_hdf5(self._header_in))


def choose_way_of_reading(shards: Sequence[Shard]) -> None:
    """Have a feature's shards read in ranges if they would push one another out of the cache."""
    is_too_large = sum(shard.size_bytes for shard in shards) > cache.store_cache().limit_bytes
    for shard in shards:
        if isinstance(shard, BucketShard):
            shard.is_read_in_ranges = is_too_large
