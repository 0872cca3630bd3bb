"""Opening any source for decoding: a video's file, a still or a frame folder."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from framebank.errors import VideoError, cause_of
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.packets.remote_excerpts import Spans
from framebank.pipeline.decode.pictures.picture import Picture
from framebank.pipeline.decode.stills_by_ffmpeg import still_or_video
from framebank.pipeline.decode.stills_by_pillow import IMAGE_START, NOT_AN_IMAGE, ImageVideo, image_bytes
from framebank.pipeline.decode.timeline import Timeline, read_timeline
from framebank.pipeline.sources.finding.video_names import IMAGE_SUFFIXES, has_suffix, image_options, is_animation
from framebank.pipeline.sources.frame_folders import FrameFolder
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.sources.source import Source

AnyVideo = Video | ImageVideo
Decoded = TypeVar("Decoded")


def open_video(source: Source | str, tick: Callable[[], None] = lambda: None, copy: str | None = None) -> AnyVideo:
    """Open a source as what its path and first bytes show it to be. `tick` and `copy` are those of `Video`."""
    source = source if isinstance(source, Source) else source_at(source)
    if isinstance(folder := source.underlying(), FrameFolder):
        return ImageVideo.of_folder(folder, tick)
    if not has_suffix(source.path, IMAGE_SUFFIXES):
        return still_or_video(Video(source, tick, copy))
    with open(copy, "rb") if copy else source.open() as stream:

        def read(count: int, offset: int) -> bytes:
            stream.seek(offset)
            return stream.read(count)

        is_image = bool(IMAGE_START.match(read(12, 0)))
        if is_image and not is_animation(read):
            if source.refuses_still:
                raise VideoError(f"it is an image, not a video; {image_options()}")
            return ImageVideo.of_image(image_bytes(stream), tick)
    try:
        video = Video(source, tick, copy)
    except VideoError as error:
        if is_image:
            raise
        raise VideoError(f"it {NOT_AN_IMAGE}, nor a video") from error
    return still_or_video(video)


@contextmanager
def reading_video(source: Source | str) -> Iterator[AnyVideo]:
    """Open a source outside an extraction. Any error while it is open becomes a `VideoError` that names it."""
    try:
        with open_video(source) as video:
            yield video
    except Exception as error:  # a bad file can make the decoder raise anything
        raise VideoError(f"{source}: {cause_of(error)}") from error


def timeline_of(video: AnyVideo, spans: Spans | None = None) -> Timeline:
    """Return when each frame is on screen. `spans` are those of `read_timeline`."""
    return video.timeline if isinstance(video, ImageVideo) else read_timeline(video, spans)


def pictures_of(
    video: AnyVideo,
    timeline: Timeline,
    wanted: np.ndarray,
    decoder: Callable[[Video, Timeline, np.ndarray], Generator[Decoded, None, None]],
) -> Generator[Decoded | Picture, None, None]:
    """Yield the pictures of the frames numbered `wanted`. The decoder is used only for a video's file."""
    return video.pictures(wanted) if isinstance(video, ImageVideo) else decoder(video, timeline, wanted)
