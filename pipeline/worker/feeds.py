"""Feeds: the ways from an open video to what steps ask for, which is frames, thumbnails or sound.

A new kind of input needs a `Feed`, and a case in `feed_choosing`. No feed's memory grows with a video's length.
"""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from typing import NamedTuple, Self, cast

import numpy as np
import torch

from framebank.extractors.base import Preprocess, Segment
from framebank.extractors.resize import resize
from framebank.pipeline.decode.opening import AnyMedia, AnyVideo, pictures_of
from framebank.pipeline.decode.pictures.device_picture import Decoder, DevicePicture, in_groups
from framebank.pipeline.decode.pictures.picture import Picture
from framebank.pipeline.decode.sound import has_sound, mono_spans
from framebank.pipeline.decode.thumbnails import ScannedFrame, scanned_frames
from framebank.pipeline.decode.timeline import EPSILON, Timeline
from framebank.pipeline.planning.task import Task
from framebank.pipeline.steps.step import Row, Scan, Sound
from framebank.pipeline.store.spec import FeatureSpec
from framebank.pipeline.worker.collector import RowBuffer
from framebank.pipeline.worker.lane import Computed, Output, ToCompute

BLOCK_FRAMES = 2048
"""A scan gets the thumbnails of about this many frames at once."""


class Resizing(NamedTuple):
    """How a step wants its frames. Steps that agree share the resized frame."""

    preprocess: Preprocess
    corrects_pixel_shape: bool

    def apply(self, picture: Picture) -> torch.Tensor:
        return resize(picture.pixels, self.preprocess, picture.pixel_aspect if self.corrects_pixel_shape else 1.0)


PictureGroup = Picture | list[DevicePicture]
Resized = dict[Resizing, Sequence[torch.Tensor]]
ResizedFrame = dict[Resizing, torch.Tensor]


def resize_group(group: PictureGroup, resizings: set[Resizing]) -> Resized:
    """Resize each picture of the group in each of the ways."""
    if isinstance(group, Picture):
        return {resizing: [resizing.apply(group)] for resizing in resizings}
    pictures = DevicePicture.converted(group)
    return {resizing: resizing.apply(pictures).unbind() for resizing in resizings}


class VideoInLane(NamedTuple):
    """A task's video, with what its lane lends to the feeds."""

    video: AnyMedia
    timeline: Timeline
    decoder: Decoder
    decoding: Callable[[], AbstractContextManager[None]]
    """Times what is done inside it, and has the watchdog blame a stall there on the file."""
    computing: Callable[[], AbstractContextManager[None]]
    """Times a model that runs in the lane. Entering either shows the watchdog that the lane is alive."""
    resize: Callable[[PictureGroup, set[Resizing]], Resized]
    task: Task
    on_scanned: Callable[[ScannedFrame], None] = lambda _: None
    """Is given each frame that a scan decodes."""
    take_kept: Callable[[Mapping[int, set[Resizing]]], dict[int, ResizedFrame]] = lambda _: {}
    """Returns those of the wanted frames that were kept from a scan, and need no decoding."""


@dataclass(frozen=True)
class Feed(ABC):
    """What a lane has to know of one step. It is pickled for a lane in another process, so it holds no model."""

    spec: FeatureSpec
    segment: Segment | None
    blank: torch.Tensor
    """An example of the step's inputs, for their shape and type."""
    needs_picture: bool = field(default=True, kw_only=True)
    """The step's. If not, its rows cover the file's whole time."""

    @property
    def input_seconds(self) -> float:
        """How much of the video each input stands for, or 0 if that is as much as its row does."""
        return self.segment.window if self.segment else 0

    @property
    def overrun_seconds(self) -> float:
        """How far a row's records may reach past its end."""
        return 0

    @classmethod
    @abstractmethod
    def outputs(cls, steps: Sequence[tuple[Self, RowBuffer]], opened: VideoInLane) -> Generator[Output, None, None]:
        """Yield what the rows to do need, for all of a task's steps that have this kind of feed."""


@dataclass(frozen=True)
class FrameFeed(Feed):
    """Resized frames, for batches."""

    resizing: Resizing

    @classmethod
    def outputs(cls, steps: Sequence[tuple[Self, RowBuffer]], opened: VideoInLane) -> Generator[Output, None, None]:
        """Decode each wanted frame once, and hold its resized copies only until the last input that needs them."""
        inputs_ending_at: dict[int, list[tuple[int, Self, list[int], list[int]]]] = defaultdict(list)
        needed_until: dict[int, dict[Resizing, int]] = defaultdict(dict)
        for feed, buffer in steps:
            for frames, row_numbers in _distinct_inputs(buffer):
                inputs_ending_at[frames[-1]].append((buffer.step_number, feed, frames, row_numbers))
                for frame in frames:
                    needed_until[frame][feed.resizing] = max(needed_until[frame].get(feed.resizing, 0), frames[-1])

        wanted = {frame: set(resizings) for frame, resizings in needed_until.items()}
        with opened.decoding():
            kept = opened.take_kept(wanted)
        held: dict[tuple[int, Resizing], torch.Tensor] = {}
        with closing(
            decoded_frames({frame: wanted[frame] for frame in wanted.keys() - kept.keys()}, opened)
        ) as decoded:
            for frame, resized in heapq.merge(sorted(kept.items()), decoded):
                held.update(((frame, resizing), resized[resizing]) for resizing in wanted[frame])
                for step_number, feed, frames, row_numbers in inputs_ending_at.pop(frame, ()):
                    pixels = [held[number, feed.resizing] for number in frames]
                    yield ToCompute(step_number, row_numbers, torch.stack(pixels) if feed.segment else pixels[0])
                held = {key: pixels for key, pixels in held.items() if needed_until[key[0]][key[1]] > frame}


def decoded_frames(
    wanted: Mapping[int, set[Resizing]], opened: VideoInLane
) -> Generator[tuple[int, ResizedFrame], None, None]:
    """Yield the wanted frames in order, each with its number."""
    if not (numbers := sorted(wanted)):
        return
    video = cast(AnyVideo, opened.video)
    with closing(pictures_of(video, opened.timeline, np.array(numbers), opened.decoder)) as pictures:
        groups, done_count = in_groups(pictures), 0
        while done_count < len(numbers):
            with opened.decoding():
                group = next(groups)
            count = 1 if isinstance(group, Picture) else len(group)
            in_group, done_count = numbers[done_count : done_count + count], done_count + count
            resized = opened.resize(group, {resizing for frame in in_group for resizing in wanted[frame]})
            for position, frame in enumerate(in_group):
                yield frame, {resizing: resized[resizing][position] for resizing in wanted[frame]}


def _distinct_inputs(buffer: RowBuffer) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the frames of each distinct input, with the numbers of the rows that are made from it."""
    rows_by_frames: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for row_number, frames in zip(buffer.todo.tolist(), buffer.plan.frames[buffer.todo].tolist(), strict=True):
        rows_by_frames[tuple(frames)].append(row_number)
    return ((list(frames), row_numbers) for frames, row_numbers in rows_by_frames.items())


@dataclass(frozen=True)
class ThumbnailFeed(Feed):
    """A thumbnail of every frame. They are too many to send to a batch, so the lane itself runs the scan."""

    scan: Scan

    @classmethod
    def outputs(cls, steps: Sequence[tuple[Self, RowBuffer]], opened: VideoInLane) -> Generator[Output, None, None]:
        for feed, buffer in steps:
            with closing(feed._rows(buffer, opened)) as rows:
                for row_number in buffer.todo.tolist():
                    with opened.decoding():
                        row = next(rows)
                    yield Computed(buffer.step_number, row_number, row)

    def _rows(self, buffer: RowBuffer, opened: VideoInLane) -> Generator[Row, None, None]:
        """Yield the rows to do, scanning a block of them at a time."""
        timeline, plan, todo, context = opened.timeline, buffer.plan, buffer.todo, self.scan.context_seconds
        # The context stays within the clip, since a remote file's timeline may be right only there.
        first_frames = timeline.frames_at(np.maximum(plan.start - context, plan.start[0]))
        last_frames = timeline.frames_at(np.minimum(plan.end + context, plan.end[-1] - 2 * EPSILON))
        begins_block = (np.diff(todo) > 1) | (np.diff((first_frames[todo] - first_frames[todo[0]]) // BLOCK_FRAMES) > 0)
        blocks = np.split(todo, np.flatnonzero(begins_block) + 1)
        ranges = [(int(first_frames[rows[0]]), int(last_frames[rows[-1]]) + 1) for rows in blocks]

        wanted = np.unique(np.concatenate([np.arange(*span) for span in ranges]))
        held: list[np.ndarray] = []
        held_from = 0
        with closing(scanned_frames(cast(AnyVideo, opened.video), timeline, wanted)) as frames:
            for rows, (first, stop) in zip(blocks, ranges, strict=True):
                held, held_from = held[first - held_from :], first
                for frame in itertools.islice(frames, stop - first - len(held)):
                    held.append(frame.thumbnail)
                    opened.on_scanned(frame)
                scanned = self.scan.compute(
                    np.stack(held), timeline.times[first:stop], plan.start[rows], plan.end[rows]
                )
                yield from (row for _, row in zip(rows, scanned, strict=True))


@dataclass(frozen=True)
class SoundFeed(Feed):
    """Each row's sound, for batches. A video with no sound is no failure: it has no records, or vectors of silence."""

    sound: Sound

    @property
    def input_seconds(self) -> float:
        return self.sound.seconds

    @classmethod
    def outputs(cls, steps: Sequence[tuple[Self, RowBuffer]], opened: VideoInLane) -> Generator[Output, None, None]:
        for feed, buffer in steps:
            todo, sound = buffer.todo.tolist(), feed.sound
            if feed.spec.has_records and not has_sound(opened.video):
                yield from (Computed(buffer.step_number, row_number, []) for row_number in todo)
                continue
            start = buffer.plan.start[todo]
            end = np.minimum(buffer.plan.end[todo], start + sound.seconds)
            with closing(mono_spans(opened.video, opened.timeline, start, end, sound.sample_rate)) as spans:
                for row_number in todo:
                    with opened.decoding():
                        samples = torch.from_numpy(next(spans))
                    # A negative padding cuts off the sample that rounding may have added.
                    padded = torch.nn.functional.pad(samples, (0, len(feed.blank) - len(samples)))
                    yield ToCompute(buffer.step_number, [row_number], padded)
