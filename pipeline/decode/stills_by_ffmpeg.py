"""Recognising a still image in a file that FFmpeg has opened as a video, such as an AVIF or a misnamed JPEG."""

import itertools
from contextlib import ExitStack
from typing import IO, cast

import numpy as np
import torch
from av.video.frame import VideoFrame

from framebank.errors import VideoError
from framebank.pipeline.decode.container import Video, size_of
from framebank.pipeline.decode.pictures.picture import Orientation, Picture, cropped, pyav_pictures
from framebank.pipeline.decode.stills_by_pillow import IMAGE_START, ImageVideo, image_bytes
from framebank.pipeline.decode.timeline import read_timeline

# JPEG's metadata and HEIF's list of items come first, and seldom take more.
_HEAD_BYTES = 1 << 20
# A stereo photo, or one with a preview, a depth map or a gain map, has further JPEGs after the first.
_MULTI_PICTURE_MARKERS = (b"MPF\0MM\0*", b"MPF\0II*\0")
_HEIF_BRANDS = (b"avif", b"heic", b"heix", b"mif1")
_HEIF_ALPHA_TYPES = (b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha", b"urn:mpeg:hevc:2015:auxid:1")


def still_or_video(video: Video) -> Video | ImageVideo:
    """Return the still that a file holds and close the file, or else return the video as it was."""
    with ExitStack() as cleanup:
        cleanup.enter_context(video)
        if not _is_still(video):
            cleanup.pop_all()
            return video
        if IMAGE_START.match(video.file.read(0, 12)):
            return ImageVideo.of_image(image_bytes(cast(IO[bytes], video.file.reader())))
        (picture,) = pyav_pictures(video, read_timeline(video), np.zeros(1, int))
        if (opacity := _opacity(video)) is not None:
            on_white = torch.lerp(torch.tensor(255.0), picture.pixels.float(), opacity / 255)
            picture = Picture(on_white.round().to(torch.uint8), picture.pixel_aspect)
        return ImageVideo.of_still(lambda: picture)


def _is_still(video: Video) -> bool:
    if video.format == "mov":
        return video.stream.frames == 1 and video.file.read(8, 4) in _HEIF_BRANDS
    if not (video.format.endswith("_pipe") or video.format in ("mjpeg", "jpeg_mpf", "ico")):
        return False
    if video.codec.name == "mjpeg" and any(map(video.file.read(0, _HEAD_BYTES).__contains__, _MULTI_PICTURE_MARKERS)):
        return True
    # Pictures back to back, as in a camera's raw MJPEG, are a video.
    count = len(list(itertools.islice(video.packets(), 2)))
    video.reopen()
    return count == 1


def _opacity(video: Video) -> torch.Tensor | None:
    """Return a still's alpha as uint8 (1, height, width), upright, if it has any."""
    video.reopen()
    stream, pixel_format = video.stream, video.codec.format
    if pixel_format and (pixel_format.has_palette or any(component.is_alpha for component in pixel_format.components)):
        frame = next(video.container.decode(stream))
        return _channel(video, frame, "rgba", 3, Orientation.of(frame))
    if video.format != "mov" or not any(map(video.file.read(0, _HEAD_BYTES).__contains__, _HEIF_ALPHA_TYPES)):
        return None
    # HEIF keeps alpha as a second, grey picture. Older writers say only of the colours how they are turned.
    orientation = Orientation.of(next(video.container.decode(stream)))
    with video.file.open_container() as container:
        for other in container.streams.video:
            if other.index != stream.index and size_of(other) == size_of(stream):
                return _channel(video, next(container.decode(other)), "rgb24", 0, orientation)
    raise VideoError("its transparency is kept in a form that cannot be read; convert it to PNG")


def _channel(video: Video, frame: VideoFrame, pixel_format: str, number: int, orientation: Orientation) -> torch.Tensor:
    values = torch.from_numpy(frame.to_ndarray(format=pixel_format)[None, :, :, number].copy())
    return orientation.upright(cropped(values, video.crop), 1.0).pixels
