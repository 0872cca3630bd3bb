"""Reading a shard in a bucket without fetching more of it than is needed."""

import io
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import h5py
import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.remote.network import in_parallel
from framebank.pipeline.store.backends import cache
from framebank.pipeline.store.backends.bucket import BucketPath
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.format.entries import Rows
from framebank.pipeline.store.format.shard import HDF5_ERRORS, DamagedShard, Header, RowLayout, Shard, receipt_path
from framebank.pipeline.store.spec import FeatureSpec

T = TypeVar("T")


class BucketShard(Shard):
    """A shard whose tables are read from its receipt, which is small, and whose rows are read from a cached copy.

    Receipt and copy can be spoilt while the shard is sound, so a read that fails is repeated on the bucket's shard.
    """

    path: BucketPath
    is_read_in_ranges = False
    """Whether the feature is too large for the cache, so that only the wanted rows are fetched, and none is kept."""

    def __init__(self, path: BucketPath, spec: FeatureSpec, header: Header | None = None) -> None:
        self.path, self._texts, self._raw_texts = path, {}, {}
        self._receipt: BucketPath | None = receipt_path(path)
        self._take(header or self._with_second_try(lambda: self._read_hdf5(self._header_in)))
        if self.spec != spec:
            self._fetch_again()

    @classmethod
    def opened(cls, paths: list[BucketPath], spec: FeatureSpec) -> list[Shard]:
        """Open shards. Those that need a request are opened in parallel."""
        is_cached = {path: receipt_path(path).has_copy() for path in paths}
        uncached = [path for path in paths if not is_cached[path]]
        fetched = dict(zip(uncached, in_parallel(lambda path: cls(path, spec), uncached), strict=True))
        return [cls(path, spec) if is_cached[path] else fetched[path] for path in paths]

    @classmethod
    def with_header(cls, path: BucketPath, header: Header) -> Shard:
        return cls(path, header.spec, header)

    @staticmethod
    def size_and_time(path: StorePath) -> list[int]:
        """Return nothing, since asking could take a request. The header cache then goes by the name alone."""
        return []

    @staticmethod
    def choose_way_of_reading(shards: Sequence["BucketShard"]) -> None:
        """Have a feature's shards read in ranges if they would push one another out of the cache."""
        is_too_large = sum(shard.size_bytes for shard in shards) > cache.store_cache().limit_bytes
        for shard in shards:
            shard.is_read_in_ranges = is_too_large

    def rows(self, entries: np.ndarray) -> Rows:
        return self._with_second_try(lambda: Shard.rows(self, entries))

    def raw_texts(self, name: str) -> np.ndarray:
        known = self._raw_texts.get(name)
        return self._with_second_try(lambda: Shard.raw_texts(self, name)) if known is None else known

    def unchecked(self, datasets: Sequence[str], firsts: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
        return self._with_second_try(lambda: Shard.unchecked(self, datasets, firsts, counts))

    def fetch(self) -> None:
        if not self.is_read_in_ranges:
            with suppress(FileNotFoundError):
                self.path.open_raw().close()

    def needs_request(self) -> bool:
        return not self.path.has_copy()

    def _needs_ranges(self) -> bool:
        return self.is_read_in_ranges and not self.path.has_copy()

    def _layout_in(self, file: h5py.File, entries: np.ndarray) -> RowLayout:
        if file["start"].shape[0] or not entries["count"].any():
            return RowLayout.of(file)
        return RowLayout(**json.loads(file.attrs["shard_layout"]))

    def _numbers(self, name: str) -> np.ndarray:
        return self._with_second_try(lambda: Shard._numbers(self, name))

    def _fill(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        if not self._needs_ranges():
            return super()._fill(ranges)
        answers = self.path.read_ranges([(offset, offset + len(buffer)) for offset, buffer in ranges])
        for (_, buffer), data in zip(ranges, answers, strict=True):
            buffer[:] = data if len(data) == len(buffer) else self._cut_short()

    def _read_hdf5(self, read: Callable[[h5py.File], T]) -> T:
        if self._receipt:
            # The receipt may be still to come, damaged, or of a release that left out what is needed.
            with (
                suppress(DamagedShard, *HDF5_ERRORS),
                h5py.File(io.BytesIO(self._receipt.read_immutable()), "r") as file,
            ):
                return read(file)
        return super()._read_hdf5(read)

    def _with_second_try(self, read: Callable[[], T]) -> T:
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


def shard_class_for(folder: StorePath) -> type[Shard]:
    """Return the class that reads the shards in a folder. The rest of the store treats both classes alike."""
    return BucketShard if isinstance(folder, BucketPath) else Shard
