"""Objects in buckets, and finding them by prefix and by glob."""

import errno
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import IO

from framebank.errors import FramebankError
from framebank.pipeline.remote import objects
from framebank.pipeline.remote.clients import split
from framebank.pipeline.remote.objects import AccessDenied, BucketError, ObjectInfo
from framebank.pipeline.remote.web import Found
from framebank.pipeline.sources.finding.passed_over import PassedOver
from framebank.pipeline.sources.finding.video_names import is_hidden
from framebank.pipeline.sources.remote_file import RemoteFile
from framebank.pipeline.sources.source import Source

_WILDCARD = re.compile(r"[*?\[]")
_MD5_ETAG = re.compile(r'"[0-9a-f]{32}(-\d+)?"')
_BATCH = 500
_OBJECTS_TRIED = 3


@dataclass(slots=True)
class BucketFile(RemoteFile):
    """An object at an `s3://`, `gs://` or `az://` URL."""

    def __post_init__(self) -> None:
        bucket, key = split(self.path)
        self.name_at -= len(key) - len(key.lstrip("/")) if self.name_at else 0
        self.path = f"{bucket}/{key.lstrip('/')}"

    @classmethod
    def listed(cls, info: ObjectInfo, name_at: int) -> "BucketFile":
        return cls(info.url, name_at, found=found_in(info))

    @classmethod
    def check(cls, argument: str) -> None:
        if not (files := next(bucket_files(argument, PassedOver()), None)):
            raise FramebankError(f"{argument}: no such object or prefix")
        if not names_one_file(argument, files[0]):
            require_access([file.path for file in files])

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

    def _look_up(self) -> Found:
        with _as_os_error(self.path):
            return found_in(objects.head(self.path))

    def _read(self, start: int, stop: int) -> bytes:
        with _as_os_error(self.path):
            return objects.read(self.path, start, stop, self._etag())

    def _etag(self) -> str | None:
        version = self._found().version
        return version if version.endswith('"') else None


def found_in(info: ObjectInfo) -> Found:
    return Found(info.size, info.etag or str(info.modified_ns // 10**9))


def require_access(urls: list[str]) -> None:
    """Raise `BucketError` if the first few of some objects may all not be read. Listing them is another right."""
    for number, url in enumerate(tried := urls[:_OBJECTS_TRIED], start=1):
        try:
            with suppress(OSError):
                objects.head(url)
            return
        except AccessDenied:
            if number == len(tried):
                raise


def names_one_file(argument: str, file: Source) -> bool:
    """Tell whether a user's argument is this very object, rather than a prefix or a glob that it was found by."""
    return split(argument)[1].lstrip("/") == split(file.path)[1]


def bucket_files(argument: str, passed_over: PassedOver) -> Iterator[list[RemoteFile]]:
    """Yield the objects that an argument names, except hidden ones, in batches and in the order of their keys.

    Objects whose names differ only after a dot, and so compete for an id, come in the same batch.
    """
    batch: list[RemoteFile] = []
    try:
        for file in _files(argument, passed_over):
            if len(batch) >= _BATCH and _up_to_dot(file.path) != _up_to_dot(batch[-1].path):
                yield batch
                batch = []
            batch.append(file)
    except OSError as error:
        raise FramebankError(f"{argument}: cannot be listed: {error.strerror}") from error
    if batch:
        yield batch


def _up_to_dot(url: str) -> str:
    folder, _, name = url.rpartition("/")
    return f"{folder}/{name.partition('.')[0]}"


def _files(argument: str, passed_over: PassedOver) -> Iterator[BucketFile]:
    """Take an argument for an object, or else for a prefix, or else for a glob."""
    bucket, key = split(argument)
    url, named = f"{bucket}/{key.strip('/')}".rstrip("/"), None
    if key.strip("/") and not key.endswith("/"):
        # Some rights cover a prefix, and not the object of the same name.
        with suppress(FileNotFoundError, AccessDenied):
            named = BucketFile.listed(objects.head(url), url.rfind("/") + 1)
    # Some servers answer for a folder as for an empty object.
    if named is None or named.describe().size == 0:
        is_prefix = False
        for file in _under(url, None, passed_over):
            is_prefix = True
            yield file
        if is_prefix:
            return
    if named is not None:
        yield named
    elif wildcard := _WILDCARD.search(url):
        fixed = url[: wildcard.start()].rpartition("/")[0]
        yield from _under(fixed, re.split("/+", url[len(fixed) + 1 :]), passed_over)


def _under(prefix: str, pattern: list[str] | None, passed_over: PassedOver) -> Iterator[BucketFile]:
    """Yield the objects under a prefix that match a pattern's parts, and count a hidden folder once."""
    name_at, last_hidden = len(prefix) + 1, None
    dotted = [part for part in pattern or () if part[0] == "."]
    for info in objects.listing(prefix):
        names = info.url[name_at:].split("/")
        is_folder_marker = info.size == 0 and "." not in names[-1]
        if is_folder_marker or (pattern and not _is_matched(pattern, names)):
            continue
        hidden = (
            n for n, name in enumerate(names) if is_hidden(name) and not any(fnmatchcase(name, p) for p in dotted)
        )
        if (depth := next(hidden, None)) is None:
            yield BucketFile.listed(info, name_at)
        elif (path := "/".join([prefix, *names[: depth + 1]])) != last_hidden:
            last_hidden = path
            if pattern is None or _is_matched(pattern, names[: depth + 1]):
                passed_over.add(path, "hidden")


def _is_matched(pattern: list[str], names: list[str]) -> bool:
    """Match a key's parts. Without `**`, a folder that matches stands for all that is in it."""
    return _matches(pattern, names if "**" in pattern else names[: len(pattern)])


def _matches(pattern: list[str], names: list[str]) -> bool:
    if not pattern or not names:
        return not pattern and not names
    if pattern[0] == "**":
        return any(_matches(pattern[1:] or ["*"], names[skipped:]) for skipped in range(len(names)))
    return fnmatchcase(names[0], pattern[0]) and _matches(pattern[1:], names[1:])


@contextmanager
def _as_os_error(url: str) -> Iterator[None]:
    """Let a refusal cost only this video, and never pass for the news that it is gone."""
    try:
        yield
    except BucketError as error:
        raise PermissionError(errno.EACCES, str(error).removeprefix(f"{url}: "), url) from error
