"""The files of videos that a store already holds, for playing them and for running further steps."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO

from framebank.errors import FramebankError, VideoError, cause_of
from framebank.pipeline.sources.archives.member import by_compressed_tar
from framebank.pipeline.sources.fingerprint import Content
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.sources.source import FileInfo, Source
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Entry, FileState, Identity
from framebank.pipeline.store.store import Store


@dataclass(slots=True)
class StoredSource(Source):
    """A stored video's file, which refuses to be used if it is no longer the file that was stored."""

    stored: FileState = field(default_factory=FileState)
    _file: Source | None = field(default=None, repr=False, compare=False, kw_only=True)

    @classmethod
    def of(cls, entry: Entry) -> "StoredSource":
        return cls(entry.source, 0, entry.identity.id, entry.clip, stored=entry.state)

    def underlying(self) -> Source:
        if self._file is None:
            self._file = source_at(self.path)
        return self._file

    def describe(self) -> FileInfo:
        """Describe the file with the stored `mtime_ns`, or raise VideoError if it has moved or changed."""
        if not self.stored.has_place:
            raise VideoError("its rows were imported, so its video file is unknown; run extract on the file")
        try:
            content = Content(self.underlying())
            is_unchanged = content.is_unchanged_since(self.stored)
        except (OSError, VideoError) as error:
            raise VideoError(f"{cause_of(error)}. If it has moved, run `framebank relocate`") from error
        if not is_unchanged:
            raise VideoError("has changed since it was stored; run extract again")
        return content.info._replace(mtime_ns=self.stored.mtime_ns)

    def open(self) -> IO[bytes]:
        return self.underlying().open()

    def open_range(self, start: int, stop: int) -> IO[bytes]:
        return self.underlying().open_range(start, stop)

    def is_remote(self) -> bool:
        return self.underlying().is_remote()

    def copy_to(self, file: IO[bytes]) -> None:
        self.underlying().copy_to(file)

    def native_path(self) -> str | None:
        return self.underlying().native_path()

    def stamp_for(self, size: int, mtime_ns: int) -> int:
        return self.stored.stamp


def file_of(identity: Identity, path: str, clip: tuple[float, float], state: FileState) -> Source:
    """Return the file at a stored video's path, whatever it holds now. If unchanged, it has the stored stamp."""
    source = source_at(path, None, clip)
    source.stored_as = identity
    if source.stamp_for(state.size, state.mtime_ns) != state.stamp:
        source.given_id = identity.id
    return source


def source_of(store: Store, video: str) -> Source:
    """Return a stored video's file, after checking that it is still the file that was stored."""
    entry = newest_place(store.content_features, video)
    if entry is None:
        if not store.has_video(video):
            raise FramebankError(f"{store.path}: has no video {video!r}")
        raise VideoError(f"{video}: its rows were imported, so its video file is unknown")
    source = StoredSource.of(entry)
    try:
        source.describe()
    except VideoError as error:
        raise VideoError(f"{source.path}: {error}") from error
    return source


def newest_place(features: Iterable[Feature], video: str) -> Entry | None:
    """Return the newest entry of these features that says where a video's file is, if any does."""
    holders = ((feature, number) for feature in features if (number := feature.number_of(video)) is not None)
    entries = [entry for feature, number in holders if (entry := feature.location(number)) and entry.state.has_place]
    return max(entries, key=lambda entry: entry.generation, default=None)


class StoredSources:
    """The files of a feature's videos, or of those with the given ids. It can be iterated more than once."""

    def __init__(self, feature: Feature, videos: Iterable[str] | None = None) -> None:
        self._feature = feature
        self._videos = None if videos is None else sorted(set(videos))

    def __iter__(self) -> Iterator[Source]:
        return by_compressed_tar(self._files())

    def _files(self) -> Iterator[Source]:
        feature = self._feature
        for video in feature.ids if self._videos is None else self._videos:
            if (number := feature.number_of(video)) is not None and (entry := feature.location(number)):
                yield StoredSource.of(entry)
