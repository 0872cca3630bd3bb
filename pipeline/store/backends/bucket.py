"""A store's files as objects in a bucket. docs/internals.md says what the bucket must provide."""

import bisect
import errno
import io
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from framebank.errors import FramebankError
from framebank.pipeline.remote import objects
from framebank.pipeline.remote.clients import AccessDenied
from framebank.pipeline.remote.network import ObjectChanged, in_parallel
from framebank.pipeline.remote.objects import ObjectInfo
from framebank.pipeline.remote.urls import is_bucket_url
from framebank.pipeline.store.backends.bucket_listing import BucketListing
from framebank.pipeline.store.backends.cache import cached_copy
from framebank.system.atomic import TEMPORARY_SUFFIX
from framebank.system.cache import CachedFile

T = TypeVar("T")
R = TypeVar("R")

# Reading over a gap of this size takes less time than another request.
_BRIDGED_BYTES = 256 << 10


@contextmanager
def reporting_faults() -> Iterator[None]:
    """Raise FramebankError for a request that has failed for good, lest it pass for an absent or damaged file."""
    try:
        yield
    except OSError as error:
        if isinstance(error, FileNotFoundError) or not is_bucket_url(str(error.filename)):
            raise
        raise FramebankError(f"{error.filename}: {error.strerror}") from error


class _LatestListing:
    """Holds a store's latest listing for all of its paths. The listing does not travel to other processes."""

    listing: BucketListing | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _LatestListing, ()


@dataclass(frozen=True)
class BucketPath:
    """A `StorePath` in a bucket. An object appears whole by itself, and a folder is the keys with its prefix."""

    url: str
    """The URL, without a closing slash."""
    _latest: _LatestListing = field(default_factory=_LatestListing, compare=False, repr=False)
    _is_as_listed: bool = field(default=False, compare=False, repr=False)

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "BucketPath":
        return self if self._is_whole_bucket else replace(self, url=self.url.rpartition("/")[0])

    def __truediv__(self, name: str, /) -> "BucketPath":
        return replace(self, url=f"{self.url}/{name}")

    def exists(self) -> bool:
        return self.info() is not None or self.is_dir()

    @reporting_faults()
    def is_dir(self) -> bool:
        if listing := self._listing:
            return self.url in listing.names
        return any(True for _ in objects.listing(f"{self.url}/"))

    def is_writable(self) -> bool:
        """Write and delete an empty object, since nothing else tells what credentials may do."""
        probe = f"{self.url}/.{secrets.token_hex(8)}{TEMPORARY_SUFFIX}"
        with suppress(AccessDenied), reporting_faults():
            objects.write(probe, b"")
            objects.delete(probe)
            return True
        return False

    @reporting_faults()
    def names(self) -> list[str]:
        if listing := self._listing:
            return sorted(listing.names.get(self.url, ()))
        files, folders = objects.children(f"{self.url}/")
        urls = (*(file.url for file in files), *folders)
        return sorted({url.removeprefix(self.url).strip("/") for url in urls} - {""})

    @reporting_faults()
    def info(self) -> ObjectInfo | None:
        """Describe the object with this key, or return None if there is none."""
        if listing := self._listing:
            return listing.objects.get(self.url)
        with suppress(FileNotFoundError):
            return None if self._is_whole_bucket else objects.head(self.url)
        return None

    def size_bytes(self) -> int:
        return self._required_info().size

    def modified_ns(self) -> int:
        return self._required_info().modified_ns

    @reporting_faults()
    def read_bytes(self) -> bytes:
        if self._is_as_listed and (etag := self._required_info().etag):
            with suppress(ObjectChanged):
                return self._through_cache(cached_copy(self.url, etag), etag)
        return objects.read(self.url)

    @reporting_faults()
    def read_immutable(self) -> bytes:
        """Read a file that never changes, from the cache if it is there."""
        return self._through_cache(cached_copy(self.url), None)

    @reporting_faults()
    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
        """Read the bytes from each start up to each stop, past the cache. Close neighbours share a request.

        A range beyond the end of a file that is cut short comes back short. obstore's `get_ranges` panics there.
        """
        joined: list[tuple[int, int]] = []
        for start, stop in sorted(ranges):
            if joined and start - joined[-1][1] <= _BRIDGED_BYTES:
                joined[-1] = joined[-1][0], max(stop, joined[-1][1])
            else:
                joined.append((start, stop))
        bodies = in_parallel(lambda span: memoryview(objects.read(self.url, *span)), joined)
        starts = [start for start, _ in joined]
        places = ((bisect.bisect_right(starts, start) - 1, start, stop) for start, stop in ranges)
        return [bodies[n][start - starts[n] : stop - starts[n]] for n, start, stop in places]

    def open_raw(self) -> io.FileIO:
        return cached_copy(self.url).open(self._download)

    def has_copy(self) -> bool:
        """Tell whether the cache has this file, which never changes."""
        return cached_copy(self.url).exists()

    def drop_copy(self) -> None:
        cached_copy(self.url).drop()

    @reporting_faults()
    def publish(self, data: bytes | memoryview) -> None:
        try:
            objects.write(self.url, bytes(data))
        finally:
            self._latest.listing = None

    @reporting_faults()
    def create(self, data: bytes | memoryview) -> bool:
        """Write a file unless it exists, and tell whether this call wrote it."""
        try:
            objects.write(self.url, bytes(data), if_absent=True)
        except FileExistsError:
            return False
        finally:
            self._latest.listing = None
        return True

    def publish_folder(self, files: Mapping[str, bytes | memoryview]) -> bool:
        (first_name, first_data), *others = files.items()
        if any(not name.startswith(".") for name in self.names()) or not (self / first_name).create(first_data):
            return False
        for name, data in others:
            (self / name).publish(data)
        return True

    @reporting_faults()
    def delete(self) -> None:
        objects.delete(self.url)
        self._latest.listing = None
        self.drop_copy()

    @reporting_faults()
    def delete_folder(self) -> None:
        in_parallel(BucketPath.delete, [replace(self, url=info.url) for info in objects.listing(f"{self.url}/")])

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return in_parallel(function, items)

    def as_listed(self) -> "BucketPath":
        """Return this path, answering from the latest `list_all` instead of making requests."""
        return replace(self, _is_as_listed=True)

    @reporting_faults()
    def list_all(self, is_store_folder: Callable[[str], bool], mark: str) -> None:
        """Make the listing that `as_listed` answers from, as `BucketListing.of` describes it."""
        self._latest.listing = None
        self._latest.listing = BucketListing.of(self.url, is_store_folder, mark)

    def names_listed_before(self, mark: str) -> set[str] | None:
        """Return the folder's names in the latest listing, or None if the file `mark` may have changed meanwhile."""
        listing = self.as_listed()._listing
        return listing.names.get(self.url, set()) if listing and listing.has_stood_still(f"{self}/{mark}") else None

    @property
    def _listing(self) -> BucketListing | None:
        listing = self._latest.listing
        return listing if self._is_as_listed and listing and listing.covers(self.url) else None

    @property
    def _is_whole_bucket(self) -> bool:
        return self.url.count("/") == 2

    def _required_info(self) -> ObjectInfo:
        if info := self.info():
            return info
        raise FileNotFoundError(errno.ENOENT, "there is no such object", self.url)

    @reporting_faults()
    def _download(self, file: Path) -> None:
        objects.download(self.url, file)

    def _through_cache(self, copy: CachedFile, etag: str | None) -> bytes:
        if (data := copy.read()) is None:
            copy.write(data := objects.read(self.url, etag=etag))
        return data
