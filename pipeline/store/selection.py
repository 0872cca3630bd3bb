"""Narrowing a command to part of a store, by `ids` and `where`."""

import functools
import weakref
from collections.abc import Callable, Container, Sequence
from typing import cast

import numpy as np

from framebank.arguments import Ids, Where
from framebank.errors import FramebankError
from framebank.pipeline.filters.conditions import BoundFilter, Table, parse_where
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.id_lists import read_ids
from framebank.pipeline.store.store import Store

_REMEMBERED_FILTERS = 4


class _Filtering:
    """A cache of the columns and filters' results for one snapshot of a store, so that later searches read nothing."""

    def __init__(self, store: Store) -> None:
        self.features = store.all_features
        # `_FILTERINGS` keeps this object as long as the store lives, so it must not keep the store alive.
        self._store = cast(Store, weakref.proxy(store))
        self._texts: tuple[str, ...] = ()
        self._table: Table | None = None
        self._videos_of = functools.lru_cache(1)(self._videos_of_features)
        self.selected = functools.lru_cache(_REMEMBERED_FILTERS)(self._selected)

    @staticmethod
    def of(store: Store) -> "_Filtering":
        filtering = _FILTERINGS.get(store)
        if filtering is None or filtering.features != store.all_features:
            filtering = _FILTERINGS[store] = _Filtering(store)
        return filtering

    def bound(self, texts: tuple[str, ...], among: Container[str] | None) -> BoundFilter:
        """Bind these conditions to the store's columns, which are read again only if a new one is mentioned."""
        if not ((table := self._table) and table.serves(texts)):
            metadata, mentions = Metadata(self._store), self._texts + texts
            self._texts = mentions
            table = self._table = Table(metadata, mentions, self._store.path, metadata.column_names)
        return BoundFilter(texts, table, among)

    def _selected(self, texts: tuple[str, ...], features: tuple[Feature, ...]) -> frozenset[str]:
        videos = self._videos_of(features)
        return frozenset(self.bound(texts, videos).passing(videos))

    def _videos_of_features(self, features: tuple[Feature, ...]) -> set[str]:
        """Return the ids in these features or, if there are none, of all videos that are stored or have failed."""
        chosen = features or self._store.features
        videos = {name for feature in chosen for name in feature.ids_of(np.argsort(feature.first_entries)) if name}
        return videos if features else videos.union(entry.identity.id for f in chosen for entry in f.failures())


_FILTERINGS = weakref.WeakKeyDictionary[Store, _Filtering]()


def passing(store: Store, where: Where, among: Container[str] | None = None) -> Callable[[str], bool]:
    """Return the function that tells whether the video with an id passes `where`, by the store's metadata of now.

    `among` has the ids of the only videos that will be asked about, so that no error quotes another video's cell.
    """
    if not (tests := parse_where(where)):
        return lambda video: True
    return _Filtering.of(store).bound(tests.texts, among).by_name()


def videos_passing(store: Store, where: Where, features: Sequence[Feature] | None) -> frozenset[str]:
    """Return the videos of these features, or else all that are stored or have failed, that pass `where`."""
    return _Filtering.of(store).selected(parse_where(where).texts, tuple(features or ()))


def selected_ids(
    store: Store, ids: Ids | None, where: Where, features: Sequence[Feature] | None = None, may_be_empty: bool = False
) -> set[str] | None:
    """Return the ids that a command is narrowed to, or None for all.

    Without `ids`, `where` chooses among the videos of `features`, or else among all that are stored or have failed.
    """
    wanted, texts = read_ids(ids, store, may_be_empty=may_be_empty), parse_where(where).texts
    if not texts:
        return wanted
    if wanted is not None:
        video_of = {name: video for feature in store.features for name, video in feature.videos_of(wanted).items()}
        passes = passing(store, texts, {video_of.get(name, name) for name in wanted})
        selected = {name for name in wanted if passes(video_of.get(name, name))}
    else:
        selected = set(videos_passing(store, texts, features))
    if not (selected or may_be_empty):
        raise FramebankError(f"{store.path}: no video has {' and '.join(texts)}")
    return selected


def selected_with_shots(store: Store, ids: Ids | None, where: Where, features: Sequence[Feature]) -> set[str] | None:
    """Return `selected_ids` and, where `where` has chosen videos, their shots, which annotations may be about."""
    selected = selected_ids(store, ids, where, features)
    if selected and where:
        for feature in (feature for feature in features if feature.spec.shots):
            selected |= {shot for block in feature.blocks(feature.videos_of(selected)) for shot in block.ids}
    return selected
