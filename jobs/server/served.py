"""The videos that a server serves, as the store has them now."""

import functools
import logging
import time
from collections.abc import Callable, Collection, Sequence

import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.selection import passing, selected_ids
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.transcripts import Transcript, Transcripts
from framebank.pipeline.store.video_ids import digests_of

log = logging.getLogger("framebank")

REFRESH_SECONDS = 1.0
"""The store is looked at again after so many seconds."""
_KEPT_SELECTIONS = 8


class UnknownVideo(FramebankError):
    """A request names a video that the server does not serve."""


class ServedVideos:
    """A store's videos, narrowed to `ids` and to those that pass the tests in `where`. One thread uses it at a time.

    `refresh` takes in the store's changes, for the store and whatever else is made from it.
    """

    def __init__(
        self, store: Store, ids: frozenset[str] | None, where: tuple[str, ...], refresh: Callable[[], None]
    ) -> None:
        self.store = store
        self.is_narrowed = ids is not None or bool(where)
        self._ids, self._where, self._refresh = ids, where, refresh
        self._refreshed_at = time.monotonic()
        self._selected_from: list[Feature] = []
        self._selected = functools.lru_cache(_KEPT_SELECTIONS)(self._select)
        # The Store view asks every few seconds.
        self._count_all = functools.lru_cache(1)(Feature.count_distinct_videos)
        self._passing = functools.cache(lambda: passing(self.store, self._where))
        self._transcripts = functools.cache(lambda: Transcripts(self.store))

    def keep_current(self, at_once: bool = False) -> None:
        """Pick up changes to the store, unless that was done within the last second."""
        if at_once or time.monotonic() - self._refreshed_at >= REFRESH_SECONDS:
            try:
                self._refresh()
            except Exception as error:  # the last good snapshot goes on serving
                log.warning("%s", error)
            self._refreshed_at = time.monotonic()

    def check(self, video: str) -> str:
        """Return the id unchanged, or raise `UnknownVideo` if that video is not served."""
        if not self.has(video):
            raise UnknownVideo(f"the store has no video {video!r}. If it has been removed, search again")
        return video

    def has(self, video: str) -> bool:
        is_listed = self._ids is None or video in self._ids
        if not (is_listed and self.store.has_video(video)):
            return False
        if not self._where:
            return True
        self._forget_if_changed()
        return self._passing()(video)

    def transcripts(self, video: str, kinds: Sequence[str]) -> list[Transcript]:
        """Return a served video's words of these kinds."""
        self._forget_if_changed()
        return list(self._transcripts().of([self.check(video)], kinds))

    def was_served(self, video: str) -> bool:
        """Tell whether a removed video is known to have been served. Its columns are gone, so no test can pass it."""
        return not self._where and (self._ids is None or video in self._ids)

    def ids_in(self, features: Sequence[Feature], where: tuple[str, ...] = ()) -> frozenset[str] | None:
        """Return the served videos that some of these features have, and that pass further tests. None is all.

        Where only some shots of a video pass those, their ids stand in its place.
        """
        if not (self.is_narrowed or where):
            return None
        self._forget_if_changed()
        return self._selected(tuple(features), where)

    def videos(self) -> frozenset[str] | None:
        """Return the served videos that any step has rows of. None is all."""
        return self.ids_in(list(self.store.video_features())) if self.is_narrowed else None

    def count(self, where: tuple[str, ...] = ()) -> int:
        """Count the served videos that pass further tests, in whole or in part."""
        features = self.store.content_features
        if (ids := self.ids_in(features, where)) is None:
            return self._count_all(tuple(features))
        if not (where and any(feature.spec.shots for feature in features)):
            return len(ids)
        return len({video for feature in features for video in feature.videos_of(ids).values()})

    def _forget_if_changed(self) -> None:
        # A feature that has not changed stays the same object.
        if (snapshot := self.store.all_features) != self._selected_from:
            self._selected_from = snapshot
            self._selected.cache_clear()
            self._passing.cache_clear()
            self._transcripts.cache_clear()

    def _select(self, features: tuple[Feature, ...], where: tuple[str, ...]) -> frozenset[str]:
        if where and self.is_narrowed:
            # The served videos are given as ids, since an error can quote the cell of any video that is asked about.
            served = self._selected(features, ())
            return (
                frozenset(selected_ids(self.store, served, where, features, may_be_empty=True) or ())
                if served
                else served
            )
        stored_ids = None if self._ids is None else _videos_among(self._ids, features)
        selected = selected_ids(self.store, stored_ids, where or self._where, features, may_be_empty=True) or set()
        # A video's whole file is served, so the server's own tests serve no video of which only some shots pass.
        has_parts = self._where and any(feature.spec.shots for feature in features)
        return frozenset(_videos_among(selected, features) if has_parts else selected)


def _videos_among(ids: Collection[str], features: Sequence[Feature]) -> list[str]:
    """Keep the ids of the videos that some of these features have."""
    names = np.array(list(ids), object)
    stored_digests = np.concatenate([np.zeros(0, np.int64), *(feature.id_digests() for feature in features)])
    return list(names[np.isin(digests_of(names), stored_digests)])
