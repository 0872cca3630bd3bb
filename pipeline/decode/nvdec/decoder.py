"""Decoding on an NVIDIA GPU, with decoders that are kept from one video to the next."""

import tempfile
import threading
from collections.abc import Generator, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import av
import numpy as np
import torch
from av.codec.hwaccel import HWAccel
from av.video.codeccontext import VideoCodecContext
from av.video.frame import VideoFrame
from av.video.reformatter import ColorRange
from av.video.stream import VideoStream

from framebank.errors import VideoError
from framebank.extractors.base import Preprocess
from framebank.extractors.resize import resize
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.frames import decode_frames
from framebank.pipeline.decode.nvdec.hardware_frames import NOT_SET_UP, HardwareReader, UnsuitedToDevice
from framebank.pipeline.decode.pictures import colour
from framebank.pipeline.decode.pictures.device_picture import Conversion, DevicePicture
from framebank.pipeline.decode.pictures.picture import Orientation, pyav_pictures
from framebank.pipeline.decode.timeline import Timeline, read_timeline

# One stream keeps one of a GPU's engines (five on an A100, seven on an H100) busy about half of the time.
STREAMS = 14
# The standards of these codecs fix every decoded bit. The older codecs' inverse transforms vary between decoders.
_EXACT_CODECS = ("h264", "hevc", "vp9")
MIN_PIXELS = 640 * 360
"""With smaller pictures, a core decodes a clip in less time than NVDEC takes to set up."""
_PROGRESSIVE_OR_UNKNOWN = (0, 1)
# In levels of 255, after the resize. x86 differs by 0.01, a wrong matrix or range by more than 2.
_SELF_CHECK_TOLERANCE = 0.2
_X264 = "keyint=8:scenecut=0"
# The encoder, its options, the colour matrix and the range of each clip of the self-check.
_TEST_CLIPS = (
    ("libx264", {"preset": "veryfast", "x264-params": _X264}, 2, 1),
    ("libx264", {"preset": "veryfast", "x264-params": f"{_X264}:crop-rect=6,4,2,0"}, 1, 1),
    ("libx264", {"preset": "veryfast", "x264-params": _X264}, 1, 2),
    ("libx265", {"preset": "ultrafast", "x265-params": f"{_X264}:pools=none:frame-threads=1:log-level=none"}, 1, 1),
    ("libvpx-vp9", {"g": "8", "deadline": "realtime", "cpu-used": "8"}, 1, 1),
)


class Nvdec:
    """Decodes on one GPU, for any number of threads. An unsuitable video raises `UnsuitedToDevice` at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # FFmpeg refuses a primary context that torch has already set up, so it is given the thread's current one.
        self._hardware = HWAccel(
            "cuda",
            str(device.index or 0),
            allow_software_fallback=False,
            options={"primary_ctx": "0", "current_ctx": "1"},
            is_hw_owned=True,
        )
        self._idle: list[tuple[Hashable, VideoCodecContext]] = []
        """Decoders that wait for another video, the oldest first, each with the settings that it was made for."""
        self._busy_count = 0
        self._lacking: set[str] = set()
        """The codecs for which the self-check could not set a decoder up, as on older GPUs."""
        self._lock = threading.Lock()

    def __call__(self, video: Video, timeline: Timeline, wanted: np.ndarray) -> Generator[DevicePicture, None, None]:
        """Yield the pictures of the frames numbered `wanted`."""
        try:
            # A CUDA call makes torch's context this thread's current one.
            torch.cuda.set_device(self._device)
            torch.cuda.current_stream().query()
            yield from self._pictures(video, timeline, wanted)
        except (VideoError, av.FFmpegError) as error:
            # Only the CPU's decoder may declare a file damaged, so the video is sent there.
            raise UnsuitedToDevice("a file that seems damaged") from error
        except RuntimeError as error:
            raise UnsuitedToDevice(f"NVDEC failed: {str(error).splitlines()[0]}") from error

    def _pictures(self, video: Video, timeline: Timeline, wanted: np.ndarray) -> Iterator[DevicePicture]:
        if timeline.packets is None:
            raise UnsuitedToDevice("frames without usable timestamps")
        if video.codec.name in self._lacking:
            raise UnsuitedToDevice(f"this GPU lacks the codec {video.codec.name}")
        reader, header = HardwareReader(video, timeline, wanted), _header_settings(video.codec)
        # Only a decoded frame shows the container's rotation, which a decoder keeps for all later videos.
        first_frame = next(decode_frames(video, timeline, np.array([0]))).frame
        _check_frame(first_frame)
        shape = first_frame.height, first_frame.width, video.pixel_aspect
        settings = header, Orientation.of(first_frame)
        with self._decoder_for(video, settings):
            given_count = 0
            try:
                for frame in reader.frames():
                    picture = _picture(video, frame, shape)
                    given_count += 1
                    yield picture
            finally:
                # A caller that has its last picture need not ask for more, so this cannot wait for the loop's end.
                if given_count == len(wanted) and reader.leaves_decoder_reusable:
                    with self._lock:
                        self._idle.append((settings, video.codec))

    @contextmanager
    def _decoder_for(self, video: Video, settings: Hashable) -> Iterator[None]:
        """Give the video an idle decoder with its settings, or else a new one, which may push out the oldest."""
        with self._lock:
            place = next((place for place, (other, _) in enumerate(self._idle) if other == settings), None)
            kept = None if place is None else self._idle.pop(place)[1]
            self._busy_count += 1
            excess = max(0, len(self._idle) + self._busy_count - STREAMS)
            pushed_out, self._idle = self._idle[:excess], self._idle[excess:]
        # Freeing a decoder waits for the GPU, which under the lock would hold up all lanes.
        del pushed_out
        cpu_decoder = video.codec
        try:
            video.codec = self._new_decoder(video) if kept is None else kept
            yield
        finally:
            video.codec = cpu_decoder
            with self._lock:
                self._busy_count -= 1

    def _new_decoder(self, video: Video) -> VideoCodecContext:
        try:
            return video.new_decoder(self._hardware)
        except (VideoError, av.FFmpegError) as error:  # the same file has just opened without the hardware
            raise UnsuitedToDevice(NOT_SET_UP) from error

    def self_check(self) -> str | None:
        """Return why this GPU's pictures cannot be trusted, or None if they match the CPU's."""
        try:
            for path in _test_clips():
                if problem := self._problem_with(path):
                    return problem
        except UnsuitedToDevice as error:
            return str(error)
        except Exception as error:  # an untried driver can fail in any way
            return f"{type(error).__name__}: {error}"
        finally:
            self._idle.clear()
        return None

    def _problem_with(self, path: str) -> str | None:
        preprocess = Preprocess((224, 224), 224, "bicubic", (0, 0, 0), (1, 1, 1))
        # The second pass reuses the decoder of the first, so that reuse is checked too.
        for wanted in (np.array([1, 6, 11]), np.array([2, 9])):
            with Video(path) as video:
                timeline, codec = read_timeline(video), video.codec.name
                on_cpu = [picture.pixels for picture in pyav_pictures(video, timeline, wanted)]
                try:
                    on_gpu = DevicePicture.converted(list(self(video, timeline, wanted))).pixels
                except UnsuitedToDevice as error:
                    if codec == "h264" or str(error) != NOT_SET_UP:
                        raise
                    self._lacking.add(codec)
                    return None
            expected = torch.stack([resize(pixels, preprocess) for pixels in on_cpu])
            difference = (resize(on_gpu, preprocess).cpu().float() - expected).abs().mean()
            if difference > _SELF_CHECK_TOLERANCE:
                return f"its pictures differ from the CPU's by {difference:.2f} levels, in {codec}"
        return None


def check_header(video: Video) -> None:
    """Raise `UnsuitedToDevice` unless NVDEC decodes this video exactly, and its pictures are large enough to gain."""
    codec = video.codec
    if codec.name not in _EXACT_CODECS:
        raise UnsuitedToDevice(f"the codec {codec.codec.canonical_name}")
    if codec.pix_fmt not in ("yuv420p", "yuvj420p"):
        raise UnsuitedToDevice(f"the pixel format {codec.pix_fmt}")
    if codec.field_order not in _PROGRESSIVE_OR_UNKNOWN:
        raise UnsuitedToDevice("interlaced pictures")
    if codec.width * codec.height < MIN_PIXELS:
        raise UnsuitedToDevice("small pictures")


def _header_settings(codec: VideoCodecContext) -> Hashable:
    """Return what a decoder takes from a file's header. Videos that agree in it can follow each other in one."""
    colours = codec.colorspace, codec.color_range, codec.color_primaries, codec.color_trc
    return codec.name, codec.extradata, codec.width, codec.height, codec.pix_fmt, codec.sample_aspect_ratio, colours


def _check_frame(frame: VideoFrame) -> None:
    """Raise `UnsuitedToDevice` if the frame needs a step of the picture recipe that only the CPU has."""
    if frame.interlaced_frame:
        raise UnsuitedToDevice("interlaced pictures")
    if frame.width % 2 or frame.height % 2:
        raise UnsuitedToDevice("an odd width or height")
    if frame.color_trc in (colour.PQ, colour.HLG):
        raise UnsuitedToDevice("HDR")
    if frame.colorspace not in colour.LUMA_SHARES:
        raise UnsuitedToDevice("a rare colour matrix")


def _picture(video: Video, frame: VideoFrame, shape: tuple[int, int, float]) -> DevicePicture:
    """Wrap a decoded frame, which must have the height, width and pixel aspect of the video's first."""
    _check_frame(frame)
    codec, (luma, chroma) = video.codec, nv12_planes(frame)
    # FFmpeg cuts only the right and bottom borders from a frame on the GPU. Any excess is at the top and left.
    top, left = luma.shape[0] - codec.height, luma.shape[1] - codec.width
    fits = 0 <= top <= codec.coded_height - codec.height and 0 <= left <= codec.coded_width - codec.width
    if not fits or (codec.height, codec.width, video.pixel_aspect) != shape:
        raise UnsuitedToDevice("pictures that change their shape")
    if top or left:
        luma, chroma = luma[top:, left:], chroma[top // 2 :, left // 2 :]
    full_range = frame.color_range == ColorRange.JPEG
    conversion = Conversion(frame.colorspace, full_range, video.crop, Orientation.of(frame), video.pixel_aspect)
    return DevicePicture(luma, chroma, conversion)


def nv12_planes(frame: VideoFrame) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the luma and chroma of a frame on the GPU, as tensors that share its memory.

    They can be kept, since FFmpeg has already copied them out of the decoder's few surfaces.
    """
    if frame.sw_format is None or frame.sw_format.name != "nv12":
        raise UnsuitedToDevice(f"the pixel format {(frame.sw_format or frame.format).name}")
    # FFmpeg fills the planes on CUDA's default stream, as torch reads them, so neither has to wait.
    luma, chroma = (torch.from_dlpack(plane.__dlpack__()) for plane in frame.planes)
    return luma, chroma


def _test_clips() -> Iterator[str]:
    """Yield the paths of clips of moving colour noise in each codec, matrix and range, with B-frames and a crop."""
    noise = np.random.default_rng(0).integers(0, 256, (90, 60, 3), np.uint8).repeat(6, 0).repeat(6, 1)
    with tempfile.TemporaryDirectory() as folder:
        for position, (encoder_name, options, matrix, colour_range) in enumerate(_TEST_CLIPS):
            path = str(Path(folder, f"{position}.mp4"))
            with av.open(path, "w") as container:
                stream = cast(VideoStream, container.add_stream(encoder_name, 25, dict(options)))
                encoder = stream.codec_context
                encoder.width, encoder.height, encoder.pix_fmt = 360, 264, "yuv420p"
                encoder.colorspace, encoder.color_range = matrix, colour_range
                for number in range(12):
                    frame = av.VideoFrame.from_ndarray(noise[5 * number : 5 * number + 264], "rgb24")
                    container.mux(stream.encode(frame))
                container.mux(stream.encode())
            yield path
