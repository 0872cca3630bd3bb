"""Recognising a removed video among a job's sources, by its place or by its content."""

import functools

from framebank.pipeline.planning.identities import StoredVideos
from framebank.pipeline.sources.fingerprint import Content
from framebank.pipeline.sources.frame_folders import FrameFolder
from framebank.pipeline.sources.source import Source
from framebank.pipeline.store.decisions.removals import Removals, from_whole_store
from framebank.pipeline.store.format.entries import Entry, digest


class RemovedVideos:
    """Finds the record of a source's removal from the whole store."""

    def __init__(self, removals: Removals) -> None:
        self._removals = removals
        self._records = StoredVideos([removals.feature])
        self._of_size = functools.lru_cache(1024)(self._find_of_size)

    def at_place_of(self, source: Source) -> Entry | None:
        """Return the video that was removed from this path, whether or not the file is there, or has changed."""
        if not self._removals:
            return None
        at_path = from_whole_store(self._records.with_clip_and("source_digest", digest(source.path), source.clip))
        namesakes = self._named_like(source)
        is_its_path = source.has_frames_of if isinstance(source, FrameFolder) else source.path.__eq__
        in_place = [record for record in namesakes if is_its_path(record.source)]
        if found := in_place + at_path:
            return found[0]
        # A list from before the video was moved gives its id with a path where nothing is.
        return namesakes[0] if namesakes and source.given_id and source.is_gone() else None

    def _named_like(self, source: Source) -> list[Entry]:
        """Return the removed videos that had an id which this source may get."""
        return [record for name in source.ids() for record in self._removals.with_id(name)]

    def with_content(self, content: Content) -> Entry | None:
        """Return the removed video with this content, at best one with its id. Only a size that fits costs a read."""
        if not self._removals:
            return None
        for record in self._named_like(content.source):
            # Of an imported video the size may be all that is known, or not even that.
            may_be_its_file = not record.state.fingerprint and record.state.size in (-1, content.info.size)
            if may_be_its_file and not record.detail("has_file"):
                return record
            if record.clip == content.source.clip and content.resembles(record.state):
                return record
        return self.with_bytes(content)

    def with_bytes(self, content: Content) -> Entry | None:
        """Return a removed video whose file had these very bytes."""
        if not self._removals:
            return None
        records = self._of_size(content.info.size, content.source.clip)
        return next((record for record in records if content.resembles(record.state)), None)

    def _find_of_size(self, size: int, clip: tuple[float, float]) -> list[Entry]:
        records = from_whole_store(self._records.with_clip_and("size", size, clip))
        return [record for record in records if record.state.fingerprint]
