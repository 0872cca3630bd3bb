"""Which rows a video gets, and which frames each row is made from."""

import math
from typing import NamedTuple

import numpy as np

from framebank.errors import VideoError
from framebank.extractors.base import Segment
from framebank.pipeline.decode.stills_by_pillow import StillTimeline
from framebank.pipeline.decode.timeline import EPSILON, Timeline
from framebank.pipeline.limits import MAX_ROWS
from framebank.pipeline.store.format.entries import WHOLE, Shot
from framebank.pipeline.store.spec import Sampling
from framebank.spelling import option

# Matroska keeps times in whole milliseconds, which must not add a row.
_SLIVER_SECONDS = 0.002
# Other tools measure a video a little differently. A shot that misses it by more is another video's.
_OVERRUN_SECONDS = 1.0
SAME_LENGTH_SECONDS = 0.25


class RowPlan(NamedTuple):
    """Holds each row's start and end in seconds, its frames and, if there are shots, its shot's id."""

    start: np.ndarray
    end: np.ndarray
    frames: np.ndarray
    """Frame numbers, rows x frames per row."""
    shots: np.ndarray | None


def plan_rows(
    timeline: Timeline,
    sampling: Sampling,
    segment: Segment | None,
    clip: tuple[float, float],
    shots: list[Shot] | None,
) -> RowPlan:
    """Plan the rows of the clip, or of each shot that overlaps it. The clip is a start and an end in seconds."""
    shown = _clamp_to_video(timeline, *clip, "the clip", -_SLIVER_SECONDS) if clip != WHOLE else None
    if shots is None:
        return RowPlan(*_sample(timeline, sampling, segment, *(shown or (timeline.start, timeline.duration))), None)
    clip_start, clip_end = clip
    by_shot, shot_ids, row_count = [], [], 0
    for shot in shots:
        # A shot of no length counts even at the very start of the clip.
        if shot.start < clip_end and (shot.end > clip_start or shot.start >= clip_start):
            span = max(shot.start, clip_start), min(shot.end, clip_end)
            span = _clamp_to_video(timeline, *span, f"the shot {shot.id}", _OVERRUN_SECONDS)
            by_shot.append(_sample(timeline, sampling, segment, *span))
            shot_ids.append(shot.id)
            row_count = _checked_row_count(row_count + len(by_shot[-1][0]))
    if not by_shot:
        raise VideoError("none of its shots lies within the clip")
    start, end, frames = (np.concatenate(column) for column in zip(*by_shot, strict=True))
    return RowPlan(start, end, frames, np.repeat(np.array(shot_ids, object), [len(of_shot[0]) for of_shot in by_shot]))


def check_shots_fit(table: str, earlier_duration: float, duration: float) -> None:
    """Refuse the shots of a file's earlier content, unless it was as long, as it is if the file was encoded anew."""
    if abs(duration - earlier_duration) > SAME_LENGTH_SECONDS:
        raise VideoError(
            f"it now lasts {duration:.2f} s, and the shots in {table} are from before its file changed, and for "
            f"{earlier_duration:.2f} s; correct them, or give {option('shots', 'auto')}, "
            f"or {option('redo')} if they fit"
        )


def _clamp_to_video(
    timeline: Timeline, start: float, end: float, span_name: str, overrun: float
) -> tuple[float, float]:
    """Clamp a span to the time that has a picture, and refuse one that misses it by more than `overrun` seconds.

    One that misses it by less gets the time of the nearest frame.
    """
    if start > timeline.duration + overrun:
        raise VideoError(f"{span_name} starts at {start:g} s, but the video ends at {timeline.duration:.2f} s")
    if end < timeline.start - overrun:
        raise VideoError(f"{span_name} ends at {end:g} s, but the picture begins at {timeline.start:.2f} s")
    if start >= timeline.duration:
        return float(timeline.times[-1]), timeline.duration
    if end < timeline.start:
        return timeline.start, float(min([*timeline.times[1:2], timeline.duration]))
    return max(start, timeline.start), min(end, timeline.duration)


def _sample(
    timeline: Timeline, sampling: Sampling, segment: Segment | None, start: float, end: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the starts, ends and frame numbers of the rows of one span."""
    if isinstance(timeline, StillTimeline):
        return np.array([start]), np.array([end]), np.zeros((1, segment.frames if segment else 1), int)
    if segment is not None:
        # The last window is flush with the end, so that every one runs at the model's own speed.
        spare_seconds = max(end - start - segment.window, 0)
        count = _checked_row_count(math.ceil((spare_seconds - _SLIVER_SECONDS) / segment.stride) + 1)
        starts = start + np.minimum(np.arange(count) * segment.stride, spare_seconds)
        ends = np.minimum(starts + segment.window, end)
        fractions = (np.arange(segment.frames) + 0.5) / segment.frames
        return starts, ends, timeline.frames_at(starts[:, None] + (ends - starts)[:, None] * fractions)
    if sampling.kind == "keyframes":
        times = timeline.times[timeline.keyframes]
        inside = slice(*np.searchsorted(times, [start - EPSILON, end - EPSILON]))
        keyframe_count = _checked_row_count(len(times[inside]))
        if keyframe_count:
            edges = np.concatenate([[start], times[inside][1:], [end]])
            return edges[:-1], edges[1:], timeline.keyframes[inside, None]
        edges = np.array([start, end])
    elif sampling.kind == "frames":
        edges = np.linspace(start, end, int(sampling.value) + 1)
    else:
        count = _checked_row_count(max(1, math.ceil((end - start - _SLIVER_SECONDS) * sampling.value)))
        edges = np.append(start + np.arange(count) / sampling.value, end)
    return edges[:-1], edges[1:], timeline.frames_at((edges[:-1] + edges[1:]) / 2)[:, None]


def _checked_row_count(rows: int) -> int:
    """Return `rows`, or raise `VideoError` if it is past the limit."""
    if rows > MAX_ROWS:
        raise VideoError(f"it would have more than {MAX_ROWS:,} rows, which is the limit; sample it less densely")
    return rows
