"""Opening any source for decoding: a video's file, a still, a frame folder or a sound file."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TypeVar

import numpy as np

from framebank.errors import VideoError, cause_of
from framebank.pipeline.decode.container import NoPicture, SoundFile, Video
from framebank.pipeline.decode.packets.remote_excerpts import Spans
from framebank.pipeline.decode.pictures.picture import Picture
from framebank.pipeline.decode.sound_timeline import read_sound_timeline
from framebank.pipeline.decode.stills_by_ffmpeg import still_or_video
from framebank.pipeline.decode.stills_by_pillow import IMAGE_START, NOT_AN_IMAGE, ImageVideo, image_bytes
from framebank.pipeline.decode.timeline import Timeline, read_timeline
from framebank.pipeline.remote.outages import may_pass
from framebank.pipeline.sources.finding.video_names import IMAGE_SUFFIXES, has_suffix, image_options, is_animation
from framebank.pipeline.sources.frame_folders import FrameFolder
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.sources.source import Source

AnyVideo = Video | ImageVideo
AnyMedia = AnyVideo | SoundFile
Decoded = TypeVar("Decoded")
Opened = TypeVar("Opened", bound=AnyMedia)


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


def open_media(source: Source | str, tick: Callable[[], None] = lambda: None, copy: str | None = None) -> AnyMedia:
    """Open a source as `open_video` does, or for its sound if it has no picture that can be decoded."""
    try:
        return open_video(source, tick, copy)
    except NoPicture:
        return SoundFile(source, tick, copy)
    except VideoError as error:
        if not may_pass(error):
            with suppress(VideoError, OSError):
                return SoundFile(source, tick, copy)
        raise


def reading_video(source: Source | str) -> AbstractContextManager[AnyVideo]:
    """Open a source outside an extraction. Any error while it is open becomes a `VideoError` that names it."""
    return _reading(source, open_video)


def reading_media(source: Source | str) -> AbstractContextManager[AnyMedia]:
    """Do as `reading_video` does, for sound files too."""
    return _reading(source, open_media)


@contextmanager
def _reading(source: Source | str, opener: Callable[[Source | str], Opened]) -> Iterator[Opened]:
    try:
        with (opened := opener(source)):
            yield opened
    except Exception as error:  # a bad file can make the decoder raise anything
        raise VideoError(f"{source}: {cause_of(error)}") from error


def timeline_of(video: AnyMedia, spans: Spans | None = None) -> Timeline:
    """Return when each frame is on screen, or a sound file's time. `spans` are those of `read_timeline`."""
    if isinstance(video, SoundFile):
        return read_sound_timeline(video)
    return video.timeline if isinstance(video, ImageVideo) else read_timeline(video, spans)


def whole_timeline_of(media: AnyMedia, clip: tuple[float, float], pictures: Timeline | None = None) -> Timeline:
    """Return the time that the rows of a step cover if it needs no picture. See `read_sound_timeline`."""
    return media.timeline if isinstance(media, ImageVideo) else read_sound_timeline(media, clip, pictures)


def pictures_of(
    video: AnyVideo,
    timeline: Timeline,
    wanted: np.ndarray,
    decoder: Callable[[Video, Timeline, np.ndarray], Generator[Decoded, None, None]],
) -> Generator[Decoded | Picture, None, None]:
    """Yield the pictures of the frames numbered `wanted`. The decoder is used only for a video's file."""
    return video.pictures(wanted) if isinstance(video, ImageVideo) else decoder(video, timeline, wanted)
