"""Tiny copies of a run of frames, made at a fraction of the cost of decoding them.

They are for comparing a video's frames with each other, so they skip the picture recipe.
"""

import copy
import functools
import math
from collections.abc import Callable, Generator
from contextlib import closing
from typing import NamedTuple

import numpy as np
from av.video.frame import VideoFrame
from av.video.reformatter import Interpolation, VideoReformatter

from framebank.pipeline.decode.container import check_picture_size
from framebank.pipeline.decode.frames import decode_frames
from framebank.pipeline.decode.opening import AnyVideo
from framebank.pipeline.decode.pictures.picture import Picture, PictureMaker
from framebank.pipeline.decode.stills_by_pillow import ImageVideo
from framebank.pipeline.decode.timeline import Timeline
from framebank.pipeline.limits import MAX_PIXELS, MAX_SIDE

WIDTH, HEIGHT = 48, 28
"""A thumbnail is uint8 YUV 4:2:0: its lines of luma, and below them the two planes of chroma."""


class ScannedFrame(NamedTuple):
    """A frame's thumbnail, and the means to make its picture later."""

    number: int
    thumbnail: np.ndarray
    picture: Callable[[], Picture]
    """Gives what `pyav_pictures` would. It holds the decoded frame."""
    size_bytes: int
    """Of the decoded frame."""
    is_damaged: bool


def scanned_frames(video: AnyVideo, timeline: Timeline, wanted: np.ndarray) -> Generator[ScannedFrame, None, None]:
    """Yield the frames numbered `wanted`."""
    reformatter = VideoReformatter()
    with closing(_frames_of(video, timeline, wanted)) as frames:
        for number, (frame, picture) in zip(wanted.tolist(), frames, strict=True):
            small = reformatter.reformat(frame, WIDTH, HEIGHT, "yuv420p", interpolation=Interpolation.AREA, threads=1)
            size_bytes = frame.width * frame.height * frame.format.padded_bits_per_pixel // 8
            yield ScannedFrame(number, small.to_ndarray(), picture, size_bytes, frame.is_corrupt)


def _frames_of(
    video: AnyVideo, timeline: Timeline, wanted: np.ndarray
) -> Generator[tuple[VideoFrame, Callable[[], Picture]], None, None]:
    if isinstance(video, ImageVideo):
        for picture in video.pictures(wanted):
            height, width = picture.pixels.shape[1:]
            # An image may be larger than a video's frame can be.
            step = math.ceil(max(math.sqrt(height * width / MAX_PIXELS), max(height, width) / MAX_SIDE))
            pixels = picture.pixels[:, ::step, ::step]
            frame = VideoFrame.from_ndarray(pixels.permute(1, 2, 0).contiguous().numpy(), "rgb24")
            yield frame, functools.partial(copy.copy, picture)
    else:
        make_picture = PictureMaker(video.crop)
        for shown in decode_frames(video, timeline, wanted):
            check_picture_size(shown.frame.width, shown.frame.height)
            yield shown.frame, functools.partial(make_picture, shown, video.pixel_aspect)
