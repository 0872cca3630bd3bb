"""The decoders. Each gives the pictures of the wanted frames, in order."""

from collections.abc import Callable, Generator

import numpy as np

from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.frames import decode_frames
from framebank.pipeline.decode.pictures.device_picture import DevicePicture
from framebank.pipeline.decode.pictures.picture import Picture, PictureMaker
from framebank.pipeline.decode.timeline import Timeline

Pictures = Generator[Picture, None, None]
Decoder = Callable[[Video, Timeline, np.ndarray], Generator[Picture | DevicePicture, None, None]]


def pyav_pictures(video: Video, timeline: Timeline, wanted: np.ndarray) -> Pictures:
    """Yield the pictures of the frames numbered `wanted`, decoded by FFmpeg."""
    make_picture = PictureMaker(video.crop)
    for shown in decode_frames(video, timeline, wanted):
        yield make_picture(shown, video.pixel_aspect)
