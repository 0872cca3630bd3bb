"""Narrowing a command to part of a store, by `ids` and `where`.

A shot is tested by its own cells laid over its video's. A video passes if all its shots do, and otherwise those of its
shots that pass are selected, by their own ids.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np

from framebank.arguments import Ids, Where
from framebank.errors import FramebankError
from framebank.pipeline.filters.conditions import BoundFilter, Row, Table, may_mention, parse_where
from framebank.pipeline.store.decisions.metadata import VIDEOS_AT_ONCE, Metadata
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.id_lists import read_ids
from framebank.pipeline.store.shot_ids import shots_by_video
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.video_ids import digests_of, origins_of

_REMEMBERED_FILTERS = 4


class _Filtering:
    """A cache of the columns and filters' results for one snapshot of a store, so that later searches read nothing."""

    def __init__(self, store: Store) -> None:
        self.features = store.all_features
        # `_FILTERINGS` keeps this object as long as the store lives, so it must not keep the store alive.
        self._store = cast(Store, weakref.proxy(store))
        self._texts: tuple[str, ...] = ()
        self._table: Table | None = None
        self._columns_of_shots = Metadata(store).videos_by_column_of_shots()
        self._read_of_shots: set[str] = set()
        self._shots: dict[str, list[str]] = {}
        """The shots that have a row each in the table, by video. The others are as their videos are."""
        self._videos_of = functools.lru_cache(1)(self._videos_of_features)
        self.selected = functools.lru_cache(_REMEMBERED_FILTERS)(self._selected)

    @staticmethod
    def of(store: Store) -> "_Filtering":
        filtering = _FILTERINGS.get(store)
        if filtering is None or filtering.features != store.all_features:
            filtering = _FILTERINGS[store] = _Filtering(store)
        return filtering

    def table(self, texts: tuple[str, ...]) -> Table:
        """Return the columns that these conditions need, which are read again only if a new one is mentioned."""
        of_shots = set(filter(may_mention(self._texts + texts), self._columns_of_shots))
        if not (self._table and self._table.serves(texts) and of_shots == self._read_of_shots):
            metadata, mentions = Metadata(self._store), self._texts + texts
            origins = np.concatenate([np.zeros(0, np.int64), *map(self._columns_of_shots.__getitem__, of_shots)])
            shots = shots_by_video(self._store, np.unique(origins))
            rows = itertools.chain(metadata, _rows_of_shots(metadata, shots))
            self._table = Table(rows, mentions, self._store.path, metadata.column_names)
            self._texts, self._shots, self._read_of_shots = mentions, shots, of_shots
        return self._table

    def chosen(
        self, texts: tuple[str, ...], videos: set[str], video_of_shot: dict[str, str], in_parts: bool
    ) -> set[str]:
        """Return those of these videos and shots that pass. A video passes if all its shots do.

        With `in_parts`, the passing shots of the other videos are among them. No error quotes any other's cell.
        """
        table, shots = self.table(texts), self._shots
        divided = videos.intersection(shots)
        row_of = {shot: _row(video, shot) if video in shots else video for shot, video in video_of_shot.items()}
        if not (divided or row_of):
            return BoundFilter(texts, table, videos).passing(videos)
        tested = (videos - divided).union(row_of.values(), (_row(v, shot) for v in divided for shot in shots[v]))
        passed = BoundFilter(texts, table, tested).passing(tested)
        chosen = (videos & passed).union(shot for shot, row in row_of.items() if row in passed)
        parts, failing = set[str](), set[str]()
        for video in divided:
            if refused := {shot for shot in shots[video] if _row(video, shot) not in passed}:
                parts.update(shots[video])
                failing |= refused
            else:
                chosen.add(video)
        if not (in_parts and parts):
            return chosen
        # An id that also stands for a video, or for a shot that fails, would select that too.
        names = list(parts - failing)
        return chosen.union(itertools.compress(names, origins_of(self._store, digests_of(names)) < 0))

    def passing(self, texts: tuple[str, ...]) -> Callable[[str], bool]:
        table, shots = self.table(texts), self._shots
        passes = BoundFilter(texts, table, set(table.row_names) - shots.keys() if shots else None).by_name()
        return lambda video: (
            all(passes(_row(video, shot)) for shot in shots[video]) if video in shots else passes(video)
        )

    def _selected(self, texts: tuple[str, ...], features: tuple[Feature, ...]) -> frozenset[str]:
        return frozenset(self.chosen(texts, self._videos_of(features), {}, _may_have_shots(features)))

    def _videos_of_features(self, features: tuple[Feature, ...]) -> set[str]:
        """Return the ids in these features or, if there are none, of all videos that are stored or have failed."""
        chosen = features or self._store.content_features
        videos = {name for feature in chosen for name in feature.ids_of(np.argsort(feature.first_entries)) if name}
        return videos if features else videos.union(entry.identity.id for f in chosen for entry in f.failures())


_FILTERINGS = weakref.WeakKeyDictionary[Store, _Filtering]()


def _row(video: str, shot: str) -> str:
    """Return the name of a shot's row, which is what a message calls the shot."""
    return f"the shot {shot} of {video}"


def _rows_of_shots(metadata: Metadata, shots: dict[str, list[str]]) -> Iterator[Row]:
    pairs = ((video, shot) for video, of_video in shots.items() for shot in of_video)
    while group := list(itertools.islice(pairs, VIDEOS_AT_ONCE)):
        yield from zip(itertools.starmap(_row, group), metadata.of_shots(*zip(*group, strict=True)), strict=True)


def _may_have_shots(features: Sequence[Feature] | None) -> bool:
    return not features or any(feature.spec.shots for feature in features)


def passing(store: Store, where: Where) -> Callable[[str], bool]:
    """Return the function that tells whether all of the video with an id passes `where`, by the metadata of now."""
    if not (tests := parse_where(where)):
        return lambda video: True
    return _Filtering.of(store).passing(tests.texts)


def videos_passing(store: Store, where: Where, features: Sequence[Feature] | None) -> frozenset[str]:
    """Return the videos of these features, or else all that are stored or have failed, that pass `where`.

    Of a video that passes only in part, return the shots that pass, unless none of `features` has shots.
    """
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
        shots = {name: video for name, video in video_of.items() if name != video}
        selected = _Filtering.of(store).chosen(texts, wanted - shots.keys(), shots, _may_have_shots(features))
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
