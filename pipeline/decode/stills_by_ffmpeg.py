"""Recognising a still image in a file that FFmpeg has opened as a video, such as a JPEG 2000 or a misnamed JPEG."""

import itertools
from contextlib import ExitStack
from typing import IO, cast

import numpy as np
import torch
from av.stream import Disposition

from framebank.errors import VideoError
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.pictures.picture import Orientation, Picture, cropped, pyav_pictures
from framebank.pipeline.decode.stills_by_pillow import IMAGE_START, ImageVideo, image_bytes
from framebank.pipeline.decode.timeline import read_timeline

# JPEG's metadata comes first, and seldom takes more.
_HEAD_BYTES = 1 << 20
# A stereo photo, or one with a preview, a depth map or a gain map, has further JPEGs after the first.
_MULTI_PICTURE_MARKERS = (b"MPF\0MM\0*", b"MPF\0II*\0")


def still_or_video(video: Video) -> Video | ImageVideo:
    """Return the still that a file holds and close the file, or else return the video as it was."""
    with ExitStack() as cleanup:
        cleanup.enter_context(video)
        if not _is_still(video):
            cleanup.pop_all()
            return video
        if IMAGE_START.match(video.file.read(0, 12)):
            return ImageVideo.of_image(image_bytes(cast(IO[bytes], video.file.reader())), video.tick)
        (picture,) = pyav_pictures(video, read_timeline(video), np.zeros(1, int))
        if (opacity := _opacity(video)) is not None:
            on_white = torch.lerp(torch.tensor(255.0), picture.pixels.float(), opacity / 255)
            picture = Picture(on_white.round().to(torch.uint8), picture.pixel_aspect)
        return ImageVideo.of_still(lambda: picture)


def _is_still(video: Video) -> bool:
    if video.format == "mov":
        is_tile = video.stream.frames == 1 and any(
            stream.disposition & Disposition.dependent for stream in video.container.streams.video
        )
        is_heif = video.stream.frames == 1 and bool(IMAGE_START.match(video.file.read(0, 12)))
        if is_tile and not is_heif:
            raise VideoError("it is a still picture made of tiles, in a kind of file that cannot be read")
        return is_heif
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
    pixel_format = video.codec.format
    if not (pixel_format and (pixel_format.has_palette or any(each.is_alpha for each in pixel_format.components))):
        return None
    frame = next(video.container.decode(video.stream))
    values = torch.from_numpy(frame.to_ndarray(format="rgba")[None, :, :, 3].copy())
    return Orientation.of(frame).upright(cropped(values, video.crop), 1.0).pixels
