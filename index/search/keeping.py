"""Keeping a store's library from one call to the next. torch is imported only once a library is needed."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from framebank.arguments import StrPath
from framebank.pipeline.store.store import Store

if TYPE_CHECKING:
    from framebank.index.search.cluster import Cluster
    from framebank.index.search.library import Library


class Keeper(os.PathLike[str]):
    """Passes for a store's path, and keeps one library for all searches that get it as their store. They take turns."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._cluster: Cluster | None = None
        self._library: Library | None = None
        self._lock = threading.RLock()

    def __fspath__(self) -> str:
        return str(self._store.path)

    __str__ = __fspath__


@contextmanager
def library_of(store: StrPath) -> Iterator["Library"]:
    """Yield the library of a store as it is now: that of a `Keeper`, or else a new one."""
    from framebank.index.search.library import Library

    if not isinstance(store, Keeper):
        yield Library(store)
        return
    with store._lock:
        store._library = store._library or Library(store._store, store._cluster, is_long_lived=True)
        store._library.refresh(heads_too=False)
        yield store._library
