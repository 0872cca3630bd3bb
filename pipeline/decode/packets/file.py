"""All access to a video's bytes, for FFmpeg and for the checks. FFmpeg reads this file and nothing else."""

import os
from collections.abc import Callable
from typing import IO, Any

import av
from av.codec.hwaccel import HWAccel
from av.container import InputContainer

from framebank.errors import VideoError
from framebank.pipeline.limits import MAX_PIXELS
from framebank.pipeline.sources.byte_range import SizedReader

# FFmpeg picks the format by content, so an .mp4 can be a playlist. Left out are the formats that open other
# files (hls, dash, concat, imf, image2, mlv, vobsub, sdp) and those that draw text as pictures (tty, bin).
_VIDEO_FORMATS = """
    4xm anm apng apv argo_brp asf av1 avi avs avs2 avs3 bethsoftvid bfi bink bmv c93 cavsvideo cdg cdxl cine dhav
    dfa dirac dnxhd dsicin dv dxa ea evc film_cpk filmstrip fits flic flv frm gdv gif gxf h261 h263 h264 hevc hnm
    hxvs ico idcin iff ifv ingenient ipmovie ipu iv8 ivf ivr jpeg_mpf jpegxl_anim jv kux live_flv lmlm4 lvf lxf m4v
    matroska mgsts mjpeg mjpeg_2000 mm mods moflex mov mpeg mpegts mpegvideo mpjpeg msnwctcp mtv mv mvi mxf mxg nc
    nsv nut nuv obu ogg paf pdv pmp psxstr pva r3d rl2 rm roq rpl sdr2 ser sga siff simbiosis_imx smjpeg smk
    smush swf thp tiertexseq tmv ty usm vc1 vc1test vividas vivo vmd vvc wc3movie webp_anim wsvqa wtv xmv yop
    yuv4mpegpipe
"""
# One picture, or several back to back in one file, as a camera's raw MJPEG is.
_PICTURE_FORMATS = """
    bmp cri dds dpx exr gem gif hdr j2k jpeg jpegls jpegxl jpegxs pam pbm pcx pfm pgm pgmyuv pgx phm photocd pictor
    png ppm psd qdraw qoi sgi sunrast tiff vbn webp xbm xpm xwd
"""
# Other sound files are in the containers of videos.
_AUDIO_FORMATS = "mp3 wav flac aac aiff"
_FORMATS = ",".join(
    [*_VIDEO_FORMATS.split(), *(f"{name}_pipe" for name in _PICTURE_FORMATS.split()), *_AUDIO_FORMATS.split()]
)
# These go to whichever demuxer or decoder knows them. PyAV warns of a container option that the demuxer lacks.
_OFFERED_OPTIONS = {
    "max_pixels": str(MAX_PIXELS),
    # For transport streams: follow the video onto a new PID, and read past padding of any length.
    "merge_pmt_versions": "1",
    "resync_size": str(2**31 - 1),
}
_OPEN_OPTIONS: dict[str, Any] = {"options": _OFFERED_OPTIONS}
if int(av.__version__.split(".")[0]) < 19:
    _OPEN_OPTIONS["metadata_errors"] = "replace"
_SEARCH_BYTES = 1 << 16


class VideoFile:
    """An open file. `tick` is called for every read, so that a watchdog can tell slow from stuck."""

    def __init__(self, stream: IO[bytes], path: str | None, tick: Callable[[], None]) -> None:
        self.path = path
        """None if FFmpeg must be handed the stream, because the name would mislead it or there is none."""
        self.tick = tick
        self.size = stream.seek(0, os.SEEK_END)
        self._stream = stream
        self.read_error: Exception | None = None
        """Set if a read for FFmpeg has failed. FFmpeg takes that for the end of the file: call `check_reads`."""

    def check_reads(self) -> None:
        """Raise the error of a read for FFmpeg that has failed, if one has."""
        if self.read_error is not None:
            raise self.read_error

    def read(self, position: int, count: int) -> bytes:
        """Read `count` bytes from a position, or fewer if the file ends first."""
        self.tick()
        self._stream.seek(min(max(position, 0), self.size))
        return self._stream.read(count)

    def number(self, position: int, count: int) -> int:
        """Read a big-endian unsigned integer of `count` bytes."""
        return int.from_bytes(self.read(position, count))

    def tail(self, count: int) -> bytes:
        """Read the last `count` bytes."""
        return self.read(self.size - count, count)

    def find(self, marker: bytes, start: int) -> int:
        """Return the first position of `marker` from `start` on, or -1."""
        for position in range(start, self.size, _SEARCH_BYTES):
            if (offset := self.read(position, _SEARCH_BYTES + len(marker)).find(marker)) >= 0:
                return position + offset
        return -1

    def rfind(self, marker: bytes) -> int:
        """Return the last position of `marker`, or -1."""
        for position in reversed(range(0, self.size, _SEARCH_BYTES)):
            if (offset := self.read(position, _SEARCH_BYTES + len(marker)).rfind(marker)) >= 0:
                return position + offset
        return -1

    def reader(self) -> SizedReader:
        """Return a nameless file object with a separate position, at the start."""
        return _FileCursor(self)

    def open_container(self, hardware: HWAccel | None = None) -> InputContainer:
        """Open the file with FFmpeg, by its path where that works and otherwise as a stream."""
        if self.size == 0:
            raise VideoError("the file is empty")
        if self.path is not None:
            try:
                return _open(self.path, "file", hardware)
            except av.FFmpegError as error:
                if isinstance(error, PermissionError | FileNotFoundError):
                    raise
                # An extension such as .jpg, or a %d in the name, makes FFmpeg expect a sequence of files.
                self.path = None
        try:
            return _open(_CursorForFfmpeg(self), "none", hardware)
        except av.FFmpegError as error:
            raise VideoError(f"not a video in a supported format, or truncated ({error.strerror})") from error
        finally:
            self.check_reads()

    def close(self) -> None:
        """Close the underlying stream."""
        self._stream.close()


class _FileCursor(SizedReader):
    """Reads a `VideoFile` as a file object does, without disturbing its other readers."""

    def __init__(self, file: VideoFile) -> None:
        super().__init__(file.size)
        self._file = file

    def read_at(self, position: int, count: int) -> bytes:
        return self._file.read(position, count)


class _CursorForFfmpeg(_FileCursor):
    """Keeps a failed read's error in `read_error`. PyAV would raise it at some later call, or print and drop it."""

    def read_at(self, position: int, count: int) -> bytes:
        if self._file.read_error is None:
            try:
                return super().read_at(position, count)
            except (OSError, VideoError) as error:
                self._file.read_error = error
        return b""


def _open(source: Any, protocols: str, hardware: HWAccel | None) -> InputContainer:
    whitelists = {"format_whitelist": _FORMATS, "protocol_whitelist": protocols}
    return av.open(source, "r", hwaccel=hardware, container_options=whitelists, **_OPEN_OPTIONS)
