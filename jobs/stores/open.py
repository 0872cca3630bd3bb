"""An open store in Python: its rows, and searches that keep their models and indexes loaded."""

import copy
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

import numpy as np

import framebank
from framebank.arguments import StrPath, checked
from framebank.index.search.keeping import Keeper
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.python_api import Features
from framebank.pipeline.store.store import Store

if TYPE_CHECKING:
    from framebank.index.scoring.hits import Hit
    from framebank.index.search.inputs import Inputs

# Columns are asked for in loops over videos, and looking at a bucket takes a request.
_COLUMNS_CURRENT_SECONDS = 1.0


class Handle(Keeper):
    """An open store, which follows what is added, replaced and removed. Any function takes it as its `store`.

    Threads may share one, and take turns. With `ray`, that cluster holds the indexes until `close`.
    """

    def __init__(self, store: StrPath, ray: str | None = None) -> None:
        super().__init__(Store(store))
        self._looked_at, self._joined = time.monotonic(), ExitStack()
        if ray:
            from framebank.jobs.ray_index.cluster import joined_cluster

            self._cluster = self._joined.enter_context(joined_cluster(ray))

    @property
    def names(self) -> list[str]:
        """The names of the store's features."""
        return list(self._snapshot().labels)

    def search(self, text: "Inputs | None" = None, **options: Any) -> list[Any]:
        """Do as `framebank.search`, with the same keywords."""
        return framebank.search(text, self, **options)

    def locate(self, text: str | None = None, **options: Any) -> list["Hit"]:
        """Do as `framebank.locate`, with the same keywords."""
        return framebank.locate(text, self, **options)

    def embed(self, texts_or_images: "Inputs", **options: Any) -> np.ndarray:
        """Do as `framebank.embed`, with the same keywords."""
        return framebank.embed(texts_or_images, self, **options)

    @checked
    def feature(self, model: str | None = None) -> Features:
        """Return a feature by its name, or all rows of a model as one. The only feature of a store needs no name."""
        with self._lock:
            store = self._snapshot()
            return Features(store, store.records_named(model) or store.searched(model))

    @checked
    def metadata(self, video: str) -> dict[str, str]:
        """Return a video's or a shot's columns, such as a manifest's other ones, as text."""
        with self._lock:
            is_current = time.monotonic() - self._looked_at < _COLUMNS_CURRENT_SECONDS
            return Metadata(self._store if is_current else self._snapshot()).of_video_or_shot(video)

    def close(self) -> None:
        """Free the indexes and the mapped rows, and leave Ray. A later search loads them again, in this process."""
        with self._lock:
            self._library = self._cluster = None
            self._joined.close()

    def _snapshot(self) -> Store:
        """Return the store as it is now, in a copy that later changes do not reach."""
        with self._lock:
            self._store.refresh()
            self._looked_at = time.monotonic()
            return copy.copy(self._store)

    def __getitem__(self, model: str) -> Features:
        return self.feature(model)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type, Sequence[str]]:
        return Handle, (os.fspath(self),)

    def __repr__(self) -> str:
        return f"<store {self}: {', '.join(self._store.labels) or 'empty'}>"

    def _ipython_key_completions_(self) -> list[str]:
        return self.names


def open(store: StrPath, *, ray: str | None = None) -> Handle:
    """Open a store, to read its rows by id and time, and to search it many times.

    With the address of a Ray, or `local`, its indexes are held there.
    """
    return Handle(store, ray)
