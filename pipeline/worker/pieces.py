"""Where a long file is cut into pieces, for several lanes to share."""

import math

import numpy as np

from framebank.pipeline.decode.timeline import Timeline
from framebank.pipeline.planning.task import Piece, Task

# A longer video is cut into pieces, so that it leaves no tail at the end of a job.
_PIECE_SECONDS = 240
# A piece with fewer rows of pictures, or seconds of sound, is not worth opening the file again.
_MIN_PIECE_ROWS, MIN_SOUND_SECONDS = 16, 120
# The pieces of a video that has been downloaded fetch their bytes again, and those that find shots keep no frames for
# the other steps. So they are this many times as long.
_LONGER_IF_COSTLY = 4


def pieces_of_pictures(task: Task, timeline: Timeline, frames_by_step: list[np.ndarray], most: int) -> list[Piece]:
    """Cut at keyframes, so that no frame is decoded twice. The frames are the first ones of the rows to make."""
    if timeline.packets is None or not len(timeline.packets.entries):
        return []
    first_frames = np.sort(np.concatenate(frames_by_step))
    seconds = timeline.times[first_frames[-1]] - timeline.times[first_frames[0]]
    longer = _LONGER_IF_COSTLY if task.copy or (task.finding and task.is_early) else 1
    wanted = max(math.ceil(seconds / (longer * _PIECE_SECONDS)), 2 * task.spare_lanes)
    count = min(wanted, most, len(first_frames) // (longer * _MIN_PIECE_ROWS))
    return _cut(timeline, first_frames, count, np.append(0, timeline.keyframes))


def pieces_of_sound(task: Task, timeline: Timeline, frames_by_step: list[np.ndarray], most: int) -> list[Piece]:
    """Cut between the rows of the step that has the most, however few and long they are."""
    first_frames = max(frames_by_step, key=len)
    spacing = np.ptp(timeline.times[first_frames]) / max(len(first_frames) - 1, 1)
    seconds = spacing * len(first_frames)
    # Sound is a small part of a video's bytes, so a download is given up only for lanes that are idle.
    wanted = max(0 if task.copy else math.ceil(seconds / _PIECE_SECONDS), 2 * task.spare_lanes)
    return _cut(
        timeline, first_frames, min(wanted, most, len(first_frames), int(seconds // MIN_SOUND_SECONDS)), first_frames
    )


def _cut(timeline: Timeline, first_frames: np.ndarray, count: int, places: np.ndarray) -> list[Piece]:
    """Divide the rows evenly, at some of the frames in `places`. Return nothing if they stay together."""
    even_cuts = first_frames[np.arange(1, count) * len(first_frames) // max(count, 1)]
    cuts = np.unique(places[places.searchsorted(even_cuts, "right") - 1])
    cuts = cuts[cuts > first_frames[0]].tolist()
    return [Piece(timeline, *span) for span in zip([0, *cuts], [*cuts, len(timeline.times)], strict=True) if cuts]
