"""A file's main stream of pictures or of sound, its packets and its decoder."""

import functools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Self, TypeVar

import av
from av.audio.stream import AudioStream
from av.codec.context import Flags
from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream
from av.video.codeccontext import VideoCodecContext
from av.video.stream import VideoStream

from framebank.arguments import StrPath
from framebank.errors import VideoError
from framebank.pipeline.decode.animated_webp import animated_webp_size, lossless_copy
from framebank.pipeline.decode.packets.file import VideoFile
from framebank.pipeline.decode.pictures.crop import Crop, container_crop
from framebank.pipeline.limits import MAX_PIXELS, MAX_SIDE
from framebank.pipeline.sources.finding.video_names import sound_options
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.sources.source import Source

# In these codecs a keyframe needs nothing from earlier packets. Others may keep a palette, a codebook or a canvas.
_CODECS_WITH_TRUE_KEYFRAMES = (
    *("h264", "hevc", "vvc", "av1", "vp8", "vp9", "theora", "mpeg1video", "mpeg2video", "mpeg4", "h263", "flv1"),
    *("msmpeg4v2", "msmpeg4v3", "wmv1", "wmv2", "wmv3", "vc1", "vp6", "vp6f", "rv30", "rv40", "ffv1", "png"),
)
# Older demuxers return -1, "EPERM", and some try to allocate whatever size the next bytes spell.
_UNREADABLE = (av.error.InvalidDataError, av.error.PermissionError, av.error.MemoryError)

_Chosen = TypeVar("_Chosen", bound=Stream)


class NoPicture(VideoError):
    """A file has no video stream, or only a cover."""


class MediaFile(ABC):
    """An open file, which FFmpeg is set up to read one stream of.

    `tick` is called for every packet, so that a watchdog can tell slow from stuck.
    `copy` is the path of a local copy of a remote source, which is then read instead.
    """

    def __init__(
        self, source: Source | StrPath, tick: Callable[[], None] = lambda: None, copy: str | None = None
    ) -> None:
        source = source if isinstance(source, Source) else source_at(os.fspath(source))
        self._source, self._copy = source, copy
        self.path = source.path
        self.tick = tick
        self.is_remote = copy is None and source.is_remote()
        """Whether each byte that is read has to be downloaded."""
        self.file = VideoFile(open(copy, "rb") if copy else source.open(), copy or source.native_path(), tick)  # noqa: SIM115
        try:
            self._prepare_file()
            self.container, self.stream = self._open()
        except BaseException:
            self.file.close()
            raise
        self.format = self.container.format.name.split(",")[0]
        self.seconds_per_tick = float(self.stream.time_base or 0)
        self.ended_on_error = False
        """Whether the packets ended at bytes that FFmpeg could not read, which may be a trailer or damage."""

    def _prepare_file(self) -> None:  # noqa: B027
        """Put another file in the place of one that FFmpeg cannot read."""

    @abstractmethod
    def _open(self) -> tuple[InputContainer, VideoStream | AudioStream]:
        """Open the container, and choose its stream."""

    def sound_alone(self) -> "SoundFile":
        """Open the file again, for its sound."""
        return SoundFile(self._source, self.tick, self._copy)

    def packets(self) -> Iterator[av.Packet]:
        """Yield the stream's packets from the current position.

        An empty packet repeats a frame, and must not reach the decoder.
        """
        position = 0
        for packet in demuxed(self.container, self.stream, self._note_error):
            self.tick()
            self.file.check_reads()
            if self.format == "mpegts" and packet.pos is not None:
                # When the video moves to a new PID, FFmpeg delivers the old PID's last packet much too late.
                if packet.pos < position:
                    continue
                position = packet.pos
            if packet.size or packet.pts is not None:
                yield packet
        self.file.check_reads()

    def _note_error(self) -> None:
        self.ended_on_error = True

    def reopen(self) -> None:
        """Go back to the first packet, which seeking cannot promise."""
        self.container.close()
        self.container, self.stream = self._open()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.container.close()
        self.file.close()
        # A read that failed is the true cause of whatever else went wrong.
        self.file.check_reads()


class SoundFile(MediaFile):
    """One file's main track of sound. The file has no picture, or none that is of use."""

    stream: AudioStream

    @property
    def has_pictures(self) -> bool:
        return bool(_moving_streams(self.container))

    def _open(self) -> tuple[InputContainer, AudioStream]:
        return _with_one_stream(self.file.open_container(), _main_track)


class Video(MediaFile):
    """One file's main video stream and a single-threaded decoder for it."""

    stream: VideoStream

    def __init__(
        self, source: Source | StrPath, tick: Callable[[], None] = lambda: None, copy: str | None = None
    ) -> None:
        super().__init__(source, tick, copy)
        self.codec = self.stream.codec_context
        self.can_skip_packets = self.codec.pix_fmt != "pal8" and (
            self.codec.codec.canonical_name in _CODECS_WITH_TRUE_KEYFRAMES or self.codec.codec.intra_only
        )
        """Whether decoding may begin at a keyframe other than the first."""
        container_aspect = float(self.stream.sample_aspect_ratio or 0)
        stream_aspect = float(self.codec.sample_aspect_ratio or 0)
        self._container_aspect = container_aspect if container_aspect != stream_aspect else 0

    @property
    def pixel_aspect(self) -> float:
        """Return the pixel aspect ratio of the frame last decoded.

        A ratio in the container overrides the one in the stream, which can change from frame to frame.
        """
        return self._container_aspect or float(self.codec.sample_aspect_ratio or 1)

    @functools.cached_property
    def crop(self) -> Crop:
        """Return the crop that the container asks for."""
        return container_crop(self.file, self.format, self.stream)

    def reopen(self) -> None:
        """Go back to the first packet. The decoder is kept if a flush resets it fully."""
        super().reopen()
        if not self.can_skip_packets:
            self.codec = self.stream.codec_context

    def new_decoder(self, hardware: HWAccel | None) -> VideoCodecContext:
        """Make another decoder for this stream, on the given hardware or on the CPU. It outlives the open file."""
        container, stream = self._open(hardware)
        with container:
            return stream.codec_context

    def _prepare_file(self) -> None:
        if size := animated_webp_size(self.file):
            check_picture_size(*size)
            webp, self.file = self.file, lossless_copy(self.file)
            webp.close()

    def _open(self, hardware: HWAccel | None = None) -> tuple[InputContainer, VideoStream]:
        container, stream = _with_one_stream(self.file.open_container(hardware), _main_stream)
        stream.codec_context.thread_count = 1
        # Without this flag FFmpeg keeps the left border of a cropped stream, to keep rows aligned in memory.
        stream.codec_context.flags |= Flags.unaligned
        return container, stream


def demuxed(
    container: InputContainer, stream: Stream | tuple[Stream, ...], on_unreadable: Callable[[], None] = lambda: None
) -> Iterator[av.Packet]:
    """Yield a stream's packets up to the end of the file, or up to bytes that FFmpeg cannot read."""
    while True:
        try:
            yield from container.demux(stream)
        except av.error.BlockingIOError:
            continue  # FFmpeg has passed over bytes that are no packet, and asks to be called again
        except _UNREADABLE:
            on_unreadable()
        except IndexError:
            pass  # PyAV, when a stream appeared mid-file, raises this after the last packet
        return


def size_of(stream: VideoStream) -> tuple[int, int]:
    """Return the width and height of a stream's frames, as they are stored."""
    return stream.codec_context.width, stream.codec_context.height


def check_picture_size(width: int, height: int) -> None:
    """Raise `VideoError` if a picture of this size is past the limits."""
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise VideoError(f"the picture is {width}x{height}; the limit is {MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side")


def sound_tracks(container: InputContainer) -> list[AudioStream]:
    """Return the tracks that can be decoded, with the default one first."""
    tracks = [track for track in container.streams.audio if track.codec_context]
    return sorted(tracks, key=lambda track: not track.disposition & Disposition.default)


def _with_one_stream(
    container: InputContainer, choose: Callable[[InputContainer], _Chosen]
) -> tuple[InputContainer, _Chosen]:
    """Set a container up to read only the stream that is chosen, or close it if there is none."""
    try:
        stream = choose(container)
    except VideoError:
        container.close()
        raise
    for other in container.streams:
        if other is not stream:
            other.discard = Discard.all
    return container, stream


def _main_track(container: InputContainer) -> AudioStream:
    if tracks := sound_tracks(container):
        return tracks[0]
    raise VideoError("there is no decoder for its sound" if container.streams.audio else "it has no picture or sound")


def _moving_streams(container: InputContainer) -> list[VideoStream]:
    still = Disposition.attached_pic | Disposition.timed_thumbnails
    return [stream for stream in container.streams.video if not stream.disposition & still]


def _main_stream(container: InputContainer) -> VideoStream:
    """Choose the stream that the ffmpeg command would, except that a moving picture goes before its cover."""
    if not (streams := _moving_streams(container)):
        raise NoPicture("the file has no video stream" + (f"; {sound_options()}" if container.streams.audio else ""))
    streams = [stream for stream in streams if stream.codec_context is not None]
    if not streams:
        raise VideoError("there is no decoder for its video codec")
    stream = max(streams, key=_preference)
    check_picture_size(*size_of(stream))
    return stream


def _preference(stream: VideoStream) -> tuple[bool, bool, int]:
    """Rank a stream: moving pictures come first, then the default stream, then the largest."""
    return stream.frames != 1, bool(stream.disposition & Disposition.default), math.prod(size_of(stream))
