"""Confirming that one video holds another, by something other than the likeness of their rows."""

import functools
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import numpy as np

from framebank.errors import VideoError
from framebank.index.duplicates.footage import SAMPLE_SECONDS, OpenVideo, as_image, held_spans
from framebank.index.duplicates.keeping import CopyMatch, StoredVideo
from framebank.index.duplicates.pictures import Glance
from framebank.index.duplicates.tracks import Tracks, from_tracks
from framebank.pipeline.decode.container import Video, size_of
from framebank.pipeline.decode.opening import reading_video
from framebank.pipeline.decode.sound import sound_tracks
from framebank.pipeline.decode.stills_by_pillow import ImageVideo, StillTimeline
from framebank.pipeline.decode.timeline import Timeline
from framebank.pipeline.playback.previews import preview_timeline
from framebank.pipeline.sources.stored import StoredSource
from framebank.pipeline.store.format.entries import Entry, digest

log = logging.getLogger("framebank")

DIFFERENT = "some pictures or sound are in no other video"
NO_FILE = "the rows were imported, so there is no file to compare"
UNREADABLE = "a file is gone, changed or unreadable"
SEVERAL_SOUND_TRACKS = "there are several sound tracks, which are not compared"

_LOG_SECONDS = 30
_REMEMBERED_TIMELINES, _REMEMBERED_GLANCES = 8, 10_000


class _Doubt(Exception):
    """Signals that a match can be neither confirmed nor refuted. Its text is the reason."""


class Confirmer:
    """Confirms matches by equal fingerprints, by equal imported rows, or else by decoding both files."""

    def __init__(self) -> None:
        self.unconfirmed: dict[StoredVideo, str] = {}
        """For each video of which a match was tried, the reason to report if the video is kept."""
        self._location = functools.cache(lambda video: video.feature.location(video.number))
        self._has_file = functools.cache(self._finds_file)
        self._glance = functools.lru_cache(_REMEMBERED_GLANCES)(self._glance_at)
        self._timelines: dict[StoredVideo, Timeline] = {}
        self._compared_count, self._log_due = 0, time.monotonic() + _LOG_SECONDS

    def __call__(self, match: CopyMatch) -> CopyMatch | None:
        self.unconfirmed.setdefault(match.video, DIFFERENT)
        try:
            return self._confirmed(match)
        except _Doubt as doubt:
            self.unconfirmed[match.video] = str(doubt)
        except VideoError as error:
            log.warning("%s", error)
            self.unconfirmed[match.video] = UNREADABLE
        return None

    def _confirmed(self, match: CopyMatch) -> CopyMatch | None:
        video, holder = match.video, match.holder
        entry, holder_entry = self._location(video), self._location(holder)
        if entry is None or holder_entry is None:
            return None  # removed meanwhile
        has_files = self._has_file(video), self._has_file(holder)
        why_not = NO_FILE if not (entry.state.has_place and holder_entry.state.has_place) else UNREADABLE
        # A video whose file exists is never given up for one of which only the rows are left.
        if has_files == (True, False):
            raise _Doubt(why_not)
        is_same_file = _is_same_file(entry, holder_entry)
        if is_same_file and (in_place := match._replace(offset=0)).overlap[0] < in_place.overlap[1]:
            return in_place._replace(spans=(in_place.overlap,))
        if all(has_files) and video.is_timed and holder.is_timed:
            return self._decoded(match, must_move=is_same_file)
        # Files that are known and differ may do so in their sound alone, which no row shows.
        if entry.state.size < 0 and (equal := _with_equal_rows(match)):
            return equal
        raise _Doubt(why_not)

    def _decoded(self, match: CopyMatch, must_move: bool) -> CopyMatch | None:
        self._compared_count += 1
        if time.monotonic() > self._log_due:
            self._log_due = time.monotonic() + _LOG_SECONDS
            log.info("comparing pictures and sound: %s pairs so far", f"{self._compared_count:,}")
        with self._opened(match.video) as copy:
            if isinstance(copy.video, Video) and len(sound_tracks(copy.video.container)) > 1:
                self.unconfirmed[match.video] = SEVERAL_SOUND_TRACKS
                return None
            with self._opened(match.holder) as holder:
                # Thousands of pages can all look alike to a model, and each is then decoded only once.
                are_stills = all(isinstance(side.timeline, StillTimeline) for side in (copy, holder))
                if are_stills and self._glance(match.video).plainly_differs(self._glance(match.holder)):
                    return None
                return held_spans(match, copy, holder, _liveliest_time(match), must_move)

    @contextmanager
    def _opened(self, video: StoredVideo) -> Iterator[OpenVideo]:
        with reading_video(StoredSource.of(self._location(video))) as opened:
            # A long video may hold many excerpts, and its timeline takes reading all of it.
            timeline = self._timelines.pop(video, None) or preview_timeline(opened, [video.span])
            self._timelines = dict([*self._timelines.items(), (video, timeline)][-_REMEMBERED_TIMELINES:])
            if isinstance(opened, Video):
                width, height = size_of(opened.stream)
            else:
                width, height, _ = self._glance(video)
            yield OpenVideo(opened, timeline, width * height)

    def _glance_at(self, video: StoredVideo) -> Glance:
        """Look at a still, or at the first image of a frame folder."""
        with reading_video(StoredSource.of(self._location(video))) as opened:
            return Glance.of(as_image(next(cast(ImageVideo, opened).pictures(np.zeros(1, int)))))

    def _finds_file(self, video: StoredVideo) -> bool:
        try:
            StoredSource.of(self._location(video)).describe()
        except VideoError:
            return False
        return True


def _is_same_file(entry: Entry, other: Entry) -> bool:
    """Tell whether two videos were made from the same bytes. A sampled fingerprint proves that only at one path."""
    state, other_state = entry.state, other.state
    is_proof = not (state.sampled or other_state.sampled) or entry.source == other.source
    return (
        state.size >= 0 and (state.size, state.fingerprint) == (other_state.size, other_state.fingerprint) and is_proof
    )


def _with_equal_rows(match: CopyMatch) -> CopyMatch | None:
    """Return the spans of the video's rows that the holder has bit for bit.

    One row that repeats proves nothing: it may be a black picture over any sound.
    """
    (copied,), (held,) = (video.feature.read([video.number]) for video in (match.video, match.holder))
    if copied is None or held is None:
        return None
    rows = copied[1]
    copied_digests, held_digests = (
        np.fromiter(map(digest, map(bytes, side[1].features)), np.int64) for side in (copied, held)
    )
    is_equal = np.isin(copied_digests, held_digests)
    if len(np.unique(copied_digests[is_equal])) < min(2, len(is_equal)):
        return None
    counted = np.arange(len(is_equal))
    start, end = (rows.start, rows.end) if match.video.is_timed else (counted, counted + 1)
    if is_equal.all():
        return match._replace(spans=(match.video.span,))  # also what lies between the rows
    return match._replace(spans=tuple(zip(start[is_equal].tolist(), end[is_equal].tolist(), strict=True)))


def _liveliest_time(match: CopyMatch) -> float:
    """Return where in a match a sample should begin, so that it has the most changes to line the videos up by."""
    start, end = match.spans[0][0], match.spans[-1][1]

    def liveliest(track: Tracks) -> Iterator[float]:
        # The first and the last row may reach beyond what is shared.
        rows = np.flatnonzero((track.start > start) & (track.start + SAMPLE_SECONDS < end))
        if len(rows):
            changes = np.append(0, np.cumsum(track.step_lengths() ** 0.5, dtype=float))
            last_rows = track.rows_nearest(0, track.start[rows] + SAMPLE_SECONDS)
            yield float(track.start[rows[np.argmax(changes[last_rows] - changes[rows])]])

    return next(iter(from_tracks(match.video.feature, np.array([match.video.number]), liveliest)), start)
