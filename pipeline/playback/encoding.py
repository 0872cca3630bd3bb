"""Turning pictures and sound into H.264 and AAC, which every player takes."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter
from av.video.stream import VideoStream

from framebank.pipeline.decode.pictures.picture import Picture
from framebank.pipeline.decode.sound import BLOCK_SAMPLES, SAMPLE_RATE

TICKS_PER_SECOND = 90_000
_BT709 = 1


def shown_size(picture: Picture, longest_side: int | None) -> tuple[int, int]:
    """Return the width and height at which a picture is shown, with square pixels."""
    return fitted(picture.pixels.shape[2] * picture.pixel_aspect, picture.pixels.shape[1], longest_side)


def fitted(width: float, height: float, longest_side: int | None) -> tuple[int, int]:
    """Return a width and height in whole pixels, shrunk if one is longer than `longest_side`."""
    scale = min(1, (longest_side or math.inf) / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


class YuvConverter:
    """Converts one video's pictures or frames for H.264, with square pixels and no side above `longest_side`."""

    def __init__(self, longest_side: int | None = None, interpolation: Interpolation = Interpolation.BILINEAR) -> None:
        self._longest_side = longest_side
        self._interpolation = interpolation
        self._reformatter = VideoReformatter()

    def from_picture(self, picture: Picture) -> av.VideoFrame:
        frame = av.VideoFrame.from_ndarray(picture.pixels.permute(1, 2, 0).contiguous().numpy(), "rgb24")
        return self.from_frame(frame, picture.pixel_aspect)

    def from_frame(self, frame: av.VideoFrame, pixel_aspect: float) -> av.VideoFrame:
        size = fitted(frame.width * pixel_aspect, frame.height, self._longest_side)
        # 4:2:0 chroma needs even sides.
        width, height = (max(2, length // 2 * 2) for length in size)
        return self._reformatter.reformat(
            frame,
            width,
            height,
            "yuv420p",
            dst_colorspace=_BT709,
            dst_color_range=ColorRange.MPEG,
            interpolation=self._interpolation,
            threads=1,
        )


def add_h264(
    target: OutputContainer, first: av.VideoFrame, rate: int | Fraction, options: dict[str, str]
) -> VideoStream:
    """Add a stream for a `YuvConverter`'s frames. It has the size of the `first`, to which others are stretched."""
    stream = target.add_stream("libx264", rate, options, width=first.width, height=first.height, pix_fmt="yuv420p")
    stream.codec_context.time_base, stream.codec_context.colorspace = Fraction(1, TICKS_PER_SECOND), _BT709
    return stream


def h264_packets(stream: VideoStream, frame: av.VideoFrame, tick: int) -> list[av.Packet]:
    """Encode a frame that is shown at a tick."""
    frame.pts, frame.time_base = tick, Fraction(1, TICKS_PER_SECOND)
    return stream.encode(frame)


def add_aac(target: OutputContainer) -> AudioStream:
    return target.add_stream("aac", SAMPLE_RATE, {"aac_coder": "fast"}, layout="stereo")


def aac_packets(stream: AudioStream, blocks: Iterable[np.ndarray], first_number: int = 0) -> Iterator[av.Packet]:
    """Encode numbered `sound_blocks` to their end. A packet's timestamp counts samples."""
    for number, block in enumerate(blocks, start=first_number):
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(block), "fltp", "stereo")
        frame.sample_rate, frame.pts, frame.time_base = SAMPLE_RATE, number * BLOCK_SAMPLES, Fraction(1, SAMPLE_RATE)
        yield from stream.encode(frame)
    yield from stream.encode()
