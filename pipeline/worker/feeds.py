"""Feeding a `Scan` the thumbnails of every frame, a block of rows at a time, in memory that does not grow."""

import itertools
from collections.abc import Generator
from contextlib import closing

import numpy as np

from framebank.pipeline.decode.opening import AnyVideo
from framebank.pipeline.decode.thumbnails import thumbnails_of
from framebank.pipeline.decode.timeline import EPSILON, Timeline
from framebank.pipeline.steps.step import Scan
from framebank.pipeline.worker.collector import RowBuffer

_BLOCK_FRAMES = 2048


def scanned(
    scan: Scan, buffer: RowBuffer, video: AnyVideo, timeline: Timeline
) -> Generator[tuple[int, np.ndarray], None, None]:
    """Yield the number and the values of each row that the buffer is to make."""
    plan, todo = buffer.plan, buffer.todo
    if not len(todo):
        return
    # The context stays within the clip, since a remote file's timeline may be right only there.
    first_frames = timeline.frames_at(np.maximum(plan.start - scan.context_seconds, plan.start[0]))
    last_frames = timeline.frames_at(np.minimum(plan.end + scan.context_seconds, plan.end[-1] - 2 * EPSILON))
    begins_block = (np.diff(todo) > 1) | (np.diff((first_frames[todo] - first_frames[todo[0]]) // _BLOCK_FRAMES) > 0)
    blocks = np.split(todo, np.flatnonzero(begins_block) + 1)
    ranges = [(int(first_frames[rows[0]]), int(last_frames[rows[-1]]) + 1) for rows in blocks]

    wanted = np.unique(np.concatenate([np.arange(*frames) for frames in ranges]))
    held: list[np.ndarray] = []
    held_from = 0
    with closing(thumbnails_of(video, timeline, wanted)) as thumbnails:
        for rows, (first, stop) in zip(blocks, ranges, strict=True):
            held, held_from = held[first - held_from :], first
            held += itertools.islice(thumbnails, stop - first - len(held))
            values = scan.compute(np.stack(held), timeline.times[first:stop], plan.start[rows], plan.end[rows])
            yield from zip(rows.tolist(), values, strict=True)
