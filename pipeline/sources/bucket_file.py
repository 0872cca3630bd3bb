"""Objects in buckets."""

import bisect
import errno
import itertools
import operator
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any

from framebank.pipeline.remote import objects
from framebank.pipeline.remote.clients import split
from framebank.pipeline.remote.objects import AccessDenied, BucketError, ObjectInfo
from framebank.pipeline.remote.web import RemoteInfo
from framebank.pipeline.sources.remote_file import RemoteFile
from framebank.pipeline.sources.source import Source

_MD5_ETAG = re.compile(r'"[0-9a-f]{32}(-\d+)?"')
_OBJECTS_TRIED = 3
LAST_CHARACTER = "\U0010ffff"


class ListingPage:
    """A page of a listing, and the pages around it. They tell what lies beside an object, without another request."""

    def __init__(self, listed: list[ObjectInfo], before: "ListingPage | None", is_last: bool) -> None:
        # Only the lists are shared, so that a page does not keep all the others in memory.
        self._listed = listed
        self._lists = [before._listed, listed] if before else [listed]
        self._is_first = before is None
        self._has_first, self._has_last = before is None or before._is_first, is_last
        if before:
            before._lists.append(listed)
            before._has_last = is_last

    def beginning_with(self, starts: list[str]) -> list[ObjectInfo] | None:
        """Return the objects whose URLs begin in one of these sorted ways, or None if some may be on other pages."""
        lists, url_of = list(filter(None, self._lists)), operator.attrgetter("url")
        has_all_before = self._has_first or lists[0][0].url < starts[0]
        if not (has_all_before and (self._has_last or lists[-1][-1].url > starts[-1] + LAST_CHARACTER)):
            return None
        found = []
        for listed, start in itertools.product(lists, starts):
            first = bisect.bisect_left(listed, start, key=url_of)
            found += listed[first : bisect.bisect_left(listed, start + LAST_CHARACTER, first, key=url_of)]
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a worker needs none


@dataclass(slots=True)
class BucketFile(RemoteFile):
    """An object at an `s3://`, `gs://` or `az://` URL."""

    page: ListingPage | None = field(default=None, repr=False, compare=False, kw_only=True)
    """Set if the object was found by listing all that is under a prefix."""

    def __post_init__(self) -> None:
        bucket, key = split(self.path)
        self.name_at -= len(key) - len(key.lstrip("/")) if self.name_at else 0
        self.path = f"{bucket}/{key.lstrip('/')}"

    @classmethod
    def listed(cls, info: ObjectInfo, name_at: int, page: ListingPage | None = None) -> "BucketFile":
        return cls(info.url, name_at, found=remote_info_of(info), page=page)

    def siblings(self) -> list[Source]:
        folder, _, name = self.path.rpartition("/")
        found: Iterable[ObjectInfo]
        with _as_os_error(folder):
            if fixed := name.rpartition("*")[0]:
                # One prefix can hold thousands of series, so only the keys that begin alike are listed.
                start = f"{folder}/{fixed}"
                found = itertools.takewhile(lambda info: info.url.startswith(start), objects.listing(folder, start))
            else:
                found = objects.children(folder)[0]
            return [self.listed(info, len(folder) + 1) for info in found if info.url.rpartition("/")[0] == folder]

    def content_tag(self) -> str:
        """Return the ETag alone where it is made from the content, so that a copy of the object is known."""
        version = self._found().version
        return version if _MD5_ETAG.fullmatch(version) else f"{self.path}\0{version}"

    def copy_to(self, file: IO[bytes]) -> None:
        with _as_os_error(self.path):
            objects.download(self.path, file, self._etag())

    def _look_up(self) -> RemoteInfo:
        with _as_os_error(self.path):
            return remote_info_of(objects.head(self.path))

    def _read(self, start: int, stop: int) -> bytes:
        with _as_os_error(self.path):
            return objects.read(self.path, start, stop, self._etag())

    def _etag(self) -> str | None:
        version = self._found().version
        return version if version.endswith('"') else None


def remote_info_of(info: ObjectInfo) -> RemoteInfo:
    return RemoteInfo(info.size, info.etag or str(info.modified_ns // 10**9))


def require_access(urls: list[str]) -> None:
    """Raise `AccessDenied` if the first few objects are all refused. The right to list is not the right to read."""
    for number, url in enumerate(tried := urls[:_OBJECTS_TRIED], start=1):
        try:
            with suppress(OSError):
                objects.head(url)
            return
        except AccessDenied:
            if number == len(tried):
                raise


@contextmanager
def _as_os_error(url: str) -> Iterator[None]:
    """Turn a `BucketError` into a PermissionError, so that only this video fails, and is not taken to be gone."""
    try:
        yield
    except BucketError as error:
        raise PermissionError(errno.EACCES, str(error).removeprefix(f"{url}: "), url) from error
