"""Tiny copies of a run of frames, made at a fraction of the cost of decoding them.

They are for comparing a video's frames with each other, so they skip the picture recipe.
"""

from collections.abc import Generator
from contextlib import closing

import numpy as np
from av.video.frame import VideoFrame
from av.video.reformatter import Interpolation, VideoReformatter

from framebank.pipeline.decode.container import check_picture_size
from framebank.pipeline.decode.frames import decode_frames
from framebank.pipeline.decode.opening import AnyVideo
from framebank.pipeline.decode.stills_by_pillow import ImageVideo
from framebank.pipeline.decode.timeline import Timeline

WIDTH, HEIGHT = 48, 28
"""A thumbnail is uint8 YUV 4:2:0: its lines of luma, and below them the two planes of chroma."""


def thumbnails_of(video: AnyVideo, timeline: Timeline, wanted: np.ndarray) -> Generator[np.ndarray, None, None]:
    """Yield the thumbnails of the frames numbered `wanted`."""
    reformatter = VideoReformatter()
    with closing(_frames_of(video, timeline, wanted)) as frames:
        for frame in frames:
            check_picture_size(frame.width, frame.height)
            small = reformatter.reformat(frame, WIDTH, HEIGHT, "yuv420p", interpolation=Interpolation.AREA, threads=1)
            yield small.to_ndarray()


def _frames_of(video: AnyVideo, timeline: Timeline, wanted: np.ndarray) -> Generator[VideoFrame, None, None]:
    if isinstance(video, ImageVideo):
        for picture in video.pictures(wanted):
            yield VideoFrame.from_ndarray(picture.pixels.permute(1, 2, 0).contiguous().numpy(), "rgb24")
    else:
        for shown in decode_frames(video, timeline, wanted):
            yield shown.frame
