"""The Store view's lists, a page at a time: what arrived, what is missing, and what was removed.

None has a path, since a visitor is not to learn the server's folders.
"""

import functools
import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from framebank.jobs.server.responses import for_visitors
from framebank.jobs.server.served import ServedVideos
from framebank.pipeline.remote.urls import without_query
from framebank.pipeline.sources.missing_files import missing_files
from framebank.pipeline.store.changes import Since
from framebank.pipeline.store.decisions.removals import Removals, StandingRemoval, standing_removals
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.inventory import Inventory
from framebank.pipeline.store.store import Store

_KEPT_LISTS = 2
_LISTED_FOLDERS = 10


class Page(NamedTuple):
    """The part of a list that a request asks for."""

    offset: int
    limit: int

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.limit)

    def answer(self, total: int, items: Sequence[object]) -> dict[str, Any]:
        return {"total": total, "offset": self.offset, "items": items}


class StoreLists:
    """The served videos and the removals, each sorted once for a state of the store. One thread uses it at a time."""

    def __init__(self, served: ServedVideos) -> None:
        self._served, self._store = served, served.store
        # A feature that has not changed stays the same object, so features are the keys of these caches.
        self._arrivals = functools.lru_cache(_KEPT_LISTS)(self._latest_arrivals)
        self._removals = functools.lru_cache(_KEPT_LISTS)(self._latest_removals)

    def videos(self, since: str | None, page: Page) -> dict[str, Any]:
        """Return a page of what `list` gives, the latest arrivals first."""
        while True:
            inventory = self._arrivals(tuple(self._store.all_features), since)
            try:
                lines = list(inventory.take(page.span).video_list())
            except FileNotFoundError:  # a compaction has replaced a shard
                self._served.keep_current(at_once=True)
                if inventory is self._arrivals(tuple(self._store.all_features), since):
                    raise
            else:
                keys = ("id", "duration", "added", "features", "metadata")
                return page.answer(len(inventory), [{key: dict(line)[key] for key in keys} for line in lines])

    def removed(self, since: str | None, page: Page) -> dict[str, Any]:
        """Return a page of the removals that hold, the latest first."""
        depends_on = self._store.all_features if self._served.is_narrowed else [Removals(self._store).feature]
        removals = self._removals(tuple(depends_on), since)
        items = [
            {"id": removal.id, "video": removal.video, "removed": _time(removal.removed_ns), "scope": removal.scope}
            for removal in removals[page.span]
        ]
        return page.answer(len(removals), items)

    def _latest_arrivals(self, _: tuple[Feature, ...], since: str | None) -> Inventory:
        inventory = Inventory.of(self._store, self._served.videos(), self._since(since))
        return inventory.take(np.argsort(inventory.added_ns, kind="stable")[::-1])

    def _latest_removals(self, _: tuple[Feature, ...], since: str | None) -> list[StandingRemoval]:
        removals = standing_removals(self._store, self._since(since))[::-1]
        if (stored := self._served.videos()) is None:
            return removals
        # The id of a video that was removed from the store may be another video's by now.
        return [r for r in removals if (self._served.was_served(r.id) if r.scope == "store" else r.video in stored)]

    def _since(self, text: str | None) -> Since | None:
        return Since.parse(self._store, text) if text else None


class FileCheck:
    """The result of looking for the files of some videos, or of all."""

    def __init__(self, store: Store, videos: Collection[str] | None) -> None:
        missing = missing_files(store, videos)
        self._checked, self._gone = _time(time.time_ns()), len(missing.gone)
        self._videos = [*missing.gone, *(video for ids in missing.doubtful.values() for video in ids)]
        names = {folder: without_query(folder).rstrip("/").rpartition("/")[2] or "/" for folder in missing.doubtful}
        self._folders = [None] * self._gone + [names[folder] for folder, ids in missing.doubtful.items() for _ in ids]
        causes = {folder: for_visitors(cause, str(store.path)) for folder, cause in missing.causes.items()}
        self._unreachable = [
            {"folder": names[folder], "videos": len(ids), "cause": causes.get(folder)}
            for folder, ids in sorted(missing.doubtful.items(), key=lambda item: -len(item[1]))[:_LISTED_FOLDERS]
        ]

    def missing(self, served: ServedVideos, page: Page) -> dict[str, Any]:
        """Return a page of the videos whose files are gone and then of the doubtful, less those no longer served."""
        lines = zip(self._videos[page.span], self._folders[page.span], strict=True)
        items = [{"id": video, "gone": not folder, "folder": folder} for video, folder in lines if served.has(video)]
        found = {"gone": self._gone, "unreachable": self._unreachable, "checked": self._checked}
        return page.answer(len(self._videos), items) | found


def _time(nanoseconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(nanoseconds // 10**9))
