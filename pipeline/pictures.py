"""Going back from a stored video to its pictures."""

from collections.abc import Iterator, Sequence

import numpy as np

from framebank.extractors.errors import FramebankError, VideoError
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.decoders import pyav_pictures
from framebank.pipeline.decode.picture import Picture
from framebank.pipeline.decode.timeline import read_timeline
from framebank.pipeline.sources import Source
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.work.fingerprint import cause_of, file_state


def source_of(feature: Feature, video: str) -> str:
    """The path of a stored video's file, which is still the file that was stored."""
    number = feature.number_of(video)
    entry = None if number is None else feature.location(number)
    if entry is None:
        raise FramebankError(f"{feature.folder}: has no video {video!r}")
    if feature.spec.imported:
        raise VideoError(f"{video}: its rows were imported, so its video file is unknown")
    try:
        is_same = file_state(Source(entry.source, 0)).fingerprint == entry.state.fingerprint
    except (OSError, VideoError) as error:
        raise VideoError(f"{entry.source}: {cause_of(error)}. If it has moved, run extract on its new place") from error
    if not is_same:
        raise VideoError(f"{entry.source}: has changed since it was stored; run extract again")
    return entry.source


def pictures_at(feature: Feature, video: str, times: Sequence[float]) -> Iterator[tuple[list[int], Picture]]:
    """Each picture that is on screen at some of `times`, with the positions of those times."""
    path = source_of(feature, video)
    try:
        with Video(path) as opened:
            timeline = read_timeline(opened)
            frames = timeline.frames_at(times)
            wanted = np.unique(frames)
            for frame, picture in zip(wanted, pyav_pictures(opened, timeline, wanted), strict=True):
                yield np.flatnonzero(frames == frame).tolist(), picture
    except Exception as error:  # as in a worker: whatever a file does to the decoder
        raise VideoError(f"{path}: {cause_of(error)}") from error
