"""Paths through which a store is read, and never changed."""

import io
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar, cast

from framebank.errors import FramebankError
from framebank.pipeline.store.backends.bucket import BucketPath
from framebank.pipeline.store.backends.paths import LocalPath, StorePath

T = TypeVar("T")
R = TypeVar("R")


class WouldChange(FramebankError):
    """Something was to be written or deleted through a path that is only for reading."""


class _Refusing:
    def is_writable(self) -> bool:
        return False

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise WouldChange(f"{self}: is only read")

    publish = publish_folder = create = delete = delete_folder = _refuse


class _ReadOnlyFolder(_Refusing, LocalPath):
    pass


class _ReadOnlyBucket(_Refusing, BucketPath):
    pass


def read_only(path: StorePath) -> StorePath:
    """Return a path that raises WouldChange in place of any change at or below it."""
    return cast(StorePath, (_ReadOnlyBucket if isinstance(path, BucketPath) else _ReadOnlyFolder)(str(path)))


@dataclass(frozen=True)
class Overlay:
    """A `StorePath` that shows what is at `real`, and keeps new files apart in `scratch`. It deletes nothing."""

    real: StorePath
    scratch: LocalPath

    def __str__(self) -> str:
        return str(self.real)

    @property
    def name(self) -> str:
        return self.real.name

    @property
    def parent(self) -> "Overlay":
        return Overlay(self.real.parent, self.scratch.parent)

    def __truediv__(self, name: str, /) -> "Overlay":
        return Overlay(self.real / name, self.scratch / name)

    @property
    def _shown(self) -> StorePath:
        return self.scratch if self.scratch.exists() else self.real

    def exists(self) -> bool:
        return self._shown.exists()

    def is_dir(self) -> bool:
        return self._shown.is_dir()

    def is_writable(self) -> bool:
        return True

    def names(self) -> list[str]:
        return sorted({*self.real.names(), *self.scratch.names()})

    def size_bytes(self) -> int:
        return self._shown.size_bytes()

    def modified_ns(self) -> int:
        return self._shown.modified_ns()

    def read_bytes(self) -> bytes:
        return self._shown.read_bytes()

    def open_raw(self) -> io.FileIO:
        return self._shown.open_raw()

    def drop_copy(self) -> None:
        self.real.drop_copy()

    def as_listed(self) -> "Overlay":
        return self

    def list_all(self, is_store_folder: Callable[[str], bool], mark: str, /) -> None:
        pass

    def names_listed_before(self, mark: str, /) -> set[str] | None:
        return None

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return self.real.each(function, items)

    def publish(self, data: bytes | memoryview) -> None:
        self.scratch.publish(data)

    def publish_folder(self, files: Mapping[str, bytes | memoryview]) -> bool:
        return self.scratch.publish_folder(files)

    def delete(self) -> None:
        pass

    def delete_folder(self) -> None:
        pass
