"""The inventory: a store's videos over all its features, from which lists are read."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from framebank.errors import FramebankError
from framebank.pipeline.sequences import bounds_of
from framebank.pipeline.store.changes import Since
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import ENTRY
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.video_ids import digests_of
from framebank.pipeline.store.video_list import VideoList, as_clips, as_seconds, as_times
from framebank.spelling import option

_NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Inventory:
    """Some of a store's videos. It holds numbers only, so that a page can be cut from it before any text is read.

    Reading one raises FileNotFoundError if a compaction has replaced a shard since the store was opened.
    """

    store: Store
    features: list[Feature]
    numbers: np.ndarray
    """Features x videos: the video's number in the feature, or -1."""

    @classmethod
    def of(cls, store: Store, videos: Collection[str] | None = None, since: Since | None = None) -> "Inventory":
        """Take the stored videos among `videos`, or all. With `since`, only those that have new rows or columns."""
        features = [feature for feature in store.video_features() if len(feature)]
        if not features:
            return cls(store, [], np.zeros((0, 0), int))
        if videos is not None and since is None:
            digests = digests_of(videos)
        else:
            chosen = [since.changed(store, f) if since else np.argsort(f.first_entries) for f in features]
            if videos is None and len(features) == 1:
                return cls(store, features, chosen[0][None])
            digests = np.concatenate([f.id_digests()[numbers] for f, numbers in zip(features, chosen, strict=True)])
            digests = digests if videos is None else digests[np.isin(digests, digests_of(videos))]
        digests = np.unique(digests)
        numbers = np.array([feature.numbers_of_ids(digests) for feature in features])
        return cls(store, features, numbers[:, (numbers >= 0).any(0)])

    def __len__(self) -> int:
        return self.numbers.shape[1]

    def take(self, which: slice | np.ndarray) -> "Inventory":
        """Return the videos at these positions."""
        return Inventory(self.store, self.features, self.numbers[:, which])

    @functools.cached_property
    def added_ns(self) -> np.ndarray:
        """Each video's time of arrival."""
        return self._field("claimed", absent=_NEVER).min(0, initial=_NEVER)

    def video_list(self) -> VideoList:
        """Read a line for each video, in the inventory's order."""
        return VideoList(self._lines(), Metadata(self.store).table(*self._keys()))

    def shot_list(self, ids: Collection[str] | None = None) -> VideoList:
        """Read a line for each shot, or for those that `ids` name by their own ids or by their videos'."""
        has_shots = np.array([feature.spec.shots for feature in self.features], bool)
        if self.features and not has_shots.any():
            raise FramebankError(f"{self.store.path}: has no shots; extract makes them with {option('shots', 'auto')}")
        holds_shots = (self.numbers >= 0) & has_shots[:, None]
        holders = np.where(holds_shots.any(0), _first_highest(holds_shots), -1)
        shots, videos, spans = list[str](), list[str](), [np.zeros((2, 0))]
        for n, feature in enumerate(self.features):
            for group in filter(len, feature.in_disk_order(self.numbers[n, holders == n])):
                block = feature.videos_as_opened(group).in_shots()
                shots += block.ids
                videos += block.videos
                spans.append(np.stack([block.rows.start[block.bounds[:-1]], block.rows.end[block.bounds[1:] - 1]]))
        start, end = np.concatenate(spans, axis=1)
        origins, id_digests = self._keys()
        order = np.argsort(id_digests)
        of_shot = order[id_digests[order].searchsorted(digests_of(videos))]
        lines = {name: array.take(of_shot) for name, array in self._lines().items()}
        lines |= {"id": pa.array(shots, pa.large_string()), "duration": as_seconds(end - start)}
        lines |= {"start": as_seconds(start), "end": as_seconds(end)}
        shot_list = VideoList(
            lines, Metadata(self.store).table_of_shots(origins[of_shot], id_digests[of_shot], digests_of(shots))
        )
        if ids is None:
            return shot_list
        return shot_list.take(
            np.flatnonzero([shot in ids or video in ids for shot, video in zip(shots, videos, strict=True)])
        )

    def _lines(self) -> dict[str, pa.Array]:
        everyone, first = np.arange(len(self)), _first_highest(self.numbers >= 0)
        # Imported rows have no place, and a move that was killed has reached only some features.
        has_place = self._field("stamp") != 0
        newest = _first_highest(self._field("generation") * (has_place | ~has_place.any(0)))
        ids = self._texts(first, Feature.id_array)
        paths = self._texts(newest, lambda f, numbers: f.text_array("sources", f.catalogue.locations[numbers]))
        start, end, duration = (self._field(name)[newest, everyone] for name in ("clip_start", "clip_end", "duration"))
        lines = {
            "id": ids,
            "video": ids,
            "path": pc.if_else(has_place.any(0), paths, None),
            "duration": as_seconds(duration),
            "added": as_times(self.added_ns),
            "features": self._feature_names(),
        }
        return lines | as_clips(start, end)

    def _keys(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each video's origin, and the digest of its id."""
        origins, id_digests = np.zeros((2, len(self)), np.int64)
        for feature, numbers in reversed(list(zip(self.features, self.numbers, strict=True))):
            np.copyto(origins, feature.origins[numbers], where=numbers >= 0)
            np.copyto(id_digests, feature.id_digests()[numbers], where=numbers >= 0)
        return origins, id_digests

    def _field(self, name: str, absent: int = 0) -> np.ndarray:
        """Return a field of each video's newest entry in each feature."""
        values = np.full(self.numbers.shape, absent, ENTRY[name])
        for feature, numbers, of_feature in zip(self.features, self.numbers, values, strict=True):
            np.copyto(of_feature, feature.entries[name][feature.catalogue.locations[numbers]], where=numbers >= 0)
        return values

    def _texts(self, holders: np.ndarray, read: Callable[[Feature, np.ndarray], pa.Array]) -> pa.Array:
        """Read each video's text from the feature whose position is in `holders`."""
        texts = [read(feature, self.numbers[n, holders == n]) for n, feature in enumerate(self.features)]
        if len(filled := list(filter(len, texts))) < 2:
            return filled[0] if filled else pa.array([], pa.large_string())
        return pa.concat_arrays(filled).take(holders.argsort(kind="stable").argsort())

    def _feature_names(self) -> pa.Array:
        is_content = np.array([feature.spec.is_content for feature in self.features], bool)
        holds = (self.numbers >= 0).T & is_content
        names = pa.array([feature.name for feature in self.features], pa.string()).take(holds.nonzero()[1])
        return pa.ListArray.from_arrays(bounds_of(holds.sum(1)), names)


def _first_highest(values: np.ndarray) -> np.ndarray:
    """Return for each video the first feature that has the highest value. An empty store has no feature."""
    return values.argmax(0) if len(values) > 1 else np.zeros(values.shape[1], int)
