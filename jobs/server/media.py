"""Thumbnails, playable video and transcripts, of stored videos only."""

import functools
import io
import math
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache
from PIL import Image, ImageDraw

from framebank.errors import FramebankError, UsageError, VideoError
from framebank.jobs.server.served import ServedVideos
from framebank.jobs.server.service import ServerBusy
from framebank.pipeline.decode.container import NoPicture
from framebank.pipeline.decode.timeline import Timeline
from framebank.pipeline.playback.clips import write_clip
from framebank.pipeline.playback.encoding import shown_size
from framebank.pipeline.playback.snapshots import pictures_at
from framebank.pipeline.playback.streaming import Playback, segments_from
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.sources.source import Source
from framebank.pipeline.sources.stored import StoredSource, newest_place
from framebank.pipeline.store.format.entries import FileState, digest
from framebank.pipeline.store.transcripts import Transcript

MAX_CLIPS_AT_ONCE = 2
_THUMBNAIL_SIDE_PIXELS = 384
_KEPT_THUMBNAILS = 1024
_WAVE_HEIGHTS = (16, 40, 72, 44, 96, 60, 28, 52, 16)
# Each holds a timeline, of about 5 MB an hour.
_KEPT_PLAYBACKS = 24
# Each holds an open file and a decoder.
_KEPT_CONVERSIONS = 8


class VideoReplaced(FramebankError):
    """A request is for content that a video no longer has."""


def version_of(state: FileState) -> str:
    """Name a file's content, for addresses. It stays the same when the file is moved."""
    return f"{digest(f'{state.size} {state.fingerprint} {state.sampled and state.mtime_ns}'):x}"


def thumbnails(source: Source, timestamps: Sequence[float], timeline: Timeline | None = None) -> list[bytes]:
    """Return a JPEG of the frame on screen at each timestamp, in seconds. NaN gives the first frame.

    A sound file gets a drawing of a wave.
    """
    try:
        return _frames(source, timestamps, timeline)
    except VideoError as error:
        if not isinstance(error.__cause__, NoPicture):
            raise
        return [_wave()] * len(timestamps)


def _frames(source: Source, timestamps: Sequence[float], timeline: Timeline | None) -> list[bytes]:
    jpegs = [b""] * len(timestamps)
    known_times = [0 if math.isnan(seconds) else seconds for seconds in timestamps]
    for positions, picture in pictures_at(source, known_times, _THUMBNAIL_SIDE_PIXELS, timeline):
        image = Image.fromarray(picture.pixels.permute(1, 2, 0).numpy())
        jpeg = _jpeg(image.resize(shown_size(picture, _THUMBNAIL_SIDE_PIXELS), reducing_gap=2))
        for position in positions:
            jpegs[position] = jpeg
    return jpegs


@functools.cache
def _wave() -> bytes:
    image = Image.new("RGB", (2 * _THUMBNAIL_SIDE_PIXELS, _THUMBNAIL_SIDE_PIXELS * 9 // 8))
    middle_x, middle_y = image.width // 2, image.height // 2
    for number, height in enumerate(_WAVE_HEIGHTS, start=-(len(_WAVE_HEIGHTS) // 2)):
        x = middle_x + 32 * number
        ImageDraw.Draw(image).rounded_rectangle((x - 8, middle_y - height, x + 8, middle_y + height), 8, "#9aa4b0")
    return _jpeg(image.reduce(2))


def _jpeg(image: Image.Image) -> bytes:
    image.save(data := io.BytesIO(), "JPEG", quality=82)
    return data.getvalue()


class CheckedFile(NamedTuple):
    """A video's file, which had the stored content a moment ago."""

    video: str
    path: str
    version: str
    has_words: bool

    @contextmanager
    def reading(self) -> Iterator[Source]:
        """Yield its source, and have errors name the video instead of the path."""
        try:
            yield source_at(self.path)
        except VideoError as error:
            raise VideoError(f"the file of {self.video!r}: {str(error).removeprefix(f'{self.path}: ')}") from error


class Media:
    """Finds videos' files, and makes thumbnails, HLS segments and clips of them. Any thread may call it.

    It has a `ServedVideos` that the service does not share, so that a playing video never waits for a search.
    """

    def __init__(self, served: ServedVideos) -> None:
        self._served, self._served_lock = served, threading.Lock()
        self._clip_slots = threading.BoundedSemaphore(MAX_CLIPS_AT_ONCE)
        self._conversions = LRUCache[tuple[CheckedFile, int], Generator[bytes, None, None]](_KEPT_CONVERSIONS)
        """By the number of the segment that each would give next."""
        self._conversions_lock = threading.Lock()
        self.thumbnail = functools.lru_cache(_KEPT_THUMBNAILS)(self._thumbnail)
        self.playback = functools.lru_cache(_KEPT_PLAYBACKS)(self._playback)

    def file_of(self, video: str, version: str | None) -> CheckedFile:
        """Return a served video's file, if it has the stored content, and that is of the `version`."""
        try:
            return self._file_of(video, version, at_once=False)
        except FramebankError:
            # It may have been stored, replaced or moved within the last second.
            return self._file_of(video, version, at_once=True)

    def _file_of(self, video: str, version: str | None, at_once: bool) -> CheckedFile:
        with self._served_lock:
            self._served.keep_current(at_once)
            features = self._served.store.content_features
            entry = newest_place(features, self._served.check(video))
            has_words = any(video in feature for feature in features if feature.spec.has_words)
        if entry is None:
            raise VideoError(f"the rows of {video!r} were imported, so its file is unknown; run extract on the file")
        file = CheckedFile(video, entry.source, version_of(entry.state), has_words)
        if version not in (None, file.version):
            cause = f"the file of {video!r} has been replaced since this hit was made"
            raise VideoReplaced(f"{cause}. Search again, and if it stays so, extract the video with every model")
        with file.reading():
            StoredSource.of(entry).describe()
        return file

    def transcripts(self, video: str, kinds: Sequence[str]) -> list[Transcript]:
        """Return a served video's words of these kinds. Its file is not needed."""
        with self._served_lock:
            # It may have been stored within the last second.
            self._served.keep_current(at_once=not self._served.has(video))
            return self._served.transcripts(video, kinds)

    def _thumbnail(self, file: CheckedFile, seconds: float) -> bytes:
        """Return a JPEG of the frame on screen at a time."""
        timeline = None if source_at(file.path).is_remote() else self.playback(file).timeline
        with file.reading() as source:
            return thumbnails(source, [seconds], timeline)[0]

    def _playback(self, file: CheckedFile) -> Playback:
        with file.reading() as source:
            return Playback.of(source, with_all_sound=file.has_words)

    def segment(self, file: CheckedFile, number: int) -> bytes:
        """Return a converted segment, from the conversion that made the one before it if that is still there."""
        playback = self.playback(file)
        if number >= playback.segment_count:
            raise UsageError(f"the last piece of {file.video!r} is number {playback.segment_count - 1}")
        with self._conversions_lock:
            conversion = self._conversions.pop((file, number), None)
        with file.reading() as source:
            conversion = conversion or segments_from(source, playback, number)
            data = next(conversion)
        if number + 1 < playback.segment_count:
            with self._conversions_lock:
                self._conversions[file, number + 1] = conversion
        return data

    def end_conversion(self, file: CheckedFile, next_number: int) -> None:
        """Close the conversion that would give this segment next, if it is still waiting."""
        with self._conversions_lock:
            self._conversions.pop((file, next_number), None)

    def write_clip(self, file: CheckedFile, start: float, end: float, out: Path) -> None:
        """Write a span of the video as MP4. Raises `ServerBusy` if too many are being written."""
        if not self._clip_slots.acquire(blocking=False):
            raise ServerBusy(f"{MAX_CLIPS_AT_ONCE} clips are being cut already; try again soon")
        try:
            with file.reading() as source:
                write_clip(source, start, end, out)
        finally:
            self._clip_slots.release()
