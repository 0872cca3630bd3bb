"""The picture recipe: deinterlace, convert to RGB, tone-map, crop, turn upright.

A change to what it gives needs a new `PICTURE_RECIPE` in the store's spec.
"""

import itertools
import struct
from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

import av.filter
import numpy as np
import torch
from av.sidedata.sidedata import SideDataContainer
from av.video.frame import VideoFrame
from av.video.reformatter import Interpolation, VideoReformatter

from framebank.errors import VideoError
from framebank.pipeline.decode.container import Video, check_picture_size
from framebank.pipeline.decode.frames import Shown, decode_frames
from framebank.pipeline.decode.pictures import colour
from framebank.pipeline.decode.pictures.crop import Crop
from framebank.pipeline.decode.timeline import Timeline

_SQUARE_WITHIN = 0.01
# FFmpeg's numbers for the matrices that it converts with. Any other tag counts as none.
_USABLE_MATRICES, _UNTAGGED = (0, 1, 2, 4, 5, 6, 7, 9), 2
# At an even height FFmpeg converts these with the nearest chroma sample.
_NEAREST_CHROMA_FORMATS = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p")


@dataclass(frozen=True)
class Picture:
    """Holds a frame as a player shows it, apart from the stretch of pixels that are not square."""

    pixels: torch.Tensor
    """uint8 (3, height, width), upright. A group that a GPU converted is fp32 (count, 3, height, width)."""
    pixel_aspect: float


Pictures = Generator[Picture, None, None]


class Orientation(NamedTuple):
    """Says how stored pixels are turned upright: they are transposed first, and then flipped."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @classmethod
    def of(cls, frame: VideoFrame) -> "Orientation":
        """Read the orientation from the display matrix, to the nearest quarter turn.

        `frame.rotation` would miss mirroring.
        """
        # `frame.side_data` would tie the frame into a reference cycle, and hold its memory.
        matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
        if matrix is None:
            return cls()
        # The rotation is [[a, b], [c, d]], the top left of a 3 x 3 matrix.
        a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
        return cls(False, a < 0, d < 0) if abs(a) >= abs(b) else cls(True, c < 0, b < 0)

    def upright(self, pixels: torch.Tensor, pixel_aspect: float) -> Picture:
        """Turn pixels of shape (..., height, width) upright."""
        if self.transpose:
            pixels, pixel_aspect = pixels.transpose(-2, -1), 1 / pixel_aspect
        flips = [axis for axis, flip in ((-2, self.flip_y), (-1, self.flip_x)) if flip]
        if flips:
            pixels = pixels.flip(flips)
        return Picture(pixels, pixel_aspect if abs(pixel_aspect - 1) > _SQUARE_WITHIN else 1.0)


def cropped(pixels: torch.Tensor, crop: Crop) -> torch.Tensor:
    """Cut the container's crop from pixels of shape (..., height, width), unless it would leave nothing."""
    (left, top, right, bottom), (height, width) = crop, pixels.shape[-2:]
    if any(crop) and left + right < width and top + bottom < height:
        return pixels[..., top : height - bottom, left : width - right]
    return pixels


class PictureMaker:
    """Turns one video's decoded frames into pictures, reusing its converters.

    With `preview_side`, a longer side may be shrunk to that many pixels. That is much quicker, but not for models.
    """

    def __init__(
        self, crop: Crop, preview_side: int | None = None, interpolation: Interpolation = Interpolation.BICUBIC
    ) -> None:
        self._crop = crop
        self._interpolation = interpolation
        # A crop is measured in stored pixels, so a cropped picture is not shrunk.
        self._preview_side = None if any(crop) else preview_side
        self._reformatter = VideoReformatter()
        self._converter: tuple[dict[str, str], av.filter.Graph] | None = None

    def __call__(self, shown: Shown, pixel_aspect: float) -> Picture:
        frame = shown.frame
        check_picture_size(frame.width, frame.height)
        return Orientation.of(frame).upright(cropped(self._pixels(shown), self._crop), pixel_aspect)

    def progressive(self, shown: Shown) -> VideoFrame:
        """Return the frame, deinterlaced if it needs that, and tagged with a matrix that FFmpeg converts with."""
        for nearby_frame in shown:
            if nearby_frame is not None and nearby_frame.colorspace not in _USABLE_MATRICES:
                nearby_frame.colorspace = _UNTAGGED
        if not shown.frame.interlaced_frame:
            return shown.frame
        if 2 * self._size_for(shown.frame)[1] > shown.frame.height:
            return _deinterlaced(shown)
        # Shrinking this much blends the two fields, unless the frame is flagged: then FFmpeg scales each by itself.
        graph = _graph(_layout(shown.frame), {"setfield": "prog"})
        graph.vpush(shown.frame)
        return graph.vpull()

    def _pixels(self, shown: Shown) -> torch.Tensor:
        """Deinterlace, convert and tone-map a frame to uint8 RGB (3, height, width)."""
        frame = self.progressive(shown)
        is_hdr = frame.color_trc in (colour.PQ, colour.HLG)
        try:
            rgb = self._converted(frame, "rgb48le") if is_hdr else self._rgb(frame)
        except av.FFmpegError as error:
            raise VideoError(f"its {frame.format.name} pixels cannot be converted to RGB") from error
        values = rgb.to_ndarray()
        if is_hdr:
            values = colour.tone_map(values, frame.color_trc, frame.color_primaries)
        # A bottom-up picture has a negative stride, which torch refuses.
        return torch.from_numpy(values if values.strides[0] > 0 else values.copy()).permute(2, 0, 1)

    def _converted(self, frame: VideoFrame, pixel_format: str) -> VideoFrame:
        width, height = self._size_for(frame)
        return self._reformatter.reformat(
            frame, width, height, pixel_format, interpolation=self._interpolation, threads=1
        )

    def _size_for(self, frame: VideoFrame) -> tuple[int, int]:
        scale = min(1, self._preview_side / max(frame.width, frame.height)) if self._preview_side else 1
        return max(1, round(frame.width * scale)), max(1, round(frame.height * scale))

    def _rgb(self, frame: VideoFrame) -> VideoFrame:
        """Convert a frame to 8-bit RGB as the ffmpeg command does.

        Where chroma is interpolated, PyAV heeds its tagged position. The recipe takes it for centred, as FFmpeg's
        filter did by itself before version 9.
        """
        pixel_format = frame.format
        is_subsampled = pixel_format.chroma_width(64) < 64 or pixel_format.chroma_height(64) < 64
        takes_nearest = pixel_format.name in _NEAREST_CHROMA_FORMATS and frame.height % 2 == 0
        if not is_subsampled or takes_nearest or self._preview_side:
            return self._converted(frame, "rgb24")
        frame.color_trc = frame.color_primaries = _UNTAGGED  # the filter refuses reserved values
        layout = _layout(frame)
        if self._converter is None or self._converter[0] != layout:
            self._converter = layout, _graph(layout, {"scale": "in_chroma_loc=center", "format": "rgb24"})
        graph = self._converter[1]
        graph.vpush(frame)
        return graph.vpull()


def _layout(frame: VideoFrame) -> dict[str, str]:
    """Describe a frame in the options of FFmpeg's buffer filter."""
    return {
        "video_size": f"{frame.width}x{frame.height}",
        "pix_fmt": frame.format.name,
        "colorspace": str(frame.colorspace),
        "range": str(frame.color_range),
    }


def _graph(layout: dict[str, str], filters: dict[str, str | None]) -> av.filter.Graph:
    """Set up a chain of FFmpeg's filters, each with its arguments, for frames of the given layout."""
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add("buffer", None, time_base="1/25", **layout)
    graph.link_nodes(source, *itertools.starmap(graph.add, filters.items()), graph.add("buffersink")).configure()
    return graph


def _deinterlaced(shown: Shown) -> VideoFrame:
    """Deinterlace a frame with yadif, using those of its neighbours that have the same size and format."""
    frame = shown.frame
    layout = (frame.width, frame.height, frame.format.name)
    before, after = (
        [other] if other is not None and (other.width, other.height, other.format.name) == layout else []
        for other in (shown.before, shown.after)
    )
    graph = _graph(_layout(frame), {"yadif": None})
    for nearby_frame in (*before, frame, *after, None):
        graph.vpush(nearby_frame)
    if before:
        graph.vpull()  # the frame before comes out first
    return graph.vpull()


def pyav_pictures(video: Video, timeline: Timeline, wanted: np.ndarray) -> Pictures:
    """Yield the pictures of the frames numbered `wanted`, decoded by FFmpeg."""
    make_picture = PictureMaker(video.crop)
    for shown in decode_frames(video, timeline, wanted):
        yield make_picture(shown, video.pixel_aspect)
