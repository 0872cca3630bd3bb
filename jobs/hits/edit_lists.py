"""Hits as an edit list that video editors import: OpenTimelineIO's JSON, or a CMX 3600 EDL."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import av

from framebank.arguments import StrPath
from framebank.errors import FramebankError, UsageError, VideoError
from framebank.index.scoring.hits import Hit
from framebank.jobs.hits.timecodes import DAY_SECONDS, Timecode, has_timecodes
from framebank.pipeline.decode.container import SoundFile, Video
from framebank.pipeline.decode.opening import open_media
from framebank.pipeline.sources.stored import source_of
from framebank.pipeline.store.store import Store
from framebank.spelling import option

log = logging.getLogger("framebank")

_ASSUMED_RATE = 25.0
_STANDARD_RATES = (24000 / 1001, 24.0, 25.0, 30000 / 1001, 30.0, 50.0, 60000 / 1001, 60.0)
_MAX_EDL_EVENTS = 999
_FRAME_CODE_MODES = {False: "FCM: NON-DROP FRAME", True: "FCM: DROP FRAME"}


class _Media(NamedTuple):
    """What an editor has to know of a video's file."""

    name: str
    url: str | None = None
    rate: float = _ASSUMED_RATE
    timecode: Timecode = Timecode()
    """The timecode of its start, by which editors count its frames."""
    seconds: float | None = None
    has_sound: bool = False
    has_picture: bool = True

    def frames(self, start: float, end: float) -> tuple[int, int]:
        """Return the first frame of a span in seconds, counted from timecode 0, and the span's number of frames."""
        first, stop = round(start * self.rate), round(end * self.rate)
        return self.timecode.frame_number(self.rate) + first, max(1, stop - first)


def edit_list(hits: Sequence[Hit], store: StrPath, format: str = "otio") -> str:
    """Return a timeline that plays the hits one after another, as the text of an `otio` or `edl` file."""
    if format not in ("otio", "edl"):
        raise UsageError(f"an edit list's format is otio or edl, not {format!r}")
    if format == "edl" and len(hits) > _MAX_EDL_EVENTS:
        raise FramebankError(
            f"an EDL holds at most {_MAX_EDL_EVENTS} hits, not {len(hits):,}; use {option('top')}, or .otio"
        )
    opened = Store(store)
    media = {video: _media_of(opened, video) for video in dict.fromkeys(hit.video for hit in hits)}
    events = [(hit.with_whole_sentences(), media[hit.video]) for hit in hits]
    return _as_otio(events) if format == "otio" else _as_edl(events)


def _media_of(store: Store, video_id: str) -> _Media:
    """Read the header of a stored video's file. Without the file, the editor's user has to link it by name."""
    try:
        source = source_of(store, video_id)
        path = source.native_path()
        media = _Media(PurePath(source.path).name, Path(path).as_uri() if path else source.path)
        if not path and "::" in source.path:
            log.warning("%s: is no file that an editor can open, so the edit list names it by its id", source.path)
            media = _Media(video_id)
        with open_media(source) as video:
            if isinstance(video, SoundFile):
                return media._replace(has_sound=True, has_picture=False)
            if not isinstance(video, Video):
                return media
            rate = float(video.stream.average_rate or video.stream.guessed_rate or _ASSUMED_RATE)
            # A phone's mean rate is a little off the one that it was set to.
            standard = min(_STANDARD_RATES, key=lambda standard: abs(standard - rate))
            rate = standard if abs(standard - rate) < 0.02 * rate else rate
            return media._replace(
                rate=rate,
                timecode=_timecode_of(video, rate),
                seconds=video.container.duration / av.time_base if video.container.duration else None,
                has_sound=bool(video.container.streams.audio),
            )
    except VideoError as error:
        log.warning("%s. The edit list names it by its id, at %g frames a second", error, _ASSUMED_RATE)
        return _Media(video_id)


def _timecode_of(video: Video, rate: float) -> Timecode:
    """Return the timecode of the video's track, or else the container's, or else another track's, as Sony's is."""
    places = (video.stream.metadata, video.container.metadata, *(track.metadata for track in video.container.streams))
    # Matroska's tags are in capitals.
    texts = (text for tags in places for name, text in tags.items() if name.lower() == "timecode")
    return next(filter(None, (Timecode.parse(text, rate) for text in texts)), Timecode())


def _as_otio(events: list[tuple[Hit, _Media]]) -> str:
    pictures, sounds = [], []
    for hit, media in events:
        span = _otio_range(media, hit.start, hit.end)
        # The available range tells an editor at which timecode the file begins.
        whole = _otio_range(media, 0, max(media.seconds, hit.end)) if media.seconds else None
        linked = _otio("ExternalReference.1", target_url=media.url, available_range=whole)
        file = linked if media.url else _otio("MissingReference.1")
        metadata = {"framebank": hit.to_json()}
        clip = _otio("Clip.1", name=media.name, source_range=span, media_reference=file, metadata=metadata)
        if hit.text:
            clip["markers"] = [_otio("Marker.2", name=hit.text, color="GREEN", marked_range=span)]
        pictures.append(clip if media.has_picture else _otio("Gap.1", source_range=span))
        sounds.append(clip if media.has_sound else _otio("Gap.1", source_range=span))
    tracks = [_otio("Track.1", name="V1", kind="Video", children=pictures)]
    if any(media.has_sound for _, media in events):
        tracks.append(_otio("Track.1", name="A1", kind="Audio", children=sounds))
    return json.dumps(_otio("Timeline.1", name="framebank", tracks=_otio("Stack.1", children=tracks)), indent=2) + "\n"


def _otio_range(media: _Media, start: float, end: float) -> dict[str, Any]:
    first, count = (_otio("RationalTime.1", rate=media.rate, value=float(each)) for each in media.frames(start, end))
    return _otio("TimeRange.1", start_time=first, duration=count)


def _otio(schema: str, **fields: Any) -> dict[str, Any]:
    return {"OTIO_SCHEMA": schema} | fields


def _as_edl(events: list[tuple[Hit, _Media]]) -> str:
    """An EDL has one standard frame rate, and no field for it. It gets the first among the hits, named in the title."""
    rate = next((media.rate for _, media in events if media.rate in _STANDARD_RATES), _ASSUMED_RATE)
    sources = [_edl_source(hit, media, rate) for hit, media in events]
    # The first FCM line is about the timeline too. Later ones are about the sources that follow.
    is_timeline_drop_frame = is_drop_frame = bool(sources) and sources[0][0].is_drop_frame
    lines, recorded = [f"TITLE: framebank {rate:.5g} fps", _FRAME_CODE_MODES[is_drop_frame]], 0
    for number, ((hit, media), (source_in, count)) in enumerate(zip(events, sources, strict=True), start=1):
        lines.append("")
        if source_in.is_drop_frame != is_drop_frame:
            is_drop_frame = source_in.is_drop_frame
            lines.append(_FRAME_CODE_MODES[is_drop_frame])
        source_out = Timecode.of_frame(source_in.frame_number(rate) + count, rate, is_drop_frame)
        record_in, record_out = (Timecode.of_frame(recorded + n, rate, is_timeline_drop_frame) for n in (0, count))
        channels = "A" if not media.has_picture else "B" if media.has_sound else "V"
        lines.append(f"{number:03}  AX       {channels}     C        {source_in} {source_out} {record_in} {record_out}")
        lines.append(f"* FROM CLIP NAME: {_printable(media.name)}")
        if hit.text:
            lines.append(f"* COMMENT: {_printable(' '.join(hit.text.split()))}")
        recorded += count
    return "\n".join(lines) + "\n"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def _edl_source(hit: Hit, media: _Media, rate: float) -> tuple[Timecode, int]:
    """Return the timecode that a hit's first frame has in its file, and the hit's frames, both at the EDL's rate."""
    if hit.end > DAY_SECONDS:
        raise FramebankError(f"{media.name}: a hit lies past 24 hours, where an EDL's timecodes end; use .otio")
    if not has_timecodes(media.rate):
        media = media._replace(rate=rate, timecode=media.timecode.converted(media.rate, rate))
    first, count = media.frames(hit.start, hit.end)
    source_in = Timecode.of_frame(first, media.rate, media.timecode.is_drop_frame)
    return source_in.converted(media.rate, rate), max(1, round(count * rate / media.rate))
