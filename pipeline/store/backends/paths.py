"""The one interface through which a store reaches its files, and its implementation for a file system."""

import io
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self, TypeVar, runtime_checkable

from framebank.arguments import StrPath
from framebank.errors import FramebankError, UsageError
from framebank.pipeline.remote.network import guarded
from framebank.pipeline.remote.urls import is_bucket_url
from framebank.pipeline.store.backends.bucket import BucketPath
from framebank.system.atomic import published, write_atomically

T = TypeVar("T")
R = TypeVar("R")

# `Path` makes one slash of a URL's two.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):(//?)(.*)", re.DOTALL)
# Taken for a folder, this would put a job's rows on the disk of a machine that may not last.
_URL_WITHOUT_COLON = re.compile(r"(s3|gs|az);?//", re.IGNORECASE)


@runtime_checkable
class StorePath(Protocol):
    """A file or folder of a store. `str()` gives its name for messages, and equal paths are equal and hashable.

    Files are only ever written whole and deleted, never renamed or appended to. Reading something that is absent
    raises FileNotFoundError, and a failed write raises FramebankError.
    """

    @property
    def name(self) -> str: ...

    @property
    def parent(self) -> Self: ...

    def __truediv__(self, name: str, /) -> Self: ...

    def exists(self) -> bool: ...

    def is_dir(self) -> bool: ...

    def is_writable(self) -> bool:
        """Tell whether files could be published at or below this path."""

    def names(self) -> list[str]:
        """List a folder, which has no names if it is absent. Whatever exists throughout the call is listed."""

    def size_bytes(self) -> int: ...

    def modified_ns(self) -> int:
        """Return when a file was written, in nanoseconds since 1970."""

    def read_bytes(self) -> bytes: ...

    def open_raw(self) -> io.FileIO:
        """Open a file that never changes, for reading at any offset."""

    def drop_copy(self) -> None:
        """Forget any local copy of a file, so that it is next read from the store itself."""

    def as_listed(self) -> Self:
        """Return this path for reading what was there when its store was last opened or refreshed, or since.

        In a bucket that spares requests: the store's listing and the cache answer.
        """

    def list_all(self, is_store_folder: Callable[[str], bool], mark: str, /) -> None:
        """Make the listing of this whole store that `as_listed` answers from, where one spares requests."""

    def names_listed_before(self, mark: str, /) -> set[str] | None:
        """Return a folder's names in that listing, or None if its file `mark` may have changed as they were listed."""

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Call a function that uses the store on each item, several at a time where the store is far away."""

    def publish(self, data: bytes | memoryview) -> None:
        """Write a file so that it appears whole or not at all, and is durable on return. Make its folder if needed."""

    def publish_folder(self, files: Mapping[str, bytes | memoryview]) -> bool:
        """Make a folder of these files, unless it exists. Of writers that race, just one gets True.

        In a bucket the files appear one by one, in their order.
        """

    def delete(self) -> None:
        """Delete a file. It may be absent."""

    def delete_folder(self) -> None:
        """Delete a folder with all that is in it. It may be absent."""


# Path can be subclassed directly only from Python 3.12 on.
if TYPE_CHECKING:
    _ConcretePath = Path
else:
    _ConcretePath = type(Path())


class LocalPath(_ConcretePath):
    """A `StorePath` on a local or network file system. A file is published by writing, syncing and renaming it."""

    def is_writable(self) -> bool:
        return os.access(next(path for path in (self, *self.parents) if path.exists()), os.W_OK)

    def names(self) -> list[str]:
        try:
            return os.listdir(self)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise FramebankError(f"{self}: cannot be listed: {error.strerror}") from error

    def size_bytes(self) -> int:
        return self.stat().st_size

    def modified_ns(self) -> int:
        return self.stat().st_mtime_ns

    def open_raw(self) -> io.FileIO:
        try:
            return io.FileIO(self)
        except FileNotFoundError as error:
            if self.is_symlink():
                raise FramebankError(f"{self}: is a link that leads nowhere") from error
            raise

    def drop_copy(self) -> None:
        pass

    def as_listed(self) -> Self:
        return self

    def list_all(self, is_store_folder: Callable[[str], bool], mark: str, /) -> None:
        pass

    def names_listed_before(self, mark: str, /) -> set[str] | None:
        return None

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return [function(item) for item in items]

    def publish(self, data: bytes | memoryview) -> None:
        def write() -> None:
            self._make_parent()
            write_atomically(self, data)

        guarded(str(self), write)

    def publish_folder(self, files: Mapping[str, bytes | memoryview]) -> bool:
        self._make_parent()
        try:
            # Renaming a folder fails if one with any content has taken the name.
            with published(self) as temporary:
                temporary.mkdir()
                for name, data in files.items():
                    (temporary / name).write_bytes(data)
        except FramebankError:
            if not self.names():
                raise
            return False
        return True

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            if self.is_dir() and not self.is_symlink():
                shutil.rmtree(self)
            else:
                self.unlink()

    def delete_folder(self) -> None:
        self.delete()

    def _make_parent(self) -> None:
        try:
            if not self.parent.is_dir():
                self.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FramebankError(f"{self.parent}: cannot be made: {error.strerror}") from error


def scheme_of(location: StrPath) -> str | None:
    """Return the scheme of a URL in lower case, or None for a local path."""
    if mistyped := _URL_WITHOUT_COLON.match(os.fspath(location)):
        raise UsageError(f"{mistyped[0]}...: a bucket's URL begins with {mistyped[1].lower()}://, and a folder with ./")
    if not (url := _URL.match(os.fspath(location))):
        return None
    scheme = url[1].lower()
    is_local_folder = url[2] == "/" and not is_bucket_url(f"{scheme}://bucket") and os.path.isdir(f"{url[1]}:")
    return None if is_local_folder else scheme


def bucket_path(location: StrPath) -> BucketPath | None:
    """Return the place in a bucket that a user's text names, or None for a local path. Other URLs are refused."""
    if not (scheme := scheme_of(location)):
        return None
    # These messages leave out the URL, which may hold a password or a signature.
    if not is_bucket_url(f"{scheme}://bucket"):
        raise UsageError(f"a {scheme}:// URL cannot be used here; give a local path, or an s3://, gs:// or az:// URL")
    rest = os.fspath(location).partition(":")[2]
    names = [name for name in rest.split("/") if name]
    if "?" in rest or (names and re.search("[@:]", names[0])):
        raise UsageError(f"a {scheme}:// URL takes no credentials and no query; they come from the environment")
    if not names or {".", ".."} & set(names):
        raise UsageError(f"{location}: is not of the form {scheme}://BUCKET/PREFIX, without '.' and '..'")
    return BucketPath(f"{scheme}://{'/'.join(names)}")


def store_path(location: StrPath | StorePath) -> StorePath:
    """Return the path that a user's text names."""
    if not isinstance(location, str | os.PathLike) or (isinstance(location, LocalPath) and location.is_absolute()):
        return location
    return bucket_path(location) or LocalPath(os.path.abspath(location))


def require_writable(folder: StorePath) -> None:
    """Refuse a folder that cannot be written, before work is spent on what would go there."""
    if not folder.is_writable():
        cause = "these credentials may not write and delete there" if isinstance(folder, BucketPath) else "read-only"
        raise FramebankError(f"{folder}: cannot be written: {cause}")
