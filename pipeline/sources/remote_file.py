"""Files that are read over the network: what they have in common, and those on web servers."""

import errno
import functools
import os
import re
import tempfile
import threading
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, cast
from urllib.parse import unquote, urlsplit

from framebank.pipeline.remote import web
from framebank.pipeline.remote.network import in_background, result_of
from framebank.pipeline.remote.urls import names_a_file, without_query, without_secrets
from framebank.pipeline.remote.web import RemoteInfo
from framebank.pipeline.sources.finding.passed_over import PassedOver
from framebank.pipeline.sources.range_reader import RangeReader
from framebank.pipeline.sources.source import FileInfo, Source
from framebank.pipeline.store.format.entries import digest

_KEPT_COPIES = 2
# The members of one archive are fetched side by side, and must not each download it.
_copying = threading.Lock()


@dataclass(slots=True)
class RemoteFile(Source):
    """One version of a remote file. It is looked up at most once, and reading fails if it has changed since."""

    found: RemoteInfo | OSError | None = field(default=None, repr=False, compare=False, kw_only=True)
    """The result of a listing or a look-up, or None before either."""

    @abstractmethod
    def _look_up(self) -> RemoteInfo: ...

    @abstractmethod
    def _read(self, start: int, stop: int) -> bytes: ...

    def _found(self) -> RemoteInfo:
        if self.found is None:
            try:
                self.found = self._look_up()
            except OSError as error:
                self.found = error
        if isinstance(self.found, OSError):
            raise self.found.with_traceback(None)
        return self.found

    def describe(self) -> FileInfo:
        """Describe the file, with a digest of its ETag as `mtime_ns`: a date in whole seconds can miss a change."""
        found = self._found()
        return FileInfo(found.size, digest(found.version))

    def is_remote(self) -> bool:
        return True

    def open(self) -> IO[bytes]:
        return self.open_range(0, self._found().size)

    def open_range(self, start: int, stop: int) -> IO[bytes]:
        found = self._found()
        return cast(IO[bytes], RangeReader(self._read, (self.path, found), start, max(start, min(stop, found.size))))


@dataclass(slots=True)
class WebFile(RemoteFile):
    """A file at an http(s) URL. It is made with the URL as given, and keeps the secrets out of `path`."""

    address: str = field(default="", repr=False, compare=False, kw_only=True)
    """The URL that is fetched."""

    def __post_init__(self) -> None:
        self.address = self.address or self.path
        self.path = without_secrets(self.path)
        self.name_at = without_query(self.path).rstrip("/").rfind("/") + 1

    @classmethod
    def find(cls, argument: str, passed_over: PassedOver) -> Iterator[Source]:
        yield cls(argument)

    def file_name(self) -> str:
        """Return the URL's file name, with the query's values where they say which file a program is to send."""
        name = unquote(without_query(self.path)[self.name_at :].rstrip("/"))
        if names_a_file(self.path) or not (query := urlsplit(self.path).query):
            return name
        return "_".join([os.path.splitext(name)[0], *(unquote(pair.rpartition("=")[2]) for pair in query.split("&"))])

    def copy_to(self, file: IO[bytes]) -> None:
        web.download(self.address, file, self._found())

    def _look_up(self) -> RemoteInfo:
        if re.search(r"[?&=]~[0-9a-f]{16}(&|$)", self.address):
            raise PermissionError(errno.EACCES, "its URL had a secret part, which is not stored", self.path)
        return web.look_up(self.address)

    def _read(self, start: int, stop: int) -> bytes:
        if (found := self._found()).has_ranges:
            return web.read(self.address, start, stop, found)

        def read_from_copy() -> bytes:
            with _copying:
                copy = _whole_copy(self.address, found)
            return os.pread(copy.fileno(), stop - start, start)

        return result_of(in_background(read_from_copy))


def address_of(source: Source) -> str:
    """Return the path or URL at which a source's file is read, or its archive. A URL may hold secrets."""
    file = source.underlying()
    return file.address if isinstance(file, WebFile) else file.path.partition("::")[0]


@functools.lru_cache(_KEPT_COPIES)
def _whole_copy(address: str, found: RemoteInfo) -> IO[bytes]:
    """Download a file from a server that sends no ranges. The copy goes when it leaves the cache."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    web.download(address, copy, found)
    return copy
