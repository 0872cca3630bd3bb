"""Decoding with decord. A video that decord would get wrong is refused.

decord knows frames only by number, and says nothing about interlacing, HDR or a change of size. So the
times are PyAV's, and every keyframe that PyAV decodes is checked to learn what the stream is like.
"""

from collections.abc import Iterator

import numpy as np
import torch  # before decord, which otherwise breaks the first CUDA call

from framebank.spelling import option

# isort: split
import decord

from framebank.errors import VideoError
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.frames import decode_frames
from framebank.pipeline.decode.pictures import colour
from framebank.pipeline.decode.pictures.picture import Orientation, Picture, PictureMaker, Pictures
from framebank.pipeline.decode.timeline import Timeline

# In levels of 255. Two versions of swscale differ by less; a wrong matrix, range or frame by more.
_MEAN_TOLERANCE = 0.25


def decord_pictures(video: Video, timeline: Timeline, wanted: np.ndarray) -> Pictures:
    """Yield the pictures of the frames numbered `wanted`, or raise `VideoError` if decord would get them wrong."""
    table = timeline.packets
    if table is None:
        raise _refusal("its timestamps do not identify its frames")
    if len(table.pts) != len(timeline.times):
        raise _refusal("some of its frames are never shown")
    if video.file.path is None:
        raise _refusal("it would not take the file for what it holds")
    checked = np.unique([0, wanted[0], wanted[-1]])
    references = _reference_pictures(video, timeline, checked)
    try:
        reader = decord.VideoReader(video.file.path, num_threads=1, fault_tol=0)
        if len(reader) != len(timeline.times):
            raise _refusal(f"it counts {len(reader)} frames of {len(timeline.times)}")
        frames = np.union1d(wanted, checked)
        for number, is_wanted, pixels in zip(
            frames, np.isin(frames, wanted), _read(reader, video, timeline, frames), strict=True
        ):
            if number in references and not _pixels_match(pixels, references[number].pixels):
                raise _refusal("its picture differs from FFmpeg's in colour, orientation or content")
            if is_wanted:
                yield Picture(pixels, references[0].pixel_aspect)
    except (decord.DECORDError, decord.DECORDLimitReachedError, RuntimeError, UnicodeError) as error:
        raise _refusal("it fails on this file") from error


def _reference_pictures(video: Video, timeline: Timeline, checked: np.ndarray) -> dict[int, Picture]:
    """Return PyAV's pictures of the `checked` frames, and refuse a stream whose keyframes decord would misread."""
    make_picture = PictureMaker(video.crop)
    pictures, frame_formats = {}, set()
    frames = np.union1d(checked, timeline.keyframes)
    for number, shown in zip(frames.tolist(), decode_frames(video, timeline, frames), strict=True):
        frame = shown.frame
        frame_formats.add((frame.width, frame.height, frame.colorspace, frame.color_range, Orientation.of(frame)))
        if frame.interlaced_frame:
            raise _refusal("it is interlaced")
        if frame.color_trc in (colour.PQ, colour.HLG):
            raise _refusal("it is HDR")
        if len(frame_formats) > 1:
            raise _refusal("its size or colours change mid-stream")
        if number in checked:
            pictures[number] = make_picture(shown, video.pixel_aspect)
    return pictures


def _read(reader: decord.VideoReader, video: Video, timeline: Timeline, frames: np.ndarray) -> Iterator[torch.Tensor]:
    """Yield decord's pixels for the numbered frames, each as uint8 (3, height, width)."""
    table = timeline.packets
    assert table is not None
    closed_gops = np.array_equal(table.of_frame[timeline.keyframes], timeline.keyframes)
    # In other files decord's seeks land on the wrong frame, so there every frame is read.
    can_seek = (
        video.format == "mov" and len(table.entries) >= len(timeline.keyframes) and closed_gops and table.pts[0] == 0
    )
    position = 0
    for number in frames.tolist():
        if can_seek:
            frame = reader[number]
        else:
            for _ in range(number + 1 - position):
                frame = reader.next()
                video.tick()
            position = number + 1
        video.tick()
        yield torch.from_numpy(frame.asnumpy()).permute(2, 0, 1)


def _pixels_match(pixels: torch.Tensor, reference: torch.Tensor) -> bool:
    return pixels.shape == reference.shape and bool((pixels.float() - reference).abs().mean() <= _MEAN_TOLERANCE)


def _refusal(reason: str) -> VideoError:
    return VideoError(f"decord cannot give the right frames: {reason}. Use {option('decoder', 'pyav')}")
