"""Reading the subtitle tracks in a video's file."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import av
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream
from av.subtitles.codeccontext import SubtitleCodecContext
from av.subtitles.stream import SubtitleStream
from av.subtitles.subtitle import AssSubtitle, Subtitle, SubtitleSet

from framebank.errors import VideoError
from framebank.pipeline.decode.container import MediaFile, demuxed
from framebank.pipeline.limits import MAX_SUBTITLE_BYTES_IN_ALL
from framebank.pipeline.sources.subtitle_names import language_of
from framebank.pipeline.subtitles.cues import Track
from framebank.pipeline.subtitles.files import decoded, other_content
from framebank.pipeline.subtitles.markup import WORD_TIME, plain_ass_lines, plain_lines

# A packet of these is the cue's text. FFmpeg's decoders would drop whatever follows a `<` in it.
_PLAIN_CODECS = ("subrip", "srt", "text", "webvtt")
_ASS_CODECS = ("ass", "ssa")
_FIELDS_BEFORE_TEXT = 8
# A cue that states no end lasts until the next, or for this long.
_OPEN_CUE_SECONDS = 5
# A remote file is read from this long before a clip, for the cues that reach into it.
_LEAD_SECONDS = 60


def tracks_in(
    video: MediaFile, origin: float, clip: tuple[float, float], encoding: str | None, note: Callable[[str], None]
) -> list[Track]:
    """Return a file's text tracks, and `note` the others. `origin` is the timestamp of time 0, in seconds."""
    tracks = {}
    for stream in video.container.streams.subtitles:
        name = " ".join([f"#{stream.index}", *stream.metadata.get("title", "")[:100].split()])
        if cause := _cause_to_pass_over(stream):
            note(f"track {name} is passed over: {cause}")
        else:
            tracks[stream.index] = Track(name, language_of((stream.language or "")[:100]))
    if not tracks:
        return []
    size_bytes = 0
    with video.file.open_container() as container:
        for stream, packet in _packets(video, container, list(tracks), origin + clip[0], origin + clip[1]):
            track = tracks[stream.index]
            if (size_bytes := size_bytes + packet.size) > MAX_SUBTITLE_BYTES_IN_ALL:
                raise VideoError(f"its subtitles are larger than {MAX_SUBTITLE_BYTES_IN_ALL >> 20} MiB, the limit")
            try:
                _add_cue(track, stream.codec_context, packet, origin, encoding)
            except VideoError as error:
                raise VideoError(f"its subtitle track {track.name}: {error}") from error
    for track in tracks.values():
        _close_last_cue(track, math.inf)
        track.holds = other_content(track)
    return list(tracks.values())


def _cause_to_pass_over(stream: SubtitleStream) -> str:
    if stream.codec_context is None:
        return "there is no decoder for its subtitles"
    if stream.codec_context.codec.bitmap_sub:
        return f"its subtitles are pictures ({stream.codec_context.codec.canonical_name}), and not text"
    if stream.disposition & (Disposition.metadata | Disposition.descriptions):
        return "it holds metadata or descriptions, and not speech"
    return ""


def _packets(
    video: MediaFile, container: InputContainer, indexes: list[int], start: float, end: float
) -> Iterator[tuple[SubtitleStream, av.Packet]]:
    """Yield the packets of some streams. Of a remote file, only those around the timestamps are fetched."""
    streams = {stream.index: stream for stream in container.streams.subtitles if stream.index in indexes}
    # The main stream's packets are signs of life, and show where the clip ends. An MP4's tracks are found by its index.
    pacing: list[Stream] = []
    if video.format != "mov":
        pacing += (container.streams.video or container.streams.audio)[:1]
    for stream in container.streams:
        stream.discard = Discard.default if stream.index in streams or stream in pacing else Discard.all
    if pacing and video.is_remote and start > _LEAD_SECONDS:
        with suppress(av.FFmpegError):
            container.seek(int((start - _LEAD_SECONDS) * av.time_base))
    for packet in demuxed(container, (*streams.values(), *pacing)):
        video.tick()
        video.file.check_reads()
        if packet.stream and packet.stream.index in streams:
            yield streams[packet.stream.index], packet
        elif packet.pts is not None and packet.pts * packet.time_base > end + _LEAD_SECONDS:
            break
    video.file.check_reads()


def _add_cue(
    track: Track, decoder: SubtitleCodecContext, packet: av.Packet, origin: float, encoding: str | None
) -> None:
    codec = decoder.codec.canonical_name
    if codec == "eia_608":
        # Closed captions come a few letters to a packet, so only their decoder knows a cue's times.
        # It gives the last cue for the empty packet at the stream's end.
        if shown := _decoded(decoder, packet):
            start = shown.pts / av.time_base - origin
            track.add(round(start, 6), round(start + shown.end_display_time / 1000, 6), _lines_of(shown))
        return
    if not packet.size:
        return
    if packet.pts is None:
        raise VideoError("it has a cue without a time")
    if codec in _PLAIN_CODECS:
        text = decoded(bytes(packet), encoding)
        track.has_word_times = track.has_word_times or bool(WORD_TIME.search(text))
        lines = plain_lines(text)
    elif codec in _ASS_CODECS:
        lines = _event_lines(decoded(bytes(packet), encoding))
    else:
        lines = _lines_of(_decoded(decoder, packet) or ())
    start = float(packet.pts * packet.time_base) - origin
    end = start + float(packet.duration * packet.time_base) if packet.duration else math.inf
    _close_last_cue(track, start)
    track.add(round(start, 6), round(end, 6), lines)


def _decoded(decoder: SubtitleCodecContext, packet: av.Packet) -> SubtitleSet | None:
    try:
        return decoder.decode2(packet)
    except av.FFmpegError as error:
        raise VideoError("it has a cue that cannot be decoded, or is not UTF-8") from error


def _lines_of(shown: Iterable[Subtitle]) -> list[str]:
    return [line for part in shown if isinstance(part, AssSubtitle) for line in _event_lines(decoded(part.ass, None))]


def _event_lines(event: str) -> list[str]:
    return plain_ass_lines(event.split(",", _FIELDS_BEFORE_TEXT)[-1])


def _close_last_cue(track: Track, next_start: float) -> None:
    if track.cues and (last := track.cues[-1]).end == math.inf:
        track.cues[-1] = last._replace(end=max(last.start, min(next_start, last.start + _OPEN_CUE_SECONDS)))
