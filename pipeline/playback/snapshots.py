"""The pictures that a video shows at given times, for thumbnails and for reranking."""

from collections.abc import Iterator, Sequence

import numpy as np

from framebank.pipeline.decode.opening import pictures_of, reading_video, timeline_of
from framebank.pipeline.decode.pictures.picture import Picture, pyav_pictures
from framebank.pipeline.decode.timeline import Timeline
from framebank.pipeline.playback.previews import preview_timeline, previews
from framebank.pipeline.sources.source import Source


def pictures_at(
    source: Source | str, times: Sequence[float], preview_side: int | None = None, timeline: Timeline | None = None
) -> Iterator[tuple[list[int], Picture]]:
    """Yield, for each picture that is on screen at some of `times`, the positions of those times and the picture.

    With `preview_side` they are `previews`. A known `timeline` spares reading it again.
    """
    with reading_video(source) as video:
        read_timeline = preview_timeline if preview_side else timeline_of
        timeline = timeline or read_timeline(video, [(time, time) for time in times])
        frames = timeline.frames_at(times)
        wanted = np.unique(frames)
        if preview_side:
            pictures = previews(video, timeline, wanted, preview_side)
        else:
            pictures = pictures_of(video, timeline, wanted, pyav_pictures)
        for frame, picture in zip(wanted, pictures, strict=True):
            yield np.flatnonzero(frames == frame).tolist(), picture
