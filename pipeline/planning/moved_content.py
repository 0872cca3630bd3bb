"""Checking that the file at a new place is the one that a video's rows were made from."""

from contextlib import suppress

from framebank.errors import FramebankError, VideoError
from framebank.pipeline.sources.fingerprint import Content
from framebank.pipeline.sources.frame_folders import FrameFolder
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.sources.source import FileInfo, Source
from framebank.pipeline.sources.stored import StoredSource
from framebank.pipeline.store.format.entries import Entry
from framebank.spelling import option


def is_proven_same(content: Content, place: Entry, made_from: str) -> bool:
    """Raise VideoError if the content is not that of a stored place. Return False if it can be checked only in part.

    `made_from` is the path at which the fingerprint was taken.
    """
    stored, has_stored_time = place.state, content.info.mtime_ns == place.state.mtime_ns
    if stored.size != content.info.size:
        raise _differing()
    if _is_known_by_tag(source_at(made_from, None, place.clip), stored.size) and not stored.sampled:
        if content.source.is_remote() and (has_stored_time or _has_tag_of(content, place)):
            return True
    elif not stored.sampled:
        is_folder = isinstance(content.source, FrameFolder)
        if not (_digest_of_bytes(content.source) == stored.fingerprint if is_folder else content.resembles(stored)):
            raise _differing()
        return True
    elif not content.resembles(stored):
        raise _differing()
    elif has_stored_time:
        return True
    # The fingerprint is not of the bytes, or not of all. Only the old file can still tell.
    earlier = None
    with suppress(OSError, FramebankError, VideoError):
        if Content(old := source_at(place.source)).info[:2] == stored[:2]:
            earlier = _digest_of_bytes(old)
    if earlier is not None and earlier != _digest_of_bytes(content.source):
        raise _differing()
    return earlier is not None


def _is_known_by_tag(source: Source, size: int) -> bool:
    return source.is_read_in_ranges(size) or (isinstance(source, FrameFolder) and source.pattern.is_remote())


def _has_tag_of(content: Content, place: Entry) -> bool:
    """Tell whether ETags that are made from the content, as in most buckets, give the stored fingerprint."""
    return (
        _is_known_by_tag(content.source, content.info.size) and content.state().fingerprint == place.state.fingerprint
    )


class _ReadFrames(FrameFolder):
    """A frame folder whose remote frames count by their bytes, as local ones do, and not by their ETags."""

    def frames(self) -> list[Source]:
        return [StoredSource(frame.path, _file=frame) for frame in super().frames()]

    def description_of(self, frames: list[Source]) -> FileInfo:
        return super().description_of([frame.underlying() for frame in frames])


def _digest_of_bytes(source: Source) -> int:
    if isinstance(source, FrameFolder):
        source = _ReadFrames.of(source.pattern, source.fps)
    return Content(source).digest_of_every_byte()


def _differing() -> VideoError:
    return VideoError(
        f"it is not the file that was stored; if it is the video's new file, extract it with {option('replace')}"
    )
