"""The feed that reads a video's subtitles, from its own file and from those beside it."""

import logging
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from framebank.errors import VideoError, cause_of
from framebank.pipeline.decode.container import MediaFile
from framebank.pipeline.limits import (
    MAX_SUBTITLE_BYTES,
    MAX_SUBTITLE_BYTES_IN_ALL,
    MAX_SUBTITLE_CUES,
    MAX_SUBTITLE_FILES,
)
from framebank.pipeline.remote.outages import may_pass
from framebank.pipeline.sources.sidecars import Sidecar
from framebank.pipeline.sources.source import Source
from framebank.pipeline.sources.subtitle_names import READ_SUFFIXES
from framebank.pipeline.steps.subtitle_reading import LoadedSubtitleReading
from framebank.pipeline.store.format.entries import WHOLE, Record
from framebank.pipeline.store.job_remarks import MAX_LISTED
from framebank.pipeline.subtitles.cues import Track, distinct_records
from framebank.pipeline.subtitles.files import decoded, parsed
from framebank.pipeline.subtitles.streams import tracks_in
from framebank.pipeline.worker.collector import RowBuffer
from framebank.pipeline.worker.feeds import Feed, VideoInLane
from framebank.pipeline.worker.lane import Computed, Output

log = logging.getLogger("framebank")


@dataclass(frozen=True)
class SubtitleFeed(Feed):
    """The cues of a video, as its one row. Whatever is left out is logged, and a file that is refused fails the row."""

    reading: LoadedSubtitleReading
    _noted: set[str] = field(default_factory=set, compare=False)

    @classmethod
    def outputs(cls, steps: Sequence[tuple[Self, RowBuffer]], opened: VideoInLane) -> Generator[Output, None, None]:
        for feed, buffer in steps:
            yield Computed(buffer.step_number, 0, feed._row(opened, buffer.plan.start[0], buffer.plan.end[0]))

    def _row(self, opened: VideoInLane, start: float, end: float) -> list[Record]:
        source = opened.task.source

        def note(text: str) -> None:
            if (line := f"{source.path}: {text}") not in self._noted and len(self._noted) < MAX_LISTED:
                self._noted.add(line)
                log.warning("%s", line)

        tracks = self._sidecar_tracks(opened.task.sidecars.files, opened, note)
        if isinstance(opened.video, MediaFile):
            with opened.decoding():
                tracks += tracks_in(opened.video, opened.timeline.origin, source.clip, self.reading.encoding, note)
        _check_cue_count(tracks)
        for track in tracks:
            if track.holds:
                note(f"its subtitles {track.name!r} are passed over: they are {track.holds}, and not speech")
            elif source.clip == WHOLE and not track.cues:
                note(f"its subtitles {track.name!r} have no cue with words")
            elif source.clip == WHOLE and (count := sum(not _is_within(*cue[:2], start, end) for cue in track.cues)):
                cause = f"they lie outside the video, which ends at {end:.1f} s"
                note(f"{count:,} of the {len(track.cues):,} cues of its subtitles {track.name!r} are left out: {cause}")
        return [
            record._replace(start=max(record.start - start, 0), end=record.end - start)
            for record in distinct_records([track for track in tracks if not track.holds])
            if _is_within(record.start, record.end, start, end)
        ]

    def _sidecar_tracks(
        self, sidecars: Sequence[Sidecar], opened: VideoInLane, note: Callable[[str], None]
    ) -> list[Track]:
        """Read all sidecars before refusing any, so that one run names all that need mending."""
        if len(sidecars) > MAX_SUBTITLE_FILES:
            raise VideoError(f"it has more than {MAX_SUBTITLE_FILES} subtitle files, which is the limit")
        tracks, refusals, size_bytes = [], [], 0
        for sidecar in sidecars:
            file, ending, tags = sidecar
            name = file.path.rpartition("/")[2].rpartition("::")[2]
            if not sidecar.can_be_read:
                note(f"{name} is not read: only {', '.join(READ_SUFFIXES)} are")
            elif tags.holds:
                tracks.append(Track(ending, holds=tags.holds))
            elif size_bytes <= MAX_SUBTITLE_BYTES_IN_ALL:
                try:
                    with opened.decoding():
                        size_bytes += len(data := _bytes_of(file))
                    track = parsed(decoded(data, self.reading.encoding))
                    tracks.append(replace(track, name=ending, language=tags.language or track.language))
                except (VideoError, OSError) as error:
                    if may_pass(error):
                        raise
                    refusals.append(f"its subtitle file {name}: {cause_of(error)}")
                _check_cue_count(tracks)
        if size_bytes > MAX_SUBTITLE_BYTES_IN_ALL:
            refusals.append(f"its subtitle files are larger than {MAX_SUBTITLE_BYTES_IN_ALL >> 20} MiB, the limit")
        if refusals:
            raise VideoError(". And ".join(refusals))
        return tracks


def _bytes_of(file: Source) -> bytes:
    if file.describe().size > MAX_SUBTITLE_BYTES:
        raise VideoError(f"it is larger than {MAX_SUBTITLE_BYTES >> 20} MiB, which is the limit")
    with file.open() as stream:
        return stream.read()


def _check_cue_count(tracks: list[Track]) -> None:
    if sum(len(track.cues) for track in tracks) > MAX_SUBTITLE_CUES:
        raise VideoError(f"its subtitles have more than {MAX_SUBTITLE_CUES:,} cues, which is the limit")


def _is_within(cue_start: float, cue_end: float, start: float, end: float) -> bool:
    """Tell whether some of a cue is shown between two times. One of no length counts at the very start."""
    return cue_start < end and (cue_end > start or cue_start >= start)
