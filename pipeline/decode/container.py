"""Opening a file so that FFmpeg reads that file and nothing else."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import av
from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video.stream import VideoStream

from framebank.extractors.errors import VideoError
from framebank.pipeline.limits import MAX_PIXELS, MAX_SIDE

# FFmpeg picks the format by content, so an .mp4 can be a playlist. None of these opens a second file.
# The audio formats are here only so that such a file is reported as having no video.
_DEMUXERS = (
    "mov,matroska,avi,asf,flv,live_flv,mpegts,mpeg,mpegvideo,mxf,ogg,gif,apng,ivf,obu,av1,h263,h264,hevc,vvc,"
    "m4v,vc1,mjpeg,yuv4mpegpipe,rm,dv,nut,wtv,mp3,wav,flac,aac"
)
_OPEN_OPTIONS: dict[str, Any] = {
    "container_options": {"protocol_whitelist": "file", "format_whitelist": _DEMUXERS},
    "options": {"max_pixels": str(MAX_PIXELS)},
}
if int(av.__version__.split(".")[0]) < 19:
    _OPEN_OPTIONS["metadata_errors"] = "replace"


class Video:
    """One file's main video stream and a single-threaded decoder for it.

    `tick` is called for every packet, so that a watchdog can tell slow from stuck.
    """

    def __init__(self, path: str, tick: Callable[[], None] = lambda: None) -> None:
        self.path = os.path.abspath(path)
        self.tick = tick
        self.container, self.stream = _open(self.path)
        self.format = self.container.format.name.split(",")[0]
        self.seconds_per_tick = float(self.stream.time_base or 0)
        self.codec = self.stream.codec_context
        in_container = float(self.stream.sample_aspect_ratio or 0)
        in_stream = float(self.codec.sample_aspect_ratio or 0)
        self._container_aspect = in_container if in_container != in_stream else 0

    @property
    def pixel_aspect(self) -> float:
        """Of the frame last decoded. The container overrides the stream, whose value can change."""
        return self._container_aspect or float(self.codec.sample_aspect_ratio or 1)

    def packets(self) -> Iterator[av.Packet]:
        """From the current position. An empty packet repeats a frame, and must not reach the decoder."""
        try:
            for packet in self.container.demux(self.stream):
                self.tick()
                if packet.size or packet.pts is not None:
                    yield packet
        except IndexError:
            # PyAV, when a stream appeared mid-file, raises this after the last packet.
            return

    def reopen(self) -> None:
        """Back to the first packet, which seeking cannot promise. The decoder stays."""
        self.container.close()
        self.container, self.stream = _open(self.path)

    def use_decoder(self, hardware: HWAccel | None) -> None:
        container, stream = _open(self.path, hardware)
        self.codec = stream.codec_context
        container.close()

    def __enter__(self) -> "Video":
        return self

    def __exit__(self, *_: object) -> None:
        self.container.close()


def check_picture_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise VideoError(f"the picture is {width}x{height}; the limit is {MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side")


def _open(path: str, hardware: HWAccel | None = None) -> tuple[InputContainer, VideoStream]:
    if os.path.getsize(path) == 0:
        raise VideoError("the file is empty")
    try:
        container = av.open(path, "r", hwaccel=hardware, **_OPEN_OPTIONS)
    except av.FFmpegError as error:
        if isinstance(error, PermissionError | FileNotFoundError):
            raise
        raise VideoError(f"not a video in a supported format, or truncated ({error.strerror})") from error
    try:
        stream = _main_stream(container)
    except VideoError:
        container.close()
        raise
    for other in container.streams:
        if other is not stream:
            other.discard = Discard.all
    stream.codec_context.thread_count = 1
    return container, stream


def _main_stream(container: InputContainer) -> VideoStream:
    """The stream that the ffmpeg command would take."""
    still = Disposition.attached_pic | Disposition.timed_thumbnails
    streams = [stream for stream in container.streams.video if not stream.disposition & still]
    if not streams:
        raise VideoError("the file has no video stream")
    streams = [stream for stream in streams if stream.codec_context is not None]
    if not streams:
        raise VideoError("there is no decoder for its video codec")
    stream = max(
        streams,
        key=lambda s: (bool(s.disposition & Disposition.default), s.codec_context.width * s.codec_context.height),
    )
    check_picture_size(stream.codec_context.width, stream.codec_context.height)
    return stream
