"""Finding a source among the stored and the removed videos, by its place, id or content."""

import functools
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from framebank.errors import VideoError
from framebank.pipeline.planning.former_places import FormerPlaces
from framebank.pipeline.sources.fingerprint import Content
from framebank.pipeline.sources.frame_folders import FrameFolder
from framebank.pipeline.sources.source import Source
from framebank.pipeline.store.decisions.removals import Removals, from_whole_store
from framebank.pipeline.store.feature import Feature, distinguished
from framebank.pipeline.store.format.entries import Entry, digest


class StoredVideos:
    """Finds videos in all features at once, since a video has one id in the whole store."""

    def __init__(self, features: list[Feature]) -> None:
        self.features = [feature for feature in features if len(feature)]
        self._clip_indexes: dict[tuple[str, str], tuple[np.ndarray, np.ndarray]] = {}

    def holders(self, origin: int) -> Iterator[tuple[Feature, int]]:
        """Yield each feature that has this video, with the video's number in it."""
        return ((feature, number) for feature in self.features for number in feature.find("origin", origin))

    def with_origin(self, origin: int) -> Entry | None:
        return next(self._newest_entries(list(self.holders(origin))), None)

    def with_id(self, video: str) -> Iterator[Entry]:
        numbers = ((feature, feature.number_of(video)) for feature in self.features)
        return self._newest_entries([(feature, number) for feature, number in numbers if number is not None])

    def at_place_of(self, source: Source) -> Iterator[Entry]:
        """Yield the videos that were stored from this path, whether or not the file has changed."""
        at_path = self.with_clip_and("source_digest", digest(source.path), source.clip)
        if source.stored_as and (known := self.with_origin(source.stored_as.origin)):
            yield from [known] if known.source == source.path else []
        elif given := source.given_id:
            yield from (known for known in self.with_id(given) if known.source == source.path)
            # It may have lost its id to another video.
            yield from (known for known in at_path if known.identity.id == distinguished(given, known.identity.origin))
        else:
            yield from at_path
        if isinstance(source, FrameFolder):
            # The rate is part of the stored path, and the same frames at another rate are still that video.
            yield from (known for known in self._named_like(source) if source.has_frames_of(known.source))

    def namesakes(self, content: Content) -> list[Entry]:
        """Return the stored videos that have this file's id, size and clip. It may be one of them, or a copy."""
        source, size = content.source, content.info.size
        return [known for known in self._named_like(source) if (known.state.size, known.clip) == (size, source.clip)]

    def recognise(self, source: Source) -> Entry | None:
        """Return the stored video that a file is, is a copy of, or was."""
        if known := next(self.at_place_of(source), None):
            return known
        for former in self._former_places.at(source):
            if (known := self.with_origin(former.identity.claimed)) and not has_other_content(source, former):
                return known
        if not any(self._named_like(source)):
            return None
        with suppress(OSError, VideoError):
            content = Content(source)
            return next((known for known in self.namesakes(content) if content.is_same_as(known.state)), None)
        return None

    @functools.cached_property
    def _former_places(self) -> FormerPlaces:
        return FormerPlaces(self.features)

    def _named_like(self, source: Source) -> Iterator[Entry]:
        return (known for name in source.ids() for known in self.with_id(name))

    def with_clip_and(self, field: str, value: int, clip: tuple[float, float]) -> Iterator[Entry]:
        """Look up by a field and the clip together, since a manifest can cut thousands of clips from one file."""
        (key,) = _clip_keys(np.array([value]), np.array(clip[:1], float), np.array(clip[1:], float))
        found = []
        for feature in self.features:
            keys, numbers = self._clip_index(feature, field)
            found += [(feature, n) for n in numbers[keys.searchsorted(key) : keys.searchsorted(key, "right")].tolist()]
        return (entry for entry in self._newest_entries(found) if entry.clip == clip)

    def _clip_index(self, feature: Feature, field: str) -> tuple[np.ndarray, np.ndarray]:
        if (feature.name, field) not in self._clip_indexes:
            columns = (feature.entries[name][feature.catalogue.locations] for name in (field, "clip_start", "clip_end"))
            keys = _clip_keys(*columns)
            numbers = np.argsort(keys)
            self._clip_indexes[feature.name, field] = keys[numbers], numbers
        return self._clip_indexes[feature.name, field]

    def _newest_entries(self, matches: list[tuple[Feature, int]]) -> Iterator[Entry]:
        """Yield each matching video's newest entry over all features, if that entry is one of the matches."""
        matching = set(matches)
        for origin in sorted({int(feature.catalogue.origins[number]) for feature, number in matches}):
            feature, number = max(self.holders(origin), key=_generation)
            if (feature, number) in matching and (entry := feature.location(number)):
                yield entry


def has_other_content(source: Source, former: Entry) -> bool:
    """Tell whether a former place holds a file that is not known to be the one from then."""
    with suppress(OSError, VideoError):
        return not Content(source).is_unchanged_since(former.state)
    return False


def _generation(video: tuple[Feature, int]) -> int:
    feature, number = video
    return int(feature.entries["generation"][feature.catalogue.locations[number]])


def _clip_keys(values: np.ndarray, clip_starts: np.ndarray, clip_ends: np.ndarray) -> np.ndarray:
    """Hash each value with its clip. Unsigned products wrap around, which is what mixes the bits."""
    starts, ends = (np.ascontiguousarray(times + 0.0).view(np.uint64) for times in (clip_starts, clip_ends))
    mixed = (starts ^ (starts >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ ends ^ (ends >> np.uint64(32))) * np.uint64(0xC2B2AE3D27D4EB4F)
    return mixed + values.astype(np.uint64)


class RemovedVideos:
    """Finds the entry that says that a source's video was removed from the whole store."""

    def __init__(self, removals: Removals) -> None:
        self._removals = removals
        self._listed = StoredVideos([removals.feature])
        self._of_size = functools.lru_cache(1024)(self._find_of_size)

    def at_place_of(self, source: Source) -> Entry | None:
        """Return the video that was removed from this path, whether or not the file is there, or has changed."""
        if not self._removals:
            return None
        if removal := self.at_path_of(source):
            return removal
        # A list from before the video was moved gives its id with a path where nothing is.
        namesakes = self._named_like(source)
        return namesakes[0] if namesakes and source.given_id and source.is_gone() else None

    def at_path_of(self, source: Source) -> Entry | None:
        """Return the removed video whose record has this very path."""
        if not self._removals:
            return None
        at_path = from_whole_store(self._listed.with_clip_and("source_digest", digest(source.path), source.clip))
        is_same_path = source.has_frames_of if isinstance(source, FrameFolder) else source.path.__eq__
        in_place = [removal for removal in self._named_like(source) if is_same_path(removal.source)]
        return next(iter(in_place + at_path), None)

    def _named_like(self, source: Source) -> list[Entry]:
        """Return the removed videos that had an id which this source may get."""
        return [removal for name in source.ids() for removal in self._removals.with_id(name)]

    def with_content(self, content: Content) -> Entry | None:
        """Return the removed video with this content, preferring one with the source's id.

        The file is read only if a removed video had its size.
        """
        if not self._removals:
            return None
        for removal in self._named_like(content.source):
            # Of an imported video the size may be all that is known, or not even that.
            may_be_this_file = not removal.state.fingerprint and removal.state.size in (-1, content.info.size)
            if may_be_this_file and not removal.detail("has_file"):
                return removal
            if removal.clip == content.source.clip and content.resembles(removal.state):
                return removal
        return self.with_bytes(content)

    def with_bytes(self, content: Content) -> Entry | None:
        """Return a removed video whose file had these very bytes."""
        if not self._removals:
            return None
        removals = self._of_size(content.info.size, content.source.clip)
        return next((removal for removal in removals if content.resembles(removal.state)), None)

    def _find_of_size(self, size: int, clip: tuple[float, float]) -> list[Entry]:
        removals = from_whole_store(self._listed.with_clip_and("size", size, clip))
        return [removal for removal in removals if removal.state.fingerprint]
